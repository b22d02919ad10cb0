"""SIGTERM and SIGHUP remove a command's temporary output. FIFOs block the commands while that output exists."""

import fcntl
import os
import signal
import struct
import subprocess
import sys
import termios
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from mmnmt.cli.main import dispatch_command
from tests.support.models import build_random_transformer, save_checkpoint

TIMEOUT_SECONDS = 60


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    directory = tmp_path_factory.mktemp("signals")
    checkpoint = save_checkpoint(directory / "checkpoint_last.pt", build_random_transformer())
    dispatch_command(["export", str(checkpoint), "--out", str(directory / "export")])
    return directory / "export"


@contextmanager
def start_command(*arguments, python_arguments=("-m", "mmnmt"), sighup_handler=signal.SIG_DFL, **options):
    with subprocess.Popen(
        [sys.executable, *python_arguments, *map(str, arguments)],
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, sighup_handler),
        **options,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_until(condition, process):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def find_partial_paths(directory):
    return list(directory.glob("*.partial"))


def start_blocked_evaluate(export, directory, **options):
    os.mkfifo(directory / "fifo")
    flags = "--out", directory / "out", "--spbleu-model", directory / "fifo"
    return start_command("evaluate", export, directory, *flags, **options)


def write_blocking_corpus(directory):
    directory.mkdir()
    os.mkfifo(directory / "train.de")
    (directory / "train.en").write_text("text\n")
    return directory


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_signal_removes_partial_evaluation(export, tmp_path, signal_number):
    with start_blocked_evaluate(export, tmp_path) as process:
        wait_until(lambda: find_partial_paths(tmp_path), process)
        process.send_signal(signal_number)
        assert process.communicate(timeout=TIMEOUT_SECONDS)[1] == b""
    assert process.returncode == 128 + signal_number
    assert list(tmp_path.iterdir()) == [tmp_path / "fifo"]


def test_repeated_signals_do_not_abort_cleanup(export, tmp_path):
    with start_blocked_evaluate(export, tmp_path) as process:
        wait_until(lambda: find_partial_paths(tmp_path), process)
        (partial_directory,) = find_partial_paths(tmp_path)
        paths = [partial_directory / str(index) for index in range(500)]
        for path in paths:
            path.mkdir()
        process.terminate()
        while process.poll() is None and partial_directory.exists():
            if not all(path.exists() for path in paths[::25]):  # cleanup has started
                process.terminate()
            time.sleep(0.001)
        process.wait(TIMEOUT_SECONDS)
    assert not find_partial_paths(tmp_path)


def test_ignored_sighup_stays_ignored(export, tmp_path):
    with start_blocked_evaluate(export, tmp_path, sighup_handler=signal.SIG_IGN) as process:
        wait_until(lambda: find_partial_paths(tmp_path), process)
        process.send_signal(signal.SIGHUP)
        process.terminate()
        assert process.wait(TIMEOUT_SECONDS) == 128 + signal.SIGTERM


@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGTERM])
def test_signal_to_process_group_removes_partial_dataset(tmp_path, signal_number):
    corpus = write_blocking_corpus(tmp_path / "corpus")
    with start_command("prepare", corpus, "--out", tmp_path / "data", "--workers", 2) as process:
        assert b"reading" in process.stderr.readline()
        assert find_partial_paths(tmp_path)
        os.killpg(process.pid, signal_number)
        process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == 128 + signal_number
    assert list(tmp_path.iterdir()) == [corpus]


@pytest.mark.parametrize(
    "inject_signal",
    [
        "os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGHUP))",
        "import concurrent.futures.process as p; "
        "p._ExecutorManagerThread.start = lambda _: signal.raise_signal(signal.SIGHUP)",
    ],
    ids=["in_fork_callback", "after_fork"],
)
def test_signal_during_worker_start_ends_prepare(tmp_path, inject_signal):
    corpus = write_blocking_corpus(tmp_path / "corpus")
    program = f"import os, signal; from mmnmt.cli.main import main; {inject_signal}; main()"
    with start_command("prepare", corpus, "--out", tmp_path / "data", python_arguments=("-c", program)) as process:
        assert process.wait(TIMEOUT_SECONDS) == 128 + signal.SIGHUP
    assert list(tmp_path.iterdir()) == [corpus]


def test_demo_forwards_sigterm_to_subcommand(tmp_path):
    corpus = write_blocking_corpus(tmp_path / "corpus")
    with start_command("demo", "--out", tmp_path) as process:
        wait_until(lambda: b"reading" in process.stderr.readline(), process)
        assert find_partial_paths(tmp_path)
        (subcommand,) = psutil.Process(process.pid).children()
        process.terminate()
        assert process.wait(TIMEOUT_SECONDS) == 128 + signal.SIGTERM
        assert not subcommand.is_running()
    assert list(tmp_path.iterdir()) == [corpus]


def test_sigterm_ends_translate_blocked_on_stdout(export, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, bytes(fcntl.fcntl(write_descriptor, fcntl.F_GETPIPE_SZ)))  # fills the pipe
    with start_command("translate", export, "--to", "de", stdin=subprocess.PIPE, stdout=write_descriptor) as process:
        os.write(process.stdin.fileno(), b"\n")
        wait_until(lambda: struct.unpack("i", fcntl.ioctl(process.stdin, termios.FIONREAD, bytes(4))) == (0,), process)
        time.sleep(0.5)  # an empty line needs no decoding, so the command is now flushing its output
        process.terminate()
        assert process.wait(TIMEOUT_SECONDS) == 128 + signal.SIGTERM
    os.close(read_descriptor)
    os.close(write_descriptor)
