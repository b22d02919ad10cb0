import numpy as np
import pytest

from mmnmt.data.examples import Examples, RaggedTokens
from mmnmt.data.objectives import (
    MASK,
    MAX_SHUFFLE_DISTANCE,
    Objective,
    add_noise,
    apply_objectives,
    mask_spans,
    parse_objectives,
)
from mmnmt.errors import UserError

LENGTHS = np.arange(3000) % 13
UNIQUE_TOKENS = RaggedTokens(np.arange(LENGTHS.sum()) + 10, LENGTHS)


def test_mask_spans_masks_and_predicts_half_of_each_sentence():
    masked, spans = mask_spans(UNIQUE_TOKENS, np.random.default_rng(0))
    outcomes = []
    for before, after, (start, length) in zip(UNIQUE_TOKENS.tolist(), masked.tolist(), spans.tolist(), strict=True):
        end = start + (len(before) + 1) // 2
        assert after[:start] == before[:start] and after[end:] == before[end:]
        assert length == end - start + (end == len(before))
        outcomes += [(new == MASK, new == old) for old, new in zip(before[start:end], after[start:end], strict=True)]
    np.testing.assert_allclose(np.mean(outcomes, axis=0), [0.8, 0.1], atol=0.015)
    starts = np.bincount(spans[LENGTHS == 12, 0]) / np.sum(LENGTHS == 12)
    np.testing.assert_allclose(starts, np.array([0.2, 0, 0, 0, 0, 0, 0.2]) + 0.6 / 7, atol=0.07)


def test_add_noise_rates_and_shuffle_distance():
    noisy = add_noise(UNIQUE_TOKENS, np.random.default_rng(0))
    assert len(noisy.ids) / len(UNIQUE_TOKENS.ids) == pytest.approx(0.9, abs=0.01)
    assert np.sum(noisy.ids == MASK) / len(UNIQUE_TOKENS.ids) == pytest.approx(0.1, abs=0.01)
    distances = []
    for before, after in zip(UNIQUE_TOKENS.tolist(), noisy.tolist(), strict=True):
        kept = np.array([token_id for token_id in after if token_id != MASK])
        assert set(kept) <= set(before)
        distances += (np.maximum.accumulate(kept) - kept).tolist()
    assert max(distances) == MAX_SHUFFLE_DISTANCE


def test_apply_objectives_uses_the_objective_of_each_row():
    sources, targets = (
        RaggedTokens.from_sequences([range(first + 20 * row, first + 20 * row + 20) for row in range(5)])
        for first in (10, 200)
    )
    examples = apply_objectives(
        Examples(sources, targets, np.zeros(5, int)), np.array(list(Objective)), np.random.default_rng(0)
    )
    pairs, mass, denoising, captions, backtranslation = examples.sources.tolist()
    assert (pairs, captions, backtranslation) == (sources.tolist()[0], [], sources.tolist()[4])
    assert MASK in mass and len(mass) == 20 and set(denoising) <= {MASK, *targets.tolist()[2]}
    assert np.delete(examples.spans, Objective.mass, 0).tolist() == [[0, 21]] * 4
    assert examples.targets is targets


def test_parse_objectives_normalizes_weights_and_rejects_invalid_entries():
    assert parse_objectives("pairs=3, backtranslation").tolist() == [0.75, 0, 0, 0, 0.25]
    for spec, message in [("mask", "no objective 'mask'"), ("mass=0", "positive"), ("mass=much", "positive")]:
        with pytest.raises(UserError, match=message):
            parse_objectives(spec)
