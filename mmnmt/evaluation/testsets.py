"""Finds test sets: in corpus files, for both directions of a pair, or in sacrebleu by a name such as `wmt19:de-en`."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

from sacrebleu.dataset import DATASETS

from mmnmt.corpus.bitext import Bitext
from mmnmt.corpus.discovery import find_bitexts
from mmnmt.corpus.languages import find_matching_languages
from mmnmt.corpus.lines import read_lines
from mmnmt.data.mixture import select_directions
from mmnmt.errors import UserError
from mmnmt.evaluation.groups import PairCounts

type Columns = Sequence[Sequence[str]]  # the source lines, then one or more reference streams
type LanguageMatcher = Callable[[str], list[str]]  # a language code -> the model's codes that match it


@dataclass(frozen=True)
class TestSet:
    """The test data of one direction. The text is read on first access."""

    __test__ = False  # pytest would collect this class by its name

    source: str
    target: str
    origin: str  # the file path or sacrebleu name, for error messages
    read_columns: Callable[[], Columns]
    read_image_names: Callable[[], Sequence[str]] | None = None  # one name per line

    @property
    def name(self) -> str:
        return f"{self.source}-{self.target}"

    @cached_property
    def columns(self) -> Columns:
        return self.read_columns()

    @property
    def sources(self) -> Sequence[str]:
        return self.columns[0]

    @property
    def references(self) -> Columns:
        return self.columns[1:]

    @cached_property
    def checksum(self) -> str:
        return hashlib.sha256(json.dumps(self.columns).encode()).hexdigest()[:16]


def find_test_sets(
    tests: Sequence[str], split: str, languages: Sequence[str], pair_counts: PairCounts, directions: str | None = None
) -> tuple[list[TestSet], dict[str, list[str]]]:
    """Return the test sets that a model can be scored on, and the names of the skipped directions by reason.

    `tests` holds corpus paths and sacrebleu names; `split` selects the files of a corpus. `languages` and `pair_counts`
    are the model's language codes and trained directions. `directions` is a filter such as "de-en,en-*". The test sets
    use the model's codes and are sorted by target language.
    """
    match_language = cache(partial(find_matching_languages, available=languages))
    candidates = [_normalize_codes(test_set, match_language) for test_set in _find_candidates(tests, split)]
    candidates = select_directions(candidates, directions, languages)
    # A vocabulary can contain languages that --directions excluded from training.
    trained_languages = {code for direction in pair_counts for code in direction}
    trained_targets = {target for _, target in pair_counts}
    selected: dict[str, TestSet] = {}
    skipped: dict[str, list[str]] = {}
    for test_set in sorted(candidates, key=lambda candidate: (candidate.target, candidate.source)):
        if reason := _get_skip_reason(test_set, match_language, trained_languages, trained_targets):
            skipped.setdefault(reason, []).append(test_set.name)
        elif (first := selected.setdefault(test_set.name, test_set)).checksum != test_set.checksum:
            raise UserError(
                f"{test_set.name} has two test sets, {first.origin} and {test_set.origin}; evaluate them separately"
            )
    if not selected:
        reasons = "; ".join(f"{reason}: {', '.join(names[:6])}" for reason, names in skipped.items())
        raise UserError(f"no direction can be scored ({reasons}); the model's languages are: {', '.join(languages)}")
    return list(selected.values()), skipped


def _normalize_codes(test_set: TestSet, match_language: LanguageMatcher) -> TestSet:
    """Replace each language code of `test_set` by the model's code, if exactly one matches."""
    codes = test_set.source, test_set.target
    source, target = (match_language(code)[0] if len(match_language(code)) == 1 else code for code in codes)
    return replace(test_set, source=source, target=target)


def _get_skip_reason(
    test_set: TestSet, match_language: LanguageMatcher, trained_languages: set[str], trained_targets: set[str]
) -> str | None:
    """Return why `test_set` cannot be scored, or None. The reasons are keys of `skipped` in `scores.json`."""
    match_counts = len(match_language(test_set.source)), len(match_language(test_set.target))
    if 0 in match_counts:
        return "a language that the model lacks"
    if match_counts != (1, 1):
        return "a code that fits several of the model's languages"
    if test_set.source == test_set.target:
        return "one language of the model on both sides"
    if test_set.source not in trained_languages or test_set.target not in trained_targets:
        return "a source or target that the model was not trained on"
    return None if test_set.sources else "no lines"


def _find_candidates(tests: Sequence[str], split: str) -> Iterator[TestSet]:
    """Yield every test set in `tests`, with the language codes of its files."""
    names = [test for test in tests if (":" in test or test in DATASETS) and not Path(test).exists()]
    yield from map(_find_sacrebleu_test_set, names)
    if not (paths := [test for test in tests if test not in names]):
        return
    bitexts = find_bitexts(paths)
    if split not in (splits := {bitext.split for bitext in bitexts}):
        raise UserError(
            f"no {split} files in {', '.join(paths)}, only {' and '.join(sorted(splits))}; "
            f"name the files like {split}.de, or set --split"
        )
    for bitext in bitexts:
        if bitext.split == split:
            first, second = bitext.languages
            read_image_names = partial(_read_image_names, bitext) if bitext.image_list_path else None
            yield TestSet(first, second, str(bitext.files[0]), partial(_read_bitext, bitext, 0), read_image_names)
            yield TestSet(second, first, str(bitext.files[0]), partial(_read_bitext, bitext, 1), read_image_names)


def _read_bitext(bitext: Bitext, source_side: int) -> Columns:
    pairs = list(bitext.read_pairs())
    return [[pair[side] for pair in pairs] for side in (source_side, 1 - source_side)]


def _read_image_names(bitext: Bitext) -> list[str]:
    return [name for *_, name in bitext.read_pairs_with_images()]


def _find_sacrebleu_test_set(name: str) -> TestSet:
    """Return only the direction in `name`, because WMT uses different texts for the two directions of a pair."""
    dataset, _, direction = name.partition(":")
    if dataset not in DATASETS:
        raise UserError(
            f"{name} is neither a path nor a sacrebleu test set such as wmt19:de-en; see `sacrebleu --list`"
        )
    if direction not in DATASETS[dataset].langpairs:
        choices = ", ".join(DATASETS[dataset].langpairs)
        raise UserError(f"{name} has no valid direction; use {dataset}:DIRECTION with one of: {choices}")
    source, _, target = direction.partition("-")
    return TestSet(source, target, name, partial(_read_sacrebleu_test_set, dataset, direction))


def _read_sacrebleu_test_set(dataset: str, direction: str) -> Columns:
    try:
        files = [DATASETS[dataset].get_source_file(direction), *DATASETS[dataset].get_reference_files(direction)]
    except OSError as error:
        raise UserError(
            f"cannot download {dataset} ({error}); run `sacrebleu --download {dataset}` on a machine with network "
            "access, copy ~/.sacrebleu here and set SACREBLEU to the copy"
        ) from None
    columns = [list(read_lines(file)) for file in files]
    if len(set(map(len, columns))) > 1:
        raise UserError(f"sacrebleu's files for {dataset}:{direction} differ in length; remove {Path(files[0]).parent}")
    return columns
