"""`mmnmt translate` as a subprocess. The `expected` fixture fills the conversion cache, so it imports no torch."""

import signal
import subprocess
import sys
from functools import partial
from subprocess import PIPE

import pytest

from mmnmt import Translator
from tests.support.models import generate_sentences

LINES = [*generate_sentences("en", 3), "", "a\rb\u2028c"]


@pytest.fixture
def expected(random_export):
    return [line.encode() + b"\n" for line in Translator(random_export).translate(LINES, "de")]


def start_translate(model, *options, python_flags=()):
    command = [sys.executable, *python_flags, "-m", "mmnmt", "translate", model, "--to", "de", *options]
    reset_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # background jobs inherit SIG_IGN
    return subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, bufsize=0, preexec_fn=reset_sigint)


def read_error_lines(process):
    return [line for line in process.stderr.read().decode().splitlines() if "are truncated" not in line]


def test_translate_with_cached_model_preserves_lines_and_does_not_import_torch(random_export, expected, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    process = start_translate(random_export, python_flags=["-X", "importtime"])
    output, log = process.communicate("\r\n".join(LINES).encode("utf-8-sig"), timeout=60)
    assert (process.returncode, output) == (0, b"".join(expected))
    imported = {line.rpartition("|")[2].strip() for line in log.decode().splitlines()}
    assert imported & {"ctranslate2", "torch", "fairseq"} == {"ctranslate2"}


def test_translate_streams_lines_and_exits_silently_on_sigint(random_export, expected):
    with start_translate(random_export) as process:
        for line, expected_line in zip(LINES, expected, strict=True):
            process.stdin.write(line.encode() + b"\n")
            assert process.stdout.readline() == expected_line
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), read_error_lines(process)) == (-signal.SIGINT, [])


def test_translate_exits_silently_on_broken_pipe(random_export, expected):
    with start_translate(random_export) as process:
        process.stdout.close()
        process.stdin.write(b"the\n")
        assert (process.wait(60), read_error_lines(process)) == (141, [])


def test_translate_reports_unknown_language_before_reading_input(random_export):
    with start_translate(random_export, "--pivot", "xx") as process:
        assert process.wait(60) == 1
        assert read_error_lines(process) == ["mmnmt: unknown language 'xx'; choose from: de, en, fr, ru"]
