import pytest


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    """The cache of converted models, empty at the start of each test."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "mmnmt" / "targets"
