"""`mmnmt submit` and its job script, with mocks of SLURM's commands. `scale/test_slurm.py` uses a real cluster."""

import json
import os
import shlex
import signal
import subprocess

import pytest
from fairseq.options import get_training_parser, parse_args_and_arch

from mmnmt.cli.main import dispatch_command
from mmnmt.cli.submit import SBATCH_OPTIONS
from mmnmt.errors import UserError
from mmnmt.launch.signals import STALLED, STOPPED, USER_ERROR
from tests.support import runs, toy
from tests.support.cluster import wait_until

SHELL_METACHARACTERS = 'it\'s "$(touch injected)" `touch injected`; 100% #1'
SAVE_CHECKPOINT = 'echo $RANDOM >>"$RUN/checkpoint_last.pt"; '


class MockCluster:
    """Submits to a mock sbatch, and runs the resulting job script with mocks of the other SLURM commands."""

    def __init__(self, directory, data_directory):
        self.directory, self.data_directory = directory, data_directory
        self.run_directory = directory / SHELL_METACHARACTERS
        self.path = f"{directory}/bin:{os.environ['PATH']}"
        (directory / "bin").mkdir()
        self.mock_command("sbatch", "echo '7;cluster'")
        self.mock_command("squeue", "echo RUNNING")
        self.mock_command("scontrol", 'echo "$@" >>requeues')

    def mock_command(self, name, body):
        (self.directory / "bin" / name).write_text(f"#!/bin/bash\n{body}\n")
        (self.directory / "bin" / name).chmod(0o755)

    def submit_job(self, *flags, site=None):
        """Run `mmnmt submit`, with `site` as the text of a site file."""
        if site is not None:
            (self.directory / "site.yaml").write_text(site)
            flags = *flags, "--site", str(self.directory / "site.yaml")
        paths = "--data", str(self.data_directory), "--out", str(self.run_directory)
        dispatch_command(["submit", "tiny", *paths, *runs.TINY_MODEL_FLAGS.split(), *flags])

    def read_sbatch_options(self):
        lines = (self.run_directory / "job.sbatch").read_text().splitlines()
        return {line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH")}

    def start_script(self, **variables):
        environment = {"PATH": self.path, "SLURM_JOB_ID": "7", "RUN": str(self.run_directory), **variables}
        return subprocess.Popen(["bash", self.run_directory / "job.sbatch"], cwd=self.directory, env=environment)

    def run_attempt(self, srun_body, **variables):
        """Run the job script with `srun_body` as srun, and return whether it requeued the job."""
        self.mock_command("srun", srun_body)
        (self.directory / "requeues").unlink(missing_ok=True)
        self.start_script(**variables).wait(10)
        return (self.directory / "requeues").exists()

    def read_lines(self, name):
        return (self.directory / name).read_text().splitlines()


@pytest.fixture
def cluster(tmp_path, toy_data, monkeypatch):
    cluster = MockCluster(tmp_path, toy_data)
    monkeypatch.setenv("PATH", cluster.path)
    return cluster


def test_submit_prints_only_job_id(cluster, toy_data):
    result = toy.run_command("mmnmt", "submit", "tiny", "--data", toy_data, "--out", cluster.run_directory)
    assert (result.stdout, len(result.stderr.splitlines())) == ("7\n", 1), result.stderr


def test_dry_run_prints_script_without_writing(cluster, capsys):
    cluster.submit_job("--nodes", "8", "--gpus-per-node", "4", "--site", "example", "--dry-run", "--lr", "2")
    lines = capsys.readouterr().out.splitlines()
    expected = ["nodes=8", "ntasks-per-node=4", "gpus-per-node=4", "partition=gpu", "time=24:00:00", "signal=USR1@600"]
    assert {f"#SBATCH --{option}" for option in expected} | {"    --lr 2 \\"} <= set(lines)
    assert not cluster.run_directory.exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--leraning-rate 1", "unrecognized arguments: --leraning-rate 1; see `fairseq-train --help`"),
        ("--warmup-update 1", "did you mean --warmup-updates"),
        ("--max-update many", "--max-update: invalid int value"),
        ("--optimizer adma", "--optimizer: invalid choice"),
        ("--bf16 --fp16", "--fp16 conflicts"),
        ("--batch-size 8", "--batch-size"),
        ("--heads 3", "heads"),
        ("--directions de-sw", "sw"),
        ("--tokens-per-update many", "many"),
        ("--valid-subset dev", "dev"),
        ("--finetune-from-model missing.pt", "missing.pt"),
        ("--nodes 2 --gpus-per-node 4 --distributed-world-size 4", "--distributed-world-size"),
        ("--array 1-3", "share one run directory"),
        ("--mem 1G --mem-per-gpu 1G", "mem and mem-per-gpu are mutually exclusive"),
        ("--reset-optimizer", "discard the run's progress"),
    ],
)
def test_submit_rejects_invalid_flags_before_queueing(cluster, flags, message):
    with pytest.raises(UserError, match=message) as error:
        cluster.submit_job(*shlex.split(flags))
    assert "\n" not in str(error.value) and not cluster.run_directory.exists()


