"""Truecasing of sentences in capitals, which models tokenize into single letters and have rarely seen."""

from collections.abc import Callable, Iterable

import regex

WORD_PATTERN = regex.compile(r"(?<![\w'’])\p{L}[\p{L}\p{M}'’]*+(?!\w)")  # not an identifier such as A1 or MAX_SIZE
CAPITALS_PATTERN = regex.compile(r"\p{Lu}{2}")
UNCASED_LETTER_PATTERN = regex.compile(r"\p{Lo}")  # `isupper` is true for Japanese with two acronyms
DOTLESS_I_LANGUAGES = ("az", "tr")


def is_all_caps(text: str) -> bool:
    """Return whether `text` has several words, all in capitals. A single one is more often an acronym or a keyword."""
    if not text.isupper() or UNCASED_LETTER_PATTERN.search(text):
        return False
    return sum(bool(CAPITALS_PATTERN.search(word)) for word in text.split()) > 1


def truecase_text(text: str, language: str | None, encode: Callable[[Iterable[str]], list[list[int]]]) -> str:
    """Return the all-caps `text` with each word in its most frequent case, and the first one capitalized.

    That is the form which `encode` gives the fewest token ids, or else the lowest: frequent pieces have low ids.
    """
    first_word = WORD_PATTERN.search(text)

    def truecase_word(match: regex.Match[str]) -> str:
        word = match[0]
        lower = (word.replace("I", "ı").replace("İ", "i") if language in DOTLESS_I_LANGUAGES else word).lower()
        forms = [lower, word[0] + lower[1:], word]
        best = min(zip(encode(forms), forms, strict=True), key=lambda pair: (len(pair[0]), sum(pair[0])))[1]
        return word[0] + best[1:] if first_word and match.start() == first_word.start() else best

    return WORD_PATTERN.sub(truecase_word, text)


def uppercase_text(text: str, language: str | None) -> str:
    return (text.replace("i", "İ") if language in DOTLESS_I_LANGUAGES else text).upper()
