"""Runs the bundled recipes and pipeline scripts in the test process, to avoid the start-up time of each command."""

import os
import shlex
import subprocess
from pathlib import Path

from mmnmt.cli.main import dispatch_command
from mmnmt.launch.recipe import build_training_flags, format_flags
from mmnmt.storage.resources import get_resource_directory
from tests.support import runs

RECIPE_DIRECTORY = get_resource_directory("recipes")
REDUCED_SIZE_FLAGS = shlex.split(
    "--cpu --width 32 --heads 2 --feed-forward-width 32 --max-tokens 128 --tokens-per-update 256 --valid-sentences 8"
)


def train_recipe(recipe, data_directory, run_directory, arguments):
    runs.run_command([str(data_directory), *format_flags(build_training_flags(str(recipe), run_directory, arguments))])


def list_script_commands(script, temporary_directory, *arguments):
    """Run a pipeline script with a mock `mmnmt`, and return the argument list of each call."""
    mock_program = temporary_directory / "bin" / "mmnmt"
    mock_program.parent.mkdir(parents=True, exist_ok=True)
    mock_program.write_text('#!/usr/bin/env bash\nprintf "%q " "$@"; echo\n')
    mock_program.chmod(0o755)
    environment = {"PATH": f"{mock_program.parent}:{os.environ['PATH']}"}
    output = subprocess.check_output([RECIPE_DIRECTORY / script, *arguments], env=environment, text=True)
    return [shlex.split(line) for line in output.splitlines()]


def run_script_command(command):
    """Run one command from `list_script_commands`. `mmnmt train` itself would replace the test process."""
    if command[0] != "train":
        dispatch_command(command)
        return
    _, recipe, _, data_directory, *arguments = command
    run_directory = arguments.pop(arguments.index("--out") + 1)
    arguments.remove("--out")
    train_recipe(recipe, data_directory, Path(run_directory), arguments)
