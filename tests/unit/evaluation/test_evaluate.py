import json
import os
import shutil

import pytest
import sacrebleu

from mmnmt.errors import UserError
from mmnmt.evaluation.evaluate import evaluate_model
from mmnmt.evaluation.records import SCORES_FORMAT, EvaluationResult
from mmnmt.evaluation.tables import format_scores
from mmnmt.storage.manifest import read_manifest
from tests.unit.evaluation.fake_translator import SENTENCES, FakeTranslator, translate_correctly, write_test_set


@pytest.fixture(autouse=True)
def skip_report(monkeypatch):
    """Rendering dominates the run time and is covered by test_report.py."""
    monkeypatch.setattr("mmnmt.evaluation.evaluate.render_report", lambda *_: "")


@pytest.fixture
def tests(tmp_path):
    return [write_test_set(tmp_path / "tests", ["en", "de", "fr"])]


def translate_off_target(source, target, index):
    """In zero-shot directions, return English for line 0 and a copy of the source for line 1."""
    return SENTENCES[target if "en" in (source, target) or index > 1 else ["en", source][index]][index]


def drop_first_german_word(source, target, index):
    return SENTENCES[target][index].split(" ", 1)[1] if target == "de" else SENTENCES[target][index]


def test_evaluate_measures_zero_shot_errors_separately(tmp_path, tests):
    scores = evaluate_model(FakeTranslator(translate_off_target), tests, tmp_path / "out", pivot="eng")
    assert scores == json.loads((tmp_path / "out/scores.json").read_text())
    assert set(scores["directions"]) == {"en-de", "de-en", "en-fr", "fr-en", "de-fr", "fr-de"}

    expected = []
    for source, target in [("de", "fr"), ("fr", "de")]:
        lines = (tmp_path / f"out/translations/{source}-{target}.txt").read_text("utf-8").splitlines()
        assert lines == [translate_off_target(source, target, index) for index in range(4)]
        assert (tmp_path / f"out/pivot/{source}-{target}.txt").read_text("utf-8").splitlines() == SENTENCES[target]
        expected.append(sacrebleu.corpus_chrf(lines, [SENTENCES[target]]).score)
    summary = scores["summary"]
    assert summary["zero_shot_chrf"] == pytest.approx(sum(expected) / 2)
    assert (summary["zero_shot_off_target"], summary["zero_shot_copy_rate"]) == (0.5, 0.25)
    assert (summary["pivot_chrf"], summary["supervised_chrf"], summary["supervised_off_target"]) == (100, 100, 0)
    assert scores["groups"]["low_into_english"]["directions"] == 1


def test_evaluate_decodes_each_target_once_and_reuses_pivot_outputs(tmp_path, tests):
    translator = FakeTranslator()
    evaluate_model(translator, tests, tmp_path / "out", pivot="en", beam_size=2)
    assert [(to, len(lines), beam) for to, lines, beam in translator.calls] == [
        ("en", 8, 2),
        ("de", 8, 2),
        ("fr", 8, 2),
    ]


def test_pivoting_needs_no_test_set_into_pivot_language(tmp_path, tests):
    scores = evaluate_model(
        FakeTranslator(translate_off_target), tests, tmp_path / "out", pivot="en", directions="de-fr"
    )
    assert list(scores["directions"]) == ["de-fr"]
    assert (scores["summary"]["pivot_chrf"], scores["summary"]["supervised_chrf"]) == (100, None)


def test_summary_off_target_rate_is_net_of_lid_error(tmp_path):
    sentences = SENTENCES | {"fr": [SENTENCES["en"][0], *SENTENCES["fr"][1:]]}
    tests = [write_test_set(tmp_path / "tests", ["de", "fr"], sentences=sentences)]
    scores = evaluate_model(FakeTranslator(translate_off_target), tests, tmp_path / "out", directions="de-fr")
    entry = scores["directions"]["de-fr"]
    assert (entry["off_target"], entry["identifier_error"]) == (0.5, 0.25)
    assert scores["summary"]["zero_shot_off_target"] == 0.25


@pytest.mark.parametrize(("language", "text", "error"), [("tlh", "tlh", None), ("fr", "de", 1)])
def test_off_target_rate_is_none_if_lid_is_unreliable(tmp_path, language, text, error):
    tests = [write_test_set(tmp_path / "tests", ["en", language], sentences=SENTENCES | {language: SENTENCES[text]})]
    scores = evaluate_model(FakeTranslator(pair_counts={language: 9}), tests, tmp_path / "out")
    entry = scores["directions"][f"en-{language}"]
    assert (entry["off_target"], entry["identifier_error"]) == (None, error)
    assert scores["groups"]["supervised"]["identified_directions"] == 1
    assert "not measured" in format_scores(scores)


def test_copy_rate_excludes_lines_whose_reference_is_a_copy(tmp_path):
    sentences = {"en": ["Berlin", "Good  Night"], "de": ["Berlin", "Gute Nacht"]}
    tests = [write_test_set(tmp_path / "tests", sentences, sentences=sentences)]
    assert evaluate_model(FakeTranslator(), tests, tmp_path / "out")["directions"]["en-de"]["copy_rate"] == 0.5


