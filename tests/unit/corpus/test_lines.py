import gzip
import io
import os
import random
import tracemalloc

import pytest

from mmnmt.corpus import lines as lines_module
from mmnmt.corpus.lines import MAX_LINE_BYTES, OPENERS, read_lines, stream_lines
from mmnmt.errors import UserError
from tests.support.sentences import generate_random_text


def decode_lines(data):
    return list(stream_lines(io.BytesIO(data), "input"))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"a\n\nb\n", ["a", "", "b"]),
        (b"a\r\n\r\nb\r\n", ["a", "", "b"]),
        (b"\xef\xbb\xbfa\n\nb", ["a", "", "b"]),
        (b"", []),
        (b"\xef\xbb\xbf", []),
        (b"\n", [""]),
        ("a\rb\u2028c\x85d\x0ce\x00f\ng\n".encode(), ["a\rb\u2028c\x85d\x0ce\x00f", "g"]),
    ],
)
def test_stream_lines_splits_only_at_line_feed(data, expected):
    assert decode_lines(data) == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"good\ncaf\xe9\n", "input, line 2: not valid UTF-8"),
        ("Good morning.\n".encode("utf-16"), "input, line 1: .*UTF-8"),
        ("Good morning.\nGood night.\n".encode("utf-16-le"), "input, line 1: UTF-16"),
        (b"one\rtwo\rthree\r", "CR line endings"),
    ],
)
def test_stream_lines_rejects_other_encodings(data, message):
    with pytest.raises(UserError, match=message):
        decode_lines(data)


@pytest.mark.parametrize("seed", range(20))
def test_stream_lines_is_independent_of_block_size(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(lines_module, "MAX_LINE_BYTES", rng.randrange(300, 500))
    lines = ["first line"] + [generate_random_text(rng).rstrip("\r") for _ in range(300)] + ["last"]
    text = rng.choice(["", "\ufeff"]) + rng.choice(["\n", "\r\n"]).join(lines) + rng.choice(["", "\n"])
    assert decode_lines(text.encode()) == lines


@pytest.mark.parametrize("suffix", OPENERS)
def test_read_lines_decompresses_and_rejects_truncation(tmp_path, suffix):
    path, lines = tmp_path / f"text{suffix}", [f"line {number}" for number in range(5000)]
    with OPENERS[suffix](path, "wb") as file:
        file.write("\n".join(lines).encode())
    assert list(read_lines(path)) == lines
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match=f"text{suffix} is truncated"):
        list(read_lines(path))


def test_stream_lines_enforces_exact_length_limit():
    assert len(decode_lines(b"a\n" + b"x" * MAX_LINE_BYTES + b"\nb\n")) == 3
    with pytest.raises(UserError, match="line 2: longer than the limit of 1 MiB"):
        decode_lines(b"a\n" + b"x" * (MAX_LINE_BYTES + 1) + b"\nb\n")


def test_read_lines_rejects_huge_line_with_bounded_memory(tmp_path):
    path = tmp_path / "huge.gz"
    path.write_bytes(gzip.compress(b"x" * 10**6) * 100)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="limit of 1 MiB"):
            list(read_lines(path))
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_stream_lines_yields_pipe_lines_without_blocking():
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(read_descriptor, False)  # so that waiting for more fails instead of hanging
    with os.fdopen(read_descriptor, "rb") as source, os.fdopen(write_descriptor, "wb", buffering=0) as sink:
        lines = stream_lines(source, "pipe")
        sink.write(b"one\ntw")
        assert next(lines) == "one"
        sink.write(b"o\n")
        assert next(lines) == "two"
