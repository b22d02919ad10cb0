"""Read UTF-8 lines from plain or compressed files. Only a line feed ends a line, so aligned files stay aligned."""

import bz2
import codecs
import gzip
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

from mmnmt.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_LINE_BYTES = 2**20
OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open, ".zst": zstd.open}
READ_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)


def get_uncompressed_name(path: Path) -> str:
    """Return the file name without its compression suffix, if any."""
    return path.stem if path.suffix.lower() in OPENERS else path.name


def open_bytes(path: Path) -> IO[bytes]:
    """Open `path` for binary reading, decompressing it according to its suffix."""
    return OPENERS.get(path.suffix.lower(), open)(path, "rb")


def read_lines(path: Path | str) -> Iterator[str]:
    """Yield the lines of a plain or compressed file without line terminators. Raises `UserError` for invalid text."""
    return chain.from_iterable(_read_file_blocks(Path(path)))


def count_lines(path: Path) -> int:
    return sum(1 for _ in read_lines(path))


def stream_lines(file: IO[bytes], name: str) -> Iterator[str]:
    """Yield each line of an open file or pipe as soon as it is complete. `name` identifies `file` in error messages."""
    return chain.from_iterable(_read_blocks(file, name))


def _read_file_blocks(path: Path) -> Iterator[list[str]]:
    with open_bytes(path) as file:
        yield from _read_blocks(file, str(path))


def _read_blocks(file: IO[bytes], name: str) -> Iterator[list[str]]:
    read_block = getattr(file, "read1", file.read)  # on a pipe, a buffered read() blocks until it has all the bytes
    partial_line, line_count = b"", 0
    while True:
        try:
            block = read_block(MAX_LINE_BYTES)
        except READ_ERRORS as error:
            raise UserError(
                f"{name} is truncated or corrupt after line {line_count} ({error}); copy it again"
            ) from None
        data = partial_line + block
        if len(data) > MAX_LINE_BYTES and data.find(b"\n", 0, MAX_LINE_BYTES + 1) < 0:
            raise UserError(f"{name}, line {line_count + 1}: longer than the limit of 1 MiB; use one sentence per line")
        end = data.rfind(b"\n") + 1 if block else len(data)
        complete_lines, partial_line = data[:end], data[end:]
        if lines := _decode_lines(complete_lines, name, line_count):
            yield lines
            line_count += len(lines)
        if not block:
            return


def _decode_lines(data: bytes, name: str, preceding_line_count: int) -> list[str]:
    if preceding_line_count == 0:
        data = data.removeprefix(codecs.BOM_UTF8)
        if len(data) > 16 and data.count(0) > len(data) // 3:  # ASCII in UTF-16 is valid UTF-8, but half of it is NUL
            raise UserError(f"{name}, line 1: UTF-16 or binary data, not UTF-8; save it as UTF-8")
        if data.endswith(b"\r") and data.count(b"\r") > 1:
            raise UserError(f"{name} has CR line endings; save it with LF or CRLF line endings")
    try:
        text = data.decode("utf-8")
    except UnicodeDecodeError as error:
        line_number = preceding_line_count + data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}, line {line_number}: not valid UTF-8; convert it, for example with iconv") from None
    if not text:
        return []
    if "\r" in text:
        text = text.replace("\r\n", "\n").removesuffix("\r")
    return text.removesuffix("\n").split("\n")
