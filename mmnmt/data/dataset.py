"""The binarized dataset: a directory with the vocabulary, `data.json`, and one `SPLIT.tokens` file per split.

A language pair is stored once for both directions, as length buckets of fixed-size records. A record holds the token
ids of the first language and then those of the second, each padded to the bucket's length, without tag or EOS. A
record's offset therefore follows from its index: no index file exists, and nothing loaded grows with the corpus.
Training pairs are bucketed by the length of their longer side. A validation or test pair is one bucket in file order.

Monolingual text is stored as a pair with one side. If lines have images, `SPLIT.images` holds for each record a line
index into `SPLIT.image_names`, or -1.
"""

import json
import mmap
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np
from tqdm import tqdm
from xxhash import xxh3_64

from mmnmt.corpus.lines import read_lines
from mmnmt.errors import UserError
from mmnmt.storage.manifest import read_manifest
from mmnmt.vocab.vocabulary import BOS, EOS, PAD, Vocabulary

FORMAT = 1
MANIFEST_FILE = "data.json"
IMAGE_INDEX_DTYPE = np.dtype("<i4")
CORRUPTION_HINT = "copy the data or prepare it again"
# When a token file is mapped, this many evenly spaced ranges of this many tokens are validated, whatever its size.
SAMPLE_COUNT, SAMPLE_LENGTH = 128, 2048
CHECKSUM_BLOCK_LENGTH = 2**22  # tokens hashed at a time


@dataclass(frozen=True)
class LengthBucket:
    """Consecutive records of one language pair with the same padded length."""

    padded_length: int
    record_count: int
    offset: int  # of the first record in the split's token file, in tokens
    token_counts: tuple[int, ...]  # for each side, without padding
    first_image_index: int = -1  # the first record's position in `Split.image_indices`; -1 if the pair has no images


@dataclass(frozen=True)
class LanguagePairIndex:
    """The location and statistics of one language pair's records in a split."""

    languages: tuple[str, ...]  # two, or one for monolingual text
    buckets: tuple[LengthBucket, ...]
    character_counts: tuple[int, ...]  # for each side
    checksum: str  # of the token ids and image names; a resume compares it
    drop_counts: dict[str, int] = field(default_factory=dict)  # filtered sentence pairs, by `DropReason` name
    from_parent: bool = False  # copied by `extend` from the parent model's data; `languages` may then occur twice

    @property
    def record_count(self) -> int:
        return sum(bucket.record_count for bucket in self.buckets)

    @property
    def is_monolingual(self) -> bool:
        return len(self.languages) == 1

    @property
    def has_images(self) -> bool:
        return self.buckets[0].first_image_index >= 0


@dataclass(frozen=True)
class Direction:
    """A stored language pair with one side as the source. Monolingual text is both source and target."""

    pair: LanguagePairIndex
    source_side: int

    @property
    def target_side(self) -> int:
        return len(self.pair.languages) - 1 - self.source_side

    @property
    def source(self) -> str:
        return self.pair.languages[self.source_side]

    @property
    def target(self) -> str:
        return self.pair.languages[self.target_side]

    @property
    def name(self) -> str:
        return f"{self.source}-{self.target}"


