"""Groups sentences of similar length into batches for inference."""

import numpy as np


def batch_by_length(lengths: np.ndarray, max_tokens: int) -> list[np.ndarray]:
    """Return batches of indices into `lengths`, longest sentences first.

    A batch padded to its longest sentence has at most `max_tokens` tokens, or a single sentence.
    """
    remaining, batches = np.argsort(-lengths, kind="stable"), []
    while len(remaining):
        batch, remaining = np.split(remaining, [max(1, max_tokens // max(1, lengths[remaining[0]]))])
        batches.append(batch)
    return batches


def batch_equal_lengths(lengths: np.ndarray, max_tokens: int, max_sentences: int | None = None) -> list[np.ndarray]:
    """Return batches of indices into `lengths` whose sentences all have one length, longest first.

    Padding changes attention's sums by a rounding error, which int8 can magnify. Without it, a sentence's result does
    not depend on its batch. A batch has at most `max_tokens` tokens and `max_sentences` sentences, or a single one.
    """
    batches = []
    for length in np.unique(lengths)[::-1].tolist():
        indices = np.flatnonzero(lengths == length)
        batch_size = max(1, min(max_tokens // max(1, length), max_sentences or len(indices)))
        batches += np.array_split(indices, -(-len(indices) // batch_size))
    return batches


def batch_consecutive(lengths: np.ndarray, max_tokens: int) -> list[np.ndarray]:
    """Return batches of consecutive indices into `lengths`, of about `max_tokens` tokens when packed."""
    batch_ids = (np.cumsum(lengths) - lengths) // max_tokens
    return np.split(np.arange(len(lengths)), np.flatnonzero(np.diff(batch_ids)) + 1)
