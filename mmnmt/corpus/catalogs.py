"""Reader for gettext catalogs (`.po` and `.mo`): English messages with their translations."""

import struct
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING

from mmnmt.corpus.bitext import (
    Bitext,
    NotACorpusError,
    PairIterator,
    infer_split,
    is_language_code,
    replace_line_breaks,
)
from mmnmt.corpus.languages import is_valid_language, normalize_language_code
from mmnmt.corpus.lines import get_uncompressed_name, open_bytes, read_lines
from mmnmt.errors import UserError

if TYPE_CHECKING:
    from babel.messages import Catalog


def open_catalog(path: Path, directories: Sequence[str]) -> list[Bitext]:
    """Return the bitext of English and the language of the catalog's directory, else its header, else its name."""
    name, parent = Path(get_uncompressed_name(path)).stem, path.absolute().parent
    # gettext itself uses the directory, and headers are often copied from another locale and never corrected.
    from_directory = parent.parent.name if parent.name == "LC_MESSAGES" else ""
    from_name = next(filter(is_language_code, [name.rpartition(".")[2]]), "")
    candidates = (
        [from_directory] if is_valid_language(from_directory) else [_load_catalog(path).locale_identifier, from_name]
    )
    language = next((code for code in candidates if code and is_valid_language(code)), None)
    if language is None:
        raise NotACorpusError("its language is not in its header, its name or a directory such as de/LC_MESSAGES")
    if normalize_language_code(language) == "en":
        raise NotACorpusError("it translates English into English")
    return [Bitext(infer_split(name, directories), ("en", language), (path,), partial(_read_pairs, path))]


def iter_translations(catalog: "Catalog") -> PairIterator:
    """Yield (message, translation), skipping fuzzy and untranslated messages. Only the first plural form is used."""
    for message in catalog:
        source, target = (text[0] if isinstance(text, list | tuple) else text for text in (message.id, message.string))
        if source and target and not message.fuzzy:
            yield replace_line_breaks(source), replace_line_breaks(target)


def read_compiled_catalog(file: IO[bytes], name: str) -> "Catalog":
    """Parse an open `.mo` file. `name` identifies it in error messages."""
    from babel.messages.mofile import read_mo

    try:
        return read_mo(file)
    except (OSError, EOFError, ValueError, LookupError, struct.error) as error:
        raise UserError(f"{name} is corrupt or not a gettext catalog ({error}); compile it again") from None


def _read_pairs(path: Path) -> PairIterator:
    return iter_translations(_load_catalog(path))


def _load_catalog(path: Path) -> "Catalog":
    from babel.messages.pofile import PoFileError, read_po

    if get_uncompressed_name(path).lower().endswith(".mo"):
        with open_bytes(path) as file:
            return read_compiled_catalog(file, str(path))
    try:
        return read_po(read_lines(path), abort_invalid=True, ignore_obsolete=True)
    except (PoFileError, ValueError, LookupError) as error:
        raise UserError(f"{path} is not a valid gettext catalog ({error}); check it with msgfmt") from None
