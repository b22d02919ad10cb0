"""Translates lines of real text with a function that translates plain sentences.

The guarantees do not depend on that function: separators are copied, every protected span comes out once and
unchanged, and tags keep their nesting.
"""

import html
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import regex

from mmnmt.text.glossary import Glossary
from mmnmt.text.masking import STAND_IN_STYLES, MaskedSegment, count_copy_errors
from mmnmt.text.numbers import find_number_spans, select_numbers_to_protect
from mmnmt.text.projection import insert_tags, is_searched, locate_elements
from mmnmt.text.segmentation import join_segments, split_segments
from mmnmt.text.spans import Span, SpanKind, find_spans, get_gap_ranges, get_gaps, remove_spans

LETTER_PATTERN = regex.compile(r"\p{L}")
ENTITY_PATTERN = regex.compile(r"&(?:[a-zA-Z][a-zA-Z0-9]{1,31}|#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6});")
SURROGATE_PATTERN = regex.compile(r"[\ud800-\udfff]")
TAG_KINDS = (SpanKind.OPENING_TAG, SpanKind.CLOSING_TAG, SpanKind.BLOCK)
MIN_SIMILARITY = 0.4  # below it, the content of a tag pair counts as missing from the translation


class Sentence(NamedTuple):
    text: str
    line_index: int


type TranslateSentences = Callable[[Sequence[Sentence]], list[str]]


@dataclass(slots=True)
class _Job:
    """A segment to translate. Without spans, `masked` is None."""

    text: str
    line_index: int
    masked: MaskedSegment | None
    escapes: dict[int, str]  # code point -> the character reference that the output has instead
    has_line_spans: bool
    stand_ins: list[str] = field(default_factory=list)
    translation: str = ""
    is_repaired: bool = False  # whether the model did not copy `stand_ins` in any style


def translate_lines(
    lines: Sequence[tuple[str, str | None]],
    translate_sentences: TranslateSentences,
    normalize: Callable[[str], str],
    protect: bool = True,
    glossary: Glossary | None = None,
) -> list[str]:
    """Return the translation of each (text, base language code or None) of `lines`.

    `translate_sentences` is called once for plain text, and several times if there are spans. `normalize` is
    applied to everything but the spans. Without `protect`, only the terms of `glossary` are spans.
    """
    layouts, jobs = [], []
    for line_index, (text, language) in enumerate(lines):
        text, spans = _normalize_line(text, normalize, protect)
        escapes = _find_escapes(text, spans) if protect and (spans or "&" in text) else {}
        has_line_spans = bool(spans)
        if glossary:
            spans = _add_terms(text, spans, glossary)
        segments, line_jobs = split_segments(text, language, spans), []
        for (start, end), segment_spans in zip(segments, _group_spans(segments, spans), strict=True):
            masked = MaskedSegment(text, start, end, segment_spans) if segment_spans else None
            line_jobs.append(job := _Job(text[start:end], line_index, masked, escapes, has_line_spans))
            plain = masked.template if masked else job.text
            if LETTER_PATTERN.search(_unescape_text(plain) if escapes else plain) or not (protect or masked):
                jobs.append(job)
            else:
                job.translation = _copy_segment(text, start, end, segment_spans)
        layouts.append((text, segments, line_jobs))
    _translate_segments(_translate_with_placeholders(jobs, translate_sentences), translate_sentences)
    if protect:
        _protect_lost_numbers(jobs, translate_sentences)
    if masked_jobs := [job for job in jobs if job.masked]:
        _locate_tags(masked_jobs, translate_sentences)
        _substitute_missing_content(masked_jobs, translate_sentences)
        for job in masked_jobs:
            _restore_spans(job)
    return [join_segments(text, segments, [job.translation for job in group]) for text, segments, group in layouts]


