"""The maximum length of generated output, and what is done with a hypothesis that reaches it."""

import numpy as np

from mmnmt.nn.config import MAX_POSITIONS

CAPTION_LENGTH = 20  # the input length that an image stands for when it is captioned
MIN_REPETITIONS, MIN_REPEATED_TOKENS = 3, 16  # a shorter repeated suffix may be intended, as in "1000000"


def compute_max_lengths(input_lengths: np.ndarray, multiplier: int = 1) -> np.ndarray:
    """Return the maximum number of output tokens for each of `input_lengths`.

    An input's length is that of the source or, where a reference is known, of the longer of the two.
    """
    return np.minimum(multiplier * (2 * input_lengths + 24), MAX_POSITIONS)


def truncate_repetition(tokens: list[int]) -> list[int]:
    """If `tokens` ends in a repeated n-gram, return it up to the end of the first occurrence; otherwise all of it."""
    end = len(tokens)
    for period in range(1, len(tokens) // MIN_REPETITIONS + 1):
        if period >= end:
            break
        start = len(tokens) - period
        while start > 0 and tokens[start - 1] == tokens[start - 1 + period]:
            start -= 1
        if len(tokens) - start >= max(MIN_REPETITIONS * period, MIN_REPEATED_TOKENS):
            end = min(end, start + period)
    return tokens[:end]
