"""`mmnmt evaluate` on a model trained on the toy corpus."""

import json

import pytest
import sacrebleu

from tests.support import toy


@pytest.fixture(scope="module")
def evaluation(toy_run, toy_corpus, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("evaluate") / "out"
    return output_directory, toy.run_command(
        "mmnmt", "evaluate", toy_run, toy_corpus, "--out", output_directory, "--pivot", "eng"
    ).stdout


def read_scores(directory):
    return json.loads((directory / "scores.json").read_text())


def test_evaluate_writes_scores_translations_and_report(evaluation, toy_corpus):
    output_directory, stdout = evaluation
    scores = read_scores(output_directory)
    assert len(scores["directions"]) == 8
    assert scores["summary"]["supervised_chrf"] > 80 and scores["summary"]["pivot_chrf"] > 80

    hypotheses = (output_directory / "translations/de-fr.txt").read_text("utf-8").splitlines()
    chrf = sacrebleu.corpus_chrf(hypotheses, [(toy_corpus / "test.de-fr.fr").read_text("utf-8").splitlines()]).score
    assert scores["directions"]["de-fr"]["chrf"] == chrf
    assert f"{chrf:.1f}" in next(line for line in stdout.splitlines() if line.startswith("de-fr")).split()
    assert "tok:13a" in stdout
    report = (output_directory / "report.html").read_text("utf-8")
    assert all(f'<section id="{name}">' in report for name in ("quality", "zero-shot", "mixture", "curves"))


def test_evaluate_compares_sacrebleu_test_set_with_baseline(evaluation, toy_run, toy_corpus, tmp_path):
    (tmp_path / "wmt19").mkdir()
    for field, language in {"src": "de", "ref": "en", "docid": "en", "genre": "en", "origlang": "en"}.items():
        (tmp_path / f"wmt19/wmt19.de-en.{field}").write_bytes((toy_corpus / f"test.de-en.{language}").read_bytes())
    flags = ["--out", tmp_path / "out", "--baseline", evaluation[0], "--beam", 1, "--compute-type", "float32"]
    toy.run_command("mmnmt", "evaluate", toy_run, "wmt19:de-en", *flags, env={"SACREBLEU": str(tmp_path)})
    ((name, entry),) = read_scores(tmp_path / "out")["directions"].items()
    assert name == "de-en" and entry["chrf"] > 80
    assert entry["baseline"]["chrf"] == read_scores(evaluation[0])["directions"]["de-en"]["chrf"]
