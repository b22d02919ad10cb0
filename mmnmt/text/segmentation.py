"""Splits text into segments, the sentences that a model translates, and the separators that are copied.

sentencex proposes the sentence boundaries. It sees a copy of the text with the same offsets, in which quotation marks,
brackets and tags are blank, because it never splits inside a quotation.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import regex
import sentencex

from mmnmt.text.spans import Span, SpanKind

TAG_MASK = "\uffff"  # a noncharacter
MASKS = {
    SpanKind.WORD: "W",
    SpanKind.EMOJI: " ",
    SpanKind.OPENING_TAG: TAG_MASK,
    SpanKind.CLOSING_TAG: TAG_MASK,
    SpanKind.BLOCK: "\n",
}
QUOTES = r"""\p{Pi}\p{Pf}\p{Ps}\p{Pe}"'"""  # with brackets
CELL_PATTERN = regex.compile(r"[^\t\n\r\v\f\x1c-\x1f\x85\u2028\u2029]+")
# sentencex panics on whitespace of more than one byte before a period, and takes the Burmese comma and genitive mark
# for the end of a sentence.
BLANKED_PATTERN = regex.compile(rf"[[\s{QUOTES}`၊၏{TAG_MASK}\ud800-\udfff]--[ '’]]|(?<!\w)['’]|['’](?!\w)", regex.V1)
# What follows the final punctuation: closing quotes and tags, then whitespace. Chinese and Japanese need none.
BOUNDARY_PATTERN = regex.compile(
    rf"(?P<closers>(?:[{QUOTES}{TAG_MASK}]|\s[»”›](?!\S))*+)\s++|(?<=[^\0-\x7f…])(?P<closers>[\p{{Pe}}\p{{Pf}}]*+)"
)
NEXT_LOWERCASE_PATTERN = regex.compile(rf"{TAG_MASK}*+\p{{Ll}}")
# These three are matched backward from the final punctuation.
NUMBER_OR_QUOTED_MARK_PATTERN = regex.compile(r"""(?r)\d\.|(?<!\w)\w\.|(?P<mark>[\p{Pi}\p{Ps}"'][.?!]+)""")
TITLE_PATTERN = regex.compile(r"(?r)(?<![\w.])MM?\.")
GERMAN_ORDINAL_PATTERN = regex.compile(
    r"(?r)(?<!\w|\bI )(?i:de[mnrs]|die|das|[ai]m|vom|zu[mr]|beim|(?:[mds]?ein|ihr|unser|jed)(?:e[mnrs]?)?) \d{1,3}\."
)
LIST_MARKER_PATTERN = regex.compile(rf"[\s{TAG_MASK}]*+(?:\d{{1,3}}|\p{{L}})\.")
LEADING_PATTERN = regex.compile(rf"(?:{TAG_MASK}*+\s++)*+")
TRAILING_PATTERN = regex.compile(rf"(?r)(?:\s++{TAG_MASK}*+)*+")
CLOSERS_BY_OPENER = {'"': '"', "(": ")", "[": "]", "“": "”", "„": "“”", "«": "»", "»": "«", "「": "」", "（": "）"}
CJK_PATTERN = regex.compile("[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")  # with their punctuation

type Offsets = tuple[int, int]  # start, end


def split_segments(text: str, language: str | None = None, spans: Sequence[Span] = ()) -> list[Offsets]:
    """Return the offsets of the segments of `text`, in order. No segment is empty, or contains a part of a span.

    `language` is a base language code such as "de", if known. Between the segments are whitespace, the `spans` of
    block markup and of emoji, and the quotation marks or brackets around several sentences.
    """
    masked = _mask_spans(text, spans) if spans else text
    segments = []
    for cell in CELL_PATTERN.finditer(masked):
        boundaries = [0, *_find_boundaries(cell[0], language), len(cell[0])]
        for start, end in pairwise(boundaries):
            start, end = _strip_whitespace(masked, cell.start() + start, cell.start() + end)
            if len(boundaries) > 2 and start < end:
                start, end = _strip_whitespace(masked, *_strip_unpaired_quotes(masked, start, end))
            if start < end:
                segments.append((start, end))
    return segments


