"""Shuffling without an index table: a keyed permutation of `range(size)` with random access."""

import numpy as np

FEISTEL_ROUNDS = 3  # each round updates both the row and the column


def hash_uint64(values: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's mixing function to each element of the uint64 array `values`."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def permute_positions(positions: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the image of each of `positions` under the permutation of `range(size)` that its key selects.

    `positions`, `sizes`, `keys` (uint64) and the result (int64) have shape [count]. The permutation is a Feistel
    network on the smallest near-square grid that holds `size`. Out-of-range results are permuted again (cycle walking).
    """
    row_counts = np.ceil(np.sqrt(sizes)).astype(np.uint64)
    column_counts = (sizes.astype(np.uint64) + row_counts - np.uint64(1)) // row_counts
    row, column = np.divmod(positions.astype(np.uint64), column_counts)
    key = keys
    for _ in range(FEISTEL_ROUNDS):
        key = hash_uint64(key + np.uint64(0x9E3779B97F4A7C15))
        row = (row + hash_uint64(key + column) % row_counts) % row_counts
        column = (column + hash_uint64(key ^ ~row) % column_counts) % column_counts
    result = (row * column_counts + column).astype(np.int64)
    out_of_range = np.flatnonzero(result >= sizes)
    if len(out_of_range):
        result[out_of_range] = permute_positions(result[out_of_range], sizes[out_of_range], keys[out_of_range])
    return result
