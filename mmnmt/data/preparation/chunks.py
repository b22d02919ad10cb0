"""Read each bitext once into chunks on disk, which the later stages process in parallel."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, islice
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from mmnmt.corpus.bitext import Bitext, PairIterator
from mmnmt.corpus.filters import DropReason, compute_drop_reasons, detect_wrong_language
from mmnmt.data.preparation.options import Options
from mmnmt.text.normalization import normalize_text

CHUNK_CHARACTERS = 4_000_000
CHUNK_PAIRS = 100_000


@dataclass(frozen=True)
class Chunk:
    """Temporary files with a common `stem` that hold `row_count` sentence pairs: each side's text, and arrays.

    The arrays `hashes` and `characters` have shape [side_count, row_count]. `reasons` [row_count] holds a `DropReason`,
    or 0 for a kept pair. Monolingual text has one side. Image names are stored as the text of an additional side.
    """

    stem: Path
    split: str
    languages: tuple[str, ...]  # sorted, so that de-en and en-de corpora are merged
    row_count: int
    has_images: bool

    def get_path(self, suffix: str) -> Path:
        return self.stem.with_suffix(f".{suffix}")

    def load_array(self, name: str) -> np.ndarray:
        return np.load(self.get_path(f"{name}.npy"))

    def save_array(self, name: str, array: np.ndarray) -> None:
        np.save(self.get_path(f"{name}.npy"), array)

    def load_lines(self, side: int, mask: np.ndarray) -> list[bytes]:
        """Return the UTF-8 sentences of `side` where `mask` [row_count] is true."""
        return list(compress(self.get_path(f"text{side}").read_bytes().split(b"\n"), mask.tolist()))

    def load_image_names(self, mask: np.ndarray) -> list[bytes]:
        """Return the image names where `mask` [row_count] is true; empty for a pair without an image."""
        return self.load_lines(len(self.languages), mask) if self.has_images else [b""] * int(mask.sum())

    def load_keep_mask(self) -> np.ndarray:
        """Return a mask [row_count] of the pairs that no filter has dropped so far."""
        return self.load_array("reasons") == 0


def split_into_chunks(directory: Path, options: Options, indexed_bitext: tuple[int, Bitext]) -> list[Chunk]:
    """Write a bitext as normalized chunks in `directory`, and return them. Its index makes the file names unique."""
    index, bitext = indexed_bitext
    languages, has_images = tuple(sorted(bitext.languages)), bitext.image_list_path is not None
    chunks: list[Chunk] = []
    rows = bitext.read_pairs_with_images() if has_images else bitext.read_pairs()
    for columns in _batch_columns(rows, len(languages) + has_images):
        chunk = Chunk(directory / f"{index}-{len(chunks)}", bitext.split, languages, len(columns[0]), has_images)
        sides = [list(map(normalize_text, columns[bitext.languages.index(language)])) for language in languages]
        write_chunk(chunk, [*sides, *columns[len(languages) :]], options)
        chunks.append(chunk)
    return chunks


def hash_lines(lines: Iterable[bytes]) -> np.ndarray:
    """Return the 64-bit hash of each line, with shape [line_count]."""
    return np.fromiter(map(xxh3_64_intdigest, lines), np.uint64)


def write_chunk(chunk: Chunk, columns: Sequence[Sequence[str]], options: Options) -> None:
    """Write the files of `chunk`, and apply the per-pair filters to training data.

    `columns` holds the sentences of each side, followed by the image names if `chunk.has_images`.
    """
    sides, hashes = columns[: len(chunk.languages)], np.empty((len(columns), chunk.row_count), np.uint64)
    for side, lines in enumerate(columns):
        encoded = list(map(str.encode, lines))
        chunk.get_path(f"text{side}").write_bytes(b"\n".join(encoded))
        hashes[side] = hash_lines(encoded)
    lengths = np.stack([np.fromiter(map(len, lines), np.int32) for lines in sides])
    chunk.save_array("hashes", hashes[: len(sides)])
    chunk.save_array("characters", lengths)
    reasons = (
        compute_drop_reasons(sides, lengths, options.keep, options.max_ratio)
        if chunk.split == "train"
        else np.zeros(chunk.row_count, np.uint8)
    )
    chunk.save_array("reasons", reasons)


def mark_wrong_language(chunk: Chunk) -> None:
    """Drop the pairs of `chunk` with a side that language ID assigns to another language."""
    reasons = chunk.load_array("reasons")
    for side, language in enumerate(chunk.languages):
        keep_mask = reasons == 0
        is_wrong = detect_wrong_language([line.decode() for line in chunk.load_lines(side, keep_mask)], language)
        reasons[np.flatnonzero(keep_mask)[is_wrong]] = DropReason.wrong_language
    chunk.save_array("reasons", reasons)


def group_by_language_pair(chunks: Sequence[Chunk], split: str) -> dict[tuple[str, ...], list[Chunk]]:
    """Return the `chunks` of `split` by language pair, with sorted keys."""
    chunks_by_pair: dict[tuple[str, ...], list[Chunk]] = {}
    for chunk in chunks:
        if chunk.split == split:
            chunks_by_pair.setdefault(chunk.languages, []).append(chunk)
    return dict(sorted(chunks_by_pair.items()))


def _batch_columns(rows: PairIterator, column_count: int) -> Iterator[list[list[str]]]:
    """Yield `rows` transposed into columns, in batches of about `CHUNK_CHARACTERS` or `CHUNK_PAIRS`."""
    columns: list[list[str]] = [[] for _ in range(column_count)]
    character_count = 0
    while block := list(islice(rows, 100)):
        for column, lines in zip(columns, zip(*block, strict=True), strict=True):
            column += lines
            character_count += sum(map(len, lines))
        if character_count >= CHUNK_CHARACTERS or len(columns[0]) >= CHUNK_PAIRS:
            yield columns
            columns, character_count = [[] for _ in range(column_count)], 0
    if columns[0]:
        yield columns