def _normalize_line(text: str, normalize: Callable[[str], str], protect: bool) -> tuple[str, list[Span]]:
    """Return `text`, normalized outside its protected spans, and those spans."""
    if text.isascii():
        return text, find_spans(text) if protect else []
    if not protect:
        return normalize(SURROGATE_PATTERN.sub("", text)), []
    if not (spans := find_spans(text)):
        return normalize(text), []
    normalized, moved_spans = "", []
    *gaps, last_gap = map(normalize, get_gaps(text, spans))
    for gap, span in zip(gaps, spans, strict=True):
        normalized += gap + span.text
        moved_spans.append(span._replace(start=len(normalized) - len(span.text), end=len(normalized)))
    return normalized + last_gap, moved_spans


def _find_escapes(text: str, spans: list[Span]) -> dict[int, str]:
    """Map the characters that the line writes as references, and those that would break its markup, to references."""
    plain = " ".join(get_gaps(text, spans))
    references = {html.unescape(reference): reference for reference in ENTITY_PATTERN.findall(plain)}
    if any(span.kind in TAG_KINDS for span in spans):
        unescaped = ENTITY_PATTERN.sub("", plain)
        references = {char: html.escape(char) for char in "<>&" if char not in unescaped} | references
    return {ord(char): char if char.isalnum() else name for char, name in references.items() if len(char) == 1}


def _unescape_text(text: str) -> str:
    return ENTITY_PATTERN.sub(lambda match: html.unescape(match[0]), text)


def _add_terms(text: str, spans: list[Span], glossary: Glossary) -> list[Span]:
    terms = (term for gap in get_gap_ranges(spans, 0, len(text)) for term in glossary.find_terms(text, *gap))
    return sorted([*spans, *terms], key=lambda span: span.start)


def _group_spans(segments: Sequence[tuple[int, int]], spans: list[Span]) -> Iterator[list[Span]]:
    """Yield the `spans` inside each of `segments`."""
    index = 0
    for start, end in segments:
        group = []
        while index < len(spans) and spans[index].start < end:
            if spans[index].start >= start:
                group.append(spans[index])
            index += 1
        yield group


def _copy_segment(text: str, start: int, end: int, spans: list[Span]) -> str:
    *gaps, last_gap = get_gaps(text, spans, start, end)
    return "".join(gap + span.text for gap, span in zip(gaps, spans, strict=True)) + last_gap


def _translate_texts(requests: Sequence[tuple[_Job, str]], translate_sentences: TranslateSentences) -> list[str]:
    """Translate the text of each of `requests`, which is a part of its job's segment, without inventing markup."""
    if not requests:
        return []
    sentences = [Sentence(_unescape_text(text) if job.escapes else text, job.line_index) for job, text in requests]
    outputs = []
    for (job, text), output in zip(requests, translate_sentences(sentences), strict=True):
        if "\ufffd" not in text:
            output = output.replace("\ufffd", "")  # the model generated bytes that are not UTF-8
        if job.escapes:
            output = output.translate(job.escapes)
        outputs.append((remove_spans(output) if job.has_line_spans else output).strip())
    return outputs


def _translate_with_placeholders(jobs: Sequence[_Job], translate_sentences: TranslateSentences) -> list[_Job]:
    """Translate the `jobs` that mask only placeholders with those left in, and return the jobs that need stand-ins.

    A model that was trained on interface text knows `%s` better than any stand-in.
    """
    candidates = [(job, job.masked) for job in jobs if job.masked and job.masked.has_only_placeholders()]
    requests = [(replace(job, has_line_spans=False), masked.fill_template(masked.values)) for job, masked in candidates]
    for (job, masked), output in zip(candidates, _translate_texts(requests, translate_sentences), strict=True):
        stand_ins = masked.select_stand_ins(STAND_IN_STYLES[0])
        if translation := masked.mask_translation(output, stand_ins):
            job.translation, job.stand_ins = translation, stand_ins
    return [job for job in jobs if not job.stand_ins]


