import os
import signal
import time
from functools import partial

import pytest
import torch
from fairseq.distributed.utils import get_global_group

from mmnmt.fairseq_integration import distributed
from mmnmt.fairseq_integration.trainer import Trainer
from mmnmt.launch.signals import STALLED, STOPPED
from tests.support import runs


def inject_signal(signum):
    original = Trainer.step_optimizer

    def signal_and_step(trainer):
        if (runs.get_rank(), trainer.get_num_updates()) == (1, 2):
            os.kill(os.getpid(), signum)
        original(trainer)

    Trainer.step_optimizer = signal_and_step


@pytest.mark.parametrize("signum", [signal.SIGUSR1, signal.SIGTERM])
def test_signal_to_one_rank_stops_all_at_the_same_update(toy_data, tmp_path, signum):
    arguments = runs.build_arguments(toy_data, tmp_path, 100, "--zero-sharding os")  # the save then needs every rank
    assert runs.RankProcesses(2, arguments, partial(inject_signal, signum)).wait() == [STOPPED, STOPPED]
    assert runs.read_update_count(tmp_path) == 3


def test_signal_at_a_scheduled_save_saves_once(toy_data, tmp_path):
    ranks = runs.RankProcesses(
        2,
        runs.build_arguments(toy_data, tmp_path, 100, "--save-interval-updates 3"),
        partial(inject_signal, signal.SIGTERM),
    )
    assert ranks.wait() == [STOPPED, STOPPED]
    assert (runs.read_update_count(tmp_path), ranks.read_log().count("Saved checkpoint")) == (3, 1)


@pytest.mark.parametrize("limit", ["", "--max-update 100 --stop-time-hours 1e-9", "--max-update 0 --max-epoch 1"])
def test_complete_run_is_not_trained_further(toy_data, tmp_path, limit):
    flags = f"{limit} --directions ru-en --save-interval 1"
    expected = (runs.run_training(toy_data, tmp_path, 2, flags) / "checkpoint_last.pt").stat()
    assert (
        runs.run_training(toy_data, tmp_path, 2, flags) / "checkpoint_last.pt"
    ).stat().st_mtime_ns == expected.st_mtime_ns


def test_patience_counts_across_restarts(toy_data, tmp_path):
    # With the loss maximized, each update makes the score worse.
    flags = (
        "--patience 3 --save-interval-updates 1 --maximize-best-checkpoint-metric --no-valid-scores --max-tokens 999"
    )
    for max_update in (2, 100, 100):
        runs.run_training(toy_data, tmp_path, max_update, flags, validate=True)
    assert runs.read_update_count(tmp_path) == 4


def suspend_second_rank():
    distributed.DEFAULT_STALL_TIMEOUT_SECONDS, distributed.LONG_PHASE_MULTIPLIER = 3, 100
    inject_signal(signal.SIGSTOP)


def test_suspended_rank_ends_the_run_by_default(toy_data, tmp_path):
    ranks = runs.RankProcesses(
        2, runs.build_arguments(toy_data, tmp_path, 100, "--save-interval-updates 2"), suspend_second_rank
    )
    ranks.processes[0].join(90)
    assert ranks.wait(0) == [STALLED, None]
    assert "stalled in update 4" in ranks.read_log()  # waiting for rank 1, which is suspended at the end of update 3
    assert "processes.py" in ranks.read_log().partition("Stacks of this rank")[2]
    assert runs.read_update_count(tmp_path) == 2


def delay_first_save():
    distributed.LONG_PHASE_MULTIPLIER, distributed.SLOW_UPDATE_MULTIPLIER = 100, 0
    original_save, delays = torch.save, iter([4])

    def delay_and_save(*args):
        for group in (torch.distributed.group.WORLD, get_global_group()):
            assert group._get_backend(torch.device("cpu")).options._timeout.total_seconds() > 3600
        time.sleep(next(delays, 0))
        original_save(*args)

    torch.save = delay_and_save


def test_slow_save_is_not_a_stall(toy_data, tmp_path):
    arguments = runs.build_arguments(toy_data, tmp_path, 3, "--save-interval-updates 2 --heartbeat-timeout 3")
    runs.RankProcesses(2, arguments, delay_first_save).assert_success()
