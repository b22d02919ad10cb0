import numpy as np
import pytest

from mmnmt.data.batching import batch_by_length, batch_consecutive, batch_equal_lengths


def convert_to_lists(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ([], []),
        ([0, 0], [[0, 1]]),
        ([2, 4, 3, 4, 1], [[1, 3], [2, 0], [4]]),
        ([1, 9, 1], [[1], [0, 2]]),
    ],
)
def test_batch_by_length_sorts_stably_and_limits_padded_tokens(lengths, expected):
    assert convert_to_lists(batch_by_length(np.array(lengths, int), max_tokens=8)) == expected


@pytest.mark.parametrize(
    ("lengths", "max_sentences", "expected"),
    [
        ([], None, []),
        ([0, 2, 0, 3, 2], None, [[3], [1, 4], [0, 2]]),
        ([2] * 5, None, [[0, 1, 2], [3, 4]]),
        ([2] * 5, 2, [[0, 1], [2, 3], [4]]),
        ([9, 9], 2, [[0], [1]]),
    ],
)
def test_batch_equal_lengths_needs_no_padding_and_balances_batch_sizes(lengths, max_sentences, expected):
    assert convert_to_lists(batch_equal_lengths(np.array(lengths, int), 8, max_sentences)) == expected


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [([4, 4, 4], [[0, 1], [2]]), ([3, 4, 3, 5, 2, 1], [[0, 1, 2], [3, 4], [5]]), ([30, 1, 0], [[0], [1, 2]])],
)
def test_batch_consecutive_keeps_order_and_splits_at_multiples_of_max_tokens(lengths, expected):
    assert convert_to_lists(batch_consecutive(np.array(lengths), max_tokens=8)) == expected
