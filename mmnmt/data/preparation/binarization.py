"""Resegment the tokenized chunks within their shortlists, bucket them by length, and write a split's files."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain, compress, islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
from xxhash import xxh3_64

from mmnmt.corpus.filters import DropReason
from mmnmt.data.dataset import (
    IMAGE_INDEX_DTYPE,
    LanguagePairIndex,
    LengthBucket,
    add_names_to_checksum,
    combine_bucket_digests,
    get_image_paths,
    get_token_dtype,
    get_tokens_path,
)
from mmnmt.data.preparation.chunks import Chunk
from mmnmt.data.preparation.tokenization import load_cached_vocabulary
from mmnmt.data.preparation.workers import WorkerPool
from mmnmt.vocab.vocabulary import EOS, PAD, ShortlistSegmenter


@dataclass(frozen=True)
class _PackedChunk:
    """Describes a chunk's `records` file, which holds its length buckets consecutively."""

    bucket_counts: dict[int, np.ndarray]  # padded length -> [record count, token count of each side]
    character_totals: np.ndarray  # [side_count]
    drops: Counter[str]


def compute_bucket_lengths(max_length: int) -> np.ndarray:
    """Return the padded lengths 4, 6, ... 16, 20, ... 32, 40, ... `max_length`: few shapes and little padding."""
    lengths = [4]
    while lengths[-1] < max_length:
        lengths.append(lengths[-1] + max(2, 2 ** (lengths[-1].bit_length() - 3)))
    return np.array([*lengths[:-1], max_length])


def count_drops(reasons: np.ndarray) -> Counter[str]:
    """Count the occurrences of each `DropReason` in `reasons`, by name."""
    return +Counter({reason.name: int((reasons == reason.value).sum()) for reason in DropReason})


def write_split(
    directory: Path,
    split: str,
    chunks_by_pair: dict[tuple[str, ...], list[Chunk]],
    max_length: int,
    workers: WorkerPool,
) -> list[LanguagePairIndex]:
    """Write the files of `split` into `directory`, which must contain the vocabulary, and return each pair's index."""
    dtype, pair_chunks = get_token_dtype(len(load_cached_vocabulary(directory))), list(chunks_by_pair.values())
    packed = workers.map(partial(_pack_chunk, directory, max_length), list(chain(*pair_chunks)), f"writing {split}")
    with get_tokens_path(directory, split).open("wb") as file:
        pairs = [_append_pair(file, dtype, chunks, list(islice(packed, len(chunks)))) for chunks in pair_chunks]
    return _write_image_files(get_tokens_path(directory, split), pairs, pair_chunks)


def _pack_chunk(vocabulary_directory: Path, max_length: int, chunk: Chunk) -> _PackedChunk:
    segmenters = map(load_cached_vocabulary(vocabulary_directory).get_segmenter, chunk.languages)
    sides = [_resegment_array(chunk.load_array(f"ids{side}"), segmenter) for side, segmenter in enumerate(segmenters)]
    ends = np.stack([np.flatnonzero(ids == EOS) for ids in sides])
    lengths = np.diff(ends, prepend=-1) - 1
    pair_lengths = lengths.max(axis=0)
    within_limit = pair_lengths <= (np.inf if chunk.split == "test" else max_length)
    if chunk.split == "train":
        bucket_lengths = compute_bucket_lengths(max_length)
        padded_lengths = bucket_lengths[np.searchsorted(bucket_lengths[:-1], pair_lengths)]
    else:
        padded_lengths = np.full(len(pair_lengths), pair_lengths[within_limit].max(initial=1))
    bucket_counts = {}
    with chunk.get_path("records").open("wb") as file:
        for padded_length in np.unique(padded_lengths[within_limit]).tolist():
            rows, columns = np.flatnonzero(within_limit & (padded_lengths == padded_length)), np.arange(padded_length)
            records = np.empty((len(rows), len(sides), padded_length), sides[0].dtype)
            for side, ids in enumerate(sides):
                row_lengths = lengths[side, rows, None]
                gathered = ids.take(ends[side, rows, None] - row_lengths + columns, mode="clip")
                records[:, side] = np.where(columns < row_lengths, gathered, PAD)
                chunk.get_path(f"ids{side}.npy").unlink(missing_ok=True)
            file.write(records.tobytes())
            bucket_counts[padded_length] = np.array([len(rows), *lengths[:, rows].sum(axis=1)])
    chunk.save_array("padded_lengths", np.where(within_limit, padded_lengths, 0).astype(np.int32))
    reasons = chunk.load_array("reasons")
    reasons[np.flatnonzero(reasons == 0)[~within_limit]] = DropReason.too_long
    return _PackedChunk(
        bucket_counts, chunk.load_array("characters")[:, reasons == 0].sum(axis=1), count_drops(reasons)
    )


