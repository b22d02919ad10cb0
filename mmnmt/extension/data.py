"""The datasets of an extension: locating the parent's, merging it with the new one, and comparing tokenizations."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np
from tabulate import tabulate

from mmnmt.checkpoint.stored import StoredModel
from mmnmt.data.dataset import MANIFEST_FILE, BinarizedDataset, Direction, LanguagePairIndex, Split, get_tokens_path
from mmnmt.errors import UserError
from mmnmt.vocab.vocabulary import PAD, Vocabulary

DATA_DIRECTORY = "data"  # inside the run directory that `extend` writes
COPY_CHUNK_SIZE = 2**24  # token ids
SUMMARY_SAMPLE_SIZE = 10_000  # sentence pairs


def find_parent_dataset(parent: StoredModel, data_directory: Path | None) -> BinarizedDataset | None:
    """Return the dataset that `parent` was trained on, or None if it cannot be found.

    An explicit `data_directory` with a different vocabulary is an error. Without one, the candidates are the parent's
    own `data` directory and the path recorded by its run, and a candidate with a different vocabulary is skipped.
    """
    if data_directory is not None:
        dataset = BinarizedDataset(data_directory)
        if dataset.vocabulary.checksum != parent.vocabulary.checksum:
            raise UserError(f"--data {data_directory} has a different vocabulary than {parent.path}; pass its own data")
        return dataset
    candidates = (
        parent.path.parent / DATA_DIRECTORY,
        Path(parent.fairseq_settings.get("task", {}).get("data", DATA_DIRECTORY)),
    )
    datasets = (BinarizedDataset(directory) for directory in candidates if (directory / MANIFEST_FILE).is_file())
    return next((dataset for dataset in datasets if dataset.vocabulary.checksum == parent.vocabulary.checksum), None)


def read_held_out_sentences(dataset: BinarizedDataset) -> Iterator[str]:
    """Yield the text of both sides of every split except `train`."""
    for split in (split for name, split in dataset.splits.items() if name != "train"):
        for pair in split.pairs:
            for sides in split.iter_sentences(Direction(pair, 0)):
                yield from dataset.vocabulary.decode(sides)


def sample_pairs(split: Split, pair: LanguagePairIndex, sample_size: int) -> list[list[np.ndarray]]:
    """Return the token ids of about `sample_size` sentence pairs, at a fixed stride in order of increasing length."""
    stride = max(1, pair.record_count // sample_size)
    records = (record for bucket in pair.buckets for record in split.get_records(pair, bucket)[::stride])
    return [[side[side != PAD] for side in record] for record in records]


def reject_duplicate_corpus(new_pairs: Sequence[LanguagePairIndex], parent_dataset: BinarizedDataset) -> None:
    """Raise `UserError` if all `new_pairs` are in `parent_dataset`, judged by their sentence and character counts."""
    signatures = {
        (pair.languages, pair.record_count, pair.character_counts) for pair in parent_dataset.get_split("train").pairs
    }
    if all((pair.languages, pair.record_count, pair.character_counts) in signatures for pair in new_pairs):
        names = ", ".join("-".join(pair.languages) for pair in new_pairs)
        raise UserError(f"the model was already trained on this text for {names}; pass other languages or other text")


def append_parent_data(
    new_splits: Mapping[str, list[LanguagePairIndex]],
    parent_dataset: BinarizedDataset,
    parent: StoredModel,
    directory: Path,
    dtype: np.dtype,
) -> dict[str, list[LanguagePairIndex]]:
    """Append the parent's data to the token files in `directory`, as `dtype`, and return the merged splits.

    Token ids are copied unchanged. The training split keeps the language pairs that `parent` was trained on, in
    addition to new text in the same languages. A new held-out set replaces the parent's for the same language pair.
    """
    trained_pairs = {frozenset((entry["source"], entry["target"])) for entry in parent.directions}
    merged_splits = {name: list(pairs) for name, pairs in new_splits.items()}
    for name, split in parent_dataset.splits.items():
        replaced_pairs = {pair.languages for pair in new_splits.get(name, ())}
        with get_tokens_path(directory, name).open("ab") as file:
            for pair in split.pairs:
                is_trained, is_replaced = frozenset(pair.languages) in trained_pairs, pair.languages in replaced_pairs
                if is_trained if name == "train" else not is_replaced:
                    buckets = []
                    for bucket in pair.buckets:
                        buckets.append(replace(bucket, offset=file.tell() // dtype.itemsize, first_image_index=-1))
                        token_ids = split.get_records(pair, bucket).reshape(-1)
                        for start in range(0, len(token_ids), COPY_CHUNK_SIZE):
                            file.write(token_ids[start : start + COPY_CHUNK_SIZE].astype(dtype).data)
                    checksum = split.compute_text_checksum(pair) if pair.has_images else pair.checksum
                    copy = replace(pair, buckets=tuple(buckets), checksum=checksum, from_parent=True)
                    merged_splits.setdefault(name, []).append(copy)
    return merged_splits


@dataclass(frozen=True)
class ExtensionSummary:
    """The effect of an extension on the vocabulary and on tokenization. `str` formats it as a report."""

    kept_piece_count: int
    added_piece_count: int
    dropped_piece_count: int
    related_languages: Mapping[str, str]  # new language -> the parent's language that initializes it
    tokens_per_sentence: Mapping[str, tuple[float, float]]  # language of the new corpus -> (before, after)
    # The fraction of the parent's sentences whose tokenization changed: (with a source language, without).
    resegmented_fractions: tuple[float, float] | None

    def __str__(self) -> str:
        rows = [
            [language, self.related_languages.get(language, "(existing)"), *token_counts]
            for language, token_counts in self.tokens_per_sentence.items()
        ]
        headers = ["language", "initialized from", "tokens per sentence, before", "after"]
        resegmented = "not measured without --data"
        if self.resegmented_fractions is not None:
            resegmented = "{:.1%} of sentences with --from, {:.1%} without".format(*self.resegmented_fractions)
        return (
            f"pieces: {self.kept_piece_count:,} kept, {self.added_piece_count:,} added, "
            f"{self.dropped_piece_count:,} dropped\n"
            f"parent data that is now tokenized differently: {resegmented}\n\n"
            + tabulate(rows, headers, floatfmt=".1f", disable_numparse=[0, 1])
        )


def summarize_extension(
    parent_vocabulary: Vocabulary,
    dataset: BinarizedDataset,
    parent_dataset: BinarizedDataset | None,
    related_languages: Mapping[str, str],
) -> ExtensionSummary:
    """Compare `parent_vocabulary` with the vocabulary of `dataset`, on samples of the new and the parent's text."""
    old, new = parent_vocabulary, dataset.vocabulary
    kept_count = len(set(old.pieces) & set(new.pieces))
    tokens_per_sentence = {
        language: (
            fmean(map(len, _tokenize_lines(old, lines, language))),
            fmean(map(len, _tokenize_lines(new, lines, language))),
        )
        for language, lines in _sample_text(dataset, include_parent_data=False).items()
    }
    resegmented = None
    if parent_dataset is not None:
        text = _sample_text(parent_dataset, include_parent_data=True)
        with_language, without_language = (
            fmean(
                before != after
                for language, lines in text.items()
                for before, after in zip(
                    *(
                        _tokenize_lines(vocabulary, lines, language if use_language else None)
                        for vocabulary in (old, new)
                    ),
                    strict=True,
                )
            )
            for use_language in (True, False)
        )
        resegmented = with_language, without_language
    return ExtensionSummary(
        kept_count, len(new) - kept_count, len(old) - kept_count, related_languages, tokens_per_sentence, resegmented
    )


def _tokenize_lines(vocabulary: Vocabulary, lines: Sequence[str], language: str | None) -> list[list[str]]:
    encoded = vocabulary.encode(lines, language if language in vocabulary.languages else None)
    return [[vocabulary.pieces[token_id] for token_id in token_ids] for token_ids in encoded]


def _sample_text(dataset: BinarizedDataset, include_parent_data: bool) -> dict[str, list[str]]:
    """Return training sentences by language, sampled from each language pair in proportion to its size."""
    split = dataset.get_split("train")
    text: dict[str, list[str]] = defaultdict(list)
    pairs = [pair for pair in split.pairs if include_parent_data or not pair.from_parent]
    total_count = sum(pair.record_count for pair in pairs)
    for pair in pairs:
        sample = sample_pairs(split, pair, 1 + SUMMARY_SAMPLE_SIZE * pair.record_count // total_count)
        for side, language in enumerate(pair.languages):
            text[language] += dataset.vocabulary.decode(record[side] for record in sample)
    return dict(sorted(text.items()))
