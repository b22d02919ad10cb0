"""The figures of the translation report. Each `plot_*` function returns None if it has no data to show."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from statistics import fmean
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter

from mmnmt.checkpoint.records import DirectionStats, ValidationRecord
from mmnmt.corpus.languages import get_base_language
from mmnmt.evaluation.groups import (
    RESOURCE_LEVELS,
    SUPERVISED,
    ZERO_SHOT,
    PairCounts,
    assign_resource_levels,
    count_pairs_by_language,
    find_central_language,
)
from mmnmt.evaluation.records import DirectionScores
from mmnmt.reporting.figures import (
    FIGURE_WIDTH,
    MUTED_COLOR,
    TEXT_COLOR,
    ReportFigure,
    draw_heat_map,
    format_count,
    label_points,
    render_figure,
)

GROUP_COLORS = {"high": "#1f5fbf", "mid": "#14998a", "low": "#e8821e", ZERO_SHOT: "#a23fb0"}
MIN_RELIABLE_LINES = 20
SIGNIFICANCE_LEVEL = 0.05
CURVE_TITLES: dict[Literal["loss", "bleu", "chrf"], str] = {
    "loss": "Validation loss",
    "bleu": "Validation BLEU",
    "chrf": "Validation chrF",
}


@dataclass(frozen=True)
class LanguagePoint:
    language: str
    pair_count: int
    value: float
    resource_level: str | None
    is_reliable: bool  # drawn as a filled marker


def plot_quality(directions: Sequence[DirectionScores], pair_counts: PairCounts) -> ReportFigure | None:
    """Plot each language's mean chrF over its supervised `directions` against its number of training pairs."""
    panels = _collect_points(
        directions, pair_counts, lambda record: record["chrf"], lambda record: record["lines"] >= MIN_RELIABLE_LINES
    )
    if not panels:
        return None
    figure = _plot_points(panels, "chrF", f"under {MIN_RELIABLE_LINES} test lines")
    return render_figure(figure, "Quality by training size", "One point per language: the mean over its directions.")


def plot_gain(directions: Sequence[DirectionScores], pair_counts: PairCounts) -> ReportFigure | None:
    """Plot each language's mean chrF gain over the baseline against its number of training pairs."""
    panels = _collect_points(
        [record for record in directions if "baseline" in record],
        pair_counts,
        lambda record: record["baseline"]["difference"]["chrf"],
        lambda record: (
            record["baseline"]["p_value"]["chrf"] < SIGNIFICANCE_LEVEL and record["lines"] >= MIN_RELIABLE_LINES
        ),
    )
    if not panels:
        return None
    unreliable_label = f"p ≥ {SIGNIFICANCE_LEVEL}, or under {MIN_RELIABLE_LINES} test lines"
    figure = _plot_points(panels, "chrF gain", unreliable_label, signed=True)
    return render_figure(figure, "Gain over the baseline", "Above zero, this model scores higher than the baseline.")


def _collect_points(
    directions: Sequence[DirectionScores],
    pair_counts: PairCounts,
    get_value: Callable[[DirectionScores], float],
    is_reliable: Callable[[DirectionScores], bool],
) -> dict[str, list[LanguagePoint]]:
    """Return the points by panel title: one panel for the source languages and one for the target languages.

    If every supervised direction contains the central language, it names the panels and gets no point.
    """
    supervised = [record for record in directions if SUPERVISED in record["groups"]]
    central = find_central_language(pair_counts)
    totals, levels = count_pairs_by_language(pair_counts), assign_resource_levels(pair_counts)
    titles: dict[Literal["source", "target"], str] = {"source": "From each language", "target": "Into each language"}
    if central and all(central in (record["source"], record["target"]) for record in supervised):
        name = "English" if get_base_language(central) == "en" else central
        titles = {"source": f"Into {name}", "target": f"From {name}"}
    else:
        central = None
    panels: dict[str, list[LanguagePoint]] = {}
    for side, title in titles.items():
        for language in sorted({record[side] for record in supervised} - {central}):
            records = [record for record in supervised if record[side] == language]
            value, reliable = fmean(map(get_value, records)), all(map(is_reliable, records))
            point = LanguagePoint(language, totals[language], value, levels.get(language), reliable)
            panels.setdefault(title, []).append(point)
    return panels


