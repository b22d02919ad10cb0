import numpy as np

from mmnmt.data.mixture import Mixture


def test_temperature_probabilities_match_published_example():
    np.testing.assert_allclose(
        Mixture(np.array([10**6, 10**4, 100])).compute_probabilities(0), [0.642, 0.256, 0.102], atol=1e-3
    )


def test_temperature_schedule_interpolates_linearly():
    sizes = np.array([1000, 10])
    schedule = Mixture(sizes, 5, initial_temperature=1, temperature_updates=100)
    for update, temperature in [(0, 1), (50, 3), (100, 5), (900, 5)]:
        np.testing.assert_allclose(
            schedule.compute_probabilities(update), Mixture(sizes, temperature).compute_probabilities(0)
        )
