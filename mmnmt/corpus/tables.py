"""Reader for TSV and CSV as scripts and spreadsheets write them, and the mapping of columns to languages or fields."""

import csv
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import combinations, islice
from pathlib import Path

from mmnmt.corpus.bitext import (
    SIDE_INDICES,
    Bitext,
    NotACorpusError,
    PairIterator,
    infer_language_pair,
    infer_split,
    is_language_code,
    replace_line_breaks,
)
from mmnmt.corpus.languages import find_matching_languages, get_base_language, normalize_language_code
from mmnmt.corpus.lines import MAX_LINE_BYTES, get_uncompressed_name, read_lines
from mmnmt.errors import UserError

logger = logging.getLogger(__name__)

DELIMITERS = "\t,;|"
LAYOUT_SAMPLE_SIZE = 30  # the header and the delimiter are inferred from this many leading rows
# Replaces a lone carriage return, at which `csv` would end the row. A surrogate cannot occur in UTF-8 input.
CARRIAGE_RETURN_PLACEHOLDER = "\ud800"
ESCAPED_CELL = re.compile(r'"[^"]*(""[^"]*)+"')

Row = tuple[int, list[str]]  # line number, cells
FieldRows = Iterator[tuple[int, dict[str, str]]]  # for each row: line number, {field name: text}


@dataclass(frozen=True)
class FieldSpec:
    """A named column that is identified by any of `headings`. It is required if and only if it has a `flag`."""

    name: str
    headings: tuple[str, ...]
    flag: str | None = None  # the command-line flag that selects another heading

    def find_columns(self, header: Sequence[str]) -> list[int]:
        """Return the indices of the `header` cells that match, ignoring case and surrounding whitespace."""
        expected = {heading.strip().casefold() for heading in self.headings}
        return [column for column, heading in enumerate(header) if heading.strip().casefold() in expected]


@dataclass(frozen=True)
class _TableLayout:
    delimiter: str
    quoted: bool  # whether CSV quoting applies; otherwise a quotation mark is text
    header_line: int  # the number of the last line before the data
    header: tuple[str, ...]
    column_count: int
    columns: dict[int, str]  # column index -> language code or field name


class _QuotingError(UserError):
    pass


def open_table(path: Path, directories: Sequence[str]) -> list[Bitext]:
    """Return a bitext for each pair of language columns in the table `path`."""
    name = Path(get_uncompressed_name(path)).stem
    layout, split = _infer_language_layout(path, infer_language_pair(name, directories)), infer_split(name, directories)
    return [
        Bitext(
            split,
            (layout.columns[first], layout.columns[second]),
            (path,),
            partial(_read_pairs, path, layout, first, second),
        )
        for first, second in combinations(layout.columns, 2)
    ]


def read_table_fields(path: Path, fields: Sequence[FieldSpec]) -> FieldRows:
    """Yield the line number and the values of `fields` for each data row of the table `path`."""
    layout = _infer_field_layout(path, fields)
    for line_number, cells in _read_data_rows(path, layout):
        yield line_number, {field: cells[column].strip() for column, field in layout.columns.items()}


def find_field_columns(path: Path, header: Sequence[str], fields: Sequence[FieldSpec]) -> dict[int, str]:
    """Return {column index: field name}. Raises `UserError` if a field is ambiguous, or required and missing."""
    columns: dict[int, str] = {}
    for field in fields:
        matches = [column for column in field.find_columns(header) if column not in columns]
        if field.flag and not matches:
            expected = " or ".join(map(repr, field.headings))
            actual = ", ".join(repr(heading.strip()[:30]) for heading in header[:20] if heading.strip())
            raise UserError(f"{path} has no column {expected} for the {field.name}, only {actual}; use {field.flag}")
        if len(matches) > 1:
            headings = " and ".join(repr(header[column].strip()) for column in matches)
            hint = f"choose one with {field.flag}, or rename one" if field.flag else "rename one"
            raise UserError(f"{path}: the columns {headings} could each hold the {field.name}; {hint}")
        columns |= dict.fromkeys(matches, field.name)
    return columns


