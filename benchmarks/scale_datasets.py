"""Synthetic datasets of any size in mmnmt's format and in fairseq's, with the same sentence counts and lengths."""

import itertools
import string
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mmnmt.data.dataset import (
    SAMPLE_LENGTH,
    LanguagePairIndex,
    LengthBucket,
    compute_sample_offsets,
    get_token_dtype,
    get_tokens_path,
    write_manifest,
)
from mmnmt.data.preparation.binarization import compute_bucket_lengths
from mmnmt.vocab.training import train_model
from mmnmt.vocab.vocabulary import EOS, Vocabulary

MAX_DENSE_PAIRS = 10_000_000  # the token file of a larger dataset is sparse, and its holes read as id 0
BUCKET_LENGTHS = compute_bucket_lengths(128)


def list_private_use_languages(count: int) -> list[str]:
    """Return `count` codes from the range that ISO 639 reserves for private use."""
    codes = (
        f"q{second}{third}" for second, third in itertools.product(string.ascii_lowercase[:20], string.ascii_lowercase)
    )
    return list(itertools.islice(codes, count))


def compute_bucket_sizes(pair_count: int, language_count: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each language with its record count per length bucket. Sizes are Zipfian; the median length is about 20."""
    language_weights = 1 / np.arange(1, language_count + 1)
    length_weights = np.exp(-(np.log(BUCKET_LENGTHS / 20) ** 2) / 0.7)
    counts = np.outer(language_weights / language_weights.sum(), length_weights / length_weights.sum()) * pair_count
    return zip(list_private_use_languages(language_count), np.maximum(1, counts.round().astype(np.int64)), strict=True)


def write_synthetic_dataset(directory: Path, pair_count: int, direction_count: int) -> Vocabulary:
    """Write an English-centric training split of random tokens into `directory`, and return its vocabulary."""
    directory.mkdir(parents=True)
    languages = ["en", *list_private_use_languages(direction_count // 2)]
    model = train_model(
        {"word": 10, "other": 10}, languages, 1000, exact_size=False, model_type="bpe", character_coverage=1.0
    )
    allowed_ids = Vocabulary(model, {}).common_ids
    vocabulary = Vocabulary(model, dict.fromkeys(languages, allowed_ids))
    vocabulary.save(directory)

    dtype, pair_indexes, offset = get_token_dtype(len(vocabulary)), [], 0
    block = np.random.default_rng(0).choice(allowed_ids[allowed_ids != EOS], 2**22).astype(dtype)
    for language, counts in compute_bucket_sizes(pair_count, direction_count // 2):
        buckets = []
        for length, count in zip(BUCKET_LENGTHS.tolist(), counts.tolist(), strict=True):
            buckets.append(LengthBucket(length, count, offset, (length * count, length * count)))
            offset += 2 * length * count
        pair_indexes.append(LanguagePairIndex(("en", language), tuple(buckets), (0, 0), checksum=language))
    with get_tokens_path(directory, "train").open("wb") as file:
        if pair_count <= MAX_DENSE_PAIRS:
            for start in range(0, offset, len(block)):
                block[: offset - start].tofile(file)
        else:  # only the ranges that are validated when the file is mapped
            for start in compute_sample_offsets(offset):
                file.seek(start * dtype.itemsize)
                file.write(block[:SAMPLE_LENGTH].data)
        file.truncate(offset * dtype.itemsize)
    write_manifest(directory, {"train": pair_indexes})
    return vocabulary


def write_fairseq_dataset(directory: Path, pair_count: int, direction_count: int, vocab_size: int) -> list[str]:
    """Write the equivalent of fairseq-preprocess's output, with sparse token files. Return the direction names."""
    directory.mkdir(parents=True)
    (directory / "dict.txt").write_text("".join(f"piece{index} 1\n" for index in range(vocab_size)))
    names = []
    for language, counts in compute_bucket_sizes(pair_count, direction_count // 2):
        lengths = np.random.default_rng(0).permutation(np.repeat(BUCKET_LENGTHS + 1, counts)).astype("<i4")
        ends = np.cumsum(lengths, dtype="<i8") * 2
        header = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, 8, len(lengths))  # version 1; type 8 is uint16
        for side in ("en", language):
            stem = f"train.en-{language}.{side}"
            (directory / f"{stem}.idx").write_bytes(header + lengths.tobytes() + (ends - 2 * lengths).tobytes())
            with (directory / f"{stem}.bin").open("wb") as file:
                file.truncate(ends[-1])
            for suffix in ("idx", "bin"):
                (directory / f"train.{language}-en.{side}.{suffix}").symlink_to(f"{stem}.{suffix}")
        names += [f"en-{language}", f"{language}-en"]
    return names
