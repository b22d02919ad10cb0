"""Replaces the word-like spans of a segment by stand-ins that a model copies, and restores them in its translation."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, count, islice

import regex

from mmnmt.text.projection import UNIT_PATTERN, Element
from mmnmt.text.spans import Span, SpanKind, find_spans, get_gaps, is_positional_placeholder

MARKER = "\ud800"  # a masked span in a template; a surrogate in the input is itself a span, or has been removed
STAND_IN_STYLES = ("identifier", "number")  # in the order in which they are tried
# Adjacent digits are masked with the spans, because they would extend a stand-in.
MARKER_RUN_PATTERN = regex.compile(rf"(?<!\d)\d*+{MARKER}[\d{MARKER}]*+")
FINAL_PUNCTUATION_PATTERN = regex.compile(r"(?r)[\p{Sentence_Terminal}:]*")


class MaskedSegment:
    """The segment `text[start:end]`, which contains `spans`, split into what a model translates and what it does not.

    `template` is the text without tags and with a `MARKER` for each of `values`. `root` is the tree of the tags.
    """

    def __init__(self, text: str, start: int, end: int, spans: Sequence[Span]) -> None:
        self.text, self.start, self.end, self.spans = text, start, end, spans
        self.values: list[str] = []
        self.root = Element("", "", 0, 0)
        parts, length, pending = [], 0, list[str]()  # `pending` is the run of text and markers since the last tag
        span_texts: list[str] = []
        stack = [(self.root, "")]  # the open elements and their names
        open_counts = Counter[str]()
        for gap, span in zip(get_gaps(text, list(spans), start, end), [*spans, None], strict=True):
            pending.append(gap)
            is_closing = span is not None and span.kind is SpanKind.CLOSING_TAG
            is_misnested = span and is_closing and len(stack) > 1 and not open_counts[span.name]
            if span and (is_misnested or not (is_closing or span.kind is SpanKind.OPENING_TAG)):
                pending.append(MARKER)
                span_texts.append(span.text)
                continue
            parts.append(self._merge_markers("".join(pending), iter(span_texts)))
            length, pending, span_texts = length + len(parts[-1]), [], []
            if span is None:
                break
            if not is_closing:
                element = Element(span.text, "", length, length)
                stack[-1][0].children.append(element)
                stack.append((element, span.name))
                open_counts[span.name] += 1
            elif len(stack) == 1:  # it was opened before this segment
                self.root.children = [Element("", span.text, 0, length, self.root.children)]
            else:
                name = None
                while name != span.name:
                    element, name = stack.pop()
                    element.end = length
                    open_counts[name] -= 1
                element.closing_tag = span.text
                if not element.children and parts[-1] == gap and gap.strip():
                    content_start = span.start - len(gap.lstrip())
                    element.content = Span(content_start, content_start + len(gap.strip()), SpanKind.WORD, gap.strip())
        for element, _ in stack:
            element.end = length
        self.template = "".join(parts)

    def _merge_markers(self, text: str, span_texts: Iterator[str]) -> str:
        def add_value(run: regex.Match[str]) -> str:
            self.values.append("".join(next(span_texts) if char == MARKER else char for char in run[0]))
            return MARKER

        return MARKER_RUN_PATTERN.sub(add_value, text)

    def add_spans(self, spans: Sequence[Span]) -> "MaskedSegment":
        """Return this segment with `spans` masked as well."""
        return MaskedSegment(self.text, self.start, self.end, sorted([*self.spans, *spans], key=lambda s: s.start))

    def has_only_placeholders(self) -> bool:
        """Return whether there are `values`, and each is a printf or brace placeholder."""
        return bool(self.values) and all(
            value.startswith(("%", "{", "$", "#"))
            and value.isprintable()
            and [span.text for span in find_spans(value)] == [value]
            for value in self.values
        )

    def mask_translation(self, translation: str, stand_ins: Sequence[str]) -> str | None:
        """Replace `values` in `translation` by `stand_ins`. Return None unless its spans are exactly `values`."""
        spans = find_spans(translation)
        if sorted(span.text for span in spans) != sorted(self.values):
            return None
        unused: dict[str, list[str]] = {value: [] for value in self.values}
        for value, stand_in in zip(self.values, stand_ins, strict=True):
            unused[value].append(stand_in)
        *gaps, last_gap = get_gaps(translation, spans)
        masked = "".join(gap + unused[span.text].pop(0) for gap, span in zip(gaps, spans, strict=True)) + last_gap
        return None if count_copy_errors(masked, stand_ins) or find_spans(masked) else masked

    def select_stand_ins(self, style: str) -> list[str]:
        """Return a stand-in of `style` for each of `values`. None of them occurs in the source."""
        if style == "identifier":
            candidates = (f"{letter}{number}" for number in chain((7, 4, 9), count(23)) for letter in "XQZKY")
        else:
            candidates = (str(number) for number in count(12))  # models copy small numbers best
        used = set(regex.findall(r"\d+|[A-Z]\d+", self.text[self.start : self.end], overlapped=True))
        return list(islice((candidate for candidate in candidates if candidate not in used), len(self.values)))

    def fill_template(self, stand_ins: Sequence[str], start: int = 0, end: int | None = None) -> str:
        """Return `template[start:end]` with `stand_ins` for its markers."""
        first, *others = self.template[start:end].split(MARKER)
        offset = self.template.count(MARKER, 0, start)
        filled = first
        for stand_in, part in zip(stand_ins[offset : offset + len(others)], others, strict=True):
            # A tag may have been all that separated the marker from a digit or from another marker.
            filled += " " * filled[-1:].isdigit() + stand_in + " " * part[:1].isdigit() + part
        return filled

    def repair_translation(self, translation: str, stand_ins: Sequence[str]) -> str:
        """Return `translation` with each of `stand_ins` exactly once.

        Repetitions are removed, and a missing one is inserted at the word boundary nearest its position in the source.
        """
        missing = dict(zip(stand_ins, (match.start() for match in regex.finditer(MARKER, self.template)), strict=True))

        def keep_first(match: regex.Match[str]) -> str:
            return match[0] if missing.pop(match[0], None) is not None else MARKER

        translation = _compile_pattern(stand_ins).sub(keep_first, translation)
        translation = regex.sub(rf"(?:\s*{MARKER})+(?=(\w)?)", lambda match: " " * bool(match[1]), translation).strip()
        end = FINAL_PUNCTUATION_PATTERN.match(translation).start()
        starts = [unit.start() for unit in UNIT_PATTERN.finditer(translation, 0, end)]
        if " " in translation:
            starts = [start for start in starts if not start or translation[start - 1].isspace()]
        source_end = max(FINAL_PUNCTUATION_PATTERN.match(self.template).start() - 1, 1)
        for stand_in, offset in reversed(missing.items()):
            index = min([*starts, end], key=lambda index: abs(index - offset / source_end * end))
            before, after = translation[:index], translation[index:]
            is_joined = bool(FINAL_PUNCTUATION_PATTERN.fullmatch(after))
            translation = before + " " * bool(before[-1:].strip()) + stand_in + " " * (not is_joined) + after.lstrip()
        return translation

    def restore_values(self, translation: str, stand_ins: Sequence[str]) -> str:
        """Replace each of `stand_ins`, which occur once in `translation`, by its value.

        Positional placeholders keep their order: `%s` and `%d` in each other's position would crash the caller.
        """
        values = dict(zip(stand_ins, self.values, strict=True))
        positional = {stand_in: value for stand_in, value in values.items() if is_positional_placeholder(value)}
        ordered = iter(positional.values())
        return _compile_pattern(stand_ins).sub(
            lambda match: next(ordered) if match[0] in positional else values[match[0]], translation
        )


def count_copy_errors(translation: str, stand_ins: Sequence[str]) -> int:
    """Count the `stand_ins` that do not occur exactly once in `translation`."""
    counts = Counter(_compile_pattern(stand_ins).findall(translation))
    return sum(counts[stand_in] != 1 for stand_in in stand_ins)


def _compile_pattern(stand_ins: Sequence[str]) -> regex.Pattern[str]:
    lookbehind = r"(?<!\d)" * stand_ins[0].isdigit()
    return regex.compile(rf"{lookbehind}(?:{'|'.join(stand_ins)})(?!\d)")