@pytest.mark.parametrize(
    ("site", "message"),
    [
        ('account: "a\\ntouch injected"', "line break"),
        ("account; touch injected: a", "long name of an sbatch option"),
        ("environment: {'A; touch injected': b}", "VARIABLE: value"),
        ("modules: {a: b}", "modules must be a list"),
        ("array: 1-3", "share one run directory"),
        ("arr: 1-3", "share one run directory"),
        ("setup: [echo 'unterminated]", "is not valid bash"),
        ("setup: {a: b}", "setup must be a list"),
        ("prepend-path: {PATH: '/a:'}", "empty directory name"),
        ("prepend-path: [/a]", "VARIABLE: value"),
        ("nodes: 3", "derived from --nodes"),
    ],
)
def test_submit_rejects_invalid_site_file(cluster, site, message):
    with pytest.raises(UserError, match=message):
        cluster.submit_job(site=site)


def test_submit_rejects_array_from_environment(cluster, monkeypatch):
    monkeypatch.setenv("SBATCH_ARRAY_INX", "1-3")
    with pytest.raises(UserError, match="share one run directory"):
        cluster.submit_job()


def test_sbatch_flags_override_site_file(cluster):
    flags = "--partition gpu --time=4:00:00 --mem 9G --cpus-per-gpu 6 --qos false --dependency afterok:6"
    site = "partition: cpu\naccount: a\nqos: low\nmem-per-gpu: 1G\ncpus-per-task: 2"
    cluster.submit_job(*flags.split(), "--finetune-from-model", "written_by_job_6.pt", site=site)
    options = cluster.read_sbatch_options()
    assert {"partition=gpu", "time=4:00:00", "mem=9G", "cpus-per-gpu=6", "account=a", "dependency=afterok:6"} <= options
    assert not {"partition=cpu", "qos=low", "qos=false", "mem-per-gpu=1G", "cpus-per-task=2"} & options
    cluster.run_attempt('printf "%s\\n" "$@" >arguments')
    assert "--partition" not in cluster.read_lines("arguments")


def test_sbatch_flags_do_not_shadow_fairseq_flags():
    parser = get_training_parser()
    parse_args_and_arch(parser, runs.build_arguments("data", "run", 1))
    assert not {f"--{name}" for name in SBATCH_OPTIONS} & parser._option_string_actions.keys()


def test_job_script_quotes_user_values(cluster):
    value = json.dumps(SHELL_METACHARACTERS)
    site = f"comment: {value}\nmodules: [{value}]\nenvironment: {{NOTE: {value}}}"
    cluster.submit_job("--log-file", SHELL_METACHARACTERS, site=site)
    cluster.mock_command("module", 'printf "%s\\n" "$@" >modules')
    cluster.run_attempt('printf "%s\\n" "$NOTE" "$@" >arguments')
    arguments = cluster.read_lines("arguments")
    assert arguments[0] == arguments[arguments.index("--log-file") + 1] == SHELL_METACHARACTERS
    assert cluster.read_lines("modules") == ["load", SHELL_METACHARACTERS]
    assert not (cluster.directory / "injected").exists()


@pytest.mark.parametrize(
    "setup", ["[source ./profile, export NOTE=$NOTE-2]", "|\n  . ./profile\n  export NOTE=$NOTE-2"]
)
def test_setup_commands_run_in_job_shell_before_modules(cluster, setup):
    (cluster.directory / "profile").write_text("set -eu; NOTE=1; module() { export MODULE=$2; }")
    cluster.submit_job(site=f"modules: [cuda]\nsetup: {setup}")
    assert cluster.run_attempt(f'echo "$NOTE $MODULE" >variables; exit {STOPPED}')
    assert cluster.read_lines("variables") == ["1-2 cuda"]


