import hashlib
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mmnmt.storage.directory_cache import DirectoryCache


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "mmnmt" / "targets"


@pytest.fixture
def built_names():
    return []


@pytest.fixture
def load_entry(built_names):
    """Return a function that loads the 100-byte entry `name` and checks its content."""

    def load_entry(name, before_load=lambda directory: None):
        def write_content(directory):
            built_names.append(name)
            (directory / "content").write_text(name * 100)

        def read_content(directory):
            before_load(directory)
            return (directory / "content").read_text()

        key = hashlib.sha256(name.encode()).hexdigest()
        assert DirectoryCache().load_or_build(key, write_content, read_content) == name * 100

    return load_entry


def test_cache_evicts_least_recently_used_entries(load_entry, built_names, cache_directory, monkeypatch):
    monkeypatch.setenv("MMNMT_CACHE_GB", "250e-9")
    for name in "abacab":
        load_entry(name)
        for entry in cache_directory.iterdir():  # mtime resolution is too coarse to order consecutive loads
            os.utime(entry, (0, entry.stat().st_mtime - 10))
    assert built_names == ["a", "b", "c", "b"]
    assert len(list(cache_directory.iterdir())) == 2


def test_cache_with_zero_limit_keeps_nothing(load_entry, cache_directory, monkeypatch):
    monkeypatch.setenv("MMNMT_CACHE_GB", "0")
    load_entry("a")
    assert not list(cache_directory.iterdir())


def test_cache_removes_only_stale_temporary_directories(load_entry, cache_directory):
    stale, active, unrelated = (cache_directory / name for name in ("0" * 32 + ".partial", "1" * 32 + ".partial", "x"))
    for directory in (stale, active, unrelated):
        directory.mkdir(parents=True)
    for directory in (stale, unrelated):
        os.utime(directory, (0, 0))
    load_entry("a")
    assert (stale.exists(), active.exists(), unrelated.exists()) == (False, True, True)


def test_cache_rebuilds_entry_evicted_during_load(load_entry, built_names):
    load_entry("a")
    load_entry("a", before_load=lambda directory: directory.suffix or shutil.rmtree(directory))
    load_entry("a")
    assert built_names == ["a", "a"]


def test_cache_keeps_one_entry_after_concurrent_builds(load_entry, built_names, cache_directory):
    barrier = threading.Barrier(4, timeout=30)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: load_entry("a", before_load=lambda directory: barrier.wait()), range(4)))
    load_entry("a")
    assert len(built_names) == 4
    assert len(list(cache_directory.iterdir())) == 1


def test_unwritable_cache_falls_back_to_temporary_directory(load_entry, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file where the directory should be")
    load_entry("a")
    assert "XDG_CACHE_HOME" in caplog.text