def test_pooled_scores_weight_lines_and_means_weight_directions(tmp_path):
    tests = [
        write_test_set(tmp_path / "long", ["en", "de"]),
        write_test_set(tmp_path / "short", ["en", "fr"], sentences={code: SENTENCES[code][:1] for code in SENTENCES}),
    ]
    translator = FakeTranslator(
        lambda source, target, index: "" if target == "fr" else translate_correctly(source, target, index)
    )
    group = evaluate_model(translator, tests, tmp_path / "out")["groups"]["from_english"]
    assert group["chrf"] == 50
    pooled = sacrebleu.corpus_chrf([*SENTENCES["de"], ""], [SENTENCES["de"] + SENTENCES["fr"][:1]])
    assert group["pooled"]["chrf"] == pooled.score


def test_baseline_comparison_covers_shared_directions(tmp_path, tests, caplog):
    baseline_scores = evaluate_model(FakeTranslator(drop_first_german_word, {"de": 900}), tests, tmp_path / "baseline")
    assert "en-fr" in caplog.text
    scores = evaluate_model(FakeTranslator(), tests, tmp_path / "out", baseline_directory=tmp_path / "baseline")
    assert "2 of 6 directions" in caplog.text

    gain = 100 - baseline_scores["directions"]["en-de"]["chrf"]
    better, same = (scores["directions"][name]["baseline"] for name in ("en-de", "de-en"))
    assert better["difference"]["chrf"] == pytest.approx(gain)
    assert better["p_value"]["chrf"] < 0.05 < same["p_value"]["chrf"]
    assert scores["summary"]["supervised_chrf_gain"] == pytest.approx(gain / 2)
    assert scores["summary"]["supervised_win_ratio"] == 0.5  # a tie does not count as a win
    assert "baseline" not in scores["directions"]["en-fr"]
    assert f"+{gain:.1f}" in format_scores(scores)


@pytest.mark.parametrize(
    ("corrupt_files", "message"),
    [
        (
            lambda directory: (directory / "tests/test.de").write_text("a\nb\nc\nd\n"),
            "scored on different text for en-de",
        ),
        (
            lambda directory: (directory / "tests/test.en").write_text("a\nb\nc\nd\n"),
            "scored on different text for en-de",
        ),
        (lambda directory: (directory / "tests/test.de").unlink(), "none of these directions"),
        (
            lambda directory: (directory / "baseline/translations/en-de.txt").write_text("a\n"),
            "has 1 lines, expected 4",
        ),
        (lambda directory: (directory / "baseline/scores.json").write_text("[]"), "scores.json is corrupt"),
        (lambda directory: os.truncate(directory / "baseline/scores.json", 200), "scores.json is corrupt.*truncated"),
        (lambda directory: (directory / "baseline/scores.json").write_text('{"format": 2}'), "format 2.*upgrade"),
        (
            lambda directory: (directory / "baseline/scores.json").write_text(
                '{"format": 1, "directions": {"en-de": {}}}'
            ),
            "missing required field",
        ),
        (lambda directory: shutil.rmtree(directory / "baseline"), "cannot read .*scores.json"),
    ],
)
def test_evaluate_rejects_invalid_baseline_before_translating(tmp_path, tests, corrupt_files, message):
    evaluate_model(FakeTranslator(), tests, tmp_path / "baseline", directions="en-de")
    corrupt_files(tmp_path)
    translator = FakeTranslator()
    with pytest.raises(UserError, match=message):
        evaluate_model(translator, tests, tmp_path / "out", baseline_directory=tmp_path / "baseline")
    assert not translator.calls
    assert not list(tmp_path.glob("*out*"))


def test_evaluate_does_not_overwrite_output_directory(tmp_path, tests):
    evaluate_model(FakeTranslator(), tests, tmp_path / "out")
    before = (tmp_path / "out/scores.json").read_bytes()
    with pytest.raises(UserError, match="exists already"):
        evaluate_model(FakeTranslator(translate_off_target), tests, tmp_path / "out")
    assert (tmp_path / "out/scores.json").read_bytes() == before


def test_scores_file_matches_evaluation_result_schema(tmp_path, tests):
    evaluate_model(FakeTranslator(translate_off_target), tests, tmp_path / "baseline")
    scores = evaluate_model(
        FakeTranslator(), tests, tmp_path / "out", pivot="en", baseline_directory=tmp_path / "baseline"
    )
    # Decoding drops undeclared keys, so equality also shows that the schema is complete.
    assert read_manifest(tmp_path / "out/scores.json", EvaluationResult, SCORES_FORMAT, "") == scores


@pytest.mark.parametrize("protect", [True, False])
def test_evaluate_applies_and_records_protect(tmp_path, tests, protect):
    translator = FakeTranslator()
    assert evaluate_model(translator, tests, tmp_path / "out", protect=protect)["protect"] is protect
    assert translator.protect is protect