def _plot_points(
    panels: Mapping[str, list[LanguagePoint]], y_label: str, unreliable_label: str, signed: bool = False
) -> Figure:
    all_points = [point for points in panels.values() for point in points]
    figure = Figure((FIGURE_WIDTH, 4.6 if len(all_points) > 60 else 3.6))
    subplots = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (title, points) in zip(subplots, panels.items(), strict=True):
        axes.set(title=title, xlabel="training pairs (log scale)")
        _draw_points(axes, points, signed)

    counts = [point.pair_count for point in all_points]
    x_min, x_max = min(counts) / 1.3, max(counts) * 1.4
    subplots[0].set(xscale="log", xlim=(x_min, x_max), ylabel=y_label)
    subplots[0].xaxis.set(major_formatter=format_count, minor_formatter=NullFormatter())
    tick_multiples = (1,) if x_max / x_min > 3000 else (1, 2, 5) if x_max / x_min > 8 else (1, 1.5, 2, 3, 4, 5, 7)
    subplots[0].xaxis.set_major_locator(LogLocator(subs=tick_multiples))
    values = [point.value for point in all_points] + [0] * signed
    margin = max(1, 0.1 * (max(values) - min(values)))
    y_min = min(values) - margin if signed else max(0, min(values) - 2 * margin)
    subplots[0].set_ylim(y_min, min(100.5, max(values) + margin))

    handles = [
        Line2D([], [], ls="", marker="o", color=GROUP_COLORS[level], label=f"{level} resource")
        for level in RESOURCE_LEVELS
        if any(point.resource_level == level for point in all_points)
    ]
    if not all(point.is_reliable for point in all_points):
        handles.append(Line2D([], [], ls="", marker="o", color=MUTED_COLOR, mfc="white", label=unreliable_label))
    if handles:
        figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), handletextpad=0.1)
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    for axes, points in zip(subplots, panels.values(), strict=True):
        median = np.median([point.value for point in points])
        outliers_first = sorted(points, key=lambda point: -abs(point.value - median))
        label_points(axes, [(point.language, point.pair_count, point.value) for point in outliers_first])
    return figure


def _draw_points(axes: Axes, points: list[LanguagePoint], signed: bool) -> None:
    """Draw `points`, with the mean of each resource level as the right-hand title."""
    colors = [GROUP_COLORS[point.resource_level or "high"] for point in points]
    axes.axhline(0, color=MUTED_COLOR, linewidth=0.8)
    axes.scatter(
        [point.pair_count for point in points],
        [point.value for point in points],
        s=24 if len(points) > 30 else 42,
        facecolors=[color if point.is_reliable else "white" for point, color in zip(points, colors, strict=True)],
        edgecolors=colors,
        linewidths=1.1,
        zorder=3,
    )
    by_level = {level: [point.value for point in points if point.resource_level == level] for level in RESOURCE_LEVELS}
    means = "  ·  ".join(f"{level} {fmean(values):{'+z' * signed}.1f}" for level, values in by_level.items() if values)
    axes.set_title(means and f"means:  {means}", loc="right", size=9.5, weight="normal", color=MUTED_COLOR)


@dataclass(frozen=True)
class HeatMapPanel:
    title: str
    get_value: Callable[[DirectionScores], float | None]
    colormap_name: str
    min_range: float  # lower bound of the color range, so that noise does not saturate it
    signed: bool = False
    starts_at_zero: bool = True

    def build_norm(self, values: np.ndarray) -> Normalize:
        """Return a color scale for `values` that stops short of the darkest colors."""
        origin = 0 if self.starts_at_zero else float(np.nanmin(values))
        extent = 1.3 * max(self.min_range, float(np.nanmax(np.abs(values - origin))))
        return Normalize(origin - extent * (1 if self.signed else 0 if self.starts_at_zero else 0.15), origin + extent)


def _get_net_off_target_percent(record: DirectionScores) -> float | None:
    off_target = record["off_target"]
    return None if off_target is None else 100 * max(0, off_target - (record["identifier_error"] or 0))


def _get_gain_over_pivot(record: DirectionScores) -> float | None:
    return record["chrf"] - record["pivot"]["chrf"] if "pivot" in record else None


def _get_gain_over_baseline(record: DirectionScores) -> float | None:
    return record["baseline"]["difference"]["chrf"] if "baseline" in record else None


ZERO_SHOT_PANELS = [
    HeatMapPanel("chrF", lambda record: record["chrf"], "Blues", 10, starts_at_zero=False),
    HeatMapPanel("Off target, % net of LID error", _get_net_off_target_percent, "OrRd", 50),
    HeatMapPanel("chrF, direct minus pivot", _get_gain_over_pivot, "BrBG", 5, signed=True),
    HeatMapPanel("chrF gain over the baseline", _get_gain_over_baseline, "BrBG", 5, signed=True),
]


def plot_zero_shot(directions: Sequence[DirectionScores]) -> ReportFigure | None:
    """Plot a source-by-target heat map of the zero-shot `directions` for each panel that has values."""
    if not (records := [record for record in directions if ZERO_SHOT in record["groups"]]):
        return None
    panels = [panel for panel in ZERO_SHOT_PANELS if any(panel.get_value(record) is not None for record in records)]
    sources, targets = (
        sorted({record["source"] for record in records}),
        sorted({record["target"] for record in records}),
    )
    size = max(len(sources), len(targets))
    column_count = 1 if size > 50 else 2 if size > 10 or len(panels) == 4 else max(2, len(panels))
    row_count, panel_width = ceil(len(panels) / column_count), FIGURE_WIDTH / column_count
    panel_height = min(panel_width * (0.98 if size > 10 or column_count == 3 else 0.64), 1.1 + 0.4 * len(sources))
    figure = Figure((FIGURE_WIDTH, row_count * panel_height))
    for index, panel in enumerate(panels, 1):
        by_direction = {(record["source"], record["target"]): panel.get_value(record) for record in records}
        values = np.array([[by_direction.get((source, target)) for target in targets] for source in sources], float)
        draw_heat_map(
            figure.add_subplot(row_count, column_count, index, title=panel.title),
            values,
            sources,
            targets,
            colormap_name=panel.colormap_name,
            norm=panel.build_norm(values),
            width_inches=panel_width,
            signed=panel.signed,
        )
    caption = "Directions without training pairs. Rows are sources and columns are targets; gray is not measured."
    return render_figure(figure, "Zero-shot translation", caption)


