"""Readers for JSON Lines and parquet, with flat records or Hugging Face's `{"translation": {"de": ..., "en": ...}}`."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import combinations, islice
from pathlib import Path

from mmnmt.corpus.bitext import (
    Bitext,
    NotACorpusError,
    PairIterator,
    infer_language_pair,
    infer_split,
    replace_line_breaks,
)
from mmnmt.corpus.lines import MAX_LINE_BYTES, get_uncompressed_name, open_bytes, read_lines
from mmnmt.corpus.tables import FieldRows, FieldSpec, find_field_columns, find_language_columns
from mmnmt.errors import UserError

SCHEMA_SAMPLE_SIZE = 1000  # the languages or fields are inferred from this many leading records
SURROGATE = re.compile("[\ud800-\udfff]")

Record = dict[str, object]  # the keys come from the user's file
RecordReader = Callable[[Path], Iterator[tuple[int, Record]]]  # yields each record with its line or row number


def open_json_lines(path: Path, directories: Sequence[str]) -> list[Bitext]:
    """Return a bitext for each pair of languages that occur together in a record of the JSON Lines file `path`."""
    if get_uncompressed_name(path).lower().endswith(".json"):  # used for JSON Lines, but more often for other files
        try:
            next(_read_json_records(path), None)
        except UserError as error:
            raise NotACorpusError(f"it is not JSON Lines ({error})") from None
    return _open_records(_read_json_records, path, directories)


def open_parquet(path: Path, directories: Sequence[str]) -> list[Bitext]:
    """Like `open_json_lines`, for a parquet file."""
    return _open_records(_read_parquet_records, path, directories)


def read_json_fields(path: Path, fields: Sequence[FieldSpec]) -> FieldRows:
    """Yield the line number and the values of `fields` for each record of a JSON Lines file."""
    return _read_fields(_read_json_records, path, fields)


def read_parquet_fields(path: Path, fields: Sequence[FieldSpec]) -> FieldRows:
    """Yield the row number and the values of `fields` for each record of a parquet file."""
    return _read_fields(_read_parquet_records, path, fields)


def _read_fields(read_records: RecordReader, path: Path, fields: Sequence[FieldSpec]) -> FieldRows:
    """Yield the values of `fields` as text. Integers, which labels and ids often are, are converted to strings."""
    keys = list(dict.fromkeys(key for _, record in islice(read_records(path), SCHEMA_SAMPLE_SIZE) for key in record))
    if not keys:
        raise UserError(f"{path} is empty; it needs one record per sentence")
    columns = find_field_columns(path, keys, fields)
    for line_number, record in read_records(path):
        values = {field: record.get(keys[column]) for column, field in columns.items()}
        texts = {field: str(value) if isinstance(value, int) else value for field, value in values.items()}
        yield line_number, {field: _parse_text(text, path, line_number, field).strip() for field, text in texts.items()}


def _open_records(read_records: RecordReader, path: Path, directories: Sequence[str]) -> list[Bitext]:
    name = Path(get_uncompressed_name(path)).stem
    sample = [record for _, record in islice(read_records(path), SCHEMA_SAMPLE_SIZE)]
    keys = list(dict.fromkeys(key for record in sample for key in record))
    rows = [list(map(record.get, keys)) for record in sample]
    if not (columns := find_language_columns(keys, rows, infer_language_pair(name, directories))):
        raise NotACorpusError('its records do not name two languages, as in {"translation": {"de": ..., "en": ...}}')
    schemas = frozenset(map(frozenset, sample))
    key_pairs = {pair for schema in schemas for pair in combinations(sorted(schema), 2)}
    bitexts = []
    for (first_column, first), (second_column, second) in combinations(columns.items(), 2):
        if tuple(sorted((keys[first_column], keys[second_column]))) in key_pairs:
            reader = partial(_read_pairs, read_records, path, (keys[first_column], keys[second_column]), schemas)
            bitexts.append(Bitext(infer_split(name, directories), (first, second), (path,), reader))
    return bitexts


def _read_pairs(
    read_records: RecordReader, path: Path, keys: tuple[str, str], sampled_schemas: frozenset[frozenset[str]]
) -> PairIterator:
    checked_schemas = set(sampled_schemas)
    for line_number, record in read_records(path):
        if (schema := frozenset(record)) not in checked_schemas:
            _reject_new_language_pair(path, line_number, record, sampled_schemas)
            checked_schemas.add(schema)
        if keys[0] in record and keys[1] in record:
            yield _parse_text(record[keys[0]], path, line_number), _parse_text(record[keys[1]], path, line_number)


def _reject_new_language_pair(path: Path, line_number: int, record: Record, schemas: frozenset[frozenset[str]]) -> None:
    keys = list(record)
    for pair in combinations(
        (keys[column] for column in find_language_columns(keys, [list(record.values())], None)), 2
    ):
        if not any(schema.issuperset(pair) for schema in schemas):
            raise UserError(
                f"{path}, line {line_number}: {'-'.join(pair)} is not among the first {SCHEMA_SAMPLE_SIZE} records; "
                "use a separate file for each language pair"
            )


def _parse_text(value: object, path: Path, line_number: int, field: str = "sentence") -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise UserError(f"{path}, record {line_number}: {repr(value)[:40]} is not text; each {field} must be a string")
    if len(value) > MAX_LINE_BYTES:
        raise UserError(f"{path}, record {line_number}: longer than the limit of 1 MiB; use one sentence per record")
    return replace_line_breaks(value)


def _flatten_record(record: Record) -> Record:
    translation = record.get("translation", record.get("Translation"))
    if not isinstance(translation, dict):
        return record
    if isinstance(translation.get("language"), list):  # Hugging Face's TranslationVariableLanguages
        return dict(zip(translation["language"], translation.get("translation", ()), strict=False))
    return translation


def _read_json_records(path: Path) -> Iterator[tuple[int, Record]]:
    for line_number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {line_number}: not JSON ({error}); write one object per line") from None
        if not isinstance(record, dict):
            raise UserError(f"{path}, line {line_number}: not a JSON object; write one object per line")
        record = _flatten_record(record)
        if "\\u" in line and any(SURROGATE.search(text) for text in record.values() if isinstance(text, str)):
            raise UserError(f"{path}, line {line_number}: a \\u escape is an unpaired surrogate; fix or remove it")
        yield line_number, record


def _read_parquet_records(path: Path) -> Iterator[tuple[int, Record]]:
    from pyarrow import parquet

    with open_bytes(path) as file, _convert_parquet_errors(path):
        batches = parquet.ParquetFile(file, buffer_size=2**20).iter_batches(SCHEMA_SAMPLE_SIZE, use_threads=False)
        yield from enumerate((_flatten_record(record) for batch in batches for record in batch.to_pylist()), 1)


@contextmanager
def _convert_parquet_errors(path: Path) -> Iterator[None]:
    from pyarrow import ArrowException

    try:
        yield
    except (ArrowException, OSError, EOFError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is truncated, corrupt or not parquet ({error}); copy it again") from None
