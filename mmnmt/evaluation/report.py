"""Builds `report.html`: summary metrics, figures, score tables and sample translations in one file."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from mmnmt.checkpoint.records import DirectionStats, ValidationRecord
from mmnmt.corpus.languages import is_valid_language, normalize_language_code
from mmnmt.evaluation.figures import (
    GROUP_COLORS,
    plot_gain,
    plot_learning_curves,
    plot_quality,
    plot_sampling_mixture,
    plot_zero_shot,
)
from mmnmt.evaluation.groups import RESOURCE_LEVELS, SUPERVISED, ZERO_SHOT, get_primary_group, sort_groups
from mmnmt.evaluation.metrics import compute_score
from mmnmt.evaluation.records import DirectionScores, EvaluationResult, GroupScores
from mmnmt.evaluation.scoring import DirectionResult, get_comparable_pivot
from mmnmt.evaluation.tables import (
    build_table,
    format_percent,
    format_signatures,
    format_signed,
    format_skipped_notes,
    format_unavailable_notes,
)
from mmnmt.reporting.figures import format_count, use_report_style
from mmnmt.reporting.page import SummaryMetric, TableRow, render_page

MAX_SAMPLES = 12


@dataclass(frozen=True)
class SampleText:
    role: str  # "source", "model", "pivot", "baseline" or "reference"
    content: str
    language: str

    @property
    def language_tag(self) -> str:
        """The value of HTML's `lang` attribute, by which a browser selects Chinese, Japanese or Korean glyphs."""
        return normalize_language_code(self.language) if is_valid_language(self.language) else ""

    @property
    def writing_direction(self) -> str:
        """The direction of most letters. `dir="auto"` uses the first, which reverses Arabic that starts with "Tom"."""
        classes = [unicodedata.bidirectional(character) for character in self.content]
        return "rtl" if classes.count("R") + classes.count("AL") > classes.count("L") else "ltr"


@dataclass(frozen=True)
class Sample:
    source: str
    target: str
    group: str
    chrf: float
    texts: list[SampleText]


def render_report(
    scores: EvaluationResult,
    results: Sequence[DirectionResult],
    trained: Sequence[DirectionStats],
    history: Sequence[ValidationRecord],
) -> str:
    """Return the HTML report of `scores`.

    `results` supplies the sample translations. `trained` and `history` are the model's directions and validations.
    """
    trained = [stats for stats in trained if stats["source"] != stats["target"]]  # excludes monolingual text
    pair_counts = {(stats["source"], stats["target"]): stats["pairs"] for stats in trained}
    directions = list(scores["directions"].values())
    with use_report_style():
        figures = {
            "quality": plot_quality(directions, pair_counts),
            "gain": plot_gain(directions, pair_counts),
            "zero-shot": plot_zero_shot(directions),
            "mixture": plot_sampling_mixture(trained, pair_counts),
            "curves": plot_learning_curves(history),
        }
    return render_page(
        "evaluation/report.html",
        _build_summary(scores["groups"]),
        figures,
        scores=scores,
        model_name=_shorten_path(scores["model"]),
        test_names=[_shorten_path(test) for test in scores["tests"]],
        baseline_name=scores["baseline"] and _shorten_path(scores["baseline"]),
        language_count=len({code for record in directions for code in (record["source"], record["target"])}),
        line_count=sum(record["lines"] for record in directions),
        training_pairs=format_count(sum({frozenset(pair): count for pair, count in pair_counts.items()}.values())),
        group_table=_build_group_table(scores["groups"]),
        direction_table=_build_direction_table(scores["directions"]),
        samples=_select_samples(results),
        signatures=format_signatures(scores),
        notes=format_skipped_notes(scores["skipped"]) + format_unavailable_notes(scores),
        group_colors=GROUP_COLORS,
        format_group_label=_format_group_label,
    )


def _format_group_label(name: str) -> str:
    """Return "Into English" for `into_english`, and "High resource" for both `high` and `high_into_english`."""
    prefix, _, rest = name.partition("_")
    if prefix in RESOURCE_LEVELS:
        return f"{prefix.title()} resource"
    return "Zero-shot" if name == ZERO_SHOT else f"{prefix.title()} {'English' if rest == 'english' else rest}".strip()


def _shorten_path(path: str) -> str:
    """Return the last component of `path`, or the last two of a checkpoint, to keep local paths out of slides."""
    parts = PurePath(path).parts
    return "/".join(parts[-2:] if path.endswith(".pt") else parts[-1:]) or path


