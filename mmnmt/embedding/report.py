"""Builds the HTML report that compares fine-tuned sentence embeddings with the baseline's."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.typing import ColorType

from mmnmt.embedding.scores import AssessmentScores, ModelScores, TestSet, build_language_table
from mmnmt.reporting.figures import FIGURE_WIDTH, ReportFigure, draw_heat_map, render_figure, use_report_style
from mmnmt.reporting.page import SummaryMetric, TableRow, render_page

MAX_TSNE_SENTENCES, MAX_TSNE_INTENTS = 1800, 10
MAX_LEGEND_ENTRIES = 16
PALETTE = ["#1f5fbf", "#e8821e", "#14998a", "#a23fb0", "#d6455d", "#7a9c1e", "#49b4e6", "#8a5a33", "#e3b81f", "#475063"]


def render_report(scores: AssessmentScores, test_set: TestSet, embeddings: Mapping[str, np.ndarray]) -> str:
    """Return the HTML report of `scores`, the content of `scores.json`.

    `embeddings` maps "after" (the evaluated model) and, optionally, "before" (the baseline) to the embeddings of
    `test_set`, of shape [sentence_count, embed_dim].
    """
    systems = ({"before": scores["before"]} if "before" in scores else {}) | {"after": scores["after"]}
    with use_report_style():
        figures = {"map": _plot_tsne(test_set, embeddings), "pairs": _plot_pair_accuracy(systems)}
    headings, (*language_rows, mean_row) = build_language_table(scores)
    return render_page(
        "embedding/page.html",
        _build_summary(scores),
        figures,
        model_names={name: system["model"].rstrip("/").rpartition("/")[2] for name, system in systems.items()},
        language_count=len(scores["sentences"]),
        intent_count=len(set(test_set.labels)),
        sentence_count=len(test_set.labels),
        headings=headings,
        rows=[*map(TableRow, language_rows), TableRow(mean_row, "total")],
    )


def _build_summary(scores: AssessmentScores) -> list[SummaryMetric]:
    def build_metric(
        label: str, key: Literal["cross_lingual", "same_language", "language_probe"], *notes: str
    ) -> SummaryMetric:
        baseline_notes = [f"{scores['before'][key]:.1%} before"] if "before" in scores else []
        return SummaryMetric(label, f"{scores['after'][key]:.1%}", "", " · ".join([*baseline_notes, *notes]))

    summary = [build_metric("Acc@1 across languages", "cross_lingual")]
    if (error_reduction := scores.get("error_reduction")) is not None:
        summary.append(SummaryMetric("Error reduction", f"{error_reduction:.0%}", "", "across languages"))
    summary.append(build_metric("Acc@1 within a language", "same_language"))
    if accuracies := scores["after"]["classifier"]:
        mean_accuracy = np.mean(list(accuracies.values()))
        summary.append(SummaryMetric("Classifier accuracy", f"{mean_accuracy:.1%}", "", "mean over languages"))
    return [*summary, build_metric("Language probe", "language_probe", f"chance {1 / len(scores['sentences']):.1%}")]


def _plot_tsne(test_set: TestSet, embeddings: Mapping[str, np.ndarray]) -> ReportFigure:
    from sklearn.manifold import TSNE  # in the `embedding` extra

    intents = [intent for intent, _ in Counter(test_set.labels.tolist()).most_common(MAX_TSNE_INTENTS)]
    rng = np.random.default_rng(0)
    indices = rng.permutation(np.flatnonzero(np.isin(test_set.labels, intents)))[:MAX_TSNE_SENTENCES]
    colorings = [("intent", test_set.labels, intents), ("language", test_set.languages, test_set.codes)]
    has_baseline = len(embeddings) > 1
    figure = Figure((FIGURE_WIDTH, 7.6 if has_baseline else 4.6))
    subplots = figure.subplots(2, 2) if has_baseline else figure.subplots(1, 2)[:, None]
    for column, (system, vectors) in enumerate(embeddings.items()):
        tsne = TSNE(perplexity=min(30, len(indices) / 4), max_iter=500, init="random", random_state=0)
        coordinates = tsne.fit_transform(vectors[indices])
        for axes, (attribute, labels, classes) in zip(subplots[:, column], colorings, strict=True):
            axes.set_title(f"{system.title()}, by {attribute}" if has_baseline else f"By {attribute}")
            _draw_scatter(axes, coordinates, labels[indices], classes, show_legend=column == len(embeddings) - 1)
    caption = (
        f"{len(indices):,} test sentences of the {len(intents)} most frequent intents, colored by intent and by "
        "language. Intents should separate and languages should mix; distances between clusters mean little."
    )
    return render_figure(figure, "t-SNE projection of the embeddings", caption)


def _draw_scatter(
    axes: Axes, coordinates: np.ndarray, labels: np.ndarray, classes: Sequence[str], show_legend: bool
) -> None:
    """Draw `coordinates` [point_count, 2], colored by `labels` [point_count], whose values are among `classes`."""
    palette = PALETTE if len(classes) <= len(PALETTE) else colormaps["turbo"](np.linspace(0, 1, len(classes)))
    colors: dict[str, ColorType] = dict(zip(classes, palette, strict=False))
    marker_size = float(np.clip(12_000 / len(coordinates), 7, 40))
    point_colors = [colors[label] for label in labels]
    axes.scatter(coordinates[:, 0], coordinates[:, 1], marker_size, point_colors, linewidths=0, alpha=0.8)
    axes.set(xticks=[], yticks=[], facecolor="#f8f9fb")
    axes.spines[:].set_visible(False)
    if show_legend and len(classes) <= MAX_LEGEND_ENTRIES:
        handles = [Line2D([], [], marker="o", linestyle="", color=color) for color in colors.values()]
        names = [name if len(name) <= 24 else name[:23] + "…" for name in classes]
        axes.legend(handles, names, loc="upper left", bbox_to_anchor=(1, 1), handletextpad=0.1)


def _plot_pair_accuracy(systems: Mapping[str, ModelScores]) -> ReportFigure:
    languages = list(systems["after"]["acc_at_1"])
    accuracies = [[list(row.values()) for row in system["acc_at_1"].values()] for system in systems.values()]
    matrices = 100 * np.array(accuracies)
    figure = Figure((FIGURE_WIDTH, min(5.2, 1.1 + 0.38 * len(languages))))
    for index, (system, matrix) in enumerate(zip(systems, matrices, strict=True), 1):
        draw_heat_map(
            figure.add_subplot(1, len(systems), index, title=system.title() if len(systems) > 1 else ""),
            matrix,
            languages,
            languages,
            colormap_name="Blues",
            norm=Normalize(matrices.min() - 8, 108),
            width_inches=FIGURE_WIDTH / len(systems),
            max_decimals=0,
        )
    caption = (
        "The percentage of queries whose nearest neighbor has the same intent. Rows are query languages and columns "
        "are candidate languages. The query and its own translation are excluded."
    )
    return render_figure(figure, "Acc@1 for each language pair", caption)
