"""The installed commands, as a user starts them."""

import os
import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest
from fairseq.dataclass.configs import DistributedTrainingConfig
from fairseq.distributed.utils import infer_init_method

from mmnmt.launch.rank_assignment import find_free_port
from mmnmt.launch.signals import STALLED, STOPPED, USER_ERROR
from tests.support import runs, toy
from tests.support.cluster import wait_until


@pytest.fixture
def start_training(toy_data, tmp_path):
    """Return a function that starts `mmnmt train` outside the checkout."""
    processes = []

    def start_process(flags):
        (tmp_path / "recipe.yaml").write_text("max-update: 100000\nsave-interval-updates: 5\ndisable-validation: true")
        arguments = ["train", "recipe.yaml", "--data", str(toy_data), "--out", "run"]
        arguments += f"{runs.DEFAULT_FLAGS} {flags}".split()
        with (tmp_path / "out").open("w") as stdout, (tmp_path / "err").open("w") as stderr:
            options = {
                "cwd": tmp_path,
                "stdout": stdout,
                "stderr": stderr,
                "env": os.environ | {"OMP_NUM_THREADS": "1"},
            }
            processes.append(
                subprocess.Popen([sys.executable, "-m", "mmnmt", *arguments], start_new_session=True, **options)
            )
        return processes[-1]

    yield start_process
    for process in processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def test_upstream_fairseq_ignores_torchrun_on_cpus(monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    flags = DistributedTrainingConfig(distributed_world_size=1, tpu=False)
    infer_init_method(flags)
    assert (flags.distributed_world_size, flags.distributed_init_method) == (1, None)


def test_torchrun_trains_one_model(toy_data, tmp_path):
    launcher = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", find_free_port()]
    result = toy.run_command(
        "torchrun", *launcher, "-m", "fairseq_cli.train", *runs.build_arguments(toy_data, tmp_path / "two", 3)
    )
    assert result.stdout == ""
    assert result.stderr.count("training on 2 devices") == 1
    assert runs.compute_max_weight_difference(tmp_path / "two", runs.run_training(toy_data, tmp_path / "one", 3)) < 2e-5


def test_spawned_ranks_stop_together_on_a_signal(start_training, tmp_path):
    process = start_training("--distributed-world-size 2")
    wait_until(lambda: (tmp_path / "run" / "checkpoint_last.pt").exists() or process.poll() is not None)
    process.terminate()
    assert process.wait(60) == STOPPED
    log = (tmp_path / "err").read_text()
    assert "training on 2 devices" in log
    assert f"stopping on a signal after update {runs.read_update_count(tmp_path / 'run')};" in log
    assert "Warning" not in log
    assert len((tmp_path / "out").read_text().splitlines()) == 1


def test_suspended_spawned_rank_is_killed_after_the_timeout(start_training, tmp_path):
    process = start_training("--distributed-world-size 2 --heartbeat-timeout 10")
    wait_until(lambda: (tmp_path / "run" / "checkpoint_1_10.pt").exists() or process.poll() is not None)
    rank = next(child for child in psutil.Process(process.pid).children() if "spawn_main" in " ".join(child.cmdline()))
    rank.suspend()
    assert process.wait(120) == STALLED
    assert not rank.is_running()
    assert " stalled in " in (tmp_path / "err").read_text()


def test_signal_during_the_imports_is_not_fatal(start_training, tmp_path):
    process = start_training("")
    wait_until((tmp_path / "out").read_text)
    time.sleep(0.3)
    process.send_signal(signal.SIGUSR1)
    assert process.wait(120) == STOPPED
    assert runs.read_update_count(tmp_path / "run") == 1
    assert shlex.split((tmp_path / "out").read_text())[0].endswith("fairseq-train")


def test_user_error_is_one_line(start_training, tmp_path):
    assert start_training("--bf16 --fp16").wait(120) == USER_ERROR
    (line,) = (tmp_path / "err").read_text().splitlines()
    assert line.startswith("mmnmt: --bf16 conflicts with")
