"""The stages that compare sentence hashes: leak removal, deduplication and the automatic validation split."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmnmt.corpus.filters import DropReason, mark_dropped
from mmnmt.data.preparation.chunks import Chunk, group_by_language_pair, hash_lines, write_chunk
from mmnmt.data.preparation.options import Options

PARTITION_PAIRS = 2_000_000  # how many hashes are sorted in memory at once
ENTRY_DTYPE = np.dtype([("hash", "<u8"), ("index", "<i8")])
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # an odd constant that makes combining two hashes order-dependent


def collect_sentence_hashes(chunks: Sequence[Chunk]) -> np.ndarray:
    """Return the sorted unique hashes of the sentences on all sides of `chunks`."""
    return np.unique(
        np.concatenate([np.empty(0, np.uint64), *(chunk.load_array("hashes").ravel() for chunk in chunks)])
    )


def mark_leaks(held_out_path: Path, chunk: Chunk) -> None:
    """Drop the pairs of `chunk` whose sentences are all among the sorted hashes in the .npy file `held_out_path`."""
    reasons = chunk.load_array("reasons")
    is_held_out = _is_in_sorted(chunk.load_array("hashes"), np.load(held_out_path, mmap_mode="r"))
    mark_dropped(reasons, is_held_out.all(axis=0), DropReason.leaked)
    chunk.save_array("reasons", reasons)


def mark_duplicates(chunks: Sequence[Chunk]) -> None:
    """Drop all but the first occurrence of each (sentence pair, image name) in the `chunks` of one language pair.

    The hashes are partitioned on disk, so that equal ones are in one partition that is small enough to sort.
    """
    starts = np.cumsum([0, *(chunk.row_count for chunk in chunks)])
    paths = [chunks[0].get_path(f"partition{index}") for index in range(math.ceil(starts[-1] / PARTITION_PAIRS))]
    for chunk, start in zip(chunks, starts, strict=False):
        hashes = chunk.load_array("hashes")
        entries = np.empty(chunk.row_count, ENTRY_DTYPE)
        entries["hash"], entries["index"] = hashes[0] * HASH_MULTIPLIER + hashes[-1], start + np.arange(chunk.row_count)
        if chunk.has_images:
            entries["hash"] ^= hash_lines(chunk.load_image_names(np.ones(chunk.row_count, bool))) ^ hash_lines([b""])
        partition_indices = (entries["hash"] >> np.uint64(32)) % np.uint64(len(paths))
        order = np.argsort(partition_indices, kind="stable")
        partitions = np.split(entries[order], np.searchsorted(partition_indices[order], np.arange(1, len(paths))))
        for path, partition in zip(paths, partitions, strict=True):
            with path.open("ab") as file:
                file.write(partition.tobytes())
    is_duplicate = np.memmap(chunks[0].get_path("duplicates"), bool, "w+", shape=int(starts[-1]))
    for path in paths:
        entries = np.fromfile(path, ENTRY_DTYPE)
        path.unlink()
        is_duplicate[np.delete(entries["index"], np.unique(entries["hash"], return_index=True)[1])] = True
    for chunk, start in zip(chunks, starts, strict=False):
        reasons = chunk.load_array("reasons")
        mark_dropped(reasons, is_duplicate[start : start + chunk.row_count], DropReason.duplicate)
        chunk.save_array("reasons", reasons)


def create_validation_sets(chunks: Sequence[Chunk], options: Options) -> list[Chunk]:
    """Return a new validation chunk for each language pair without one, and drop its sentences from all training data.

    Each language pair contributes the sentences with the lowest hashes in whichever of its languages is in more pairs.
    Pairs that share text thus select the same sentences, and a multi-way corpus loses the same rows in every pair.
    """
    train_chunks = group_by_language_pair(chunks, "train")
    pair_counts = Counter(language for pair in train_chunks for language in pair)
    ranks = {language: rank for rank, (language, _) in enumerate(pair_counts.most_common())}
    held_out_hashes = np.empty(0, np.uint64)
    valid_chunks: list[Chunk] = []
    missing_pairs = train_chunks.keys() - group_by_language_pair(chunks, "valid").keys()
    for pair in sorted(missing_pairs, key=lambda pair: sorted(ranks[language] for language in pair)):
        kept_count = sum(int(chunk.load_keep_mask().sum()) for chunk in train_chunks[pair])
        if size := min(options.valid_size, round(kept_count / 20)):
            key_side = int(ranks[pair[-1]] < ranks[pair[0]])
            *sides, image_names = _select_validation_rows(train_chunks[pair], key_side, size, held_out_hashes)
            stem = chunks[0].stem.with_name(f"valid-{len(valid_chunks)}")
            valid_chunks.append(Chunk(stem, "valid", pair, len(image_names), any(image_names)))
            write_chunk(valid_chunks[-1], [*sides, image_names] if any(image_names) else sides, options)
            held_out_hashes = np.union1d(held_out_hashes, valid_chunks[-1].load_array("hashes"))
    for chunk in (chunk for chunk in chunks if valid_chunks and chunk.split == "train"):
        reasons = chunk.load_array("reasons")
        mark_dropped(
            reasons, _is_in_sorted(chunk.load_array("hashes"), held_out_hashes).any(axis=0), DropReason.split_off
        )
        chunk.save_array("reasons", reasons)
    return valid_chunks


def _select_validation_rows(
    chunks: Sequence[Chunk], key_side: int, size: int, held_out_hashes: np.ndarray
) -> list[list[str]]:
    """Return the columns (each side, then the image names) of the `size` rows with the lowest hashes on `key_side`."""
    best = np.empty((3, 0), np.uint64)  # key, chunk index, row
    for index, chunk in enumerate(chunks):
        hashes, rows = chunk.load_array("hashes"), np.flatnonzero(chunk.load_keep_mask())
        is_new = ~_is_in_sorted(hashes, held_out_hashes).all(axis=0)  # rows that are already held out sort first
        keys = (hashes[key_side] >> np.uint64(1)) | (is_new.astype(np.uint64) << np.uint64(63))
        if best.shape[1] == size:
            rows = rows[keys[rows] < best[0, -1]]
        best = np.hstack([best, np.stack([keys[rows], np.full(len(rows), index, np.uint64), rows.astype(np.uint64)])])
        best = best[:, np.unique(best[0], return_index=True)[1][:size]]
    sides: list[list[str]] = [[] for _ in chunks[0].languages]
    image_names: list[str] = []
    for index in np.unique(best[1]).tolist():
        mask = np.zeros(chunks[index].row_count, bool)
        mask[best[2, best[1] == index]] = True
        for side, lines in enumerate(sides):
            lines += map(bytes.decode, chunks[index].load_lines(side, mask))
        image_names += map(bytes.decode, chunks[index].load_image_names(mask))
    return [*sides, image_names]


def _is_in_sorted(hashes: np.ndarray, sorted_hashes: np.ndarray) -> np.ndarray:
    """Return `np.isin(hashes, sorted_hashes)` by binary search."""
    if not len(sorted_hashes):
        return np.zeros(hashes.shape, bool)
    return sorted_hashes[np.searchsorted(sorted_hashes[:-1], hashes)] == hashes
