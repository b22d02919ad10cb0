"""Finds the protected spans of a text: tags, URLs, e-mail addresses, placeholders and emoji."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

import regex

BLOCK_ELEMENTS = frozenset(
    regex.findall(
        r"\w+",
        "article aside blockquote body br button caption dd details div dl dt figcaption figure footer form h1 h2 h3 "
        "h4 h5 h6 head header hr html legend li main meta nav ol option p pre section select summary table tbody td "
        "tfoot th thead title tr ul",
    )
)
INLINE_ELEMENTS = frozenset(
    regex.findall(r"\w+", "a abbr b cite code del em font g i ins kbd mark q s samp small span strong sub sup tt u var")
)
VOID_ELEMENTS = frozenset({"area", "embed", "img", "input", "source", "track", "wbr"})

_ATTRIBUTE = r"""\s++[\w:@.-]++(?:\s*+=\s*+(?:"[^"]*+"|'[^']*+'|[^\s"'<>]+))?"""
_URL_CHARACTER = r"""[^\s<>"()\[\]“”„«»\u3000-\u303f\uff00-\uffef\p{Extended_Pictographic}]"""
_EMOJI = r"[\p{Emoji_Presentation}\p{Regional_Indicator}]|\p{Extended_Pictographic}[\ufe0f\p{Emoji_Modifier}]"
SPAN_PATTERN = regex.compile(
    rf"""
    (?P<block><!--.{{0,4096}}?-->|<[?!][a-zA-Z][^<>]*+>|<(?P<raw>script|style)\b[^<>]*+>.{{0,65536}}?</(?P=raw)>)
    |<code\b[^<>]*+>[^<]*+</code>
    |(?P<tag></?(?P<name>[a-zA-Z][\w:.-]*+|\d++)(?P<attributes>(?:{_ATTRIBUTE})*)\s*+/?>)
    |(?:(?<![a-zA-Z0-9+.-])[a-zA-Z][a-zA-Z0-9+.-]*+://|(?:https?|ftp)://|(?<![a-zA-Z0-9])(?:www\.|mailto:))
        (?:{_URL_CHARACTER}|\({_URL_CHARACTER}*+\)|\[{_URL_CHARACTER}*+\])+(?<![.,;:!?'’])
    |(?<![a-zA-Z0-9_.+-])[a-zA-Z0-9_.+-]++@[a-zA-Z0-9-]++(?:\.[a-zA-Z0-9-]++)+
    |(?P<printf>(?<!\d)%(?:\d++\$|\(\w++\))?[-+\#0]*+[\d*]*+(?:\.[\d*]++)?(?:hh|h|ll|l|z)?[sdiufxXeEgGcpr@](?![A-Z]{{2}}))
    |%%|%[A-Z_]{{2,}}+%?|(?<!\d)%\d(?![\d,.]\d|\d)|\$\(\w++\)
    |\{{\{{[^{{}}]*+\}}\}}|[$%\#]?\{{[ ]?[^{{}}\s]*+[ ]?\}}
    |(?P<emoji>(?:(?={_EMOJI}|[\#*0-9]\ufe0f?\u20e3)\X)+)
    |[\ud800-\udfff]+
    """,
    regex.VERBOSE | regex.DOTALL,
)
# Every match of SPAN_PATTERN contains one of these. Searching for them is several times faster.
TRIGGER_PATTERN = regex.compile(r"[<@%{$\u20e3\ud800-\udfff\p{Extended_Pictographic}\p{Emoji_Presentation}]")
TRIGGER_STRINGS = ("://", "www.", "mailto:")


class SpanKind(Enum):
    WORD = auto()  # takes the position of a word in its sentence
    EMOJI = auto()
    OPENING_TAG = auto()
    CLOSING_TAG = auto()
    BLOCK = auto()  # markup that ends a sentence


class Span(NamedTuple):
    start: int
    end: int
    kind: SpanKind
    text: str  # what the output must contain: the source's characters, or the target term of a glossary entry
    name: str = ""  # of a tag's element, in lower case


def find_spans(text: str) -> list[Span]:
    """Return the protected spans of `text`, in order and without overlaps."""
    if not (TRIGGER_PATTERN.search(text) or any(map(text.__contains__, TRIGGER_STRINGS))):
        return []
    matches = list(SPAN_PATTERN.finditer(text))
    closed_names = {match["name"].lower() for match in matches if match["tag"] and match[0][1] == "/"}
    spans = [
        Span(match.start(), match.end(), kind, match[0], (match["name"] or "").lower())
        for match in matches
        if (kind := _classify_match(match, closed_names))
    ]
    for index, (first, second) in enumerate(pairwise(spans.copy())):
        is_adjacent = (first.kind, first.end, second.kind) == (SpanKind.CLOSING_TAG, second.start, SpanKind.OPENING_TAG)
        if is_adjacent and INLINE_ELEMENTS.isdisjoint({first.name, second.name}):  # the fields of an XML record
            spans[index : index + 2] = first._replace(kind=SpanKind.BLOCK), second._replace(kind=SpanKind.BLOCK)
    return spans


def _classify_match(match: regex.Match[str], closed_names: set[str]) -> SpanKind | None:
    """Return None for words in angle brackets, such as `<file name>`, which are text."""
    if not match["tag"]:
        return SpanKind.BLOCK if match["block"] else SpanKind.EMOJI if match["emoji"] else SpanKind.WORD
    name, attributes = match["name"].lower(), match["attributes"]
    if name in BLOCK_ELEMENTS:
        return SpanKind.BLOCK
    if match[0][1] == "/":
        return SpanKind.CLOSING_TAG
    if name in VOID_ELEMENTS or match[0][-2] == "/":
        return SpanKind.WORD
    if name in closed_names or "=" in attributes or (name in INLINE_ELEMENTS and not attributes):
        return SpanKind.OPENING_TAG
    return None if attributes else SpanKind.WORD


def is_positional_placeholder(text: str) -> bool:
    """Return whether `text` contains a placeholder that takes its argument by its position, such as `%s` or `{}`."""
    return any(
        (match["printf"] and not {"$", "("} & set(match[0])) or match[0].startswith(("{}", "{:", "{!"))
        for match in SPAN_PATTERN.finditer(text)
    )


def remove_spans(text: str) -> str:
    """Return `text` without protected spans, including those that the removal itself forms."""
    while spans := find_spans(text):
        text = "".join(get_gaps(text, spans))
    return text


def get_gaps(text: str, spans: list[Span], start: int = 0, end: int | None = None) -> list[str]:
    """Return the `len(spans) + 1` substrings of `text[start:end]` before, between and after `spans`."""
    return [text[slice(*gap)] for gap in get_gap_ranges(spans, start, len(text) if end is None else end)]


def get_gap_ranges(spans: Sequence[Span], start: int, end: int) -> Iterator[tuple[int, int]]:
    """Return the index ranges from `start` to `end` before, between and after `spans`."""
    return zip([start, *(span.end for span in spans)], [*(span.start for span in spans), end], strict=True)
