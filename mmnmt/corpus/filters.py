"""The reasons for dropping a training pair, and the filters that examine one pair at a time."""

from collections.abc import Collection, Sequence
from enum import IntEnum

import numpy as np

from mmnmt.corpus.languages import can_identify_language, is_identified_as

# The ratio filter ignores length differences of up to this many characters: "No." can translate to a short sentence.
MAX_IGNORED_LENGTH_DIFFERENCE = 20


class DropReason(IntEnum):
    """Why a pair is dropped; 0 means that it is kept. The member names are stored in `data.json`."""

    empty = 1
    identical = 2
    ratio = 3
    leaked = 4
    duplicate = 5
    wrong_language = 6
    split_off = 7  # shares a sentence with a validation set that was taken from the training data
    too_long = 8


def mark_dropped(reasons: np.ndarray, mask: np.ndarray | np.bool_, reason: DropReason) -> None:
    """Set `reasons` [pair_count] to `reason` in place where `mask` is true. A pair keeps its first reason."""
    reasons[mask & (reasons == 0)] = reason


def compute_drop_reasons(
    sides: Sequence[Sequence[str]], lengths: np.ndarray, keep: Collection[str], max_ratio: float
) -> np.ndarray:
    """Apply the `empty`, `identical` and `ratio` filters, except those named in `keep`.

    `sides` holds the sentences of each side and `lengths` [side_count, pair_count] their character counts. Returns a
    `DropReason` or 0 for each pair, with shape [pair_count].
    """
    reasons = np.zeros(lengths.shape[1], np.uint8)
    shorter, longer = lengths.min(axis=0), lengths.max(axis=0)
    if "empty" not in keep:
        is_blank = [np.fromiter(map(str.isspace, lines), bool) for lines in sides]
        mark_dropped(reasons, (shorter == 0) | np.any(is_blank, axis=0), DropReason.empty)
    if "identical" not in keep and len(sides) == 2:
        mark_dropped(reasons, np.fromiter(map(str.__eq__, *sides), bool), DropReason.identical)
    if "ratio" not in keep:
        exceeds_ratio = (
            (shorter > 0) & (longer > max_ratio * shorter) & (longer - shorter > MAX_IGNORED_LENGTH_DIFFERENCE)
        )
        # The ratio must also be exceeded in bytes, where a Chinese character counts as three.
        for row in np.flatnonzero(exceeds_ratio).tolist():
            min_bytes, max_bytes = sorted(len(lines[row].encode()) for lines in sides)
            exceeds_ratio[row] = max_bytes > max_ratio * min_bytes
        mark_dropped(reasons, exceeds_ratio, DropReason.ratio)
    return reasons


def detect_wrong_language(lines: Sequence[str], language: str) -> np.ndarray:
    """Return a mask [line_count] of the `lines` that language ID assigns to a language other than `language`.

    It is false for lines without letters, and for all lines if language ID does not support `language`.
    """
    if not can_identify_language(language):
        return np.zeros(len(lines), bool)
    return np.array([any(map(str.isalpha, line)) and not is_identified_as(line, language) for line in lines], bool)
