"""Scores the hypotheses of each direction, and aggregates directions into groups and the summary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, cast

import numpy as np

from mmnmt.corpus.languages import can_identify_language, is_identified_as
from mmnmt.evaluation.groups import SUPERVISED, ZERO_SHOT, sort_groups
from mmnmt.evaluation.metrics import (
    Scorer,
    SpBleuTokenizer,
    Statistics,
    compute_p_values,
    compute_pooled_scores,
    find_unavailable_metrics,
    list_common_metrics,
)
from mmnmt.evaluation.records import DirectionScores, GroupMeans, GroupScores, MetricScores, SystemScores
from mmnmt.evaluation.testsets import TestSet

# If language identification (LID) rejects a larger fraction of the references, it cannot detect off-target output,
# and the net off-target rate would be misleadingly low.
MAX_LID_ERROR_RATE = 0.5


@dataclass(frozen=True)
class SystemResult:
    """One system's hypotheses for one test set, with their scores."""

    hypotheses: Sequence[str]
    statistics: Statistics
    scores: dict[str, float]  # by metric name
    off_target_rate: float | None
    copy_rate: float

    def to_record(self) -> SystemScores:
        return {**_to_metric_scores(self.scores), "off_target": self.off_target_rate, "copy_rate": self.copy_rate}


@dataclass(frozen=True)
class DirectionResult:
    """The results of direct translation, pivot translation and the baseline on one test set."""

    test_set: TestSet
    groups: list[str]
    signatures: dict[str, str]
    lid_error_rate: float | None
    direct: SystemResult
    pivot: SystemResult | None
    baseline: SystemResult | None

    def to_record(self) -> DirectionScores:
        """Return this direction's entry in `scores.json`. With a baseline, this runs the bootstrap test."""
        record: DirectionScores = {
            "source": self.test_set.source,
            "target": self.test_set.target,
            "groups": self.groups,
            "lines": len(self.test_set.sources),
            "checksum": self.test_set.checksum,
            **self.direct.to_record(),
            "identifier_error": self.lid_error_rate,
            "signatures": self.signatures,
        }
        if unavailable := find_unavailable_metrics(self.test_set.target):
            record["unavailable"] = unavailable
        if self.pivot:
            record["pivot"] = self.pivot.to_record()
        if self.baseline:
            record["baseline"] = {
                **self.baseline.to_record(),
                "difference": _subtract_scores(self.direct.scores, self.baseline.scores),
                "p_value": compute_p_values(self.direct.statistics, self.baseline.statistics),
            }
        return record


def score_direction(
    test_set: TestSet,
    groups: list[str],
    direct: Sequence[str],
    pivot: Sequence[str] | None,
    baseline: Sequence[str] | None,
    spbleu_tokenizer: SpBleuTokenizer | None,
) -> DirectionResult:
    """Score the `direct`, `pivot` and `baseline` hypotheses, each with one line per source line of `test_set`."""
    target = test_set.target
    scorer = Scorer(target, spbleu_tokenizer)
    lid_error_rate = _compute_off_target_rate(test_set.references[0], target) if can_identify_language(target) else None
    is_lid_reliable = lid_error_rate is not None and lid_error_rate <= MAX_LID_ERROR_RATE

    def score_system(hypotheses: Sequence[str]) -> SystemResult:
        statistics = scorer.compute_statistics(hypotheses, *test_set.references)
        off_target_rate = _compute_off_target_rate(hypotheses, target) if is_lid_reliable else None
        copy_rate = _compute_copy_rate(hypotheses, test_set)
        return SystemResult(hypotheses, statistics, compute_pooled_scores([statistics]), off_target_rate, copy_rate)

    system, others = (
        score_system(direct),
        [None if lines is None else score_system(lines) for lines in (pivot, baseline)],
    )
    return DirectionResult(test_set, groups, scorer.get_signatures(), lid_error_rate, system, *others)


def aggregate_groups(results: Sequence[DirectionResult]) -> dict[str, GroupScores]:
    """Return the `groups` section of `scores.json`, in display order."""
    names = sort_groups(name for result in results for name in result.groups)
    return {name: _aggregate_group([result for result in results if name in result.groups]) for name in names}


