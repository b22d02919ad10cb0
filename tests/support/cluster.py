"""A real two-node SLURM cluster on the loopback interface."""

import getpass
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from mmnmt.launch.rank_assignment import find_free_port

SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin"
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "scontrol", "scancel", "squeue", "sinfo")
NODES = ("first", "second")


def find_missing_programs():
    return [name for name in PROGRAMS if shutil.which(name, path=SEARCH_PATH) is None]


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.05)


def format_slurm_config(directory):
    settings = {
        "ClusterName": "tests",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmctldPort": find_free_port(),
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "SlurmUser": getpass.getuser(),
        "SlurmdUser": getpass.getuser(),
        # A requeued job waits until its old credentials have expired, which takes 120 s by default.
        "AuthInfo": f"socket={directory}/munge.socket,cred_expire=5",
        "StateSaveLocation": directory,
        "SlurmctldPidFile": directory / "controller.pid",
        "SlurmdSpoolDir": directory / "%n",
        "SlurmdPidFile": directory / "%n.pid",
        "ProctrackType": "proctrack/linuxproc",  # containers rarely allow cgroups
        "TaskPlugin": "task/none",
        "KillWait": 2,  # seconds from SIGTERM to SIGKILL
        "MpiDefault": "none",
        "MailProg": shutil.which("true"),
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
    }
    lines = [f"{name}={value}" for name, value in settings.items()]
    lines += [
        f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={find_free_port()} CPUs=2" for node in NODES
    ]
    return "\n".join([*lines, "PartitionName=tests Nodes=ALL Default=YES State=UP\n"])


class Cluster:
    def __init__(self, directory):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "SBATCH_"))}
        self.environment = inherited | {"SLURM_CONF": str(directory / "slurm.conf"), "PATH": SEARCH_PATH}

    def run_command(self, *command):
        result = subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=60)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def get_job_state(self, job_id):
        return self.run_command("squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T")


@contextmanager
def run_cluster():
    with ExitStack() as cleanup:
        # munge requires a world-executable directory for its socket, which pytest's tmp_path is not.
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp")))
        directory.chmod(0o755)
        (directory / "slurm.conf").write_text(format_slurm_config(directory))
        (directory / "munge.key").write_bytes(os.urandom(128))
        (directory / "munge.key").chmod(0o600)
        cluster = Cluster(directory)

        def start_daemon(*command):
            daemon = cleanup.enter_context(subprocess.Popen(command, env=cluster.environment))
            cleanup.callback(daemon.terminate)

        files = [f"--{file_type}-file={directory}/munge.{file_type}" for file_type in ("key", "pid", "seed")]
        start_daemon("munged", "--foreground", f"--socket={directory}/munge.socket", *files)
        wait_until((directory / "munge.socket").exists, 20)
        start_daemon("slurmctld", "-D", "-c")
        for node in NODES:
            (directory / node).mkdir()
            start_daemon("slurmd", "-D", "-N", node)
        wait_until(
            lambda: cluster.run_command("sinfo", "--noheader", "--Node", "--format=%t").split() == ["idle", "idle"], 60
        )
        try:
            yield cluster
        finally:
            cluster.run_command("scancel", "--partition=tests")
            wait_until(lambda: not cluster.run_command("squeue", "--noheader"), 60)
