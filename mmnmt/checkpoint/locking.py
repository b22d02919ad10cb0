"""The lock that gives one training process exclusive write access to a run directory."""

import errno
import fcntl
import logging
import os
import socket
import threading
import time
import uuid
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Self

from mmnmt.errors import UserError

logger = logging.getLogger(__name__)

LOCK_FILE, LEASE_FILE = ".lock", ".lease"
RENEWAL_INTERVAL_SECONDS = 5.0
LEASE_TIMEOUT_SECONDS = 30.0
FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)


class RunLock:
    """A context manager that holds an `flock` and a lease on `directory`, neither of which outlives a SIGKILL.

    The kernel releases the `flock` with its process, but some file systems have none (Lustre's `noflock`) or enforce it
    only within a node (`localflock`). There the lease decides: its holder rewrites it every `RENEWAL_INTERVAL_SECONDS`,
    and it has expired if a contender sees no change for `LEASE_TIMEOUT_SECONDS`. No clocks of two nodes are compared.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._lease_path = directory / LEASE_FILE
        self._owner = f"{socket.gethostname()} {uuid.uuid4().hex}"
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew_lease, name="run-lock", daemon=True)

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            try:
                self.directory.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(self.directory / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
                cleanup.callback(os.close, descriptor)
                self._acquire_lease(has_flock=self._try_flock(descriptor))
            except OSError as error:
                raise UserError(f"cannot write to {self.directory} ({error.strerror}); use another directory") from None
            self._cleanup = cleanup.pop_all()
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()
        with self._cleanup:
            if self._holds_lease():
                self._lease_path.unlink()

    def check_ownership(self) -> None:
        """Raise `UserError` if another process has taken the lease over, as it can while this one is suspended."""
        if (lease := self._read_lease()) and not lease.startswith(self._owner):
            raise self._build_conflict_error()

    def _try_flock(self, descriptor: int) -> bool:
        """Lock `descriptor`, and return False if the file system does not support that."""
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self._build_conflict_error() from None
        except OSError as error:
            if error.errno not in FLOCK_UNSUPPORTED:
                raise
            return False
        return True

    def _acquire_lease(self, has_flock: bool) -> None:
        lease = self._read_lease()
        # A live holder on this host would have held the flock.
        if lease and not (has_flock and lease.startswith(f"{socket.gethostname()} ")):
            logger.info("waiting up to %g s for the lease %s to expire", LEASE_TIMEOUT_SECONDS, self._lease_path)
            deadline = time.monotonic() + LEASE_TIMEOUT_SECONDS
            while time.monotonic() < deadline and (current_lease := self._read_lease()):
                if current_lease != lease:
                    raise self._build_conflict_error()
                time.sleep(RENEWAL_INTERVAL_SECONDS / 10)
        self._write_lease(0)
        if not has_flock:
            time.sleep(RENEWAL_INTERVAL_SECONDS / 5)  # of two simultaneous contenders, the later writer wins
        self.check_ownership()

    def _renew_lease(self) -> None:
        for renewal_count in count(1):
            if self._released.wait(RENEWAL_INTERVAL_SECONDS):
                return
            with suppress(OSError, UserError):  # a full disk or a lost lease is reported by the next save
                self.check_ownership()
                self._write_lease(renewal_count)

    def _holds_lease(self) -> bool:
        return self._read_lease().startswith(self._owner)

    def _read_lease(self) -> str:
        try:
            return self._lease_path.read_text(errors="replace")
        except FileNotFoundError:
            return ""

    def _write_lease(self, renewal_count: int) -> None:
        # In place and at a fixed length, so that a reader never sees an empty file and a renewal needs no free space.
        with os.fdopen(os.open(self._lease_path, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
            file.write(f"{self._owner} {renewal_count}".ljust(320) + "\n")

    def _build_conflict_error(self) -> UserError:
        return UserError(f"another run is writing to {self.directory}; stop it, or use another directory")
