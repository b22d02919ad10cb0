"""Atomic writes: a file or directory is either complete or absent."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from mmnmt.errors import UserError


@contextmanager
def create_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary directory that is renamed to `path` if the block succeeds, and removed otherwise.

    Raises `UserError` if `path` exists and is not an empty directory.
    """
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} exists already; choose another --out, or remove it first")
    path = path.resolve()
    temporary_directory = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        temporary_directory.mkdir(parents=True)
        yield temporary_directory
        temporary_directory.rename(path)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


@contextmanager
def write_file_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that is synced to disk and replaces `path` if the block succeeds.

    The temporary name is fixed, so concurrent writers of one `path` are not supported.
    """
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