def _resegment_array(ids: np.ndarray, segmenter: ShortlistSegmenter) -> np.ndarray:
    """Compute `segmenter.resegment_ids(ids)` with array operations."""
    counts = np.bincount(ids)
    unique_ids = np.flatnonzero(counts)
    segmentations = [segmenter[id_] for id_ in unique_ids.tolist()]
    lengths = np.zeros(len(counts), np.int64)
    lengths[unique_ids] = list(map(len, segmentations))
    repeats = lengths[ids]
    offsets = np.repeat(np.cumsum(lengths)[ids] - np.cumsum(repeats), repeats)
    return np.fromiter(chain(*segmentations), ids.dtype)[offsets + np.arange(len(offsets))]


def _append_pair(
    file: BinaryIO, dtype: np.dtype, chunks: Sequence[Chunk], packed: Sequence[_PackedChunk]
) -> LanguagePairIndex:
    """Merge the `chunks` of one language pair bucket by bucket at the end of `file`."""
    lengths = sorted({length for part in packed for length in part.bucket_counts})
    stored_lengths = {length: length if chunks[0].split == "train" else lengths[-1] for length in lengths}
    buckets, offset, side_count = [], file.seek(0, 2) // dtype.itemsize, len(chunks[0].languages)
    for stored_length in sorted(set(stored_lengths.values())):
        parts = (
            counts
            for part in packed
            for length, counts in part.bucket_counts.items()
            if stored_lengths[length] == stored_length
        )
        record_count, *token_counts = np.sum(list(parts), axis=0).tolist()
        buckets.append(LengthBucket(stored_length, record_count, offset, tuple(token_counts)))
        offset += side_count * stored_length * record_count
    cursors = {bucket.padded_length: bucket.offset * dtype.itemsize for bucket in buckets}
    hashers = {bucket.padded_length: xxh3_64() for bucket in buckets}
    for chunk, part in zip(chunks, packed, strict=True):
        with chunk.get_path("records").open("rb") as source:
            for length, (record_count, *_) in part.bucket_counts.items():
                records = np.fromfile(source, dtype, side_count * length * record_count).reshape(-1, length)
                if length < (stored_length := stored_lengths[length]):
                    records = np.pad(records, ((0, 0), (0, stored_length - length)), constant_values=PAD)
                file.seek(cursors[stored_length])
                cursors[stored_length] += file.write(records.data)
                hashers[stored_length].update(records.data)
        chunk.get_path("records").unlink()
    checksum = combine_bucket_digests(hasher.digest() for hasher in hashers.values())
    character_counts = tuple(np.sum([part.character_totals for part in packed], axis=0).tolist())
    drops = sum((part.drops for part in packed), Counter[str]())
    return LanguagePairIndex(
        chunks[0].languages, tuple(buckets), character_counts, checksum, dict(sorted(drops.items()))
    )


def _write_image_files(
    tokens_file: Path, pairs: Sequence[LanguagePairIndex], pair_chunks: Sequence[Sequence[Chunk]]
) -> list[LanguagePairIndex]:
    """Write the image files of `tokens_file`. Return `pairs` with their image offsets and updated checksums."""
    indices_by_name: dict[bytes, int] = {}
    indices: list[int] = []
    updated_pairs = []
    for pair, chunks in zip(pairs, pair_chunks, strict=True):
        names = _load_stored_image_names(chunks) if any(chunk.has_images for chunk in chunks) else []
        if any(names):
            starts = accumulate((bucket.record_count for bucket in pair.buckets), initial=len(indices))
            buckets = tuple(
                replace(bucket, first_image_index=start) for bucket, start in zip(pair.buckets, starts, strict=False)
            )
            checksum = add_names_to_checksum(pair.checksum, names)
            pair = replace(pair, buckets=buckets, checksum=checksum)
            indices += (indices_by_name.setdefault(name, len(indices_by_name)) if name else -1 for name in names)
        updated_pairs.append(pair)
    if indices:
        indices_path, names_path = get_image_paths(tokens_file)
        np.array(indices, IMAGE_INDEX_DTYPE).tofile(indices_path)
        names_path.write_bytes(b"".join(name + b"\n" for name in indices_by_name))
    return updated_pairs


def _load_stored_image_names(chunks: Sequence[Chunk]) -> list[bytes]:
    """Return the image name of each record of one language pair, in stored order."""
    lengths = np.concatenate([chunk.load_array("padded_lengths") for chunk in chunks])  # 0 for a pair that is too long
    kept_names = (name for chunk in chunks for name in chunk.load_image_names(chunk.load_keep_mask()))
    names = list(compress(kept_names, lengths.tolist()))
    if chunks[0].split != "train":
        return names
    return [names[row] for row in np.argsort(lengths[lengths > 0], kind="stable")]
