from urllib.error import URLError

import pytest
from sacrebleu.dataset import DATASETS

from mmnmt.errors import UserError
from mmnmt.evaluation.testsets import find_test_sets
from tests.unit.evaluation.fake_translator import SENTENCES, write_test_set

LANGUAGES = ("deu", "eng", "fra")
PAIR_COUNTS = {("deu", "eng"): 9, ("eng", "deu"): 9, ("fra", "eng"): 9, ("eng", "fra"): 9}


def find_by_name(*tests, split="test", languages=LANGUAGES, pair_counts=PAIR_COUNTS, directions=None):
    test_sets, skipped = find_test_sets(tests, split, languages, pair_counts, directions)
    return {test.name: test for test in test_sets}, skipped


@pytest.fixture
def sacrebleu_directory(tmp_path, monkeypatch):
    """Point sacrebleu's wmt19 at an empty directory, and make its download fail."""

    def fail_download():
        raise URLError("no network")

    monkeypatch.setattr(DATASETS["wmt19"], "_outdir", str(tmp_path))
    monkeypatch.setattr(DATASETS["wmt19"], "maybe_download", fail_download)
    return tmp_path


def test_corpus_yields_both_directions_with_model_codes(tmp_path):
    test_sets, skipped = find_by_name(write_test_set(tmp_path, ["de", "en"]))
    assert test_sets["deu-eng"].columns == [SENTENCES["de"], SENTENCES["en"]]
    assert test_sets["eng-deu"].columns == [SENTENCES["en"], SENTENCES["de"]]
    assert not skipped


def test_split_and_directions_filter_test_sets(tmp_path):
    write_test_set(tmp_path, ["de", "en"])
    directory = write_test_set(tmp_path, ["de", "en", "fr"], "valid")
    assert set(find_by_name(directory)[0]) == {"deu-eng", "eng-deu"}
    assert set(find_by_name(directory, split="valid", directions="*-en,de-fr")[0]) == {"deu-eng", "fra-eng", "deu-fra"}


def test_skipped_directions_are_listed_by_reason(tmp_path):
    test_sets, skipped = find_by_name(write_test_set(tmp_path, ["de", "en", "tlh"]), pair_counts={("deu", "eng"): 9})
    assert list(test_sets) == ["deu-eng"]
    assert {reason: set(names) for reason, names in skipped.items()} == {
        "a language that the model lacks": {"deu-tlh", "tlh-deu", "eng-tlh", "tlh-eng"},
        "a source or target that the model was not trained on": {"eng-deu"},
    }
    assert find_by_name(str(tmp_path), directions="*-en")[1] == {"a language that the model lacks": ["tlh-eng"]}


def test_ambiguous_language_code_is_skipped(tmp_path):
    directory = write_test_set(tmp_path, ["en", "zh"], sentences={"en": ["Hello"], "zh": ["你好"]})
    with pytest.raises(UserError, match=r"no direction can be scored.*fits several.*cmn_Hans, cmn_Hant"):
        find_by_name(directory, languages=("cmn_Hans", "cmn_Hant", "eng"))


def test_conflicting_test_sets_for_one_direction_are_rejected(tmp_path):
    first = write_test_set(tmp_path / "first", ["de", "en"])
    assert len(find_by_name(first, write_test_set(tmp_path / "copy", ["de", "en"]))[0]) == 2
    second = write_test_set(tmp_path / "second", ["de", "en"], sentences={"de": ["Ja"], "en": ["Yes"]})
    with pytest.raises(UserError, match=r"two test sets.*first.*second"):
        find_by_name(first, second)


def test_corpus_without_requested_split_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"no test files.*only valid"):
        find_by_name(write_test_set(tmp_path, ["de", "en"], "valid"))


def test_sacrebleu_name_yields_one_direction(sacrebleu_directory):
    for field in DATASETS["wmt19"].fieldnames("de-en"):
        (sacrebleu_directory / f"wmt19.de-en.{field}").write_text(f"{field} one\n{field} two\n")
    test_sets, _ = find_by_name("wmt19:de-en")
    assert {name: test.columns for name, test in test_sets.items()} == {
        "deu-eng": [["src one", "src two"], ["ref one", "ref two"]]
    }


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("wmt19:de-en", "cannot download wmt19.*set SACREBLEU"),
        ("wmt19:de-xx", "one of: .*de-en"),
        ("wmt19", "one of: .*de-en"),
        ("wmt91:de-en", "neither a path nor a sacrebleu test set"),
        ("no-such-directory", "does not exist"),
    ],
)
def test_invalid_test_set_names_are_rejected(sacrebleu_directory, name, message):
    with pytest.raises(UserError, match=message):
        find_by_name(name)