def plot_sampling_mixture(trained: Sequence[DirectionStats], pair_counts: PairCounts) -> ReportFigure | None:
    """Plot each language's sampling probability and its fraction of the training data. Needs two language pairs."""
    if len({frozenset(direction) for direction in pair_counts}) < 2:
        return None
    central = find_central_language(pair_counts)
    totals, levels = count_pairs_by_language(pair_counts), assign_resource_levels(pair_counts)
    languages = sorted(set(totals) - {central}, key=lambda language: (-totals[language], language))
    probabilities = _compute_language_fractions(trained, "share", central)
    data_fractions = _compute_language_fractions(trained, "pairs", central)
    height, bar_width, marker_size = (3.3, 0.75, 4) if len(languages) > 30 else (2.9, 0.55, 7)
    figure = Figure((FIGURE_WIDTH, height))
    axes = figure.subplots()
    for level in (*RESOURCE_LEVELS, None):
        if indices := [index for index, language in enumerate(languages) if levels.get(language) == level]:
            heights = [probabilities[languages[index]] for index in indices]
            label = f"sampled, {level} resource" if level else "sampled"
            axes.bar(indices, heights, bar_width, color=GROUP_COLORS[level or "high"], label=label)
    fractions = [data_fractions[language] for language in languages]
    axes.plot(fractions, "o", color=TEXT_COLOR, mec="white", mew=0.6, ms=marker_size, label="fraction of the data")
    rotation = 0 if 6 * max(map(len, languages)) * len(languages) < 700 else 90
    axes.set_xticks(range(len(languages)), languages, rotation=rotation, size=min(9, 720 / len(languages)))
    axes.set(xlim=(-0.8, len(languages) - 0.2), ylabel="fraction of sentence pairs")
    axes.yaxis.set_major_formatter(lambda fraction, _: f"{100 * fraction:.3g}%")
    axes.grid(False, axis="x")
    figure.legend(loc="outside lower center", ncols=4, handlelength=1)
    caption = "Languages by training size. A language whose bar exceeds its dot is upsampled."
    return render_figure(figure, "Sampling mixture", caption)


def _compute_language_fractions(
    trained: Sequence[DirectionStats], weight_key: Literal["share", "pairs"], central: str | None
) -> dict[str, float]:
    """Split each direction's weight equally among its languages other than `central`, and normalize the sums."""
    weights: Counter[str] = Counter()
    for stats in trained:
        languages = {stats["source"], stats["target"]} - {central}
        weights.update(dict.fromkeys(languages, stats[weight_key] / len(languages)))
    return {language: weight / weights.total() for language, weight in weights.items()}


def plot_learning_curves(history: Sequence[ValidationRecord]) -> ReportFigure | None:
    """Plot the validation metrics in `history` against target tokens, overall and by group. Needs two validations."""
    metrics = [metric for metric in CURVE_TITLES if any(record.get(metric) is not None for record in history)]
    # A run that resumed from an earlier checkpoint has validated some updates twice; the later record is used.
    records = sorted({record["update"]: record for record in history}.values(), key=lambda record: record["update"])
    if len(records) < 2:
        return None
    figure = Figure((FIGURE_WIDTH, 3.3))
    handles = {}
    for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
        series = [("all trained directions", TEXT_COLOR, 2.2, [record.get(metric) for record in records])]
        for group, color in GROUP_COLORS.items():
            label = "zero-shot" if group == ZERO_SHOT else f"{group} resource"
            series.append((label, color, 1.5, [record["groups"].get(group, {}).get(metric) for record in records]))
        for label, color, line_width, values in series:
            if points := [(record["tokens"], y) for record, y in zip(records, values, strict=True) if y is not None]:
                marker = "o" if len(points) < 25 else ""
                (handles[label],) = axes.plot(*zip(*points, strict=True), c=color, lw=line_width, marker=marker, ms=3.5)
        axes.set(title=CURVE_TITLES[metric], xlabel="target tokens trained on")
        axes.set_xlim(left=0)
        axes.locator_params(nbins=6)
        axes.xaxis.set_major_formatter(format_count)
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=len(handles))
    return render_figure(figure, "Learning curves", "Validation scores recorded during training.")
