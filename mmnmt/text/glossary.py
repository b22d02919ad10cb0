"""Finds the source terms of a glossary in text."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property

import regex

from mmnmt.errors import UserError
from mmnmt.text.normalization import normalize_text
from mmnmt.text.spans import Span, SpanKind

UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
# Matches between two characters of one word. Korean attaches particles to nouns, so it counts as unspaced.
_WORD_CHARACTER = rf"[\w--[{UNSPACED_SCRIPTS}\p{{Hangul}}]]"
INSIDE_WORD_PATTERN = regex.compile(rf"(?<={_WORD_CHARACTER})(?={_WORD_CHARACTER})|(?=\p{{M}})", regex.V1)


class Glossary:
    """Maps source `terms` to their translations. A source term in lower case matches in any case."""

    def __init__(self, terms: Mapping[str, str]) -> None:
        self.terms: dict[str, str] = {}
        lengths = defaultdict(set)
        for source, target in terms.items():
            if not (isinstance(source, str) and isinstance(target, str) and source.strip() and target.strip()):
                raise UserError(f"glossary terms must be non-empty strings, got {source!r}: {target!r}")
            source = " ".join(normalize_text(source).split())
            self.terms[source] = " ".join(target.strip().splitlines())
            lengths[source[:1].lower()].add(len(source))
        self._lengths_by_initial = {initial: sorted(values, reverse=True) for initial, values in lengths.items()}

    @cached_property
    def identity(self) -> "Glossary":
        """The glossary that keeps each target term."""
        return Glossary({target: target for target in self.terms.values()})

    def find_terms(self, text: str, start: int, end: int) -> Iterator[Span]:
        """Yield a span with the target term for each leftmost, longest match of whole words in `text[start:end]`."""
        while start < end:
            span = self._match_term(text, start, end)
            if span:
                yield span
            start = span.end if span else start + 1

    def _match_term(self, text: str, start: int, end: int) -> Span | None:
        lengths = self._lengths_by_initial.get(text[start].lower())
        if not lengths or INSIDE_WORD_PATTERN.match(text, start):
            return None
        for term_end in (start + length for length in lengths if start + length <= end):
            source = text[start:term_end].replace("\xa0", " ")
            target = self.terms.get(source) or self.terms.get(source.lower())
            if target and not INSIDE_WORD_PATTERN.match(text, term_end):
                if source not in self.terms and target.islower():
                    is_upper = source.isupper() and len(source) > 1
                    target = target.upper() if is_upper else target[0].upper() + target[1:]
                return Span(start, term_end, SpanKind.WORD, target)
        return None
