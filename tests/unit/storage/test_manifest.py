from dataclasses import dataclass

import pytest

from mmnmt.errors import UserError
from mmnmt.storage.manifest import read_manifest


@dataclass
class Manifest:
    format: int
    names: list[str]


@pytest.mark.parametrize(("version", "encoding"), [(1, "utf-8"), (2, "utf-8-sig")])
def test_read_manifest_accepts_supported_formats_bom_and_unknown_keys(tmp_path, version, encoding):
    path = tmp_path / "data.json"
    path.write_text(f'{{"format": {version}, "names": ["ü"], "unknown": 0}}', encoding=encoding)
    assert read_manifest(path, Manifest, 2, "rebuild it") == Manifest(version, ["ü"])


@pytest.mark.parametrize(
    "content",
    [b"", b'{"format": 1, "na', b"[]", b'{"names": []}', b'{"format": 1}', b'{"format": 1, "names": [3]}', b"\xff"],
)
def test_read_manifest_reports_corrupt_file_in_one_line_with_hint(tmp_path, content):
    (tmp_path / "data.json").write_bytes(content)
    with pytest.raises(UserError, match=r"^.*data\.json is corrupt \(.+\); rebuild it$"):
        read_manifest(tmp_path / "data.json", Manifest, 2, "rebuild it")


def test_read_manifest_reports_missing_file_with_hint(tmp_path):
    with pytest.raises(UserError, match=r"cannot read .*data\.json \(.+\); rebuild it$"):
        read_manifest(tmp_path / "data.json", Manifest, 2, "rebuild it")


def test_read_manifest_checks_format_before_schema(tmp_path):
    (tmp_path / "data.json").write_text('{"format": 3}')
    with pytest.raises(UserError, match="has format 3, newer than the supported format 2; upgrade mmnmt"):
        read_manifest(tmp_path / "data.json", Manifest, 2, "rebuild it")
