import os
import resource
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from tests.support.sentences import generate_pairs, write_lines, write_pairs


def build_command(*argv):
    return [sys.executable, "-m", "mmnmt", *map(str, argv)]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_interrupted_prepare_leaves_no_output_or_process(tmp_path, signal_number):
    corpus = tmp_path / "corpus"
    write_pairs(corpus, "train", ("de", "en"), generate_pairs("de", "en", 300))
    os.mkfifo(corpus / "slow.de")  # a worker blocks on opening it
    write_lines(corpus / "slow.en", ["text"])
    argv = build_command("prepare", corpus, "--out", corpus.parent / "out", "--workers", 2)
    reset_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores Ctrl-C
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, preexec_fn=reset_sigint) as process:
        assert "reading" in process.stderr.readline()
        time.sleep(0.1)
        assert len(psutil.Process(process.pid).children()) == 2
        process.send_signal(signal_number)
        assert "Traceback" not in process.communicate(timeout=20)[1]  # ends only when the workers have closed it too
    assert process.returncode and not (corpus.parent / "out").exists()
    assert signal_number == signal.SIGKILL or list(corpus.parent.iterdir()) == [corpus]


def test_prepare_handles_400_directions_with_64_file_descriptors(tmp_path):
    for index in range(200):
        write_pairs(tmp_path / "corpus", "train", (f"l{index}", "en"), generate_pairs("de", "en", 5, index))
    result = subprocess.run(
        build_command("prepare", tmp_path / "corpus", "--out", tmp_path / "out", "--vocab-size", 800, "--workers", 2),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)),
        capture_output=True,
        text=True,
    )
    assert "train: 1,000 pairs in 400 directions" in result.stdout, result.stderr
