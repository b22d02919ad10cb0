"""`mmnmt train`: print the fairseq-train command of a recipe, and replace this process with it."""

import os
import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from mmnmt.launch.recipe import build_training_command, build_training_flags
from mmnmt.launch.signals import block_stop_signals


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Other flags are passed to fairseq-train and override the recipe; `--FLAG false` removes a flag."
    add = parser.add_argument
    add("recipe", metavar="RECIPE", help="a YAML file of fairseq flags, or the name of a bundled recipe such as tiny")
    add("--data", type=Path, required=True, help="a data directory written by `mmnmt prepare`")
    add("--out", type=Path, required=True, metavar="RUN", help="the run directory; an existing run is resumed")
    add("--dry-run", action="store_true", help="print the command or job script without running it")
    parser.set_defaults(fairseq_flags=[])


def run_command(arguments: Namespace) -> None:
    flags = build_training_flags(arguments.recipe, arguments.out, arguments.fairseq_flags)
    command = build_training_command(arguments.data, flags)
    print(shlex.join(command), flush=True)
    if not arguments.dry_run:
        block_stop_signals()
        os.execv(command[0], command)
