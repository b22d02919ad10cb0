"""Matplotlib helpers for the reports: the style, SVG embedding, point labels and heat maps."""

import base64
import io
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

TEXT_COLOR, MUTED_COLOR, GRID_COLOR = "#1c2433", "#667085", "#e6e9ef"
FIGURE_WIDTH = 11.0  # inches; the page displays 100 pixels per inch
MAX_ANNOTATED_SIZE = 16  # rows or columns of a heat map; a larger one gets a color bar instead of cell values

RC_PARAMS: dict[Any, Any] = {
    "svg.fonttype": "none",  # keeps text editable, for example in a slide
    "svg.hashsalt": "mmnmt",  # makes the output deterministic
    "text.parse_math": False,
    "font.sans-serif": ["Inter", "Helvetica Neue", "Arial", "DejaVu Sans"],
    "font.size": 9.5,
    "text.color": TEXT_COLOR,
    "figure.constrained_layout.use": True,
    "figure.constrained_layout.wspace": 0.05,
    "figure.constrained_layout.hspace": 0.06,
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.titlepad": 10,
    "axes.labelcolor": MUTED_COLOR,
    "axes.edgecolor": "#c3c9d4",
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "grid.color": GRID_COLOR,
    "legend.frameon": False,
    **{f"{axis}tick.{kind}.size": 0 for axis in "xy" for kind in ("major", "minor")},
    **{f"{axis}tick.color": MUTED_COLOR for axis in "xy"},
}

# Candidate positions of a point's label, in order of preference: x and y offset in points, and the text alignment.
LABEL_POSITIONS = [
    (5, 0, "left", "center"),
    (-5, 0, "right", "center"),
    (0, 5, "center", "bottom"),
    (0, -5, "center", "top"),
]


@dataclass(frozen=True)
class ReportFigure:
    title: str
    caption: str
    data_uri: str


def use_report_style() -> AbstractContextManager[None]:
    """Return a context in which figures use `RC_PARAMS` and ignore the user's matplotlibrc."""
    return matplotlib.style.context(["default", RC_PARAMS])


def render_figure(figure: Figure, title: str, caption: str) -> ReportFigure:
    """Render `figure` to SVG, encoded as a data URI so that the page needs no other file."""
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", dpi=150, metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return ReportFigure(title, caption, "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode())


def format_count(value: float, _tick_position: object = None) -> str:
    """Format `value` to three significant digits with a suffix: 1500 becomes "1.5k". Usable as a tick formatter."""
    for suffix, scale in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= 0.9995 * scale:
            return f"{value / scale:.3g}{suffix}"
    return f"{value:.3g}"


def label_points(axes: Axes, points: Sequence[tuple[str, float, float]]) -> None:
    """Annotate each `(label, x, y)` of `points` whose label overlaps no marker and no earlier label.

    The figure's layout must be final, because overlaps are tested in display coordinates.
    """
    centers = axes.transData.transform([(x, y) for _, x, y in points])
    occupied = [Bbox.from_bounds(x - 4, y - 4, 8, 8) for x, y in centers]
    occupied.append(Bbox.from_bounds(axes.bbox.x0, axes.transData.transform((1, 0))[1], axes.bbox.width, 0))  # y = 0
    font_size = 7.5 if len(points) > 30 else 9
    for text, x, y in points:
        label = axes.annotate(text, (x, y), (0, 0), textcoords="offset points", size=font_size, color="#475063")
        for x_offset, y_offset, horizontal, vertical in LABEL_POSITIONS:
            label.set(position=(x_offset, y_offset), ha=horizontal, va=vertical)
            box = label.get_window_extent()
            if axes.bbox.contains(*box.min) and axes.bbox.contains(*box.max) and not box.count_overlaps(occupied):
                occupied.append(box.padded(1))
                break
        else:
            label.remove()


def draw_heat_map(
    axes: Axes,
    values: np.ndarray,
    row_labels: Sequence[str],
    column_labels: Sequence[str],
    *,
    colormap_name: str,
    norm: Normalize,
    width_inches: float,
    max_decimals: int = 1,
    signed: bool = False,
) -> None:
    """Draw `values`, of shape [len(row_labels), len(column_labels)], on `axes`. NaN cells are gray.

    `width_inches` is the width of the subplot, which determines the font sizes. Cell values have `max_decimals`
    decimals where they fit, and an explicit plus sign if `signed`.
    """
    colormap = colormaps[colormap_name].with_extremes(bad="#e9ecf1")
    image = axes.imshow(values, colormap, norm, aspect="auto", interpolation="none")
    row_count, column_count = values.shape
    cell_points = 58 * width_inches / max(values.shape)
    rotation = 0 if 6 * max(map(len, column_labels)) < cell_points else 90
    axes.set_xticks(range(column_count), column_labels, rotation=rotation, size=min(9, 0.9 * cell_points))
    axes.set_yticks(range(row_count), row_labels, size=min(9, 0.9 * cell_points))
    axes.grid(False)
    axes.spines[:].set_visible(False)
    if max(values.shape) > MAX_ANNOTATED_SIZE:
        axes.figure.colorbar(image, ax=axes, shrink=0.5, aspect=30, pad=0.015).ax.set_frame_on(False)
        return
    axes.hlines(np.arange(row_count - 1) + 0.5, -0.5, column_count - 0.5, color="white", linewidth=2)
    axes.vlines(np.arange(column_count - 1) + 0.5, -0.5, row_count - 0.5, color="white", linewidth=2)
    decimals = max_decimals if cell_points > 24 else 0
    font_size = min(10, (0.32 if decimals else 0.45) * cell_points)
    for (row, column), value in np.ndenumerate(values):
        if not np.isnan(value):
            luminance = np.dot(colormap(norm(value))[:3], (0.3, 0.59, 0.11))
            text = format(value, f"{'+z' * signed}.{decimals}f")
            color = "white" if luminance < 0.55 else TEXT_COLOR
            axes.text(column, row, text, ha="center", va="center", size=font_size, color=color)
