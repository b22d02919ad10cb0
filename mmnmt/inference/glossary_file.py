"""Reads a glossary from a CSV or TSV file."""

from pathlib import Path

from mmnmt.corpus.bitext import Bitext, NotACorpusError
from mmnmt.corpus.languages import find_matching_languages
from mmnmt.corpus.tables import open_table
from mmnmt.errors import UserError
from mmnmt.text.glossary import Glossary

UNNAMED_PAIR = ("qaa", "qab")  # private-use language codes, for columns that are identified by their order


def read_glossary(path: Path, source: str | None, target: str) -> Glossary:
    """Read the terms for translating from `source`, if it is known, into `target`.

    The columns are selected by the language codes in the header or the file name. Without any, they are the source
    and the target term. Rows with an empty term are skipped.
    """
    if not path.is_file():
        raise UserError(f"glossary {path} is not a file")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise UserError(f"glossary {path} is a workbook; save it as CSV UTF-8")
    bitext, source_column = _select_columns(path, source, target)
    terms: dict[str, str] = {}
    for row in bitext.read_pairs():
        term, translation = row[source_column].strip(), row[1 - source_column].strip()
        if term and translation and terms.setdefault(term, translation) != translation:
            raise UserError(f"glossary {path} translates {term!r} as {terms[term]!r} and as {translation!r}; keep one")
    if not terms:
        raise UserError(f"glossary {path} has no row with a source term and a target term")
    return Glossary(terms)


def _select_columns(path: Path, source: str | None, target: str) -> tuple[Bitext, int]:
    """Return the two columns as a bitext, and the index of its source side."""
    try:
        bitexts = open_table(path, ())
    except NotACorpusError:
        try:
            (bitext,) = open_table(path, ["-".join(UNNAMED_PAIR)])
        except UserError:
            raise UserError(
                f"cannot determine the columns of glossary {path}; use two columns, source term and target term, "
                "or a header row of language codes"
            ) from None
        return bitext, bitext.languages.index(UNNAMED_PAIR[0])
    languages = sorted({code for bitext in bitexts for code in bitext.languages})
    targets = _find_columns(target, languages)
    sources = [code for code in (_find_columns(source, languages) if source else languages) if code not in targets]
    if len(targets) != 1 or len(sources) != 1:
        hint = (
            "select the source column with --from" if len(targets) == 1 and not source else "name them in a header row"
        )
        raise UserError(
            f"glossary {path} has the columns {', '.join(languages)}, "
            f"expected one for {source or 'the source language'} and one for {target}; {hint}"
        )
    (bitext,) = (bitext for bitext in bitexts if {*bitext.languages} == {*sources, *targets})
    return bitext, bitext.languages.index(sources[0])


def _find_columns(language: str, codes: list[str]) -> list[str]:
    """Return the `codes` that match `language`, or else those of which it is a variety."""
    matches = find_matching_languages(language, codes)
    return list(matches) or [code for code in codes if find_matching_languages(code, [language])]
