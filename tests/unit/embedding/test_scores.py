import numpy as np
import pytest

from mmnmt import UserError
from mmnmt.embedding import scores
from mmnmt.embedding.reader import IntentExample


def build_test_set(labels, languages=("en", "de")):
    examples = [IntentExample("", label, code, str(index)) for code in languages for index, label in enumerate(labels)]
    return scores.TestSet.from_examples(examples)


def test_compute_scores_excludes_translations_from_candidates(monkeypatch):
    monkeypatch.setattr(scores, "QUERY_BATCH_SIZE", 3)
    angles = np.radians([0, 20, 50, 90, 1, 45, 51, 91])  # nearly every sentence is nearest to its own translation
    embeddings = np.stack([np.cos(angles), np.sin(angles)], 1)
    actual = scores.compute_scores(build_test_set("aabb"), embeddings, np.array(list("aabaaaaa")), "model", "int8")
    assert actual["acc_at_1"] == {"en": {"en": 0.75, "de": 0.75}, "de": {"en": 0.5, "de": 0.5}}
    assert actual["cross_lingual"] == 0.625
    assert actual["classifier"] == {"en": 0.75, "de": 0.5}


def test_error_reduction_is_relative_to_baseline_error():
    assert scores.compute_error_reduction(0.6, 0.7) == pytest.approx(0.25)
    assert scores.compute_error_reduction(1, 0.7) is None


@pytest.mark.parametrize(("offset", "min_accuracy", "max_accuracy"), [(0, 0.35, 0.65), (3, 0.95, 1)])
def test_probe_accuracy_reflects_language_offset(offset, min_accuracy, max_accuracy):
    embeddings = np.random.default_rng(0).normal(size=(400, 8))
    embeddings[200:, :4] += offset
    assert min_accuracy <= scores.compute_probe_accuracy(build_test_set("ab" * 100), embeddings) <= max_accuracy


@pytest.mark.parametrize(
    ("labels", "languages", "message"),
    [("aabb", ["en"], "at least 2 languages"), ("aab", ["en", "de"], "'en' has 3 test sentence")],
)
def test_test_set_rejects_too_few_languages_or_sentences(labels, languages, message):
    with pytest.raises(UserError, match=message):
        build_test_set(labels, languages)
