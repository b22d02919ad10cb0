"""Formats an `EvaluationResult` as tables and notes, for the terminal and the HTML report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

from mmnmt.errors import format_truncated_list
from mmnmt.evaluation.metrics import METRIC_LABELS
from mmnmt.evaluation.records import DirectionScores, EvaluationResult, GroupScores
from mmnmt.reporting.page import NOT_MEASURED

MAX_PRINTED_DIRECTIONS = 40

type ScoreRecords = Mapping[str, DirectionScores | GroupScores]  # by direction or group name


@dataclass(frozen=True)
class Column:
    heading: str
    key_path: tuple[str, ...]  # nested keys of the value in a record
    format_value: Callable[[Any], str] = "{:.1f}".format

    def format_cell(self, record: DirectionScores | GroupScores) -> str:
        """Return the formatted value, `NOT_MEASURED` if it is None, or "" if `record` lacks the key."""
        value: Any = record
        for key in self.key_path:
            if key not in value:
                return ""
            value = value[key]
        return NOT_MEASURED if value is None else self.format_value(value)


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: dict[str, list[str]]  # direction or group name -> one cell per heading


format_percent = "{:.1%}".format
format_signed = "{:+z.1f}".format

SCORE_COLUMNS = [
    Column("directions", ("directions",), str),
    Column("lines", ("lines",), str),
    *(Column(label, (name,)) for name, label in METRIC_LABELS.items()),
    Column("pooled BLEU", ("pooled", "bleu")),
    Column("pooled chrF", ("pooled", "chrf")),
    Column("off target", ("off_target",), format_percent),
    Column("LID error", ("identifier_error",), format_percent),
    Column("copied", ("copy_rate",), format_percent),
]
COMPARISON_COLUMNS = [
    Column("pivot BLEU", ("pivot", "bleu")),
    Column("pivot chrF", ("pivot", "chrf")),
    Column("BLEU gain", ("baseline", "difference", "bleu"), format_signed),
    Column("chrF gain", ("baseline", "difference", "chrf"), format_signed),
    Column("chrF wins", ("baseline", "win_ratio", "chrf"), "{:.0%}".format),
    Column("pooled gain", ("baseline", "pooled_difference", "chrf"), format_signed),
    Column("pooled p", ("baseline", "pooled_p_value", "chrf"), "{:.3f}".format),
    Column("chrF p", ("baseline", "p_value", "chrf"), "{:.3f}".format),
]


def build_table(records: ScoreRecords, columns: Sequence[Column] = (*SCORE_COLUMNS, *COMPARISON_COLUMNS)) -> Table:
    """Return a row per record. Empty `columns` are dropped, since group and direction records have different keys."""
    columns = [column for column in columns if any(map(column.format_cell, records.values()))]
    rows = {name: [column.format_cell(record) for column in columns] for name, record in records.items()}
    return Table([column.heading for column in columns], rows)


def format_signatures(scores: EvaluationResult) -> list[str]:
    """Return a line per distinct signature. All but the most common one of each metric list their target languages."""
    lines = []
    for metric, label in METRIC_LABELS.items():
        targets: dict[str, set[str]] = {}
        for record in scores["directions"].values():
            if metric in record["signatures"]:
                targets.setdefault(record["signatures"][metric], set()).add(record["target"])
        for rank, (signature, codes) in enumerate(sorted(targets.items(), key=lambda item: -len(item[1]))):
            lines.append(f"{label}|{signature}" + (f" (into {', '.join(sorted(codes))})" if rank else ""))
    return lines


def format_skipped_notes(skipped: Mapping[str, Sequence[str]]) -> list[str]:
    """Return a line for each reason in `skipped`, naming at most `MAX_PRINTED_DIRECTIONS` directions."""
    notes = []
    for reason, names in skipped.items():
        suffix = ", listed in scores.json" if len(names) > MAX_PRINTED_DIRECTIONS else ""
        notes.append(f"Not scored ({reason}): {format_truncated_list(names, MAX_PRINTED_DIRECTIONS)}{suffix}")
    return notes


def format_unavailable_notes(scores: EvaluationResult) -> list[str]:
    """Return a line for each metric and target language that could not be scored, with the cause."""
    notes = (
        f"{METRIC_LABELS[metric]} into {record['target']} is unavailable, also for its groups: {cause}"
        for record in scores["directions"].values()
        for metric, cause in record.get("unavailable", {}).items()
    )
    return list(dict.fromkeys(notes))


def format_scores(scores: EvaluationResult) -> str:
    """Return the tables and signatures that `mmnmt evaluate` prints.

    Pivot and baseline comparisons get a separate table, which repeats BLEU and chrF, so that rows fit a terminal.
    """
    sections: dict[str, ScoreRecords] = {"direction": scores["directions"], "group": scores["groups"]}
    if len(scores["directions"]) > MAX_PRINTED_DIRECTIONS:
        del sections["direction"]
    comparison_columns = [column for column in SCORE_COLUMNS if column.heading in ("BLEU", "chrF")] + COMPARISON_COLUMNS
    tables = []
    for title, records in sections.items():
        tables.append(_format_table(title, build_table(records, SCORE_COLUMNS)))
        if compared := {name: record for name, record in records.items() if "pivot" in record or "baseline" in record}:
            tables.append(_format_table(title, build_table(compared, comparison_columns)))
    return "\n\n".join([*tables, "\n".join(format_signatures(scores) + format_unavailable_notes(scores))])


def _format_table(title: str, table: Table) -> str:
    headings = [title, *(heading.replace(" ", "\n") for heading in table.headings)]
    rows = [[name, *cells] for name, cells in table.rows.items()]
    return tabulate(rows, headings, disable_numparse=True, colalign=["left"] + ["right"] * len(table.headings))
