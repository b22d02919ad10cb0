"""The metrics as validation uses them during training."""

import json
import subprocess
import sys

import pytest

from mmnmt.errors import UserError
from tests.support import runs, toy


def test_scoring_does_not_import_report_or_lid_dependencies():
    program = (
        "import sys, mmnmt.evaluation.groups, mmnmt.evaluation.metrics as m; m.Scorer('de');"
        "print(*{'MeCab', 'mecab_ko', 'jinja2', 'heliport', 'py3langid'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""


def test_validation_without_mecab_omits_japanese_bleu(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("mmnmt.evaluation.metrics.find_spec", lambda name: None)
    monkeypatch.setitem(toy.WORDS, "ja", list("猫犬鳥魚馬赤青緑小大走寝"))
    for split, count in (("train", 200), ("valid", 8)):
        toy.write_parallel_files(tmp_path / "corpus", split, ("en", "ja"), toy.sample_meanings(count, split))
    toy.run_command("mmnmt", "prepare", tmp_path / "corpus", "--out", tmp_path / "data", "--vocab-size", 390)

    with pytest.raises(UserError, match="mecab-python3"):
        runs.run_training(tmp_path / "data", tmp_path / "rejected", 1, "--best-checkpoint-metric bleu", validate=True)
    runs.run_training(tmp_path / "data", tmp_path / "run", 1, validate=True)
    record = json.loads((tmp_path / "run/history.jsonl").read_text())
    assert set(record["directions"]["en-ja"]) == {"loss", "chrf"}
    assert set(record["directions"]["ja-en"]) == {"loss", "bleu", "chrf"}
    assert "bleu" not in record
    assert "bleu into ja is unavailable" in caplog.text
