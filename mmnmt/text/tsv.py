"""Formats rows of users' text as tab-separated values."""

from collections.abc import Iterable

SEPARATORS_TO_SPACES = str.maketrans("\t\n\r", "   ")


def format_tsv_row(cells: Iterable[str]) -> str:
    """Return `cells` as one terminated line. A tab or line break in a cell becomes a space, so `cut` still works."""
    return "\t".join(cell if cell.isprintable() else cell.translate(SEPARATORS_TO_SPACES) for cell in cells) + "\n"
