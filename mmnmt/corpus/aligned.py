"""Reader for line-aligned text with one file per language, named as in fairseq, OPUS or FLORES."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import combinations, permutations
from pathlib import Path

from mmnmt.corpus.bitext import (
    SIDE_INDICES,
    Bitext,
    NotACorpusError,
    PairIterator,
    find_image_list,
    get_shared_image_list,
    infer_language_pair,
    infer_split,
    is_language_code,
    parse_split_name,
)
from mmnmt.corpus.lines import count_lines, get_uncompressed_name, read_lines
from mmnmt.errors import UserError

NO_LANGUAGE_SUFFIX_REASON = "its name does not end in a language code, as in train.de-en.de"


def split_corpus_and_language(path: Path, directories: Sequence[str]) -> tuple[str, str]:
    """Split a file name into the corpus name, which aligned files share, and the part that identifies the language.

    `directories` are the names of the enclosing directories. The second result may be no valid language code.
    """
    name = re.sub(r"\.txt$", "", get_uncompressed_name(path), flags=re.IGNORECASE)
    if name.startswith("dict."):  # fairseq's dict.de.txt and dict.en.txt are not translations of each other
        name = get_uncompressed_name(path)
    corpus, _, suffix = name.rpartition(".")
    if parse_split_name(suffix):  # deu_Latn.devtest
        return suffix, corpus
    if suffix.casefold() in SIDE_INDICES and (pair := infer_language_pair(corpus, directories)):
        return f"{corpus}.{'-'.join(pair)}", pair[SIDE_INDICES[suffix.casefold()]]
    if not corpus and (match := re.fullmatch(r"([^-_]+)[-_](.+)", name)) and parse_split_name(match[1]):  # train_de
        return match[1], match[2]
    return corpus, suffix


def open_aligned(corpus: str, files: Mapping[str, Path], directories: Sequence[str]) -> list[Bitext]:
    """Return the bitext of the language pair in the name `corpus`, or else one for every pair of languages.

    `files` maps each language to its file.
    """
    pairs = [pair for pair in permutations(files, 2) if _contains_pair(corpus, "-".join(pair))]
    if not pairs:
        languages = sorted(filter(is_language_code, files))
        if not languages:
            raise NotACorpusError(NO_LANGUAGE_SUFFIX_REASON)
        if len(languages) == 1:
            if (pair := infer_language_pair(corpus, ())) and languages[0] in pair:
                missing = pair[1 - pair.index(languages[0])]
                raise UserError(f"{files[languages[0]]} has no aligned file ending in .{missing}; add one or remove it")
            raise NotACorpusError("no file in another language has the same name (see --monolingual)")
        pairs = list(combinations(languages, 2))
    split = infer_split(corpus, directories)
    paths_by_pair = {pair: (files[pair[0]], files[pair[1]]) for pair in pairs}
    image_lists = {path: find_image_list(path) for path in files.values()}
    return [
        Bitext(split, pair, paths, partial(_read_aligned, *paths), get_shared_image_list(*paths, image_lists))
        for pair, paths in paths_by_pair.items()
    ]


def open_monolingual(path: Path, directories: Sequence[str], language: str | None) -> Bitext:
    """Return the text file `path` as a one-sided bitext in `language`, or by default in the language of its name."""
    corpus, suffix = split_corpus_and_language(path, directories)
    if not (language or is_language_code(suffix)):
        raise NotACorpusError("its name does not end in a language code, as in news.de; rename it, or write de=FILE")
    split = infer_split(get_uncompressed_name(path) if language else corpus, directories)
    return Bitext(split, (language or suffix,), (path,), partial(_read_monolingual, path), find_image_list(path))


def _read_monolingual(path: Path) -> PairIterator:
    return zip(read_lines(path))


def _read_aligned(first_path: Path, second_path: Path) -> PairIterator:
    try:
        yield from zip(read_lines(first_path), read_lines(second_path), strict=True)
    except ValueError:
        raise UserError(
            f"{first_path} has {count_lines(first_path)} lines but {second_path} has {count_lines(second_path)}; "
            "aligned files need equal line counts"
        ) from None


def _contains_pair(corpus: str, pair: str) -> bool:
    corpus, pair = (re.sub(r"[\W_]", "-", f"-{text.casefold()}-") for text in (corpus, pair))
    return pair in corpus
