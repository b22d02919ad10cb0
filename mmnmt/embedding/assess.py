"""Evaluates a sentence encoder, optionally against a baseline, and writes the scores and an HTML report."""

import json
import logging
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import cast

import numpy as np
from tabulate import tabulate

from mmnmt.embedding.embedder import Embedder
from mmnmt.embedding.reader import IntentExample
from mmnmt.embedding.report import render_report
from mmnmt.embedding.scores import (
    AssessmentScores,
    TestSet,
    build_language_table,
    compute_error_reduction,
    compute_scores,
)
from mmnmt.errors import UserError
from mmnmt.storage.atomic import create_directory_atomically

logger = logging.getLogger(__name__)

SCORES_FORMAT_VERSION = 1


def assess_model(
    model: Embedder, examples: Sequence[IntentExample], output_directory: Path, baseline: Embedder | None = None
) -> AssessmentScores:
    """Write `scores.json` and `report.html` atomically to the new `output_directory`, and return the scores."""
    if not find_spec("sklearn"):
        raise UserError("the language probe and the t-SNE plot require scikit-learn: pip install 'mmnmt[embedding]'")
    test_set = TestSet.from_examples(examples)
    _warn_of_unknown_labels(test_set, model)
    with create_directory_atomically(output_directory) as directory:
        embeddings, results = {}, {}
        for key, embedder in {"before": baseline, "after": model}.items():
            if embedder:
                logger.info("Embedding %d sentences with %s", len(test_set.texts), embedder.name)
                embeddings[key], intents = embed_and_classify(embedder, embedder.encode_lines(test_set.texts))
                results[key] = compute_scores(test_set, embeddings[key], intents, embedder.name, embedder.compute_type)
        sentence_counts = {code: len(indices) for code, indices in test_set.indices_by_language.items()}
        scores = cast(AssessmentScores, {"format": SCORES_FORMAT_VERSION, "sentences": sentence_counts, **results})
        if baseline:
            scores["error_reduction"] = compute_error_reduction(
                scores["before"]["cross_lingual"], scores["after"]["cross_lingual"]
            )
        (directory / "scores.json").write_text(json.dumps(scores, indent=1) + "\n")
        (directory / "report.html").write_text(render_report(scores, test_set, embeddings), encoding="utf-8")
        return scores


def embed_and_classify(embedder: Embedder, pooled: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the embeddings for the encoder outputs `pooled`, and the predicted intents if the model is specialized."""
    if not embedder.specialized:
        return embedder.compute_embeddings(pooled), None
    intent_ids = embedder.head.compute_probabilities(embedder.head.project_features(pooled)).argmax(1)
    return embedder.compute_embeddings(pooled), np.array(embedder.intents)[intent_ids]


def format_summary(scores: AssessmentScores) -> str:
    """Return the per-language table, the language probe accuracy and the error reduction as plain text."""
    headers, rows = build_language_table(scores)
    lines = [tabulate(rows, headers, disable_numparse=True, colalign=["left", *["right"] * (len(headers) - 1)]), ""]
    probe = " -> ".join(f"{model['language_probe']:.1%}" for model in (scores.get("before"), scores["after"]) if model)
    lines.append(f"language probe accuracy: {probe} (chance is {1 / len(scores['sentences']):.1%})")
    if scores.get("error_reduction") is not None:
        lines.append(f"cross-lingual Acc@1 error reduction: {scores['error_reduction']:.1%}")
    return "\n".join(lines)


def _warn_of_unknown_labels(test_set: TestSet, model: Embedder) -> None:
    if model.intents and (unknown := sorted(set(test_set.labels.tolist()) - set(model.intents))):
        listing = ", ".join(map(repr, unknown[:5])) + ", ..." * (len(unknown) > 5)
        logger.warning("The model was not trained on the test label(s) %s, so it cannot predict them", listing)
