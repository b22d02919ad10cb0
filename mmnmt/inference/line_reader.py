"""Reads lines in batches: large ones from a file, and whatever is available from a pipe or a terminal."""

import os
import select
from collections.abc import Iterator
from typing import IO, cast

from mmnmt.corpus.lines import stream_lines

MAX_BATCH_LINES = 4096
READ_TIMEOUT_SECONDS = 0.002  # enough for a busy writer to refill the pipe


class _PartialReader:
    """A binary file whose `read` blocks only until some bytes are available. It counts the newlines returned."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.line_count = 0
        self.is_at_eof = False  # a terminal reports EOF only once

    def read(self, size: int) -> bytes:
        data = bytearray()
        while not self.is_at_eof and len(data) < size and (not data or self._is_readable()):
            block = os.read(self.descriptor, size - len(data))
            self.is_at_eof = not block
            data += block
        self.line_count += data.count(b"\n")
        return bytes(data)

    def _is_readable(self) -> bool:
        return bool(select.select([self.descriptor], [], [], READ_TIMEOUT_SECONDS)[0])


def read_line_batches(descriptor: int, name: str) -> Iterator[list[str]]:
    """Yield batches of at most `MAX_BATCH_LINES` lines from the file `descriptor`, called `name` in error messages.

    A batch is yielded before blocking on further input, so an interactive caller gets each response at once.
    """
    reader = _PartialReader(descriptor)
    batch = []
    for line_number, line in enumerate(stream_lines(cast(IO[bytes], reader), name), start=1):
        batch.append(line)
        if line_number >= reader.line_count or len(batch) == MAX_BATCH_LINES:
            yield batch
            batch = []
