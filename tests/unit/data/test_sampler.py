from collections import Counter

import numpy as np
import pytest

from mmnmt.data.dataset import BinarizedDataset
from mmnmt.data.mixture import Mixture, compute_unimax_fractions, count_target_tokens, select_directions
from mmnmt.data.sampler import BacktranslationConfig, BatchSampler
from mmnmt.data.sizing import UpdateSize
from mmnmt.errors import UserError


@pytest.fixture
def dataset(toy_data):
    return BinarizedDataset(toy_data)


def build_sampler(dataset, mixture=None, size=(2048, 4, 8), seed=1, spec=None, temperature=5.0, backtranslation=None):
    split, languages = dataset.get_split("train"), dataset.vocabulary.languages
    directions = select_directions(split.directions, spec, languages)
    mixture = mixture or Mixture(np.array([direction.pair.record_count for direction in directions]), temperature)
    return BatchSampler(split, directions, languages, mixture, UpdateSize(*size), seed, backtranslation)


def sample_updates(sampler, update_count, state=None):
    batches, state = [], state or sampler.initial_state
    for _ in range(update_count):
        update, state = sampler.sample_update(state)
        batches += update
    return batches, state


def measure_sampled_fractions(sampler, update_count):
    pair_counts = sampler.count_sampled_pairs(sample_updates(sampler, update_count)[1])
    return pair_counts / pair_counts.sum()


@pytest.mark.parametrize(
    ("temperature", "size"),
    [(1, (2048, 4, 8)), (100, (2048, 4, 8)), (1, (512, 1, 1)), (5, (512, 1, 1)), (5, (4096, 32, 8))],
)
def test_sampled_fractions_match_temperature(dataset, temperature, size):
    sampler = build_sampler(dataset, size=size, temperature=temperature, seed=temperature)
    weights = sampler.pair_counts ** (1 / temperature)
    np.testing.assert_allclose(
        measure_sampled_fractions(sampler, 1500), weights / weights.sum(), atol=0.02 if size[2] == 1 else 0.005
    )


def test_sampler_yields_each_pair_once_per_epoch_and_reshuffles(dataset):
    sampler = build_sampler(dataset, spec="en-ru")
    split = dataset.get_split("train")
    stored = {(tuple(source), tuple(target)) for source, target in split.iter_sentences(sampler.directions[0])}
    batches, _ = sample_updates(sampler, 12)
    examples = [sampler.read_examples(batch) for batch in batches]
    pairs = [
        zip(map(tuple, item.sources.tolist()), map(tuple, item.targets.tolist()), strict=True) for item in examples
    ]
    assert {pair for batch in pairs for pair in batch} == stored
    buckets = np.concatenate([batch.buckets for batch in batches])
    records = np.concatenate([batch.record_indices for batch in batches])
    count, largest_bucket_records = sampler.record_counts.max(), records[buckets == sampler.record_counts.argmax()]
    first, second = largest_bucket_records[:count].tolist(), largest_bucket_records[count : 2 * count].tolist()
    assert sorted(first) == sorted(second) == list(range(count))
    assert first != second


def test_micro_batch_has_few_segments_and_stable_token_count(dataset):
    sampler = build_sampler(dataset, size=(4096, 2, 8))
    examples = [sampler.read_examples(batch) for batch in sample_updates(sampler, 50)[0]]
    assert all(np.count_nonzero(np.diff(item.languages)) < 4 for item in examples)
    tokens = np.array([item.target_token_count for item in examples])
    assert tokens.mean() == pytest.approx(2048, rel=0.005)
    assert np.abs(tokens / 2048 - 1).max() < 0.05


@pytest.mark.parametrize("world_size", [2, 3, 6])
def test_ranks_partition_the_same_update(dataset, world_size):
    sampler = build_sampler(dataset, size=(1536, 6, 12))
    state = sample_updates(sampler, 3)[1]
    global_batches, next_state = sampler.sample_update(state)
    for rank in range(world_size):
        rank_batches, rank_state = sampler.sample_update(state, rank, world_size)
        assert repr(rank_batches) == repr(global_batches[rank::world_size])
        assert np.array_equal(rank_state.cursors, next_state.cursors)


