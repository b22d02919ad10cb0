"""Selection of the directions, monolingual corpora and objectives that a run trains and validates on."""

from collections.abc import Sequence
from functools import cached_property
from itertools import permutations
from typing import NamedTuple

import numpy as np

from mmnmt.corpus.languages import ANY_LANGUAGE, find_language
from mmnmt.data.dataset import BinarizedDataset, Direction, Split
from mmnmt.data.mixture import HasDirection, select_directions
from mmnmt.data.objectives import Objective, parse_objectives
from mmnmt.errors import UserError
from mmnmt.tasks.flags import TaskConfig

ROUND_TRIP = "round_trip"
# Keyed by (the data has sentence pairs, the data has monolingual text).
DEFAULT_OBJECTIVES = {(True, False): "pairs", (False, True): "mass,denoising", (True, True): "pairs=3,mass=1"}


class ValidationSubset(NamedTuple):
    """The held-out sentences of one direction, and the objective that they are evaluated under."""

    direction: Direction
    objective: Objective = Objective.pairs

    @property
    def group(self) -> str:
        """The score group of monolingual text. Its back-translation objective is scored as a round trip."""
        return ROUND_TRIP if self.objective == Objective.backtranslation else self.objective.name

    @property
    def name(self) -> str:
        return self.direction.name if self.objective == Objective.pairs else f"{self.direction.target}:{self.group}"


class _LanguageDirection(NamedTuple):
    source: str
    target: str


class DataSelection:
    """Applies the task's `config` to `train_split` of `dataset`. A property raises `UserError` if they conflict."""

    def __init__(self, config: TaskConfig, dataset: BinarizedDataset, train_split: Split) -> None:
        self.config, self.languages, self.train_split = config, dataset.vocabulary.languages, train_split

    @cached_property
    def objective_fractions(self) -> np.ndarray:
        """Each objective's fraction of the tokens, of shape [len(Objective)]."""
        has_pairs = bool(self.train_split.directions)
        has_monolingual = bool(self._drop_unused_parent_data(self.train_split.monolingual_directions))
        fractions = parse_objectives(self.config.objectives or DEFAULT_OBJECTIVES[has_pairs, has_monolingual])
        if fractions[Objective.pairs] and not has_pairs:
            raise UserError(f"{self.config.data} has no sentence pairs; remove pairs from --objectives")
        if fractions[Objective.pairs] < 1 and not has_monolingual:
            raise UserError(f"{self.config.data} has no monolingual text; prepare it with --monolingual")
        return fractions

    @cached_property
    def parallel_directions(self) -> list[Direction]:
        """The parallel directions to train on."""
        return self.select_parallel_directions(self.train_split) if self.objective_fractions[Objective.pairs] else []

    @cached_property
    def monolingual_corpora(self) -> list[Direction]:
        """The monolingual corpora to train on; under --directions, only those of the languages that it names."""
        if self.objective_fractions[Objective.pairs] == 1:
            return []
        corpora = self._drop_unused_parent_data(self.train_split.monolingual_directions)
        if self.config.directions or self.config.source_lang or self.config.target_lang:
            candidates = [_LanguageDirection(*pair) for pair in permutations({corpus.target for corpus in corpora}, 2)]
            languages = _collect_languages(self.parallel_directions) or _collect_languages(
                self._filter_directions(candidates)
            )
            if not (corpora := [corpus for corpus in corpora if corpus.target in languages]):
                raise UserError("the selected directions' languages have no monolingual text; add --objectives pairs")
        has_images = self.config.features and any(corpus.pair.has_images for corpus in corpora)
        if self.objective_fractions[Objective.captions] and not has_images:
            raise UserError("the captions objective requires --features, and monolingual text with an image list")
        return corpora

    @cached_property
    def backtranslation_languages(self) -> dict[int, np.ndarray]:
        """For each monolingual corpus's language index, the indices of the languages to back-translate it into.

        These are --backtranslation-languages, or else the languages that it has parallel data with, or else all.
        """
        if not self.objective_fractions[Objective.backtranslation]:
            return {}
        trained = sorted(_collect_languages([*self.parallel_directions, *self.monolingual_corpora]))
        codes = self.config.backtranslation_languages
        requested = {find_language(code.strip(), trained) for code in codes.split(",")} if codes else set()
        indices = {}
        for language in {corpus.target for corpus in self.monolingual_corpora}:
            paired = _collect_languages(
                [direction for direction in self.parallel_directions if language in direction.pair.languages]
            )
            if not (selected := (requested - {language} or paired or {*trained}) - {language}):
                raise UserError(f"there is no language to back-translate {language} into; add text in a second one")
            indices[self.languages.index(language)] = np.array(sorted(map(self.languages.index, selected)))
        return indices

    def select_parallel_directions(self, split: Split) -> list[Direction]:
        """Return the parallel directions of `split` that --directions, --source-lang and --target-lang match."""
        if not split.directions:
            raise UserError(f"{split.path} has no sentence pairs; prepare the data with parallel files for this split")
        return self._filter_directions(self._drop_unused_parent_data(split.directions))

    def select_validation_subsets(self, split: Split) -> list[ValidationSubset]:
        """Return the subsets of `split` to validate on.

        These are the directions from a trained source language to a trained target language, and each monolingual
        corpus under each of its objectives. A run without parallel data gets no direction unless --valid-directions
        names it.
        """
        if self.config.valid_directions:
            directions = select_directions(split.directions, self.config.valid_directions, self.languages)
        else:
            sources = {pair.source for pair in self.parallel_directions}
            targets = {pair.target for pair in self.parallel_directions}
            directions = [pair for pair in split.directions if pair.source in sources and pair.target in targets]
        monolingual_languages = {corpus.target for corpus in self.monolingual_corpora}
        subsets = [ValidationSubset(direction) for direction in directions] + [
            ValidationSubset(corpus, objective)
            for objective in Objective
            for corpus in split.monolingual_directions
            if objective != Objective.pairs
            and self.objective_fractions[objective]
            and corpus.target in monolingual_languages
            if objective != Objective.captions or corpus.pair.has_images
        ]
        if not subsets:
            raise UserError(f"{split.path} has none of the trained directions; add --disable-validation")
        return subsets

    def _drop_unused_parent_data(self, directions: list[Direction]) -> list[Direction]:
        """Under --old-share 0, drop the directions that `mmnmt extend` copied from the parent's data."""
        return [
            direction for direction in directions if not (direction.pair.from_parent and self.config.old_share == 0)
        ]

    def _filter_directions[DirectionT: HasDirection](self, directions: list[DirectionT]) -> list[DirectionT]:
        language_pattern = f"{self.config.source_lang or ANY_LANGUAGE}-{self.config.target_lang or ANY_LANGUAGE}"
        matches = select_directions(directions, self.config.directions, self.languages)
        return select_directions(matches, language_pattern, self.languages)


def _collect_languages(directions: Sequence[HasDirection]) -> set[str]:
    return {code for direction in directions for code in (direction.source, direction.target)}
