"""Runs the real fairseq-train without repeating its imports: in this process, or in forks of a preloaded server."""

import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from fairseq_cli.train import cli_main

import mmnmt.tasks.translation  # noqa: F401
from mmnmt.fairseq_integration import processes
from mmnmt.launch.rank_assignment import find_free_port
from mmnmt.storage.resources import PACKAGE_DIRECTORY

TINY_MODEL_FLAGS = "--width 16 --feed-forward-width 32 --heads 2"
DEFAULT_FLAGS = f"""--task mmnmt --criterion mmnmt --arch mmnmt_tiny {TINY_MODEL_FLAGS} --encoder-layers 1
    --decoder-layers 1 --cpu --precision fp32 --optimizer adamw --lr 1e-3 --dropout 0 --max-tokens 64
    --tokens-per-update 384 --log-format simple --no-epoch-checkpoints --save-interval 1000 --validate-interval 1000"""

FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(
    ["fairseq_cli.train", "mmnmt.tasks.translation", "mmnmt.fairseq_integration.processes", "torch._dynamo"]
)


def build_arguments(data_directory, run_directory, max_update, flags="", validate=False):
    """Return the arguments of fairseq-train for a tiny model."""
    flags = f"{DEFAULT_FLAGS} --max-update {max_update} {flags} {'' if validate else '--disable-validation'}"
    return [str(data_directory), "--user-dir", str(PACKAGE_DIRECTORY), "--save-dir", str(run_directory), *flags.split()]


def run_command(arguments, omitted_patches=()):
    """Run fairseq-train in this process. With `omitted_patches`, a test can show the upstream bug."""
    patches = [patch for patch in processes.STATELESS_PATCHES if patch.function.__name__ not in omitted_patches]
    assert len(patches) == len(processes.STATELESS_PATCHES) - len(omitted_patches)
    with (
        mock.patch.object(sys, "argv", ["fairseq-train", *arguments]),
        mock.patch.object(processes, "STATELESS_PATCHES", patches),
    ):
        cli_main()


def run_training(data_directory, run_directory, max_update, flags="", omitted_patches=(), validate=False):
    run_command(build_arguments(data_directory, run_directory, max_update, flags, validate), omitted_patches)
    return run_directory


def load_checkpoint(run_directory, name="checkpoint_last.pt"):
    return torch.load(run_directory / name, weights_only=True)


def read_update_count(run_directory, name="checkpoint_last.pt"):
    return load_checkpoint(run_directory, name)["optimizer_history"][-1]["num_updates"]


def compute_max_weight_difference(first_run, second_run):
    first, second = load_checkpoint(first_run)["model"], load_checkpoint(second_run)["model"]
    return max((first[name] - second[name]).abs().max().item() for name in first)


def _run_rank(arguments, environment, log_path, setup):
    os.environ.update(environment)
    with log_path.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    torch.set_num_threads(1)
    if setup:
        setup()
    try:
        run_command(arguments)
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)


class RankProcesses:
    """Processes with torchrun's environment but no launcher, so that each one has to exit by itself.

    Each calls `setup` first, where a test can inject a failure.
    """

    def __init__(self, world_size, arguments, setup=None):
        self._log_directory = tempfile.TemporaryDirectory()
        self._log_paths = [Path(self._log_directory.name) / str(rank) for rank in range(world_size)]
        environment = {"WORLD_SIZE": str(world_size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
        self.processes = [
            FORK_SERVER.Process(target=_run_rank, args=(arguments, environment | {"RANK": str(rank)}, log_path, setup))
            for rank, log_path in enumerate(self._log_paths)
        ]
        for process in self.processes:
            process.start()

    def wait(self, timeout_seconds=120):
        """Return the exit statuses. A rank that is still running at the timeout is killed, and has the status None."""
        deadline = time.monotonic() + timeout_seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        statuses = [process.exitcode for process in self.processes]
        for process in self.processes:
            process.kill()
        return statuses

    def read_log(self, rank=0):
        return self._log_paths[rank].read_text() if self._log_paths[rank].exists() else ""

    def assert_success(self):
        assert set(self.wait()) == {0}, "\n".join(self.read_log(rank)[-3000:] for rank in range(len(self._log_paths)))
        return self


def get_rank():
    return int(os.environ.get("RANK", 0))
