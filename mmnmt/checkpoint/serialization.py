"""The one reader and the one writer of checkpoint files and of `history.jsonl`.

A checkpoint is a zip archive with a CRC-32 for each tensor, which `torch.load` does not check. torch is imported only
when a checkpoint is read or written, so that an export opens without it.
"""

import json
import logging
import os
import pickle
import shutil
import time
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import msgspec

from mmnmt.checkpoint.records import CHECKPOINT_FORMAT, Checkpoint, TaskState, ValidationRecord
from mmnmt.errors import UserError
from mmnmt.storage.atomic import write_file_atomically
from mmnmt.storage.manifest import check_format_version

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

HISTORY_FILE = "history.jsonl"
RETRY_DELAYS_SECONDS = (2, 10, 60)  # a shared file system is often full only briefly
COPY_BUFFER_BYTES = 2**24

type FileSignature = tuple[str, int, int, int, int]
type RecordChecksums = Counter[tuple[int, int]]  # (CRC-32, size in bytes) -> number of such records in the archive


class CorruptCheckpointError(UserError):
    """The file is truncated, fails a checksum, or is no checkpoint at all."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} is corrupt or not a checkpoint ({cause}); use another one, or copy it again")


def get_file_signature(path: Path) -> FileSignature:
    """Return a value that changes whenever the file does: no ordinary write or copy preserves `st_ctime`."""
    status = path.stat()
    return str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def read_checkpoint(path: Path) -> Checkpoint:
    """Load the checkpoint `path` without unpickling objects, and verify the checksum of everything but its tensors.

    The tensors are memory-mapped, so the ranks of a node share one copy, and only those that are used are read.
    """
    import torch

    _verify_records(path, lambda name: name.endswith("/data.pkl"))
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise UserError(f"{path} holds objects that are unsafe to load; use one trained with --task mmnmt") from None
    except (RuntimeError, EOFError, ValueError):
        raise CorruptCheckpointError(path, "torch.load failed") from None
    check_task_state(path, checkpoint.get("task_state") if isinstance(checkpoint, dict) else None)
    return checkpoint


def check_task_state(source: Path | str, state: TaskState | None) -> None:
    """Raise `UserError`, naming `source`, unless `state` is the `task_state` of a supported checkpoint format."""
    if not isinstance(state, dict) or "format" not in state:
        raise UserError(f"{source} was not trained with --task mmnmt; use a checkpoint that was")
    check_format_version(Path(source), state["format"], CHECKPOINT_FORMAT)


def verify_checkpoint(path: Path) -> None:
    """Read all of `path`, and raise `CorruptCheckpointError` if a record fails its checksum."""
    _verify_records(path, lambda _: True)


def is_valid_checkpoint(path: Path) -> bool:
    """Return whether `path` exists and passes `verify_checkpoint`."""
    if not path.exists():
        return False
    try:
        verify_checkpoint(path)
    except CorruptCheckpointError:
        return False
    return True


def read_record_checksums(path: Path) -> RecordChecksums:
    """Return the checksums in the archive directory of `path`, for `verify_tensors`."""
    with zipfile.ZipFile(path) as archive:
        return Counter((record.CRC, record.file_size) for record in archive.infolist())


def verify_tensors(path: Path, tensors: Iterable["Tensor"], expected: RecordChecksums) -> None:
    """Raise `CorruptCheckpointError` unless the storage of each of `tensors` matches one of the `expected` records.

    Unlike `verify_checkpoint`, this reads no optimizer state, and works after training has replaced `path`.
    """
    import torch

    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
    buffers = (torch.empty(0, dtype=torch.uint8).set_(storage).numpy().data for storage in storages.values())
    if not Counter((zlib.crc32(buffer), len(buffer)) for buffer in buffers) <= expected:
        raise CorruptCheckpointError(path, "a weight fails its CRC check")


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Save `checkpoint` atomically. Raises `UserError` if the write still fails after `RETRY_DELAYS_SECONDS`."""
    import torch

    _write_with_retries(path, lambda file: torch.save(checkpoint, file))


def copy_checkpoint(source: Path, destination: Path) -> None:
    """Copy a file like `write_checkpoint` writes one. Not a hard link, which `cp` over either name would overwrite."""

    def copy_content(file: BinaryIO) -> None:
        with source.open("rb") as source_file:
            shutil.copyfileobj(source_file, file, COPY_BUFFER_BYTES)

    _write_with_retries(destination, copy_content)


def read_history(directory: Path) -> list[ValidationRecord]:
    """Return the validation records of a run directory or an export, by increasing update. Skips corrupt lines."""
    path = directory / HISTORY_FILE
    history: list[ValidationRecord] = []
    lines = path.read_bytes().split(b"\n")[:-1] if path.is_file() else []  # training may be writing the last one
    for line_number, line in enumerate(lines, 1):
        try:
            # Release 0.1.0 appended to a half-written line. `json` accepts NaN scores, which msgspec's parser does not.
            record = msgspec.convert(json.loads(line[max(line.rfind(b'{"update"'), 0) :]), ValidationRecord)
        except (ValueError, msgspec.ValidationError) as error:
            logger.warning("skipping line %d of %s, which is corrupt (%s)", line_number, path, error)
            continue
        while history and history[-1]["update"] >= record["update"]:  # the run resumed from an earlier checkpoint
            history.pop()
        history.append(record)
    return history


def write_history(directory: Path, history: Iterable[ValidationRecord]) -> None:
    """Replace the validation records of `directory` atomically."""
    content = "".join(json.dumps(record) + "\n" for record in history).encode()
    _write_with_retries(directory / HISTORY_FILE, lambda file: file.write(content))


def append_history(directory: Path, record: ValidationRecord) -> None:
    """Append `record` to the history of `directory`, replacing a last line that a kill left half-written."""
    with (directory / HISTORY_FILE).open("a+b") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)
        file.write(json.dumps(record).encode() + b"\n")


def _verify_records(path: Path, is_selected: Callable[[str], bool]) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            for name in filter(is_selected, archive.namelist()):
                with archive.open(name) as record:
                    while record.read(COPY_BUFFER_BYTES):  # the CRC is checked at the end of the record
                        pass
    except (PermissionError, FileNotFoundError) as error:
        raise UserError(f"cannot read {path} ({error.strerror})") from error
    except Exception as error:  # a corrupt header can raise nearly any exception
        raise CorruptCheckpointError(path, str(error)) from None


def _write_with_retries(path: Path, write_content: Callable[[BinaryIO], object]) -> None:
    for delay in (*RETRY_DELAYS_SECONDS, None):
        try:
            with write_file_atomically(path) as file:
                write_content(file)
            return
        except (OSError, RuntimeError) as error:  # torch.save turns a failed write into a RuntimeError
            cause = error if isinstance(error, OSError) else error.__context__
            if not isinstance(cause, OSError):
                raise
            if delay is None:
                raise UserError(
                    f"cannot write {path} ({cause.strerror}); earlier checkpoints are intact, so free space and resume"
                ) from error
            logger.warning("cannot write %s (%s); retrying in %g s", path, cause.strerror, delay)
            time.sleep(delay)
