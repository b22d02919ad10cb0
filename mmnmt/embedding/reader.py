"""Reads sentences with their intent labels and languages from tables, JSON records or plain text."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from mmnmt.corpus.aligned import split_corpus_and_language
from mmnmt.corpus.bitext import is_language_code
from mmnmt.corpus.languages import normalize_language_code
from mmnmt.corpus.lines import get_uncompressed_name, read_lines
from mmnmt.corpus.records import read_json_fields, read_parquet_fields
from mmnmt.corpus.tables import FieldRows, FieldSpec, read_table_fields
from mmnmt.errors import UserError

logger = logging.getLogger(__name__)

TABLE_READERS: dict[str, Callable[[Path, Sequence[FieldSpec]], FieldRows]] = {
    ".csv": read_table_fields,
    ".tsv": read_table_fields,
    ".jsonl": read_json_fields,
    ".ndjson": read_json_fields,
    ".json": read_json_fields,
    ".parquet": read_parquet_fields,
}
DEFAULT_TEXT_COLUMNS = ("text", "sentence", "utterance", "utt", "query")
DEFAULT_LABEL_COLUMNS = ("label", "intent", "category", "class")
LANGUAGE_FIELD, ID_FIELD = FieldSpec("language", ("language", "lang", "locale")), FieldSpec("id", ("id",))


class IntentExample(NamedTuple):
    text: str
    label: str  # empty in unlabeled text
    language: str
    sentence_id: str  # equal for a sentence and its translations


@dataclass(frozen=True)
class IntentReader:
    """Reads `IntentExample`s. A column that is None is detected from its default names."""

    text_column: str | None = None
    label_column: str | None = None

    def read_labeled(self, paths: Sequence[Path], labels_path: Path | None = None) -> list[IntentExample]:
        """Read the tables `paths`, or the plain text files `paths` that are line-aligned with `labels_path`."""
        label = FieldSpec(
            "label", (self.label_column,) if self.label_column else DEFAULT_LABEL_COLUMNS, "--label-column"
        )
        examples: list[IntentExample] = []
        for path in paths:
            if bool(labels_path) == is_table(path):
                raise UserError(
                    f"{path} is a table, so its labels are read from a column; omit --labels"
                    if labels_path
                    else f"{path} has no labels; pass --labels FILE, or use a table ({', '.join(TABLE_READERS)})"
                )
            records = _read_aligned_records(path, labels_path) if labels_path else self._read_records(path, label)
            for line_number, example in _parse_examples(path, records):
                if not example.label:
                    raise UserError(
                        f"{labels_path or path}, line {line_number}: the label is empty; add it or remove the row"
                    )
                examples.append(example)
        return _unify_language_codes(examples)

    def read_unlabeled(self, paths: Sequence[Path]) -> list[IntentExample]:
        """Read the tables or plain text files `paths`, ignoring any labels."""
        examples = [example for path in paths for _, example in _parse_examples(path, self._read_records(path))]
        return _unify_language_codes(examples)

    def _read_records(self, path: Path, *extra_fields: FieldSpec) -> FieldRows:
        if not is_table(path):
            return ((line_number, {"text": line.strip()}) for line_number, line in enumerate(read_lines(path), 1))
        text = FieldSpec("text", (self.text_column,) if self.text_column else DEFAULT_TEXT_COLUMNS, "--text-column")
        return TABLE_READERS[_get_suffix(path)](path, [text, *extra_fields, LANGUAGE_FIELD, ID_FIELD])


def is_table(path: Path) -> bool:
    """Return whether the suffix of `path`, ignoring a compression suffix, is that of a format with columns."""
    return _get_suffix(path) in TABLE_READERS


def _get_suffix(path: Path) -> str:
    return Path(get_uncompressed_name(path)).suffix.lower()


def _read_aligned_records(path: Path, labels_path: Path) -> FieldRows:
    texts, labels = list(read_lines(path)), list(read_lines(labels_path))
    for line_number, (text, label) in enumerate(zip_longest(texts, labels, fillvalue=""), 1):
        if line_number > min(len(texts), len(labels)) and (text + label).strip():
            raise UserError(f"{path} has {len(texts)} lines but {labels_path} has {len(labels)}; they must be aligned")
        if (text + label).strip():
            yield line_number, {"text": text.strip(), "label": label.strip(), "id": str(line_number)}


def _parse_examples(path: Path, records: FieldRows) -> Iterator[tuple[int, IntentExample]]:
    """Yield the line number and example of each record with text. The n-th record of a language has default ID n."""
    default_language, record_counts, blank_count = _infer_language(path), Counter[str](), 0
    for line_number, record in records:
        language = record.get("language", default_language)
        if record["text"] and not language:
            raise UserError(f"{path}, line {line_number}: the language is empty; add it or remove the row")
        record_counts[language] += 1
        if record["text"]:
            sentence_id = record.get("id") or str(record_counts[language])
            yield line_number, IntentExample(record["text"], record.get("label", ""), language, sentence_id)
        else:
            blank_count += 1
    if blank_count == record_counts.total():
        raise UserError(f"{path} contains no sentences; add some or omit the file")
    if blank_count:
        logger.warning("%s: skipped %d row(s) with empty text", path, blank_count)


def _infer_language(path: Path) -> str:
    """Return `de` for `test.de`, `de.csv` or `train_de.txt`. Without a language code, the path is the language."""
    code = split_corpus_and_language(Path(Path(get_uncompressed_name(path)).stem) if is_table(path) else path, ())[1]
    return code if is_language_code(code) else str(path)


def _unify_language_codes(examples: list[IntentExample]) -> list[IntentExample]:
    """Replace equivalent language codes, such as `de` and `deu`, with the one that occurs first."""
    codes: dict[str, str] = {}
    return [
        example._replace(language=codes.setdefault(normalize_language_code(example.language), example.language))
        for example in examples
    ]