class Split:
    """The records of `pairs` in the token file `path`. Files are memory-mapped on first access."""

    def __init__(self, path: Path, pairs: list[LanguagePairIndex], vocab_size: int) -> None:
        self.path, self.pairs, self.vocab_size, self.dtype = path, pairs, vocab_size, get_token_dtype(vocab_size)

    @cached_property
    def token_ids(self) -> np.ndarray:
        """The whole token file as a flat read-only array. Raises `UserError` if a sample of it is corrupt."""
        ids = map_array(self.path, self.dtype, self._count_tokens())
        with self.path.open("rb") as file:  # not through the mapping, whose pages would stay resident
            for offset in compute_sample_offsets(len(ids)):
                file.seek(offset * self.dtype.itemsize)
                sample = np.frombuffer(file.read(SAMPLE_LENGTH * self.dtype.itemsize), self.dtype)
                # Records never contain BOS or EOS. BOS is 0, so this detects zeroed blocks and holes.
                if len(invalid := np.flatnonzero((sample == BOS) | (sample == EOS) | (sample >= self.vocab_size))):
                    position = (offset + invalid[0]) * self.dtype.itemsize
                    raise UserError(
                        f"{self.path} is corrupt: invalid token id {sample[invalid[0]]} at byte {position}; "
                        f"{CORRUPTION_HINT}"
                    )
        return ids

    def _count_tokens(self) -> int:
        """Return the expected length of the token file, including padding."""
        buckets = ((bucket, len(pair.languages)) for pair in self.pairs for bucket in pair.buckets)
        return max(
            bucket.offset + side_count * bucket.padded_length * bucket.record_count for bucket, side_count in buckets
        )

    @cached_property
    def image_indices(self) -> np.ndarray:
        """An index into `image_names`, or -1, for each record of the language pairs that have images."""
        count = sum(pair.record_count for pair in self.pairs if pair.has_images)
        return (
            map_array(get_image_paths(self.path)[0], IMAGE_INDEX_DTYPE, count)
            if count
            else np.empty(0, IMAGE_INDEX_DTYPE)
        )

    @cached_property
    def image_names(self) -> list[str]:
        return list(read_lines(get_image_paths(self.path)[1])) if len(self.image_indices) else []

    @property
    def directions(self) -> list[Direction]:
        """Both directions of each bilingual pair, sorted by target and then source."""
        directions = (Direction(pair, side) for pair in self.pairs if not pair.is_monolingual for side in (0, 1))
        return sorted(directions, key=lambda direction: (direction.target, direction.source))

    @property
    def monolingual_directions(self) -> list[Direction]:
        return [Direction(pair, 0) for pair in self.pairs if pair.is_monolingual]

    def get_records(self, pair: LanguagePairIndex, bucket: LengthBucket) -> np.ndarray:
        """Return a view of the token ids of `bucket`, with shape [record_count, side_count, padded_length]."""
        size = len(pair.languages) * bucket.padded_length * bucket.record_count
        return self.token_ids[bucket.offset :][:size].reshape(bucket.record_count, -1, bucket.padded_length)

    def iter_sentences(self, direction: Direction) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the source and target token ids of each record without padding, in stored order."""
        for bucket in direction.pair.buckets:
            for record in self.get_records(direction.pair, bucket):
                source, target = record[direction.source_side], record[direction.target_side]
                yield source[source != PAD], target[target != PAD]

    def get_image_names(self, pair: LanguagePairIndex) -> list[str]:
        """Return the image name of each record of `pair` in stored order; an empty string if it has none."""
        if not pair.has_images:
            return [""] * pair.record_count
        indices = self.image_indices[pair.buckets[0].first_image_index :][: pair.record_count].tolist()
        return [self.image_names[index] if index >= 0 else "" for index in indices]

    def find_corrupt_pairs(self) -> list[LanguagePairIndex]:
        """Read the split's files completely, and return the language pairs that do not match their checksum."""
        ids = map_array(self.path, self.dtype, self._count_tokens(), read_ahead=True)
        return [
            pair
            for pair in tqdm(self.pairs, desc=f"verifying {self.path.name}", disable=None, leave=False)
            if not self._matches_checksum(pair, self._hash_tokens(ids, pair, self.dtype))
            # `extend` keeps a pair's checksum when it converts the parent's 16-bit ids to 32 bits.
            and not (pair.from_parent and self._matches_checksum(pair, self._hash_tokens(ids, pair, np.dtype("<u2"))))
        ]

    def compute_text_checksum(self, pair: LanguagePairIndex) -> str:
        """Return the checksum that `pair` has without its images. Raises `UserError` if it is corrupt."""
        ids = map_array(self.path, self.dtype, self._count_tokens(), read_ahead=True)
        text_checksum = self._hash_tokens(ids, pair, self.dtype)
        if not self._matches_checksum(pair, text_checksum):
            raise UserError(
                f"{self.path} is corrupt: checksum mismatch in {'-'.join(pair.languages)}; {CORRUPTION_HINT}"
            )
        return text_checksum

    def _hash_tokens(self, ids: np.ndarray, pair: LanguagePairIndex, dtype: np.dtype) -> str:
        """Return the checksum of the token ids of `pair`, as `dtype`."""
        digests = []
        for bucket in pair.buckets:
            hasher = xxh3_64()
            bucket_ids = ids[bucket.offset :][: len(pair.languages) * bucket.padded_length * bucket.record_count]
            for start in range(0, len(bucket_ids), CHECKSUM_BLOCK_LENGTH):
                block = bucket_ids[start : start + CHECKSUM_BLOCK_LENGTH]
                hasher.update((block if block.dtype == dtype else block.clip(max=2**16 - 1).astype(dtype)).data)
            digests.append(hasher.digest())
        return combine_bucket_digests(digests)

    def _matches_checksum(self, pair: LanguagePairIndex, text_checksum: str) -> bool:
        """Return whether `text_checksum` and the image names of `pair` give its stored checksum."""
        if not pair.has_images:
            return text_checksum == pair.checksum
        try:
            return add_names_to_checksum(text_checksum, map(str.encode, self.get_image_names(pair))) == pair.checksum
        except IndexError:  # an image index is out of range
            return False


