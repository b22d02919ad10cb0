"""Tag projection: places the inline tags of a source sentence in the translation of its plain text.

The content of each element is translated separately, and the element encloses the words of the sentence's translation
that share the most character n-grams with it. This needs neither attention weights nor a model trained on markup.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import regex

from mmnmt.text.glossary import UNSPACED_SCRIPTS
from mmnmt.text.spans import Span

# The units that a tag cannot split: a character reference, a word, each part of camelCase, or any other grapheme.
UNIT_PATTERN = regex.compile(
    rf"&#?\w++;|(?:(?![{UNSPACED_SCRIPTS}])\w(?<!\p{{Ll}}(?=\p{{Lu}})))++(?:(?<=\w)(?![{UNSPACED_SCRIPTS}])\w)?"
    rf"|(?![{UNSPACED_SCRIPTS}])\w|(?=\S)\X"
)
MAX_SHIFT = 64  # in units, from the position that is proportional to the source's; it bounds the search
POSITION_WEIGHT = 0.25
LENGTH_WEIGHT = 0.1


@dataclass
class Element:
    """A tag pair around `source[start:end]`. A tag is empty if it is in another segment, as are both of the root."""

    opening_tag: str
    closing_tag: str
    start: int
    end: int
    children: list["Element"] = field(default_factory=list)
    queries: list[str] = field(default_factory=list)  # what the content may look like in the translation
    units: tuple[int, int] = (0, 0)  # the range of the translation's units that it encloses
    similarity: float = 0.0  # of those units to the best of `queries`, in [0, 1]
    content: Span | None = None  # the position of its content in the line, if that is plain text

    def iter_edges(self) -> Iterator[tuple["Element", "Element"]]:
        """Yield (parent, child) for all descendants, parents first."""
        stack = [self]
        while stack:
            parent = stack.pop()
            yield from ((parent, child) for child in parent.children)
            stack += parent.children


def locate_elements(root: Element, source: str, translation: str) -> None:
    """Set the `units` and `similarity` of all descendants of `root`, whose offsets are in the plain `source`."""
    ngrams = list(map(_extract_ngrams, UNIT_PATTERN.findall(translation)))
    root.units = 0, len(ngrams)
    for parent in (root, *(child for _, child in root.iter_edges())):
        if parent.children:
            _locate_children(parent, source, ngrams)


def insert_tags(root: Element, translation: str) -> str:
    """Return `translation` with the tags of the located descendants of `root`.

    Every tag occurs once and keeps its parent, whatever `translation` is. Siblings may change their order.
    """
    units = [match.span() for match in UNIT_PATTERN.finditer(translation)]
    parts, position = list[str](), 0
    stack = [(root, True, len(translation))]  # element, whether it opens, and the last offset that its parent allows
    while stack:
        element, is_opening, limit = stack.pop()
        first, last = element.units
        start = units[first][0] if first < len(units) else len(translation)
        end = units[last - 1][1] if first < last else start
        offset = max(position, min(start if is_opening else end, limit))
        parts += translation[position:offset], element.opening_tag if is_opening else element.closing_tag
        position = offset
        if is_opening:
            stack.append((element, False, limit))
            # A tag whose partner is in an earlier or later segment stays outside all siblings.
            order = sorted(element.children, key=lambda c: (bool(c.opening_tag), not c.closing_tag, c.units))
            stack += ((child, True, min(end, limit)) for child in reversed(order))
    return "".join(parts) + translation[position:]


def is_searched(parent: Element, child: Element, source: str) -> bool:
    """Return whether the position of `child` needs a search: its content is neither blank nor all of its parent's."""
    return source[child.start : child.end].strip() not in ("", source[parent.start : parent.end].strip())


def _extract_ngrams(text: str) -> list[str]:
    """Return the case-folded character bigrams and trigrams of each unit of `text`, padded with spaces."""
    padded = [f" {unit.casefold()} " for unit in UNIT_PATTERN.findall(text)]
    return [unit[i : i + n] for unit in padded for n in (2, 3) for i in range(len(unit) - n + 1)]


def _locate_children(parent: Element, source: str, ngrams: Sequence[list[str]]) -> None:
    """Set the `units` of each child, without overlaps. The child with the best match chooses first."""
    low, high = parent.units
    offsets = np.cumsum([0, *map(len, ngrams[low:high])])
    searches = []
    for child in parent.children:
        # The expected start and end, in the unit of `offsets`.
        expected = (np.array([child.start, child.end]) - parent.start) / max(parent.end - parent.start, 1) * offsets[-1]
        nearest = np.abs(offsets[:, None] - expected).argmin(axis=0).tolist()
        child.units = low + nearest[0], low + nearest[0]
        if is_searched(parent, child, source):
            starts, ends = (np.arange(max(i - MAX_SHIFT, 0), min(i + MAX_SHIFT, high - low) + 1) for i in nearest)
            starts, ends = starts if child.opening_tag else starts[:1], ends if child.closing_tag else ends[-1:]
            scores, similarities = _score_ranges(child.queries, ngrams, low, offsets, starts, ends, expected)
            searches.append((child, starts[:, None], ends[None, :], scores, similarities))
        elif source[child.start : child.end].strip():
            child.units = parent.units
    is_taken = np.zeros(high - low + 1, int)  # shifted by one, so that its cumulative sum counts the units before
    for child, start_grid, end_grid, scores, similarities in sorted(searches, key=lambda search: -search[3].max()):
        taken_counts = is_taken.cumsum()
        is_free = (start_grid < end_grid) & (taken_counts[start_grid] == taken_counts[end_grid])
        if is_free.any():
            row, column = np.unravel_index(np.where(is_free, scores, -np.inf).argmax(), scores.shape)
            start, end = int(start_grid[row, 0]), int(end_grid[0, column])
            child.units, is_taken[start + 1 : end + 1] = (low + start, low + end), 1
            child.similarity = similarities[row, column]


def _score_ranges(
    queries: Sequence[str],
    ngrams: Sequence[list[str]],
    low: int,
    offsets: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    expected: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the score and the best n-gram F1 with `queries` of each range of units after `low`, both [starts, ends].

    The score also penalizes the distance from the `expected` start and end, and from the expected length.
    """
    sizes = np.maximum(offsets[ends][None, :] - offsets[starts][:, None], 1)
    first, last = min(starts[0], ends[0]), max(starts[-1], ends[-1])
    similarities = []
    for query in map(_extract_ngrams, queries):
        known = set(query)
        counts = np.cumsum([0, *(sum(map(known.__contains__, unit)) for unit in ngrams[low + first : low + last])])
        matched = np.minimum(counts[ends - first][None, :] - counts[starts - first][:, None], len(query))
        similarities.append(2 * matched / (sizes + len(query)))
    shifts = np.abs(offsets[starts] - expected[0])[:, None] + np.abs(offsets[ends] - expected[1])[None, :]
    length_errors = np.abs(np.log(sizes / max(expected[1] - expected[0], 1)))
    penalties = POSITION_WEIGHT * shifts / max(2 * offsets[-1], 1) + LENGTH_WEIGHT * length_errors
    best = np.max(similarities, axis=0)
    return (best + np.mean(similarities, axis=0)) / 2 - penalties, best
