"""Detects the numbers that a translation has dropped or altered, as opposed to those that it has converted."""

from collections import Counter
from collections.abc import Iterator, Mapping
from unicodedata import decimal

import regex

from mmnmt.text.spans import Span, SpanKind

DIGITS_PATTERN = regex.compile(r"\d+")
# A number, date, time or range, or an identifier such as F5. The digits of a character reference are skipped.
NUMBER_PATTERN = regex.compile(
    r"&\#?\w+;(*SKIP)(*FAIL)|(?:\b[A-Z]{1,2})?\d+(?:[-–./:,]\d+|[ \u00a0\u202f'’]\d{3}(?!\d))*"
)
MAX_WORD_NUMBER = 24  # up to here a number often becomes a word: a numeral, a month, a century in Roman numerals
MAX_NUMBER_COUNT = 100  # per segment; the comparison and the masking take quadratic time
CLOCK_OFFSET, BUDDHIST_ERA_OFFSET = 12, 543
_CONVERSIONS = {
    str(value): str(value + offset)
    for values, offset in ((range(1, 13), CLOCK_OFFSET), (range(1000, 2457), BUDDHIST_ERA_OFFSET))
    for value in values
}
_CONVERSIONS |= {converted: value for value, converted in _CONVERSIONS.items() if converted not in _CONVERSIONS}
_WORD_NUMBERS = frozenset(map(str, range(MAX_WORD_NUMBER + 1)))


def select_numbers_to_protect(source: str, translation: str) -> dict[str, str]:
    """Return an empty dict if `translation` has every number of `source`, in some form.

    Otherwise map each number that it has lost to itself, and each one that it has kept to its form in `translation`.
    """
    if not DIGITS_PATTERN.search(source):
        return {}
    source_numbers, output_numbers = NUMBER_PATTERN.findall(source), NUMBER_PATTERN.findall(translation)
    if len(source_numbers) > MAX_NUMBER_COUNT:
        return {}
    unmatched = Counter(value for number in output_numbers for value in _parse_values(number))
    kept, changed = {}, []
    for number in sorted(source_numbers, key=len, reverse=True):
        values = Counter(_parse_values(number))
        if values <= unmatched:
            unmatched -= values
            forms = (form for form in output_numbers if _parse_values(form) == _parse_values(number))
            kept[number] = number if number in output_numbers or number[0].isalpha() else next(forms, number)
        else:
            changed.append(number)
    missing = {number: _match_conversion(number, output_numbers, unmatched) for number in changed}
    has_invented_number = any(value != "0" for value in +unmatched)
    lost = {
        number: number
        for number, values in missing.items()
        if values and (has_invented_number or number[0].isalpha() or not values <= _WORD_NUMBERS)
    }
    return kept | lost if lost else {}


def find_number_spans(text: str, start: int, end: int, replacements: Mapping[str, str]) -> Iterator[Span]:
    """Yield a span for each number in `text[start:end]` that is a key of `replacements`."""
    for match in NUMBER_PATTERN.finditer(text, start, end):
        if match[0] in replacements:
            yield Span(match.start(), match.end(), SpanKind.WORD, replacements[match[0]])


def _convert_digits(digits: str) -> str:
    return digits if digits.isascii() else "".join(str(decimal(digit, 0)) for digit in digits)


def _parse_values(number: str) -> list[str]:
    """Return the runs of digits of `number`, in ASCII and without leading zeros."""
    return [_convert_digits(digits).lstrip("0") or "0" for digits in DIGITS_PATTERN.findall(number)]


def _get_significant_digits(number: str) -> str:
    return _convert_digits("".join(DIGITS_PATTERN.findall(number))).strip("0")


def _match_conversion(number: str, output_numbers: list[str], unmatched: Counter[str]) -> set[str]:
    """Remove the values that stand for `number` from `unmatched`, and return those of `number` that remain."""
    significant_digits = _get_significant_digits(number)
    for candidate in output_numbers:  # another digit grouping or scale: 2500 and 2,500; 3 million and 300万
        values = Counter(_parse_values(candidate))
        if values <= unmatched and _get_significant_digits(candidate) == significant_digits:
            unmatched.subtract(values)
            return set()
    missing = set()
    for value in _parse_values(number):
        if match := next((form for form in (value, _CONVERSIONS.get(value)) if form and unmatched[form] > 0), None):
            unmatched[match] -= 1
        else:
            missing.add(value)
    return missing
