"""Metrics for sentence embeddings: cross-lingual retrieval accuracy, classifier accuracy and a language probe."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import NotRequired, TypedDict

import numpy as np

from mmnmt.embedding.reader import IntentExample
from mmnmt.errors import UserError

MIN_TEST_SENTENCES = 4  # per language
QUERY_BATCH_SIZE = 1024
PROBE_SENTENCES_PER_LANGUAGE, PROBE_HIDDEN_DIM, PROBE_EPOCHS = 1000, 128, 30


class ModelScores(TypedDict):
    """The scores of one model in `scores.json`. All accuracies are fractions."""

    model: str
    compute_type: str
    cross_lingual: float  # mean Acc@1 over the ordered pairs of different languages
    same_language: float
    acc_at_1: dict[str, dict[str, float]]  # by query language, then by candidate language
    classifier: dict[str, float] | None  # accuracy by language; None if the model is not specialized
    language_probe: float


class AssessmentScores(TypedDict):
    """The contents of `scores.json`."""

    format: int
    sentences: dict[str, int]  # by language
    before: NotRequired[ModelScores]  # the baseline
    after: ModelScores
    error_reduction: NotRequired[float | None]


@dataclass(frozen=True)
class TestSet:
    """Labeled sentences in several languages. Each field has one entry per sentence."""

    texts: list[str]
    labels: np.ndarray
    languages: np.ndarray
    sentence_ids: np.ndarray  # integers, equal for a sentence and its translations

    @classmethod
    def from_examples(cls, examples: Sequence[IntentExample]) -> "TestSet":
        """Raises `UserError` unless there are two languages or more, each with MIN_TEST_SENTENCES distinct IDs."""
        texts, labels, languages, ids = zip(*examples, strict=True)
        test_set = cls(list(texts), np.array(labels), np.array(languages), np.unique(ids, return_inverse=True)[1])
        if len(test_set.codes) < 2:
            raise UserError(f"all test sentences are in {languages[0]!r}; at least 2 languages are required")
        for code, indices in test_set.indices_by_language.items():
            if (id_count := len(set(test_set.sentence_ids[indices]))) < MIN_TEST_SENTENCES:
                raise UserError(
                    f"language {code!r} has {id_count} test sentence(s) with distinct IDs; "
                    f"at least {MIN_TEST_SENTENCES} are required"
                )
        return test_set

    @property
    def codes(self) -> list[str]:
        """The distinct language codes, in order of first occurrence."""
        return list(dict.fromkeys(self.languages.tolist()))

    @property
    def indices_by_language(self) -> dict[str, np.ndarray]:
        return {code: np.flatnonzero(self.languages == code) for code in self.codes}


def compute_scores(
    test_set: TestSet, embeddings: np.ndarray, predictions: np.ndarray | None, model: str, compute_type: str
) -> ModelScores:
    """Score the unit-norm `embeddings` [sentences, dim] and the intent `predictions` [sentences] of `model`."""
    indices = test_set.indices_by_language
    accuracies = {
        query: {
            candidate: compute_acc_at_1(test_set, embeddings, indices[query], indices[candidate])
            for candidate in indices
        }
        for query in indices
    }
    return {
        "model": model,
        "compute_type": compute_type,
        "cross_lingual": float(
            np.mean([accuracies[query][candidate] for query, candidate in permutations(indices, 2)])
        ),
        "same_language": float(np.mean([accuracies[code][code] for code in indices])),
        "acc_at_1": accuracies,
        "classifier": None if predictions is None else compute_classifier_accuracies(test_set, predictions),
        "language_probe": compute_probe_accuracy(test_set, embeddings),
    }


def compute_acc_at_1(
    test_set: TestSet, embeddings: np.ndarray, query_indices: np.ndarray, candidate_indices: np.ndarray
) -> float:
    """Return the fraction of queries whose nearest candidate has the same label.

    The query itself and its translations are excluded from the candidates.
    """
    correct_count, candidates = 0, embeddings[candidate_indices].T
    for start in range(0, len(query_indices), QUERY_BATCH_SIZE):
        batch = query_indices[start : start + QUERY_BATCH_SIZE]
        cosines = embeddings[batch] @ candidates
        cosines[test_set.sentence_ids[batch, None] == test_set.sentence_ids[candidate_indices]] = -np.inf
        correct_count += np.sum(test_set.labels[candidate_indices[cosines.argmax(1)]] == test_set.labels[batch])
    return float(correct_count / len(query_indices))


def compute_classifier_accuracies(test_set: TestSet, predictions: np.ndarray) -> dict[str, float]:
    """Return the accuracy of the intent `predictions` [sentences] in each language."""
    is_correct = predictions == test_set.labels
    return {code: float(is_correct[indices].mean()) for code, indices in test_set.indices_by_language.items()}


def compute_error_reduction(baseline_accuracy: float, accuracy: float) -> float | None:
    """Return the relative reduction of the error rate, or None if the baseline makes no errors."""
    return (accuracy - baseline_accuracy) / (1 - baseline_accuracy) if baseline_accuracy < 1 else None


def compute_probe_accuracy(test_set: TestSet, embeddings: np.ndarray) -> float:
    """Train an MLP to predict the language from half of `embeddings`, and return its balanced accuracy on the rest.

    The probe is nonlinear because `specialize` projects out the directions that a linear probe would use first.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.metrics import balanced_accuracy_score
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    # Shuffling by sentence ID keeps a sentence and its translations in the same half.
    ranks = np.random.default_rng(0).permutation(test_set.sentence_ids.max() + 1)[test_set.sentence_ids]
    halves = [
        np.array_split(indices[np.argsort(ranks[indices], kind="stable")[:PROBE_SENTENCES_PER_LANGUAGE]], 2)
        for indices in test_set.indices_by_language.values()
    ]
    train_indices, test_indices = map(np.concatenate, zip(*halves, strict=True))
    probe = make_pipeline(StandardScaler(), MLPClassifier(PROBE_HIDDEN_DIM, max_iter=PROBE_EPOCHS, random_state=0))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        probe.fit(embeddings[train_indices], test_set.languages[train_indices])
    return float(balanced_accuracy_score(test_set.languages[test_indices], probe.predict(embeddings[test_indices])))


def build_language_table(scores: AssessmentScores) -> tuple[list[str], list[list[str]]]:
    """Return the headers and rows of a table of `scores` in percent: each query language, then the mean."""
    codes, columns = list(scores["sentences"]), {}
    models = {", before": scores["before"], ", after": scores["after"]} if "before" in scores else {"": scores["after"]}
    for suffix, model in models.items():
        columns[f"other languages{suffix}"] = [
            float(np.mean([model["acc_at_1"][query][code] for code in codes if code != query])) for query in codes
        ]
    for suffix, model in models.items():
        columns[f"same language{suffix}"] = [model["acc_at_1"][code][code] for code in codes]
    for suffix, model in models.items():
        if model["classifier"]:
            columns[f"classifier{suffix}"] = [model["classifier"][code] for code in codes]
    cells = [[f"{100 * value:.1f}" for value in [*column, np.mean(column)]] for column in columns.values()]
    return ["query", *columns], [list(row) for row in zip([*codes, "mean"], *cells, strict=True)]
