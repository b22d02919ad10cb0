import json

import pytest

from mmnmt.cli import demo
from mmnmt.cli.main import dispatch_command
from mmnmt.errors import UserError


def test_demo_resumes_from_prepared_data(toy_corpus, toy_data, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(demo, "LANGUAGES", ("de", "fr"))
    (tmp_path / "corpus").symlink_to(toy_corpus)
    (tmp_path / "data").symlink_to(toy_data)
    dispatch_command(["demo", "--out", str(tmp_path), "--width", "16", "--max-update", "2", "--log-interval", "1"])
    captured = capfd.readouterr()
    assert f"en    {demo.SAMPLES[0]}\nde    " in captured.out
    assert "zero_shot" in captured.out
    assert "num_updates=2" in captured.err
    assert "loading train data" not in captured.err
    assert json.loads((tmp_path / "evaluation" / "scores.json").read_text())["summary"]["pivot_chrf"] is not None


def test_demo_rejects_unrelated_directory(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UserError, match="is not a demo run"):
        dispatch_command(["demo", "--out", str(tmp_path)])
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