def _translate_segments(jobs: Sequence[_Job], translate_sentences: TranslateSentences) -> None:
    """Set the `translation` and `stand_ins` of `jobs`. If a model does not copy the stand-ins, try the next style."""
    error_counts: dict[int, int] = {}  # by job index, for the jobs with errors
    for attempt, style in enumerate(STAND_IN_STYLES):
        pending = [(index, jobs[index]) for index in (error_counts if attempt else range(len(jobs)))]
        selections = [job.masked.select_stand_ins(style) if job.masked else [] for _, job in pending]
        requests = [
            (job, job.masked.fill_template(stand_ins) if job.masked else job.text)
            for (_, job), stand_ins in zip(pending, selections, strict=True)
        ]
        outputs = _translate_texts(requests, translate_sentences)
        for (index, job), stand_ins, output in zip(pending, selections, outputs, strict=True):
            error_count = count_copy_errors(output, stand_ins) if stand_ins else 0
            if not attempt or error_count < error_counts[index]:
                job.translation, job.stand_ins, error_counts[index] = output, stand_ins, error_count
        error_counts = {index: error_count for index, error_count in error_counts.items() if error_count}
    for job in map(jobs.__getitem__, error_counts):
        assert job.masked
        job.translation, job.is_repaired = job.masked.repair_translation(job.translation, job.stand_ins), True


def _protect_lost_numbers(jobs: Sequence[_Job], translate_sentences: TranslateSentences) -> None:
    """Where a translation has dropped or altered a number, mask the segment's numbers and translate it again."""
    retries = []
    for job in jobs:
        source = job.masked.fill_template(job.stand_ins) if job.masked else job.text
        if replacements := select_numbers_to_protect(source, job.translation):
            masked = job.masked or MaskedSegment(job.text, 0, len(job.text), [])
            gaps = get_gap_ranges(masked.spans, masked.start, masked.end)
            if spans := [span for gap in gaps for span in find_number_spans(masked.text, *gap, replacements)]:
                job.masked, job.is_repaired = masked.add_spans(spans), False
                retries.append(job)
    _translate_segments(retries, translate_sentences)


def _locate_tags(jobs: Sequence[_Job], translate_sentences: TranslateSentences) -> None:
    """Translate the content of each tag pair separately, and search for it in its job's `translation`."""
    tagged = [(job, job.masked) for job in jobs if job.masked and job.masked.root.children]
    elements, requests = [], []
    for job, masked in tagged:
        for parent, element in masked.root.iter_edges():
            if is_searched(parent, element, masked.template):
                content = masked.fill_template(job.stand_ins, element.start, element.end).strip()
                element.queries = [content]  # names and code are copied
                if LETTER_PATTERN.search(masked.template, element.start, element.end):
                    elements.append(element)
                    requests.append((job, content))
    for element, output in zip(elements, _translate_texts(requests, translate_sentences), strict=True):
        element.queries.append(output)
    for job, masked in tagged:
        locate_elements(masked.root, masked.template, job.translation)


def _substitute_missing_content(jobs: Sequence[_Job], translate_sentences: TranslateSentences) -> None:
    """Where the content of a tag pair was not found, mask it with its separate translation and translate again.

    The words inside the tags then lose their context, so this is not the first choice.
    """
    retries = []
    for job in jobs:
        assert job.masked
        spans = [
            element.content._replace(text=element.queries[-1])
            for _, element in job.masked.root.iter_edges()
            if element.content and element.queries and element.queries[-1] and element.similarity < MIN_SIMILARITY
        ]
        if spans and not job.is_repaired:
            retries.append((job, replace(job, masked=job.masked.add_spans(spans))))
    _translate_segments([retry for _, retry in retries], translate_sentences)
    retries = [(job, retry) for job, retry in retries if not retry.is_repaired]
    _locate_tags([retry for _, retry in retries], translate_sentences)
    for job, retry in retries:
        job.masked, job.stand_ins, job.translation = retry.masked, retry.stand_ins, retry.translation


def _restore_spans(job: _Job) -> None:
    assert job.masked
    if job.masked.root.children:
        job.translation = insert_tags(job.masked.root, job.translation)
    if job.stand_ins:
        job.translation = job.masked.restore_values(job.translation, job.stand_ins)
