import errno
import fcntl
import os
import socket

import pytest

from mmnmt.checkpoint import locking
from mmnmt.checkpoint.locking import LEASE_FILE, RunLock
from mmnmt.errors import UserError


@pytest.fixture(params=["flock", "noflock"], autouse=True)
def file_system(request, monkeypatch):
    def fail_flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(locking, "RENEWAL_INTERVAL_SECONDS", 0.02)
    if request.param == "noflock":
        monkeypatch.setattr(fcntl, "flock", fail_flock)


def test_lock_excludes_a_second_holder_until_it_is_released(tmp_path):
    with RunLock(tmp_path) as lock:
        with pytest.raises(UserError, match="another run is writing"), RunLock(tmp_path):
            pass
        lock.check_ownership()
    assert not (tmp_path / LEASE_FILE).exists()
    with RunLock(tmp_path):
        pass


def test_lock_excludes_another_node_when_flock_is_node_local(tmp_path, monkeypatch):
    with RunLock(tmp_path):
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)
        monkeypatch.setattr(socket, "gethostname", lambda: "other-node")
        with pytest.raises(UserError, match="another run is writing"), RunLock(tmp_path):
            pass


def test_lease_of_a_killed_holder_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(locking, "LEASE_TIMEOUT_SECONDS", 0.1)
    (tmp_path / LEASE_FILE).write_text("other-node 1234 7\n")
    with RunLock(tmp_path) as lock:
        lock.check_ownership()


def test_check_ownership_fails_after_a_takeover(tmp_path, monkeypatch):
    monkeypatch.setattr(RunLock, "_renew_lease", lambda _: None)  # as in a suspended process
    with RunLock(tmp_path) as lock:
        (tmp_path / LEASE_FILE).write_text("other-node 1234 7\n")
        with pytest.raises(UserError, match="another run is writing"):
            lock.check_ownership()
    assert (tmp_path / LEASE_FILE).exists()
