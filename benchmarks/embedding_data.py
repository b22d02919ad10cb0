"""Reads the embedding benchmark's multi-way parallel corpus: line-aligned files SPLIT.LANGUAGE and SPLIT.intent."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmnmt.embedding.reader import IntentExample, IntentReader

LABELED_LANGUAGE = "en"


@dataclass(frozen=True)
class TrainingData:
    sentences: list[str]
    labels: list[str]
    unlabeled: dict[str, list[str]]


def read_split(corpus: Path, split: str, languages: list[str], max_sentences: int | None = None) -> list[IntentExample]:
    """Return the examples of `split`. With `max_sentences`, return the same random lines of every language."""
    paths = [corpus / f"{split}.{code}" for code in languages]
    examples = IntentReader().read_labeled(paths, corpus / f"{split}.intent")
    selected_ids = set(_shuffle_sentence_ids(examples)[:max_sentences])
    return [example for example in examples if example.sentence_id in selected_ids]


def read_training_data(corpus: Path, unlabeled_languages: list[str]) -> TrainingData:
    """Assign half of the lines to labeled English and the rest round-robin to `unlabeled_languages`.

    Each line occurs in one language only, so the result contains no parallel text.
    """
    examples = read_split(corpus, "train", [LABELED_LANGUAGE, *unlabeled_languages])
    ids = _shuffle_sentence_ids(examples)
    language_by_id = {
        sentence_id: LABELED_LANGUAGE
        if index < len(ids) // 2
        else unlabeled_languages[index % len(unlabeled_languages)]
        for index, sentence_id in enumerate(ids)
    }
    selected = [example for example in examples if language_by_id[example.sentence_id] == example.language]
    labeled = [example for example in selected if example.language == LABELED_LANGUAGE]
    unlabeled = {
        code: [example.text for example in selected if example.language == code] for code in unlabeled_languages
    }
    return TrainingData([example.text for example in labeled], [example.label for example in labeled], unlabeled)


def _shuffle_sentence_ids(examples: list[IntentExample]) -> list[str]:
    ids = list(dict.fromkeys(example.sentence_id for example in examples))
    return [ids[index] for index in np.random.default_rng(0).permutation(len(ids))]