def _build_summary(groups: Mapping[str, GroupScores]) -> list[SummaryMetric]:
    supervised_names = [name for name in groups if name.startswith(("into_", "from_"))] or [SUPERVISED]
    summary = []
    for name in (name for name in [*supervised_names, ZERO_SHOT] if name in groups):
        group = groups[name]
        note = "BLEU unavailable" if group["bleu"] is None else f"{group['bleu']:.1f} BLEU"
        if pivot := get_comparable_pivot(group):
            note += f" · pivot {pivot['chrf']:.1f} chrF"
        else:
            note += f" · {group['directions']} direction{'s' * (group['directions'] != 1)}"
        summary.append(SummaryMetric(_format_group_label(name), f"{group['chrf']:.1f}", "chrF", note))
    name = ZERO_SHOT if ZERO_SHOT in groups else SUPERVISED
    if (rate := groups[name]["net_off_target"]) is not None:
        note = f"net of {format_percent(groups[name]['identifier_error'])} LID error"
        summary.append(SummaryMetric(f"{_format_group_label(name)} off target", format_percent(rate), "", note))
    for name in (SUPERVISED, ZERO_SHOT):
        if name in groups and (baseline := groups[name].get("baseline")):
            note = f"wins {baseline['win_ratio']['chrf']:.0%} of {baseline['directions']} directions"
            gain = format_signed(baseline["difference"]["chrf"])
            summary.append(SummaryMetric(f"{_format_group_label(name)} gain", gain, "chrF", note))
    return summary


def _build_group_table(groups: Mapping[str, GroupScores]) -> tuple[list[str], list[TableRow]]:
    table, rows = build_table(groups), []
    for name, cells in table.rows.items():
        prefix = name.partition("_")[0]
        css_class = "subgroup" if prefix in RESOURCE_LEVELS else "total"
        rows.append(TableRow([_format_group_label(name), *cells], css_class, {0: GROUP_COLORS.get(prefix)}))
    return ["group", *table.headings], rows


def _build_direction_table(directions: Mapping[str, DirectionScores]) -> tuple[list[str], list[TableRow]]:
    table, rows = build_table(directions), []
    for name, cells in table.rows.items():
        group = get_primary_group(directions[name]["groups"])
        rows.append(TableRow([name, _format_group_label(group), *cells], marker_colors={1: GROUP_COLORS.get(group)}))
    return ["direction", "group", *table.headings], rows


def _select_samples(results: Sequence[DirectionResult]) -> list[Sample]:
    """Select representative samples: directions at chrF quantiles of each group, then sentences likewise."""
    by_group: dict[str, list[DirectionResult]] = {}
    for result in sorted(results, key=lambda result: -result.direct.scores["chrf"]):
        by_group.setdefault(get_primary_group(result.groups), []).append(result)
    selected = [
        result
        for name in sort_groups(by_group)
        for result in _select_quantiles(by_group[name], MAX_SAMPLES // len(by_group))
    ]
    samples_per_direction = max(1, MAX_SAMPLES // 2 // len(selected))
    return [sample for result in selected for sample in _select_sentences(result, samples_per_direction)]


def _select_sentences(result: DirectionResult, count: int) -> list[Sample]:
    test_set, group = result.test_set, get_primary_group(result.groups)
    scores = [compute_score("chrf", counts) for counts in result.direct.statistics["chrf"].tolist()]
    systems = {"model": result.direct, "pivot": result.pivot, "baseline": result.baseline}
    samples = []
    for index in _select_quantiles(sorted(range(len(scores)), key=lambda index: -scores[index]), count):
        texts = [
            SampleText("source", test_set.sources[index], test_set.source),
            *(
                SampleText(role, system.hypotheses[index], test_set.target)
                for role, system in systems.items()
                if system
            ),
            SampleText("reference", test_set.references[0][index], test_set.target),
        ]
        samples.append(Sample(test_set.source, test_set.target, group, scores[index], texts))
    return samples


def _select_quantiles[Item](ranking: Sequence[Item], count: int) -> list[Item]:
    """Return the distinct midpoints of `count` equal slices of `ranking`; for a `count` of 1, the median."""
    return [ranking[index] for index in sorted({(2 * part + 1) * len(ranking) // (2 * count) for part in range(count)})]
