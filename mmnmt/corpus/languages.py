"""Language codes (`de`, `deu`, `deu_Latn`, `pt-BR`, `sr@latin`), direction patterns and language identification.

Language identification (LID) uses py3langid, whose model is independent of the translation model.
"""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from typing import TYPE_CHECKING

from langcodes import Language

from mmnmt.errors import UserError

if TYPE_CHECKING:
    from py3langid.langid import LanguageIdentifier

ANY_LANGUAGE = "*"  # the wildcard in a direction pattern
GETTEXT_SCRIPTS = {"latin": "Latn", "cyrillic": "Cyrl", "devanagari": "Deva", "arabic": "Arab", "shaw": "Shaw"}


def find_language(code: str, available: Sequence[str]) -> str:
    """Return the one code in `available` that matches `code`. Raises `UserError` if none or several do."""
    matches = find_matching_languages(code, available)
    if not matches:
        raise UserError(f"unknown language {code!r}; choose from: {', '.join(sorted(available))}")
    if len(matches) > 1:
        raise UserError(f"the language {code!r} is ambiguous; choose from: {', '.join(sorted(matches))}")
    return matches[0]


def find_matching_languages(code: str, available: Sequence[str]) -> list[str]:
    """Return the codes in `available` that match `code` at the strictest level at which any does.

    The levels are: equal; equal ignoring case and separator; equal after normalization; and implied by `code`.
    """
    if code in available:
        return [code]
    return (
        [candidate for candidate in available if _fold_code(candidate) == _fold_code(code)]
        or [candidate for candidate in available if normalize_language_code(candidate) == normalize_language_code(code)]
        or [candidate for candidate in available if _satisfies_request(candidate, code)]
    )


def split_direction(direction: str, available: Sequence[str]) -> tuple[str, str]:
    """Return the source and target of a `direction` like `de-en` or `pt-BR-en`, as codes in `available`."""
    candidates = list_hyphen_splits(direction)
    if not candidates:
        raise UserError(f"{direction!r} is not a direction; write SOURCE-TARGET, such as de-en")
    source, target = max(candidates, key=lambda codes: sum(_score_match(code, available) for code in codes))
    return find_language(source, available), find_language(target, available)


def parse_direction_pattern(pattern: str, available: Sequence[str]) -> tuple[str, str]:
    """Return the source and target of `de-en`, `de-*`, `*-en` or `*-*`: codes in `available`, or `ANY_LANGUAGE`."""
    match pattern.strip():
        case "*-*":
            return ANY_LANGUAGE, ANY_LANGUAGE
        case text if text.startswith("*-"):
            return ANY_LANGUAGE, find_language(text[2:], available)
        case text if text.endswith("-*"):
            return find_language(text[:-2], available), ANY_LANGUAGE
    return split_direction(pattern.strip(), available)


def _score_match(code: str, available: Sequence[str]) -> int:
    """Return 2 if `code` matches one of `available`, 1 if it matches several, and 0 if it matches none."""
    return {0: 0, 1: 2}.get(len(find_matching_languages(code, available)), 1)


def list_hyphen_splits(name: str) -> list[tuple[str, str]]:
    """Return every split of `name` at a hyphen into two non-empty parts."""
    return [(name[:index], name[index + 1 :]) for index in range(1, len(name) - 1) if name[index] == "-"]


def get_base_language(code: str) -> str | None:
    """Return the two-letter code of the language, else of its macrolanguage (`yue` gives `zh`), to select tools by.

    A language with neither keeps its three-letter code. An invalid `code` gives None.
    """
    from langcodes.data_dicts import MACROLANGUAGES

    parsed = _parse_code(code)
    language = parsed.language if parsed else None
    return MACROLANGUAGES.get(language, language) if language and len(language) > 2 else language


def is_valid_language(code: str) -> bool:
    """Return whether `code` is a standard language code. Other codes are usable too, but have no equivalent forms."""
    return _parse_code(code) is not None


@cache
def normalize_language_code(code: str) -> str:
    """Return a canonical form that equivalent codes share: `de` for `de`, `DE`, `deu` and `deu_Latn`."""
    parsed = _parse_code(code)
    return parsed.simplify_script().to_tag() if parsed else _fold_code(code)


def is_same_variety(first: str, second: str) -> bool:
    """Return whether two codes are equal given their default script and region, as `zh_TW` and `zho_Hant` are."""
    return normalize_language_code(first) == normalize_language_code(second) or (
        _satisfies_request(first, second) and _satisfies_request(second, first)
    )


def _fold_code(code: str) -> str:
    return code.casefold().replace("_", "-")


@cache
def _parse_code(code: str) -> Language | None:
    name, _, modifier = _fold_code(code).partition("@")
    language, _, rest = name.partition("-")
    script = GETTEXT_SCRIPTS.get(modifier, "")
    try:
        parsed = Language.get("-".join(filter(None, [language, script, rest, "" if script else modifier])))
    except ValueError:
        return None
    without_variants = Language.make(parsed.language, script=parsed.script, territory=parsed.territory)
    if not parsed.language or parsed.extlangs or not without_variants.is_valid():  # any variant subtag is accepted
        return None
    if language in ("tw", "twi"):  # langcodes maps Twi to Akan, but FLORES has both
        return parsed.update_dict({"language": "tw"})
    return parsed.prefer_macrolanguage()


def _satisfies_request(code: str, requested_code: str) -> bool:
    """Return whether `code` is the language of `requested_code`, and has or implies each of its subtags."""
    candidate, requested = _parse_code(code), _parse_code(requested_code)
    if not candidate or not requested or candidate.language != requested.language:
        return False
    implied = candidate.maximize()
    # langcodes expands `pt` to Brazilian Portuguese; corpora that distinguish the two use it for European Portuguese.
    territory = candidate.territory or ("PT" if candidate.language == "pt" else implied.territory)
    return (
        (not (requested.script or requested.territory) or requested.maximize().script == implied.script)
        and requested.territory in (None, territory)
        and requested.variants in (None, candidate.variants)
        and requested.private in (None, candidate.private)
    )


def get_lid_name() -> str:
    """Return the name and version of the LID library."""
    return f"py3langid {version('py3langid')}"


def can_identify_language(language: str) -> bool:
    """Return whether the LID model has a label for `language` itself. A related language does not count."""
    return _get_lid_label(language) is not None


def is_identified_as(line: str, language: str) -> bool:
    """Return whether `language` is the LID model's top prediction for `line`. False for a line without letters."""
    return any(map(str.isalpha, line)) and _load_lid_model().classify(line)[0] == _get_lid_label(language)


@cache
def _get_lid_label(language: str) -> str | None:
    if not is_valid_language(language):
        return None
    labels = {normalize_language_code(label).partition("-")[0]: label for label in _load_lid_model().labels}
    labels["nb"] = labels["no"]  # the label "no" is Bokmål: Nynorsk has its own label
    return labels.get(normalize_language_code(language).partition("-")[0])


@cache
def _load_lid_model() -> "LanguageIdentifier":
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE)