def test_sampling_depends_on_seed_but_not_on_pattern_order(dataset):
    def sample_first_update(**settings):
        return repr(sample_updates(build_sampler(dataset, **settings), 1)[0])

    assert (
        sample_first_update(spec="en-*,de-en")
        == sample_first_update(spec="deu-eng,EN-ru,en-fr,en-de")
        != sample_first_update(spec="en-*,de-en", seed=2)
    )


def test_select_directions_expands_and_validates_patterns(dataset):
    def select_names(spec):
        return sorted(direction.name for direction in build_sampler(dataset, spec=spec).directions)

    assert select_names("en-*") == ["en-de", "en-fr", "en-ru"]
    assert select_names("*-en") == ["de-en", "fr-en", "ru-en"]
    assert select_names("ru-en") == ["ru-en"]
    with pytest.raises(UserError, match="matches none"):
        select_names("de-fr")
    with pytest.raises(UserError, match="de, en, fr, ru"):
        select_names("en-sw")


def test_unimax_limits_epochs_per_direction(dataset):
    np.testing.assert_allclose(
        compute_unimax_fractions(np.array([1000, 10, 100]), 600, 2), np.array([380, 20, 200]) / 600
    )
    directions = dataset.get_split("train").directions
    update_count = 2 * sum(map(count_target_tokens, directions)) // 2048
    sampler = build_sampler(dataset, Mixture.from_unimax(directions, 3, update_count * 2048), size=(2048, 4, 32))
    epochs = sampler.count_sampled_pairs(sample_updates(sampler, update_count)[1]) / sampler.pair_counts
    assert epochs.max() == pytest.approx(3, rel=0.1)
    assert epochs[sampler.pair_counts.argmax()] < 2
    with pytest.raises(UserError, match="raise --unimax-passes"):
        Mixture.from_unimax(directions, 1, update_count * 2048)


def test_explicit_weights_set_sampled_fractions(dataset):
    directions, languages = dataset.get_split("train").directions, dataset.vocabulary.languages
    sampler = build_sampler(dataset, Mixture.from_weights(directions, "*-*=1,en-ru=5", languages))
    expected = [0.5 if direction.name == "en-ru" else 0.1 for direction in directions]
    np.testing.assert_allclose(measure_sampled_fractions(sampler, 500), expected, atol=0.01)
    for spec, message in [
        ("en-*=1", "de-en has no weight"),
        ("*-*=x", "positive weight"),
        ("*-*=-1", "positive weight"),
    ]:
        with pytest.raises(UserError, match=message):
            Mixture.from_weights(directions, spec, languages)


def test_backtranslation_follows_start_fraction_and_languages(dataset):
    language_ids = np.array(sorted(dataset.vocabulary.languages.index(code) for code in ("de", "fr", "ru")))
    sampler = build_sampler(dataset, backtranslation=BacktranslationConfig(5, 0.3, language_ids))
    early_batches, state = sample_updates(sampler, 5)
    assert all((batch.synthetic_languages < 0).all() for batch in early_batches)
    tokens = Counter()
    for batch in sample_updates(sampler, 300, state)[0]:
        examples = sampler.read_examples(batch)
        for *direction, length in zip(
            batch.synthetic_languages, examples.languages, examples.targets.lengths + 1, strict=True
        ):
            tokens[tuple(direction)] += length
    synthetic_tokens = {direction: count for direction, count in tokens.items() if direction[0] >= 0}
    assert set(synthetic_tokens) == {
        (source, target) for source in language_ids for target in language_ids if source != target
    }
    assert sum(synthetic_tokens.values()) / tokens.total() == pytest.approx(0.3, abs=0.02)