def find_language_columns(
    header: Sequence[str], rows: Sequence[Sequence[object]], named_pair: tuple[str, str] | None
) -> dict[int, str]:
    """Return {column index: language code}, or an empty dict if `header` names fewer than two languages.

    A heading is a language code or an English language name; or `source` or `target`, if the file name gives
    `named_pair`. The sample `rows` distinguish a column `id` or `no` of row keys from Indonesian or Norwegian text.
    """
    columns = {}
    for column, heading in enumerate(header):
        code = _parse_heading(heading.strip(), named_pair)
        values = [row[column] for row in rows if column < len(row) and row[column] not in (None, "")]
        if code and not (heading.strip().casefold() in ("id", "no") and _are_row_keys(values)):
            columns[column] = code
    return columns if len(set(map(normalize_language_code, columns.values()))) > 1 else {}


def _parse_heading(heading: str, named_pair: tuple[str, str] | None) -> str | None:
    heading = re.sub(r"^(translation|sentence|text)[._ ]|[._ ](sentence|text)$", "", heading, flags=re.IGNORECASE)
    if heading.casefold() in SIDE_INDICES:
        return named_pair[SIDE_INDICES[heading.casefold()]] if named_pair else None
    if is_language_code(heading):
        is_word = len(heading) == 3 and heading.istitle() and len(get_base_language(heading) or "") != 2  # Yes, Tom
        return None if is_word else heading.lower() if heading.isalpha() else heading
    return _load_codes_by_english_name().get(heading.casefold())


@cache
def _load_codes_by_english_name() -> dict[str, str]:
    from babel import Locale

    return {name.casefold(): code for code, name in Locale("en").languages.items()}


def _are_row_keys(values: Sequence[object]) -> bool:
    return all(not isinstance(value, str) or bool(re.fullmatch(r"\S*\d\S*", value.strip())) for value in values)


def _sample_rows(path: Path) -> Iterator[tuple[str, bool, list[Row]]]:
    """Yield each delimiter, whether CSV quoting applies with it, and the leading rows as it splits them."""
    is_csv = get_uncompressed_name(path).lower().endswith(".csv")
    tab_lines = [line for line in islice(read_lines(path), LAYOUT_SAMPLE_SIZE) if "\t" in line.strip()]
    all_quoted = bool(tab_lines) and all(line[0] == line[-1] == '"' and '"\t"' in line for line in tab_lines)
    for delimiter in DELIMITERS:
        rows: list[Row] = []
        quoted = is_csv or delimiter != "\t" or all_quoted
        with suppress(_QuotingError):  # the wrong delimiter, or an error that reading the data will report
            rows.extend(islice(_read_rows(path, delimiter, quoted), LAYOUT_SAMPLE_SIZE))
        yield delimiter, quoted, rows


def _infer_field_layout(path: Path, fields: Sequence[FieldSpec]) -> _TableLayout:
    """Take as header the first row that names the most required fields, or else the first with two or more cells."""
    rows = [(delimiter, quoted, *row) for delimiter, quoted, sample in _sample_rows(path) for row in sample]
    if not rows:
        raise UserError(f"{path} is empty; it needs a header row and one row per sentence")

    def score_row(line_number: int, cells: list[str]) -> tuple[int, bool, int]:
        match_count = sum(bool(field.find_columns(cells)) for field in fields if field.flag)
        return match_count, bool(match_count) or _count_columns(cells) > 1, -line_number

    delimiter, quoted, line_number, cells = max(rows, key=lambda row: score_row(*row[2:]))
    return _TableLayout(
        delimiter, quoted, line_number, tuple(cells), _count_columns(cells), find_field_columns(path, cells, fields)
    )


def _infer_language_layout(path: Path, named_pair: tuple[str, str] | None) -> _TableLayout:
    samples = {}
    for delimiter, quoted, rows in _sample_rows(path):
        samples[delimiter] = quoted, rows
        column_counts = [_count_columns(cells) for _, cells in rows]
        for index, (line_number, cells) in enumerate(rows):
            if sum(map(bool, cells)) < 2:
                continue
            languages = find_language_columns(cells, [row for _, row in rows[index + 1 :]], named_pair)
            is_first = column_counts[index] not in column_counts[:index]  # earlier rows of other sizes are a title
            if languages and _is_header(path, [cells[column] for column in languages], languages, named_pair, is_first):
                if len(set(languages.values())) < len(languages):
                    raise UserError(f"{path}, line {line_number}: two columns have the same language; remove one")
                return _TableLayout(delimiter, quoted, line_number, tuple(cells), column_counts[index], languages)
    if not named_pair:
        raise NotACorpusError("it has no header row of language codes, and no pair in its name as in train.de-en.tsv")
    # Without a header, only a table of two columns is unambiguous. Tabs take precedence: sentences rarely contain one.
    delimiters = [delimiter for delimiter, (_, rows) in samples.items() if _has_two_columns(rows)]
    if "\t" not in delimiters and len(delimiters) != 1:
        raise UserError(f"{path}: cannot determine the columns of {' and '.join(named_pair)}; add a header row")
    quoted, rows = samples[delimiters[0]]
    first_line_number = next(line_number for line_number, cells in rows if len(cells) > 1)  # below any title
    return _TableLayout(delimiters[0], quoted, first_line_number - 1, (), 2, dict(enumerate(named_pair)))


