import numpy as np
import pytest

from mmnmt.data.permutation import permute_positions


@pytest.mark.parametrize("seed", range(3))
def test_permute_positions_is_bijective_for_any_size(seed):
    rng = np.random.default_rng(seed)
    for size in [*range(1, 40), *rng.integers(40, 5000, 10)]:
        keys = np.full(size, rng.integers(0, 2**64, dtype=np.uint64))
        assert np.array_equal(np.sort(permute_positions(np.arange(size), np.full(size, size), keys)), np.arange(size))


def test_permute_positions_scatters_adjacent_positions_uniformly():
    size = 25 * 10**9
    indices = permute_positions(np.arange(size - 10_000, size), np.full(10_000, size), np.full(10_000, 7, np.uint64))
    assert len(set(indices)) == 10_000
    assert np.histogram(indices, 10, (0, size))[0].min() > 900
