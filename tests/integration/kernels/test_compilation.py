import json
import subprocess
import sys

from tests.support import toy

MAX_SHARED_BYTES = 99 * 1024  # of the GPUs with the least that run the kernels: compute capabilities 8.6 and 8.9


def test_kernels_compile_and_fit_in_shared_memory(monkeypatch, tmp_path):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    command = [sys.executable, "-m", "tests.support.compile_kernels", "86", "bfloat16"]
    result = subprocess.run(command, cwd=toy.ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-4000:]
    shared_bytes = json.loads(result.stdout)
    assert len(shared_bytes) == 11
    assert max(shared_bytes.values()) <= MAX_SHARED_BYTES
