"""The entry point of corpus reading: find the bitexts in files and directories, whatever their format."""

import glob
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from mmnmt.corpus.aligned import NO_LANGUAGE_SUFFIX_REASON, open_aligned, open_monolingual, split_corpus_and_language
from mmnmt.corpus.bitext import IMAGE_LIST_SUFFIX, Bitext, NotACorpusError
from mmnmt.corpus.catalogs import open_catalog
from mmnmt.corpus.data_bin import open_data_bin
from mmnmt.corpus.lines import get_uncompressed_name
from mmnmt.corpus.records import open_json_lines, open_parquet
from mmnmt.corpus.tables import open_table
from mmnmt.errors import UserError, format_truncated_list

logger = logging.getLogger(__name__)

# The formats that one file identifies, by suffix. Each function takes that file and the names of its enclosing
# directories, and may raise `NotACorpusError`. A file with any other suffix may be one side of line-aligned text.
FORMATS: dict[str, Callable[[Path, Sequence[str]], list[Bitext]]] = {
    ".tsv": open_table,
    ".csv": open_table,
    ".jsonl": open_json_lines,
    ".ndjson": open_json_lines,
    ".json": open_json_lines,
    ".parquet": open_parquet,
    ".po": open_catalog,
    ".mo": open_catalog,
    ".idx": open_data_bin,
}
MAX_REPORTED_FILES = 50  # in one warning


def find_bitexts(paths: Iterable[Path | str], exclude: Iterable[Bitext] = ()) -> list[Bitext]:
    """Return the bitexts in `paths`, sorted by file. A path is a file, a file name prefix or a directory tree.

    An unrecognized file is a warning, or a `UserError` if it is itself one of `paths`. The files of `exclude` are
    ignored, because two monolingual texts can be named like a pair.
    """
    roots = [Path(path) for path in paths]
    files = {_resolve_parent(path): (path, directories) for root in roots for path, directories in _walk_files(root)}
    for path in _collect_files(exclude):
        files.pop(_resolve_parent(path), None)
    bitexts: list[Bitext] = []
    skip_reasons: dict[Path, str] = {}
    corpora: dict[tuple[Path, str], dict[str, Path]] = defaultdict(dict)
    directories_by_path = dict(files.values())
    for resolved_path, (path, directories) in sorted(files.items()):
        if open_format := FORMATS.get(Path(get_uncompressed_name(path)).suffix.lower()):
            try:
                bitexts += open_format(path, directories)
            except NotACorpusError as error:
                skip_reasons[path] = str(error)
        else:
            corpus, language = split_corpus_and_language(path, directories)
            if (other := corpora[resolved_path.parent, corpus.casefold()].setdefault(language, path)) != path:
                raise UserError(f"{other} and {path} are the same side of one corpus; remove one of them")
    for (_, corpus), sides in corpora.items():
        try:
            bitexts += open_aligned(corpus, sides, directories_by_path[next(iter(sides.values()))])
        except NotACorpusError as error:
            skip_reasons.update(dict.fromkeys(sides.values(), str(error)))
    used_files = _collect_files(bitexts)
    _report_skipped_files(
        {
            path: skip_reasons.get(path, NO_LANGUAGE_SUFFIX_REASON)
            for path in directories_by_path
            if path not in used_files
        },
        roots,
    )
    if not bitexts:
        raise UserError(f"no corpus in {', '.join(map(str, roots))}; name files like train.de-en.de and train.de-en.en")
    return _sort_bitexts(bitexts)


def find_monolingual(paths: Iterable[Path | str]) -> list[Bitext]:
    """Return a one-sided bitext for each text file in `paths`. `de=PATH` sets the language of the files in PATH."""
    texts: dict[Path, Bitext] = {}
    for argument in paths:
        match = None if Path(argument).exists() else re.fullmatch(r"([\w@-]+)=(.+)", str(argument))
        language, root = (match[1], Path(match[2]).expanduser()) if match else (None, Path(argument))
        root_texts, skip_reasons = {}, {}
        for path, directories in _walk_files(root):
            suffix = Path(get_uncompressed_name(path)).suffix.lower()
            try:
                if suffix in FORMATS:
                    raise NotACorpusError("monolingual text must be a plain file with one sentence per line")
                if suffix != IMAGE_LIST_SUFFIX:
                    root_texts[_resolve_parent(path)] = open_monolingual(path, directories, language)
            except NotACorpusError as error:
                skip_reasons[path] = str(error)
        _report_skipped_files(skip_reasons, [root])
        if not root_texts:
            raise UserError(f"no monolingual text in {root}; name files like news.de")
        texts |= root_texts
    return _sort_bitexts(texts.values())


def _resolve_parent(path: Path) -> Path:
    return path.parent.resolve() / path.name


def _collect_files(bitexts: Iterable[Bitext]) -> set[Path]:
    return {path for bitext in bitexts for path in (*bitext.files, bitext.image_list_path) if path}


def _sort_bitexts(bitexts: Iterable[Bitext]) -> list[Bitext]:
    resolve_path = cache(Path.resolve)  # each of 200 multi-way files is in 199 pairs
    return sorted(bitexts, key=lambda bitext: (list(map(resolve_path, bitext.files)), bitext.languages))


def _walk_files(root: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Yield each file under `root` with the names of the directories from `root` down to the file."""
    if not root.is_dir():
        # As with fairseq's --trainpref, corpus/train.de-en is a prefix that matches corpus/train.de-en.*
        matches = [root] if root.exists() else sorted(root.parent.glob(glob.escape(root.name) + ".*"))
        if not matches:
            raise UserError(f"{root} does not exist; pass a corpus directory or its files")
        yield from ((path, (path.absolute().parent.name,)) for path in matches)
        return
    visited = set()
    for directory, subdirectories, names in os.walk(root, followlinks=True, onerror=_raise_error):
        visited.add(Path(directory).resolve())
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not name.startswith(".") and Path(directory, name).resolve() not in visited
        )
        directories = (root.resolve().name, *Path(directory).relative_to(root).parts)
        yield from ((Path(directory, name), directories) for name in sorted(names) if not name.startswith("."))


def _raise_error(error: OSError) -> None:
    raise error


def _report_skipped_files(skip_reasons: dict[Path, str], roots: Sequence[Path]) -> None:
    grouped_names = defaultdict(list)
    for path, reason in skip_reasons.items():
        if path in roots:
            raise UserError(f"cannot read {path} as a corpus: {reason}")
        grouped_names[path.parent, reason].append(path.name)
    for (directory, reason), names in grouped_names.items():
        logger.warning("skipped %s in %s: %s", format_truncated_list(names, MAX_REPORTED_FILES), directory, reason)