def _is_header(
    path: Path, headings: list[str], languages: dict[int, str], named_pair: tuple[str, str] | None, is_first: bool
) -> bool:
    """Return whether a row of valid language codes is the header, and not a pair of short words such as `No`, `Ja`."""
    if not named_pair or all(_matches_any_column(code, languages) for code in named_pair):
        return is_first or bool(named_pair)
    if not is_first or any(heading.istitle() and len(heading) < 4 for heading in headings):
        return False
    logger.warning(
        "%s: read as %s by its header, not as %s by its name", path, "-".join(headings), "-".join(named_pair)
    )
    return True


def _matches_any_column(code: str, languages: dict[int, str]) -> bool:
    return any(
        find_matching_languages(code, [other]) or find_matching_languages(other, [code]) for other in languages.values()
    )


def _has_two_columns(rows: Sequence[Row]) -> bool:
    return sum(_count_columns(cells) == 2 for _, cells in rows) > len(rows) / 2


def _count_columns(cells: Sequence[str]) -> int:
    """Count `cells` without the trailing empty ones that spreadsheets add."""
    return max((count for count, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _read_pairs(path: Path, layout: _TableLayout, first_column: int, second_column: int) -> PairIterator:
    return (
        (cells[first_column].strip(" "), cells[second_column].strip(" ")) for _, cells in _read_data_rows(path, layout)
    )


def _read_data_rows(path: Path, layout: _TableLayout) -> Iterator[Row]:
    header = list(layout.header)
    for line_number, cells in _read_rows(path, layout.delimiter, layout.quoted):
        if line_number <= layout.header_line or cells == header:  # concatenated files repeat their header
            continue
        if len(cells) != layout.column_count:
            if "".join(cells[layout.column_count :]).strip():
                raise UserError(
                    f"{path}, line {line_number}: {_count_columns(cells)} cells, not {layout.column_count}; "
                    f"if a sentence contains the delimiter {layout.delimiter!r}, quote it or remove the delimiter"
                )
            if len(cells) < layout.column_count and not layout.quoted and "".join(cells).count('"') % 2:
                raise UserError(
                    f"{path}, line {line_number}: a cell seems to span lines, which TSV does not allow; save it as CSV"
                )
            cells += [""] * (layout.column_count - len(cells))
        yield line_number, cells


def _read_rows(path: Path, delimiter: str, quoted: bool) -> Iterator[Row]:
    """Yield the rows that are not blank."""
    rows = _read_quoted_rows(path, delimiter) if quoted else _read_unquoted_rows(path, delimiter)
    return (row for row in rows if any(map(str.strip, row[1])))


def _read_unquoted_rows(path: Path, delimiter: str) -> Iterator[Row]:
    for line_number, line in enumerate(read_lines(path), 1):
        cells = line.split(delimiter)
        if '""' in line:  # spreadsheets quote a cell that contains a quotation mark, even in TSV
            cells = [cell[1:-1].replace('""', '"') if ESCAPED_CELL.fullmatch(cell) else cell for cell in cells]
        yield line_number, cells


def _read_quoted_rows(path: Path, delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(MAX_LINE_BYTES)
    lines = (line.replace("\r", CARRIAGE_RETURN_PLACEHOLDER) + "\n" for line in read_lines(path))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = 1
    try:
        for cells in reader:
            yield line_number, [replace_line_breaks(cell).replace(CARRIAGE_RETURN_PLACEHOLDER, "\r") for cell in cells]
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise _QuotingError(
            f'{path}, line {line_number}: not valid CSV ({error}); write a " inside a quoted cell as ""'
        ) from None
