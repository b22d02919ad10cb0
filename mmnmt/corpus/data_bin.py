"""Reader that decodes a fairseq `data-bin` of SentencePiece pieces back into text."""

import logging
import re
import struct
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from mmnmt.corpus.bitext import Bitext, NotACorpusError, PairIterator, infer_split, replace_line_breaks
from mmnmt.corpus.languages import list_hyphen_splits
from mmnmt.corpus.lines import read_lines
from mmnmt.errors import UserError

logger = logging.getLogger(__name__)

HEADER = struct.Struct("<9sQBQ")  # magic, version, dtype code, sentence count
MAGIC = b"MMIDIDX\0\0"
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
UNK_SURFACE = "\u2047"  # how SentencePiece decodes <unk>
BLOCK_SENTENCES = 10_000


def open_data_bin(path: Path, directories: Sequence[str]) -> list[Bitext]:
    """Return the bitext of the index file `path`, such as `train.de-en.de.idx`, and its five related files.

    The index of the second language gives an empty list, so that each pair is read once.
    """
    split, _, rest = path.stem.partition(".")
    direction, _, language = rest.partition(".")
    pair = next((pair for pair in list_hyphen_splits(direction) if language in pair), None)
    if pair is None:
        raise NotACorpusError("its name does not follow fairseq-preprocess's pattern, as in train.de-en.de.idx")
    index_paths = [path.with_name(f"{split}.{direction}.{code}.idx") for code in pair]
    dictionaries = [path.with_name(f"dict.{code}.txt") for code in pair]
    if path.with_name("dict.txt").exists():  # shared by all languages, as with --fixed-dictionary
        dictionaries = [file if file.exists() else path.with_name("dict.txt") for file in dictionaries]
    files = (*index_paths, *(index_path.with_suffix(".bin") for index_path in index_paths), *dictionaries)
    if missing := [file for file in files if not file.exists()]:
        raise UserError(f"{path} needs {missing[0]}; copy the complete data-bin directory")
    split = infer_split(split, directories)
    reader = partial(_read_pairs, index_paths, dictionaries, split == "train")
    return [Bitext(split, pair, files, reader)] if language == pair[0] else []


def _read_pairs(index_paths: Sequence[Path], dictionaries: Sequence[Path], skip_unk: bool) -> PairIterator:
    (first_count, first), (second_count, second) = map(_open_side, index_paths, dictionaries)
    if first_count != second_count:
        raise UserError(
            f"{index_paths[0]} has {first_count} sentences but {index_paths[1]} has {second_count}; binarize again"
        )
    unk_pair_count = 0
    for pair in zip(first, second, strict=True):
        has_unk = UNK_SURFACE in pair[0] or UNK_SURFACE in pair[1]
        unk_pair_count += has_unk
        if not (has_unk and skip_unk):
            yield pair
    if unk_pair_count:
        outcome = " and were skipped" if skip_unk else f", which is decoded as {UNK_SURFACE}"
        logger.warning("%s: %d pairs contain <unk>%s", index_paths[0], unk_pair_count, outcome)


def _read_surfaces(dictionary: Path) -> list[bytes]:
    """Return the text of each token id. fairseq puts its four special symbols before those in `dictionary`."""
    symbols = [line.removesuffix(" #fairseq:overwrite").rpartition(" ")[0] for line in read_lines(dictionary)]
    if not any("\u2581" in symbol for symbol in symbols):
        raise UserError(f"{dictionary} contains no SentencePiece pieces; pass the raw text instead of the data-bin")
    surfaces = [b"", b"", b"", UNK_SURFACE.encode()]
    for symbol in symbols:
        byte = re.fullmatch(r"<0x([0-9A-F]{2})>", symbol)
        surfaces.append(bytes.fromhex(byte[1]) if byte else symbol.replace("\u2581", " ").encode())
    return surfaces


def _open_side(index_path: Path, dictionary: Path) -> tuple[int, Iterator[str]]:
    """Return the sentence count and an iterator over the sentences."""
    with index_path.open("rb") as file:
        magic, _, dtype_code, count = HEADER.unpack(file.read(HEADER.size).ljust(HEADER.size, b"\0"))
    if magic != MAGIC or dtype_code not in DTYPES or index_path.stat().st_size != HEADER.size + 12 * count:
        raise UserError(f"{index_path} is corrupt or not --dataset-impl mmap; binarize again, or pass the raw text")
    return count, _decode_sentences(index_path, count, np.dtype(DTYPES[dtype_code]), dictionary)


def _decode_sentences(index_path: Path, count: int, dtype: np.dtype, dictionary: Path) -> Iterator[str]:
    surfaces, data_path = _read_surfaces(dictionary), index_path.with_suffix(".bin")
    with data_path.open("rb") as file:
        for start in range(0, count, BLOCK_SENTENCES):
            sizes = np.fromfile(index_path, "<i4", min(BLOCK_SENTENCES, count - start), offset=HEADER.size + 4 * start)
            ids = np.fromfile(file, dtype, int(sizes.sum()))
            if len(ids) < sizes.sum():
                raise UserError(f"{data_path} is truncated; copy it again")
            if ids.max(initial=0) >= len(surfaces):
                raise UserError(f"{data_path} has token ids outside {dictionary}; use the one it was binarized with")
            parts, ends = [surfaces[id_] for id_ in ids.tolist()], np.cumsum(sizes).tolist()
            for begin, end in zip([0, *ends], ends, strict=False):
                yield replace_line_breaks(b"".join(parts[begin:end]).decode("utf-8", "replace").removeprefix(" "))
