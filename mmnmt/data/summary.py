"""Statistics and text dumps of a binarized dataset, for `mmnmt inspect`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TypedDict

import numpy as np

from mmnmt.corpus.languages import find_matching_languages, split_direction
from mmnmt.data.dataset import BinarizedDataset, Direction, Split
from mmnmt.data.mixture import (
    DEFAULT_TEMPERATURE,
    compute_sampling_probabilities,
    count_target_tokens,
    select_directions,
)
from mmnmt.errors import UserError
from mmnmt.vocab.vocabulary import Vocabulary


class SplitStatistics(TypedDict):
    pairs: int
    dropped: Mapping[str, int]


class DirectionStatistics(TypedDict):
    source: str
    target: str
    pairs: int
    tokens: int  # target tokens, including EOS
    share: float  # sampling probability
    passes: float  # epochs over this direction per epoch over all selected directions
    valid: int
    test: int
    dropped: Mapping[str, int]


class MonolingualStatistics(TypedDict):
    sentences: int
    tokens: int
    with_images: int
    valid: int
    dropped: Mapping[str, int]


class LanguageStatistics(TypedDict):
    sentences: int
    tokens_per_character: float
    output_set: int  # shortlist size


class DatasetStatistics(TypedDict):
    """The output of `mmnmt inspect --json`. The keys of this record and of the nested ones are a public interface."""

    pieces: int
    sampling_temperature: float
    splits: dict[str, SplitStatistics]
    directions: dict[str, DirectionStatistics]
    monolingual: dict[str, MonolingualStatistics]
    languages: dict[str, LanguageStatistics]


def format_summary(dataset: BinarizedDataset) -> str:
    """Return one line for the vocabulary and one for each split, with its drop counts."""
    vocabulary = dataset.vocabulary
    lines = [f"{dataset.directory}: {len(vocabulary.languages)} languages, {len(vocabulary):,} pieces"]
    for name, split in dataset.splits.items():
        parts = []
        if directions := split.directions:
            parts.append(f"{_count_records(directions) // 2:,} pairs in {len(directions)} directions")
        if texts := split.monolingual_directions:
            language_count = len({text.target for text in texts})
            parts.append(f"{_count_records(texts):,} monolingual sentences in {language_count} languages")
        if split.image_names:
            parts.append(f"{len(split.image_names):,} images")
        line, drop_counts = f"{name}: {', '.join(parts)}", _sum_drop_counts(split)
        lines.append(f"{line}; dropped: {format_drop_counts(drop_counts)}" if drop_counts else line)
    return "\n".join(lines)


def format_drop_counts(drop_counts: Mapping[str, int]) -> str:
    return ", ".join(f"{reason} {count:,}" for reason, count in drop_counts.items())


def compute_statistics(dataset: BinarizedDataset, patterns: str | None, temperature: float | None) -> DatasetStatistics:
    """Describe training on the directions that match `patterns` (default: all) with the sampling `temperature`."""
    temperature = DEFAULT_TEMPERATURE if temperature is None else temperature
    vocabulary, train_split = dataset.vocabulary, dataset.get_split("train")
    directions = select_directions(train_split.directions, patterns, vocabulary.languages)
    sizes = np.array([direction.pair.record_count for direction in directions])
    probabilities = compute_sampling_probabilities(sizes, temperature).tolist() if directions else []
    counts = {
        name: {pair.languages: pair.record_count for pair in split.pairs} for name, split in dataset.splits.items()
    }
    totals = {language: np.zeros(3, np.int64) for language in vocabulary.languages}  # sentences, tokens, characters
    for pair in train_split.pairs:
        for side, language in enumerate(pair.languages):
            totals[language] += (
                pair.record_count,
                sum(bucket.token_counts[side] for bucket in pair.buckets),
                pair.character_counts[side],
            )
    return {
        "pieces": len(vocabulary),
        "sampling_temperature": temperature,
        "splits": {
            name: {"pairs": _count_records(split.directions) // 2, "dropped": _sum_drop_counts(split)}
            for name, split in dataset.splits.items()
        },
        "directions": {
            direction.name: {
                "source": direction.source,
                "target": direction.target,
                "pairs": direction.pair.record_count,
                "tokens": count_target_tokens(direction),
                "share": probability,
                "passes": probability * int(sizes.sum()) / direction.pair.record_count,
                "valid": counts.get("valid", {}).get(direction.pair.languages, 0),
                "test": counts.get("test", {}).get(direction.pair.languages, 0),
                "dropped": direction.pair.drop_counts,
            }
            for direction, probability in zip(directions, probabilities, strict=True)
        },
        "monolingual": {
            text.target: {
                "sentences": text.pair.record_count,
                "tokens": count_target_tokens(text),
                "with_images": sum(map(bool, train_split.get_image_names(text.pair))) if text.pair.has_images else 0,
                "valid": counts.get("valid", {}).get(text.pair.languages, 0),
                "dropped": text.pair.drop_counts,
            }
            for text in train_split.monolingual_directions
        },
        "languages": {
            language: {
                "sentences": int(sentence_count),
                "tokens_per_character": int(token_count) / max(int(character_count), 1),
                "output_set": len(vocabulary.get_shortlist(language)),
            }
            for language, (sentence_count, token_count, character_count) in totals.items()
        },
    }


def format_tables(statistics: DatasetStatistics) -> str:
    """Return the non-empty tables of directions, monolingual text and languages."""
    from tabulate import tabulate

    direction_rows = [
        [
            name,
            *map(row.get, ("pairs", "tokens", "share", "passes", "valid", "test")),
            format_drop_counts(row["dropped"]),
        ]
        for name, row in sorted(statistics["directions"].items(), key=lambda entry: -entry[1]["pairs"])
    ]
    probability_header = f"probability at T={statistics['sampling_temperature']:g}"
    headers = ["direction", "pairs", "tokens", probability_header, "epochs", "valid", "test", "dropped"]
    direction_table = tabulate(direction_rows, headers, floatfmt=["", "", "", ".2%", ".2f"], intfmt=",")
    text_rows = [
        [code, *{**row, "dropped": format_drop_counts(row["dropped"])}.values()]
        for code, row in statistics["monolingual"].items()
    ]
    text_table = tabulate(
        text_rows, ["monolingual", "sentences", "tokens", "with images", "valid", "dropped"], intfmt=","
    )
    language_rows = [[code, *row.values()] for code, row in statistics["languages"].items()]
    headers = ["language", "sentences", "tokens per character", "shortlist size"]
    language_table = tabulate(language_rows, headers, floatfmt=".2f", intfmt=",", disable_numparse=[0])
    tables = (direction_table, direction_rows), (text_table, text_rows), (language_table, language_rows)
    return "\n\n".join(table for table, rows in tables if rows)


def iter_stored_text(dataset: BinarizedDataset, split_name: str, direction_name: str) -> Iterator[list[str]]:
    """Yield [source, target] for each record of a direction in stored order, plus the image name if it has images.

    If `direction_name` is a single language, the rows have one sentence of its monolingual text instead.
    """
    split, available = dataset.get_split(split_name), dataset.vocabulary.languages
    matches = find_matching_languages(direction_name, [text.target for text in split.monolingual_directions])
    languages = (matches[0], matches[0]) if len(matches) == 1 else split_direction(direction_name, available)
    for direction in (*split.directions, *split.monolingual_directions):
        if (direction.source, direction.target) == languages:
            return _decode_rows(split, direction, dataset.vocabulary)
    pairs = ", ".join("-".join(pair.languages) for pair in split.pairs)
    raise UserError(f"{dataset.directory} has no {split_name} data for {direction_name}; its language pairs: {pairs}")


def _decode_rows(split: Split, direction: Direction, vocabulary: Vocabulary) -> Iterator[list[str]]:
    rows = (vocabulary.decode(sides[: len(direction.pair.languages)]) for sides in split.iter_sentences(direction))
    if not direction.pair.has_images:
        return rows
    return ([*row, name] for row, name in zip(rows, split.get_image_names(direction.pair), strict=True))


def _count_records(directions: Sequence[Direction]) -> int:
    return sum(direction.pair.record_count for direction in directions)


def _sum_drop_counts(split: Split) -> Counter[str]:
    return sum((Counter(pair.drop_counts) for pair in split.pairs), Counter[str]())