class BinarizedDataset:
    """The output of `mmnmt prepare` in `directory`: a vocabulary and the non-empty splits."""

    def __init__(self, directory: Path) -> None:
        if not (directory / MANIFEST_FILE).is_file():
            raise UserError(f"{directory} is not prepared data (it has no {MANIFEST_FILE}); run `mmnmt prepare`")
        manifest = read_manifest(directory / MANIFEST_FILE, _Manifest, FORMAT, CORRUPTION_HINT)
        self.directory = directory
        self.vocabulary = Vocabulary.load(directory)
        self.splits = {
            name: Split(get_tokens_path(directory, name), list(map(_deserialize_pair, pairs)), len(self.vocabulary))
            for name, pairs in manifest["splits"].items()
            if pairs
        }

    def get_split(self, name: str) -> Split:
        """Return the split `name`. Raises `UserError` if it does not exist."""
        if name not in self.splits:
            raise UserError(f"{self.directory} has no split {name!r}; it has: {', '.join(self.splits)}")
        return self.splits[name]

    def verify_checksums(self) -> None:
        """Read all token and image files. Raises `UserError` naming each language pair whose checksum differs."""
        corrupt = [(name, pair) for name, split in self.splits.items() for pair in split.find_corrupt_pairs()]
        if corrupt:
            names = ", ".join(f"{name} {'-'.join(pair.languages)}" for name, pair in corrupt)
            # `extend` of release 0.1.0 dropped the images of the pairs that it copied, but kept their checksums.
            note = (
                " (expected for a pair that had images before `mmnmt extend` 0.1.0 copied it)"
                if any(pair.from_parent for _, pair in corrupt)
                else ""
            )
            raise UserError(f"{self.directory} is corrupt: checksum mismatch in {names}{note}; {CORRUPTION_HINT}")


def combine_bucket_digests(digests: Iterable[bytes]) -> str:
    """Return a language pair's checksum, given the xxh3_64 digest of each of its buckets in order."""
    return xxh3_64(b"".join(digests)).hexdigest()


def add_names_to_checksum(checksum: str, image_names: Iterable[bytes]) -> str:
    """Return the checksum of a language pair with images, given that of its tokens and each record's image name."""
    return xxh3_64(b"\n".join([checksum.encode(), *image_names])).hexdigest()


def compute_sample_offsets(token_count: int) -> list[int]:
    """Return the start of each validated range in a file of `token_count` tokens. They cover a small file fully."""
    last_offset = max(0, token_count - SAMPLE_LENGTH)
    return sorted({last_offset * index // (SAMPLE_COUNT - 1) for index in range(SAMPLE_COUNT)})


def get_token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


def get_tokens_path(directory: Path, split: str) -> Path:
    return directory / f"{split}.tokens"


def get_image_paths(tokens_file: Path) -> tuple[Path, Path]:
    """Return the paths of the image indices and of the image names that belong to `tokens_file`."""
    return tokens_file.with_suffix(".images"), tokens_file.with_suffix(".image_names")


def map_array(path: Path, dtype: np.dtype, count: int, read_ahead: bool = False) -> np.ndarray:
    """Memory-map `path` as a read-only array of shape [count]. Raises `UserError` if the file has another size.

    `read_ahead` is off by default, because it would fetch a thousand records for each randomly sampled one.
    """
    expected_size, actual_size = count * dtype.itemsize, path.stat().st_size
    if actual_size != expected_size:
        raise UserError(f"{path} has {actual_size} bytes, not {expected_size}; {CORRUPTION_HINT}")
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if not read_ahead:
        mapped.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(mapped, dtype)


class _StoredBucket(TypedDict):
    """The keys of a `LengthBucket` in `data.json`, in the order of its fields."""

    width: int
    count: int
    offset: int
    tokens: tuple[int, ...]
    first_image: NotRequired[int]


class _StoredPair(TypedDict):
    """The keys of a `LanguagePairIndex` in `data.json`, in the order of its fields."""

    languages: tuple[str, ...]
    groups: list[_StoredBucket]
    characters: tuple[int, ...]
    checksum: str
    dropped: dict[str, int]
    inherited: NotRequired[bool]


class _Manifest(TypedDict):
    format: int
    splits: dict[str, list[_StoredPair]]


def write_manifest(directory: Path, splits: dict[str, list[LanguagePairIndex]]) -> None:
    """Write the `data.json` that indexes the token files in `directory`."""
    stored_splits = {split: list(map(_serialize_pair, pairs)) for split, pairs in splits.items()}
    (directory / MANIFEST_FILE).write_text(json.dumps({"format": FORMAT, "splits": stored_splits}), encoding="utf-8")


def _serialize_pair(pair: LanguagePairIndex) -> dict[str, object]:
    stored = dict(zip(_StoredPair.__annotations__, astuple(pair), strict=True))
    return stored | {"groups": [dict(zip(_StoredBucket.__annotations__, row, strict=True)) for row in stored["groups"]]}


def _deserialize_pair(stored: _StoredPair) -> LanguagePairIndex:
    buckets = tuple(
        LengthBucket(
            bucket["width"], bucket["count"], bucket["offset"], bucket["tokens"], bucket.get("first_image", -1)
        )
        for bucket in stored["groups"]
    )
    return LanguagePairIndex(
        stored["languages"],
        buckets,
        stored["characters"],
        stored["checksum"],
        stored["dropped"],
        stored.get("inherited", False),
    )
