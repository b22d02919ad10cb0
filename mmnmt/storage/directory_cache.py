"""A size-limited LRU disk cache of directories that are expensive to build.

Processes share the cache without locks, which are unreliable on network file systems: an entry is added and removed
by a single rename, and a reader whose entry is evicted rebuilds it.
"""

import logging
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from mmnmt.errors import UserError

logger = logging.getLogger(__name__)

SIZE_LIMIT_VARIABLE, DEFAULT_GIGABYTES = "MMNMT_CACHE_GB", "2"
ENTRY_PATTERN, TEMPORARY_PATTERN = re.compile(r"[0-9a-f]{64}"), re.compile(r"[0-9a-f]{32}\.partial")
MAX_TEMPORARY_AGE_SECONDS = 3600  # an older temporary directory is assumed to belong to a killed process


class DirectoryCache:
    """The cache in `$XDG_CACHE_HOME/mmnmt/targets`, limited to `$MMNMT_CACHE_GB` gigabytes."""

    def __init__(self) -> None:
        self.root = user_cache_path("mmnmt") / "targets"
        gigabytes = os.environ.get(SIZE_LIMIT_VARIABLE, DEFAULT_GIGABYTES)
        try:
            self.max_bytes = float(gigabytes) * 1e9
        except ValueError:
            raise UserError(f"{SIZE_LIMIT_VARIABLE} must be a number of gigabytes, got {gigabytes!r}") from None
        self._is_writable = True

    def load_or_build[Result](self, key: str, build: Callable[[Path], None], load: Callable[[Path], Result]) -> Result:
        """Return `load(directory)` for the entry `key`. On a miss, `build(directory)` first fills an empty directory.

        `key` is the hexadecimal SHA-256 of all inputs of `build`. A corrupt entry is rebuilt. If the cache is not
        writable, a temporary directory is used.
        """
        entry = self.root / key
        if entry.is_dir():
            with suppress(OSError):
                os.utime(entry)
            try:
                result = load(entry)
                if entry.is_dir():  # otherwise it was evicted during `load`, which may have missed a file
                    return result
            except (RuntimeError, ValueError, OSError):
                self._remove_directory(entry)
        if self._is_writable:
            try:
                return self._add_entry(entry, build, load)
            except OSError as error:
                logger.warning("Cannot write the cache (%s); set XDG_CACHE_HOME to a directory with free space", error)
                self._is_writable = False
        with tempfile.TemporaryDirectory(prefix="mmnmt-") as directory:
            build(Path(directory))
            return load(Path(directory))

    def _add_entry[Result](self, entry: Path, build: Callable[[Path], None], load: Callable[[Path], Result]) -> Result:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        temporary_directory = self._generate_temporary_path()
        try:
            temporary_directory.mkdir()
            build(temporary_directory)
            result = load(temporary_directory)
            with suppress(OSError):  # another process added the entry first
                temporary_directory.rename(entry)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)
        self._evict_entries()
        return result

    def _evict_entries(self) -> None:
        """Keep the most recently used entries that fit in `max_bytes`, and remove stale temporary directories."""
        entries = []
        for path in self.root.iterdir():
            with suppress(OSError):  # another process is evicting concurrently
                last_used = path.stat().st_mtime
                if ENTRY_PATTERN.fullmatch(path.name):
                    entries.append((last_used, sum(file.stat().st_size for file in path.iterdir()), path))
                elif TEMPORARY_PATTERN.fullmatch(path.name) and last_used < time.time() - MAX_TEMPORARY_AGE_SECONDS:
                    self._remove_directory(path)
        total_bytes = 0
        for _, byte_count, path in sorted(entries, reverse=True):
            total_bytes += byte_count
            if total_bytes > self.max_bytes:
                self._remove_directory(path)

    def _remove_directory(self, path: Path) -> None:
        temporary_directory = self._generate_temporary_path()
        try:
            with suppress(OSError):
                shutil.rmtree(path.rename(temporary_directory))
        finally:  # completes the removal if a signal interrupted it
            shutil.rmtree(temporary_directory, ignore_errors=True)

    def _generate_temporary_path(self) -> Path:
        return self.root / f"{uuid.uuid4().hex}.partial"