def test_failed_setup_command_ends_job(cluster, capfd):
    cluster.submit_job(site="setup: [source ./missing]")
    assert not cluster.run_attempt("touch started; exit 1")
    assert not (cluster.directory / "started").exists()
    assert "set-up failed: source ./missing" in capfd.readouterr().err


@pytest.mark.parametrize(("variables", "suffix"), [({}, ""), ({"LD_LIBRARY_PATH": "/in herited"}, ":/in herited")])
def test_prepend_path_keeps_inherited_value(cluster, variables, suffix):
    cluster.submit_job(site=f"prepend-path: {{LD_LIBRARY_PATH: {json.dumps(SHELL_METACHARACTERS)}}}")
    cluster.run_attempt('echo "$LD_LIBRARY_PATH" >variables', **variables)
    assert cluster.read_lines("variables") == [SHELL_METACHARACTERS + suffix]


@pytest.mark.parametrize(
    ("flags", "variables", "srun_options", "thread_count"),
    [
        ("--cpus-per-task 3 --exclusive", {"SLURM_CPUS_PER_TASK": "3"}, ["--cpus-per-task=3"], "3"),
        ("--cpus-per-gpu 8", {"SLURM_CPUS_PER_GPU": "8"}, [], "8"),
        ("--exclusive", {}, [], "8"),
    ],
)
def test_tasks_get_allocated_cpus(cluster, flags, variables, srun_options, thread_count):
    cluster.submit_job("--gpus-per-node", "4", *flags.split())
    assert [f"--{option}" for option in cluster.read_sbatch_options() if "cpus-per-task" in option] == srun_options
    allocation = {"SLURM_CPUS_ON_NODE": "32", "SLURM_NTASKS_PER_NODE": "4"}
    cluster.run_attempt('printf "%s\\n" "$OMP_NUM_THREADS" "$@" >arguments', **allocation, **variables)
    actual_thread_count, *arguments = cluster.read_lines("arguments")
    assert [argument for argument in arguments if argument.startswith("--cpus-per-task")] == srun_options
    assert actual_thread_count == thread_count


@pytest.mark.parametrize("status", [0, USER_ERROR])
def test_job_is_not_requeued_after_completion_or_user_error(cluster, status):
    cluster.submit_job()
    assert not cluster.run_attempt(f"{SAVE_CHECKPOINT} exit {status}")


def test_job_is_requeued_while_it_saves_checkpoints(cluster):
    cluster.submit_job()
    assert all(
        cluster.run_attempt(f"{SAVE_CHECKPOINT} exit {status}") for status in (STOPPED, STALLED, STALLED, 137, 1)
    )


def test_job_ends_after_three_attempts_without_checkpoint(cluster):
    cluster.submit_job()
    attempts = ["exit 1", "exit 1", f"{SAVE_CHECKPOINT} exit 1", "exit 1", f"exit {STOPPED}", "exit 1"]
    assert [cluster.run_attempt(attempt) for attempt in attempts] == [True] * 5 + [False]


def test_stalled_job_is_requeued_twice_without_progress(cluster, capfd):
    cluster.submit_job()
    assert [cluster.run_attempt(f"exit {STALLED}") for _ in range(3)] == [True, True, False]
    assert capfd.readouterr().err.count("a rank reached the stall timeout") == 3


def test_canceled_job_is_not_requeued(cluster):
    cluster.submit_job()
    cluster.mock_command("squeue", "echo COMPLETING")
    assert not cluster.run_attempt(f"{SAVE_CHECKPOINT} exit {STOPPED}")


@pytest.mark.parametrize("signum", [signal.SIGUSR1, signal.SIGTERM])
def test_job_script_forwards_signal_and_waits_for_checkpoint(cluster, signum):
    cluster.submit_job()
    handler = f"sleep 0.2; {SAVE_CHECKPOINT} exit {STOPPED}"
    cluster.mock_command("srun", f"trap '{handler}' USR1; touch started; for _ in {{1..200}}; do sleep 0.05; done")
    script = cluster.start_script()
    wait_until((cluster.directory / "started").exists, 10)
    script.send_signal(signum)
    assert script.wait(5) == 0
    assert (cluster.run_directory / "checkpoint_last.pt").exists()
    assert cluster.read_lines("requeues") == ["requeue 7"]
