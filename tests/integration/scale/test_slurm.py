"""Jobs on a real SLURM cluster."""

import re
import sys
from unittest import mock

import psutil
import pytest

from mmnmt.cli.main import dispatch_command
from mmnmt.launch.signals import STALLED
from tests.support import runs
from tests.support.cluster import find_missing_programs, run_cluster, wait_until

pytestmark = pytest.mark.skipif(bool(find_missing_programs()), reason=f"missing: {', '.join(find_missing_programs())}")

UPDATE_COUNT = 250
# The node names are not host names in this cluster.
SITE_FILE = "partition: tests\nenvironment:\n  MASTER_ADDR: 127.0.0.1\nsetup: [unset OMP_NUM_THREADS]\n"
# Rank 0 suspends itself, and hangs despite SIGTERM once resumed. Rank 1 exits as it would at the stall timeout.
STALLING_PROGRAM = f"""#!/bin/bash
cd "$(dirname "$0")"
if ((SLURM_PROCID == 0)); then
  echo "$$ $OMP_NUM_THREADS" >>suspended_ranks
  trap '' TERM
  kill -STOP $$
  exec sleep 300
fi
until grep -qs "^State:.T" "/proc/$(tail -n1 suspended_ranks | cut -d' ' -f1)/status"; do sleep 0.1; done
exit {STALLED}
"""


@pytest.fixture(scope="module")
def cluster():
    with run_cluster() as cluster:
        yield cluster


def build_submit_arguments(data_directory, run_directory, recipe_text, flags):
    recipe, site = run_directory.with_name("recipe.yaml"), run_directory.with_name("site.yaml")
    recipe.write_text(recipe_text)
    site.write_text(SITE_FILE)
    paths = map(str, [recipe, "--data", data_directory, "--out", run_directory, "--site", site])
    return ["submit", *paths, *f"--nodes 2 --gpus-per-node 0 {runs.DEFAULT_FLAGS} {flags}".split()]


def read_log(run_directory):
    return "".join(path.read_text() for path in run_directory.glob("slurm-*.log"))


def has_ended(cluster, job_id):
    return cluster.get_job_state(job_id) in ("COMPLETED", "FAILED")


def test_signaled_job_saves_requeues_and_resumes(cluster, toy_data, tmp_path):
    run_directory = tmp_path / 'the "run" #1, 100% $HOME'
    recipe = f"max-update: {UPDATE_COUNT}\ndisable-validation: true\nlog-interval: 1\n"
    flags = "--dropout 0.1 --tokens-per-update 128"
    arguments = build_submit_arguments(toy_data, run_directory, recipe, f"{flags} --cpus-per-task 1 --time 10")
    job_id = cluster.run_command(sys.executable, "-m", "mmnmt", *arguments)

    wait_until(lambda: "num_updates=" in read_log(run_directory) or has_ended(cluster, job_id), 240)
    assert not has_ended(cluster, job_id), read_log(run_directory)
    cluster.run_command("scancel", "--signal=USR1", job_id)
    wait_until(lambda: has_ended(cluster, job_id), 240)
    log = read_log(run_directory)
    assert cluster.get_job_state(job_id) == "COMPLETED", log
    assert {"Restarts=1", "TimeLimit=00:10:00"} <= set(cluster.run_command("scontrol", "show", "job", job_id).split())

    assert log.count("training on 2 devices") == 2
    assert re.findall(r"num_updates=(\d+)", log) == [str(update) for update in range(1, UPDATE_COUNT + 1)]
    runs.RankProcesses(2, runs.build_arguments(toy_data, tmp_path / "reference", UPDATE_COUNT, flags)).assert_success()
    assert runs.compute_max_weight_difference(run_directory, tmp_path / "reference") == 0


def test_stalled_job_kills_suspended_rank_and_requeues_twice(cluster, toy_data, tmp_path, capsys):
    program, run_directory = tmp_path / "stall.sh", tmp_path / "run"
    program.write_text(STALLING_PROGRAM)
    program.chmod(0o755)
    with (
        mock.patch.dict("os.environ", cluster.environment, clear=True),
        mock.patch("mmnmt.launch.slurm.build_training_command", return_value=[str(program)]),
    ):
        dispatch_command(build_submit_arguments(toy_data, run_directory, "max-update: 1", "--exclusive"))
    job_id = capsys.readouterr().out.strip()

    wait_until(lambda: has_ended(cluster, job_id), 180)
    log = read_log(run_directory)
    assert cluster.get_job_state(job_id) == "FAILED", log
    assert log.count("requeueing after") == 2 and "3 consecutive attempts saved no checkpoint" in log
    ranks = [line.split() for line in (tmp_path / "suspended_ranks").read_text().splitlines()]
    assert [thread_count for _, thread_count in ranks] == ["2"] * 3  # --exclusive gives a task both CPUs of its node
    assert not any(psutil.pid_exists(int(pid)) for pid, _ in ranks)
