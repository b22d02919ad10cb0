"""Loss, BLEU and chrF of one pass over a validation set, by direction and by group."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import fmean
from typing import cast

import numpy as np
import torch
import torch.distributed

from mmnmt.checkpoint.records import ValidationRecord
from mmnmt.checkpoint.serialization import append_history
from mmnmt.data.examples import Examples
from mmnmt.data.objectives import Objective
from mmnmt.evaluation.groups import SUPERVISED, ZERO_SHOT, assign_groups, sort_groups
from mmnmt.evaluation.metrics import (
    STATISTIC_SIZES,
    Scorer,
    compute_score,
    find_unavailable_metrics,
    list_common_metrics,
)
from mmnmt.generation.length import compute_max_lengths
from mmnmt.generation.scoring import compute_log_probs
from mmnmt.generation.search import Searcher
from mmnmt.nn.parameters import get_compute_dtype
from mmnmt.nn.transformer import Transformer
from mmnmt.tasks.held_out import HeldOutDataset
from mmnmt.tasks.selection import ROUND_TRIP
from mmnmt.training.backtranslation import backtranslate_examples
from mmnmt.vocab.vocabulary import Vocabulary

type Scores = dict[str, float]

METRICS = ("bleu", "chrf")
# The columns of a sentence's statistics.
TOKEN_COUNT, NLL = 0, 1
_BOUNDS = list(accumulate((STATISTIC_SIZES[metric] for metric in METRICS), initial=2))
METRIC_COLUMNS = {metric: slice(*bounds) for metric, bounds in zip(METRICS, pairwise(_BOUNDS), strict=True)}
# The first of these groups that a run has gives its plain `loss`, `bleu` and `chrf`.
MAIN_GROUPS = (
    SUPERVISED,
    ROUND_TRIP,
    Objective.captions.name,
    Objective.mass.name,
    Objective.denoising.name,
    ZERO_SHOT,
)

_get_scorer = cache(Scorer)


@dataclass(frozen=True)
class ValidationResults:
    """A loss is in bits a token, without label smoothing. Zero-shot directions and monolingual text have own groups."""

    token_loss: float  # the mean over tokens, in which long test sets weigh more
    means: Scores  # over directions
    groups: dict[str, Scores]
    directions: dict[str, Scores]

    def flatten_scores(self) -> Scores:
        """Return the scores under their names in fairseq's log. Any of them can select the best checkpoint."""
        flat = {"loss": self.token_loss, "nll_loss": self.token_loss, "ppl": 2 ** min(self.token_loss, 64)}
        for metric, mean in self.means.items():
            flat["mean_loss" if metric == "loss" else metric] = mean
        for metric in ("loss", *METRICS):
            groups = {name: group for name, group in self.groups.items() if name != SUPERVISED and metric in group}
            flat |= {f"{metric}_{name}": group[metric] for name, group in groups.items()}
        return flat

    def append_to_history(self, run_directory: Path, update: int, tokens: int, seconds: int) -> None:
        """Append the results, with the run's progress, to the history in `run_directory`."""
        progress = {"update": update, "tokens": tokens, "seconds": seconds}
        record = {**progress, **self.means, "groups": self.groups, "directions": self.directions}
        append_history(run_directory, cast(ValidationRecord, record))


class Validation:
    """Keeps a row of additive statistics for each sentence of `data`, so a batch that fairseq repeats changes nothing.

    `pair_counts` gives the size of each trained direction. Without `translate`, only the loss is computed.
    """

    def __init__(self, data: HeldOutDataset, pair_counts: Mapping[tuple[str, str], int], translate: bool) -> None:
        self.data, self.statistics = data, np.zeros((len(data), _BOUNDS[-1]))
        self._searcher: Searcher | None = None
        directions = [(subset.direction.source, subset.direction.target) for subset in data.subsets]
        direction_groups = assign_groups(pair_counts, directions)
        self.groups = [
            direction_groups[direction] if subset.objective == Objective.pairs else [subset.group]
            for direction, subset in zip(directions, data.subsets, strict=True)
        ]
        self.is_translated = np.array([translate and subset.objective != Objective.mass for subset in data.subsets])

    @property
    def is_complete(self) -> bool:
        """Whether every sentence has been scored."""
        return bool(self.statistics[:, TOKEN_COUNT].all())

    def add_batch(self, rows: np.ndarray, examples: Examples, model: Transformer, vocabulary: Vocabulary) -> None:
        """Score `examples`, which are the dataset's `rows`, in the current autocast dtype."""
        self._searcher = searcher = self._searcher or Searcher(model, get_compute_dtype(model.embedding.weight))
        examples = backtranslate_examples(
            searcher, examples, self.data.pivot_languages[rows], np.zeros(len(rows), bool)
        )
        log_probs = compute_log_probs(model, examples)
        self.statistics[rows, TOKEN_COUNT] = list(map(len, log_probs))
        self.statistics[rows, NLL] = [-sentence.sum() for sentence in log_probs]
        translated = np.flatnonzero(self.is_translated[self.data.subset_indices[rows]])
        rows, examples = rows[translated], examples[translated]
        max_lengths = compute_max_lengths(np.maximum(examples.sources.lengths, examples.targets.lengths))
        hypotheses = searcher.generate(examples.sources, examples.languages, max_lengths, images=examples.images)
        for language in np.unique(examples.languages):
            indices = np.flatnonzero(examples.languages == language)
            texts = (vocabulary.decode(side[indices].tolist()) for side in (hypotheses, examples.targets))
            statistics = _get_scorer(vocabulary.languages[language]).compute_statistics(*texts)
            for metric in statistics.keys() & METRIC_COLUMNS.keys():
                self.statistics[rows[indices], METRIC_COLUMNS[metric]] = statistics[metric]

    def reduce_statistics(self) -> None:
        """Merge the statistics of all ranks. Every rank must call this at the same point."""
        if torch.distributed.is_initialized():
            device = "cuda" if torch.distributed.get_backend() == "nccl" else "cpu"
            statistics = torch.from_numpy(self.statistics).to(device)
            torch.distributed.all_reduce(statistics, torch.distributed.ReduceOp.MAX)
            self.statistics = statistics.cpu().numpy()

    def compute_results(self) -> ValidationResults:
        """Return the scores of the completed pass."""
        self._searcher = None  # frees its cache for training
        totals = np.zeros((len(self.data.subsets), self.statistics.shape[1]))
        np.add.at(totals, self.data.subset_indices, self.statistics)
        directions, group_members = {}, defaultdict(list)
        for subset, total, is_translated, names in zip(
            self.data.subsets, totals, self.is_translated, self.groups, strict=True
        ):
            scores = directions[subset.name] = {"loss": _compute_loss(total)}
            for metric in METRICS:
                if is_translated and metric not in find_unavailable_metrics(subset.direction.target):
                    scores[metric] = compute_score(metric, total[METRIC_COLUMNS[metric]].tolist())
            for name in names:
                group_members[name].append(scores)
        groups = {name: _average_scores(group_members[name]) for name in sort_groups(group_members)}
        main_group = next(name for name in MAIN_GROUPS if name in groups)
        is_main = [main_group in names for names in self.groups]
        return ValidationResults(_compute_loss(totals[is_main].sum(0)), groups[main_group], groups, directions)


def _compute_loss(statistics: np.ndarray) -> float:
    return statistics[NLL].item() / statistics[TOKEN_COUNT].item() / math.log(2)


def _average_scores(members: list[Scores]) -> Scores:
    return {metric: fmean(scores[metric] for scores in members) for metric in list_common_metrics(members)}