def summarize_groups(groups: Mapping[str, GroupScores]) -> dict[str, float | None]:
    """Return the flat `summary` section of `scores.json`. A value that was not measured is None.

    The `pivot_*` means cover the same directions as the `zero_shot_*` means, or are None.
    """
    summary: dict[str, float | None] = {}
    for name in (SUPERVISED, ZERO_SHOT):
        group = groups.get(name)
        baseline = group.get("baseline") if group else None
        summary |= _select_values(name, group, "bleu", "chrf", "chrf++", "copy_rate")
        summary[f"{name}_off_target"] = group["net_off_target"] if group else None
        summary[f"{name}_chrf_gain"] = baseline["difference"]["chrf"] if baseline else None
        summary[f"{name}_win_ratio"] = baseline["win_ratio"]["chrf"] if baseline else None
    pivot = get_comparable_pivot(groups[ZERO_SHOT]) if ZERO_SHOT in groups else None
    return summary | _select_values("pivot", pivot, "bleu", "chrf", "chrf++")


def get_comparable_pivot(group: GroupScores) -> GroupMeans | None:
    """Return the means of pivot translation if they cover every direction of `group`, otherwise None."""
    return group["pivot"] if "pivot" in group and group["pivot"]["directions"] == group["directions"] else None


def _select_values(prefix: str, record: Mapping[str, Any] | None, *keys: str) -> dict[str, float | None]:
    return {f"{prefix}_{key}": record[key] if record else None for key in keys}


def _aggregate_group(results: Sequence[DirectionResult]) -> GroupScores:
    record: GroupScores = {**_average_directions([(result, result.direct) for result in results])}
    if pivoted := [(result, result.pivot) for result in results if result.pivot]:
        record["pivot"] = _average_directions(pivoted)
    if compared := [(result, result.baseline) for result in results if result.baseline]:
        differences = [_subtract_scores(result.direct.scores, baseline.scores) for result, baseline in compared]
        metrics = list_common_metrics(differences)
        system_statistics = _concatenate_statistics([result.direct.statistics for result, _ in compared])
        baseline_statistics = _concatenate_statistics([baseline.statistics for _, baseline in compared])
        record["baseline"] = {
            **_average_directions(compared),
            "difference": {name: fmean(difference[name] for difference in differences) for name in metrics},
            "win_ratio": {name: fmean(difference[name] > 0 for difference in differences) for name in metrics},
            "pooled_difference": _subtract_scores(
                compute_pooled_scores([system_statistics]), compute_pooled_scores([baseline_statistics])
            ),
            "pooled_p_value": compute_p_values(system_statistics, baseline_statistics),
        }
    return record


def _average_directions(results: Sequence[tuple[DirectionResult, SystemResult]]) -> GroupMeans:
    """Aggregate one system over directions. The means weight directions equally; `pooled` weights lines equally."""
    systems = [system for _, system in results]
    lid_rates = [
        (system.off_target_rate, direction.lid_error_rate or 0.0)
        for direction, system in results
        if system.off_target_rate is not None
    ]
    off_target, lid_error = map(fmean, zip(*lid_rates, strict=True)) if lid_rates else (None, None)
    pooled = compute_pooled_scores([system.statistics for system in systems])
    return {
        "directions": len(systems),
        "lines": sum(len(system.hypotheses) for system in systems),
        **_to_metric_scores({name: fmean(system.scores[name] for system in systems) for name in pooled}),
        "copy_rate": fmean(system.copy_rate for system in systems),
        "pooled": _to_metric_scores(pooled),
        "off_target": off_target,
        "identifier_error": lid_error,
        "net_off_target": None if off_target is None or lid_error is None else max(0.0, off_target - lid_error),
        "identified_directions": len(lid_rates),
    }


def _to_metric_scores(scores: Mapping[str, float]) -> MetricScores:
    return cast(MetricScores, {"bleu": None, **scores})


def _subtract_scores(system: Mapping[str, float], baseline: Mapping[str, float]) -> dict[str, float]:
    return {name: score - baseline[name] for name, score in system.items()}


def _concatenate_statistics(parts: Sequence[Statistics]) -> Statistics:
    return {name: np.concatenate([part[name] for part in parts]) for name in list_common_metrics(parts)}


def _compute_off_target_rate(lines: Sequence[str], language: str) -> float:
    return sum(not is_identified_as(line, language) for line in lines) / len(lines)


def _compute_copy_rate(hypotheses: Sequence[str], test_set: TestSet) -> float:
    """Return the fraction of `hypotheses` that equal their source, ignoring case and spacing, if no reference does."""
    rows = ([text.casefold().split() for text in row] for row in zip(hypotheses, *test_set.columns, strict=True))
    return fmean(hypothesis == source and source not in references for hypothesis, source, *references in rows)
