import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyarrow as pa
import pytest
from pyarrow import parquet

from mmnmt.corpus.discovery import find_bitexts

COMMIT = "c" * 40
SPLITS = {"de-en": ("train", "validation", "test"), "en-fr": ("train",), "de-fr": ("test",)}


def create_parquet_bytes(pair, split):
    sink = pa.BufferOutputStream()
    parquet.write_table(pa.Table.from_pylist([{"translation": {code: split + code for code in pair.split("-")}}]), sink)
    return sink.getvalue().to_pybytes()


class FakeHubHandler(BaseHTTPRequestHandler):
    """Serves the listing and file requests of the hub client, with OPUS-100's layout."""

    def do_HEAD(self):
        name = self.path.partition(f"/datasets/Helsinki-NLP/opus-100/resolve/{COMMIT}/")[2]
        listing = {"id": "opus-100", "sha": COMMIT, "siblings": [{"rfilename": name} for name in self.server.files]}
        is_listing = self.path == "/api/datasets/Helsinki-NLP/opus-100"
        body = json.dumps(listing).encode() if is_listing else self.server.files.get(name)
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return name, body or b""

    def do_GET(self):
        name, body = self.do_HEAD()
        self.server.fetched.append(name)
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    server = HTTPServer(("127.0.0.1", 0), FakeHubHandler)
    server.fetched, server.files = [], {"README.md": b"OPUS-100"}
    for pair, splits in SPLITS.items():
        server.files |= {
            f"{pair}/{split}-00000-of-00001.parquet": create_parquet_bytes(pair, split) for split in splits
        }
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


def run_download(hub, output_directory, *flags):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(output_directory.parent / "home"),
    }
    environment |= {"no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-m", "mmnmt", "download", "opus100", "--out", output_directory, *flags]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


def test_download_resumes_after_failure(hub, tmp_path):
    output_directory, last_file = tmp_path / "opus", "en-fr/train-00000-of-00001.parquet"
    content, hub.files[last_file] = hub.files[last_file], None
    failed = run_download(hub, output_directory)
    assert (
        failed.returncode == 1
        and "cannot download Helsinki-NLP/opus-100" in failed.stderr
        and not output_directory.exists()
    )
    hub.files[last_file], hub.fetched = content, []
    assert run_download(hub, output_directory).returncode == 0
    assert [name for name in hub.fetched if name] == [last_file]
    assert [(bitext.split, *bitext.read_pairs()) for bitext in find_bitexts([output_directory])] == [
        ("test", ("testde", "testen")),
        ("train", ("trainde", "trainen")),
        ("valid", ("validationde", "validationen")),
        ("test", ("testde", "testfr")),
        ("train", ("trainen", "trainfr")),
    ]
    assert "already exists" in run_download(hub, output_directory).stderr


def test_download_selects_languages(hub, tmp_path):
    assert run_download(hub, tmp_path / "opus", "--languages", "eng,FR").returncode == 0
    assert [path.name for path in (tmp_path / "opus").iterdir()] == ["en-fr"]
