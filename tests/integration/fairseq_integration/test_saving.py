import errno
import io
import os
import shutil
import signal
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch

from mmnmt.checkpoint.serialization import RETRY_DELAYS_SECONDS, is_valid_checkpoint
from mmnmt.errors import UserError
from mmnmt.fairseq_integration.trainer import Trainer
from tests.support import runs

SAVE_FLAGS = "--save-interval-updates 2 --keep-interval-updates 1 --dropout 0.1"


@pytest.fixture(scope="module")
def run_at_update_2(toy_data, tmp_path_factory):
    return runs.run_training(toy_data, tmp_path_factory.mktemp("two"), 2, SAVE_FLAGS)


@pytest.fixture(scope="module")
def reference_run(toy_data, tmp_path_factory):
    return runs.run_training(toy_data, tmp_path_factory.mktemp("six"), 6, SAVE_FLAGS)


@pytest.fixture
def run(run_at_update_2, tmp_path):
    return shutil.copytree(run_at_update_2, tmp_path / "run")


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def inject_kill(stage):
    """A save writes checkpoint_last.pt, copies it to the numbered file, and prunes."""

    def write_partially(_, file, *__):
        file.write(b"PK" * 1000)
        file.flush()
        kill_process()

    if stage == "writing":
        torch.save = write_partially
    elif stage == "copying":
        shutil.copyfileobj = write_partially
    elif stage == "pruning":
        unlink = Path.unlink
        Path.unlink = lambda path, **kwargs: kill_process() if path.suffix == ".pt" else unlink(path, **kwargs)
    else:
        call_numbers, replace = count(1), Path.replace
        fatal_call = {"first rename": 1, "second rename": 2}[stage]
        Path.replace = lambda *args: kill_process() if next(call_numbers) == fatal_call else replace(*args)


@pytest.mark.parametrize("stage", ["writing", "first rename", "copying", "second rename", "pruning"])
def test_sigkill_at_each_stage_of_a_save_loses_nothing(toy_data, run, reference_run, stage):
    ranks = runs.RankProcesses(1, runs.build_arguments(toy_data, run, 6, SAVE_FLAGS), partial(inject_kill, stage))
    assert ranks.wait() == [-signal.SIGKILL]
    assert all(map(is_valid_checkpoint, run.glob("*.pt")))
    assert runs.read_update_count(run) == (2 if stage in ("writing", "first rename") else 4)
    assert (runs.run_training(toy_data, run, 4, SAVE_FLAGS) / "checkpoint_1_4.pt").exists()
    runs.run_training(toy_data, run, 6, SAVE_FLAGS)
    assert runs.compute_max_weight_difference(run, reference_run) == 0
    assert {path.name for path in run.iterdir()} == {".lock", "checkpoint_1_6.pt", "checkpoint_last.pt"}


@pytest.fixture
def fill_disk(monkeypatch):
    """Return a function that makes the next `failure_count` calls of torch.save hit a full disk after 5,000 bytes."""
    original_save = torch.save

    class LimitedFile(io.RawIOBase):
        def __init__(self, file):
            self.file, self.free_bytes = file, 5000

        def write(self, data):
            self.file.write(bytes(data)[: max(self.free_bytes, 0)])
            self.free_bytes -= len(data)
            if self.free_bytes < 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return len(data)

    def inject_failures(failure_count):
        failures = iter([True] * failure_count)
        monkeypatch.setattr(
            torch, "save", lambda state, file: original_save(state, LimitedFile(file) if next(failures, 0) else file)
        )
        monkeypatch.setattr("time.sleep", lambda seconds: None)

    return inject_failures


def test_briefly_full_disk_loses_nothing(toy_data, run, reference_run, fill_disk):
    fill_disk(2)
    runs.run_training(toy_data, run, 4, SAVE_FLAGS)
    assert all(map(is_valid_checkpoint, run.glob("*.pt")))
    assert runs.compute_max_weight_difference(runs.run_training(toy_data, run, 6, SAVE_FLAGS), reference_run) == 0


def test_full_disk_loses_only_the_updates_since_the_last_save(toy_data, run, reference_run, fill_disk):
    fill_disk(len(RETRY_DELAYS_SECONDS) + 1)
    with pytest.raises(UserError, match=r"cannot write .* \(No space left on device\)"):
        runs.run_training(toy_data, run, 6, SAVE_FLAGS)
    assert runs.read_update_count(run) == 2
    assert not list(run.glob(".*.partial"))
    assert runs.compute_max_weight_difference(runs.run_training(toy_data, run, 6, SAVE_FLAGS), reference_run) == 0


def test_non_finite_weights_are_never_saved(toy_data, run, monkeypatch):
    monkeypatch.setattr(
        Trainer, "step_optimizer", lambda trainer: next(trainer.model.parameters()).data.fill_(torch.nan)
    )
    with pytest.raises(UserError, match="diverged by update 3"):
        runs.run_training(toy_data, run, 3)
    assert runs.read_update_count(run) == 2


def test_adafactor_checkpoint_loads_with_weights_only(toy_data, tmp_path):
    assert runs.read_update_count(runs.run_training(toy_data, tmp_path, 1, "--optimizer adafactor")) == 1
