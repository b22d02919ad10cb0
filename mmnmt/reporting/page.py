"""Renders the self-contained HTML pages whose templates extend `base.html`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import jinja2

from mmnmt.reporting.figures import ReportFigure

NOT_MEASURED = "not measured"


@dataclass(frozen=True)
class SummaryMetric:
    """A formatted score in the page header."""

    label: str
    value: str
    unit: str
    note: str


@dataclass(frozen=True)
class TableRow:
    """A row for the `render_table` macro of `table.html`. The first cell is the row header."""

    cells: Sequence[str]
    css_class: str = ""  # "total", "subgroup" or none
    marker_colors: Mapping[int, str | None] = field(default_factory=dict)  # column index -> color of a leading dot


def render_page(
    template_name: str, summary: Sequence[SummaryMetric], figures: Mapping[str, ReportFigure | None], **context: object
) -> str:
    """Return the HTML of the template at `template_name`, a path relative to the `mmnmt` package.

    `figures` maps section ids to figures; None values are omitted. `context` holds the template's own variables.
    All values are HTML-escaped.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mmnmt", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["NOT_MEASURED"] = NOT_MEASURED
    return environment.get_template(template_name).render(summary=summary, figures=figures, **context)