def _mask_spans(text: str, spans: Sequence[Span]) -> str:
    characters = list(text)
    for span in spans:
        characters[span.start : span.end] = MASKS[span.kind] * (span.end - span.start)
    return "".join(characters)


def _find_boundaries(text: str, language: str | None) -> Iterator[int]:
    """Yield the start of each sentence of `text` but the first."""
    start = 0
    for end in _propose_sentence_ends(text, language):
        match = BOUNDARY_PATTERN.match(text, end)
        if match and end > start and match.end() < len(text) and not _is_continued(text, start, match, language):
            yield (start := match.end())


def _propose_sentence_ends(text: str, language: str | None) -> list[int]:
    """Return the offset after the final punctuation of each sentence but the last, according to sentencex."""
    blanked = BLANKED_PATTERN.sub(" ", text)
    try:
        sentences = sentencex.get_sentence_boundaries(language or "en", blanked)
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # PyO3 does not export the class
            raise
        return []
    return [sentence["start_index"] + len(sentence["text"].rstrip(" ")) for sentence in sentences[:-1]]


def _is_continued(text: str, start: int, boundary: regex.Match[str], language: str | None) -> bool:
    """Return whether the sentence at `start` continues after the proposed `boundary`."""
    end, has_closers = boundary.start(), bool(boundary["closers"].strip(TAG_MASK))
    ending = NUMBER_OR_QUOTED_MARK_PATTERN.match(text, start, end)
    return bool(
        ((has_closers or ending) and NEXT_LOWERCASE_PATTERN.match(text, boundary.end()))  # "Why?" he asked.
        or (has_closers and ending and ending["mark"])  # the "?" Button
        or LIST_MARKER_PATTERN.fullmatch(text, start, end)
        or (language in (None, "fr") and TITLE_PATTERN.match(text, start, end))
        or (language in (None, "de") and GERMAN_ORDINAL_PATTERN.match(text, start, end))
    )


def _strip_whitespace(text: str, start: int, end: int) -> Offsets:
    """Exclude the whitespace at both ends, and the tags outside it."""
    if start < end and (text[start].isspace() or text[start] == TAG_MASK):
        start = LEADING_PATTERN.match(text, start, end).end()
    if start < end and (text[end - 1].isspace() or text[end - 1] == TAG_MASK):
        end = TRAILING_PATTERN.match(text, start, end).start()
    return start, end


def _strip_unpaired_quotes(text: str, start: int, end: int) -> Offsets:
    """Exclude a first or last quotation mark or bracket whose partner is in another sentence. Models drop those."""
    for opener, closers in CLOSERS_BY_OPENER.items():
        if start < end and (text[start] == opener or text[end - 1] in closers):
            opened, closed = text.count(opener, start, end), sum(text.count(mark, start, end) for mark in closers)
            is_odd = opener == closers and opened % 2 == 1
            if text[start] == opener and (is_odd or opened > closed):
                start += 1
            elif text[end - 1] in closers and (is_odd or closed > opened + text.count("„", start, end)):
                end -= 1
    return start, end


def join_segments(text: str, segments: Sequence[Offsets], translations: Iterable[str]) -> str:
    """Return `text` with each of its `segments` replaced by its translation.

    Separators are copied, except that Chinese and Japanese have no space between sentences and other languages do.
    """
    parts, position, previous_source, previous = list[str](), 0, "", ""
    for (start, end), translation in zip(segments, translations, strict=True):
        separator = text[position:start]
        if previous and previous != previous_source and separator in ("", " "):
            separator = "" if CJK_PATTERN.match(previous[-1]) else " "
        parts += separator, translation
        position, previous_source, previous = end, text[start:end], translation
    return "".join(parts) + text[position:]


def join_sentences(sentences: Iterable[str]) -> str:
    """Join generated `sentences` into one line. A line break or tab, which byte fallback can generate, is a space."""
    parts = [part for sentence in sentences for cell in CELL_PATTERN.findall(sentence) if (part := cell.strip())]
    if len(parts) == 1:
        return parts[0]
    return "".join(part if CJK_PATTERN.match(part[-1]) else part + " " for part in parts).rstrip()
