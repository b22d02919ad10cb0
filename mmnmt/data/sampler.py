"""The sampler of training batches.

Its whole state is the update count and one cursor per bucket. Every rank samples the same update from that state
without reading any data, and then reads only its own micro-batches. Start-up and resuming therefore depend neither on
the corpus size nor on the world size.

- A *bucket* is one length bucket of one direction.
- A *bucket group* is all buckets of the sentence pairs into one language, or all those of its monolingual text.
- A *segment* is the consecutive examples of a micro-batch that are sampled from one bucket group.

A language is represented by its index in the vocabulary's languages.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mmnmt.data.dataset import Direction, Split
from mmnmt.data.examples import Examples, RaggedTokens, compute_range_offsets, concatenate_ranges
from mmnmt.data.mixture import Mixture
from mmnmt.data.objectives import Objective
from mmnmt.data.permutation import hash_uint64, permute_positions
from mmnmt.data.sizing import UpdateSize
from mmnmt.vocab.vocabulary import PAD


@dataclass(frozen=True)
class SamplerState:
    update: int  # number of updates sampled
    cursors: np.ndarray  # [buckets]: examples sampled from each bucket, over all epochs


@dataclass(frozen=True)
class BacktranslationConfig:
    """Online back-translation of sentence pairs among the sorted `languages`.

    From `start_update` on, `token_fraction` of the tokens get a source that the model generates in another language.
    """

    start_update: int
    token_fraction: float
    languages: np.ndarray


@dataclass(frozen=True)
class MonolingualConfig:
    """The monolingual corpora, their sampling probabilities, and the objectives to train on."""

    corpora: Sequence[Direction]
    mixture: Mixture
    objective_fractions: np.ndarray  # fraction of the tokens for each `Objective`, including `Objective.pairs`
    backtranslation_languages: Mapping[
        int, np.ndarray
    ]  # language -> the languages that its text is back-translated into


@dataclass(frozen=True)
class MicroBatch:
    """The examples to read, as arrays [examples]. It has no tokens, so a rank can hold all of an update's."""

    key: tuple[int, int]  # (update, index of the micro-batch in that update)
    buckets: np.ndarray
    record_indices: np.ndarray  # within the example's bucket
    synthetic_languages: (
        np.ndarray
    )  # the language in which to generate a synthetic source, or -1 to keep the stored source
    objectives: np.ndarray


class BatchSampler:
    """Samples updates of `size` from the `directions` of `split`, with the probabilities of `mixture`.

    `languages` are the vocabulary's language codes. `monolingual` appends its corpora to `directions`.
    """

    def __init__(
        self,
        split: Split,
        directions: Sequence[Direction],
        languages: Sequence[str],
        mixture: Mixture,
        size: UpdateSize,
        seed: int,
        backtranslation: BacktranslationConfig | None = None,
        monolingual: MonolingualConfig | None = None,
    ) -> None:
        self.split, self.token_ids, self.mixture, self.size, self.seed = split, split.token_ids, mixture, size, seed
        self.backtranslation, self.monolingual = backtranslation, monolingual
        self.directions = [*directions, *(monolingual.corpora if monolingual else ())]
        self.pair_counts = np.array([direction.pair.record_count for direction in self.directions])
        language_indices = {language: index for index, language in enumerate(languages)}
        # Sorted by bucket group and then by padded length. Evenly spaced samples from a group then cover all lengths
        # in proportion, which keeps the token count of a micro-batch stable.
        buckets = sorted(
            (
                direction.pair.is_monolingual,
                language_indices[direction.target],
                bucket.padded_length,
                direction_index,
                language_indices[direction.source],
                direction.source_side,
                bucket.record_count,
                bucket.offset,
                bucket.first_image_index,
                bucket.token_counts[direction.target_side],
                bucket.token_counts[direction.source_side],
            )
            for direction_index, direction in enumerate(self.directions)
            for bucket in direction.pair.buckets
        )
        columns = np.array(buckets, np.int64).T.copy()  # each has shape [buckets]
        is_monolingual, self.target_languages, self.padded_lengths, self.direction_indices, self.source_languages = (
            columns[:5]
        )
        self.source_sides, self.record_counts, self.token_offsets, self.first_image_indices = columns[5:9]
        self.side_counts = 2 - is_monolingual
        self.mean_target_lengths = (columns[9] + self.record_counts) / self.record_counts  # with EOS
        self.mean_source_lengths = columns[10] / self.record_counts + 2  # with tag and EOS
        group_ids = self.target_languages + is_monolingual * len(languages)
        self.first_buckets = np.flatnonzero(np.diff(group_ids, prepend=-1))  # [bucket groups]
        self.last_buckets = np.append(self.first_buckets[1:], len(buckets)) - 1
        self.shuffle_keys = np.random.default_rng(seed).integers(0, 2**64, len(buckets), np.uint64)

    @property
    def initial_state(self) -> SamplerState:
        return SamplerState(0, np.zeros(len(self.record_counts), np.int64))

    @property
    def updates_per_epoch(self) -> int:
        """The number of updates that sample as many examples as the directions have. A pair counts per direction."""
        mean_length = self._compute_bucket_probabilities(self.mixture.temperature_updates) @ self.mean_target_lengths
        return max(1, round(self.pair_counts.sum() * mean_length / self.size.token_count))

    def compute_direction_probabilities(self, update: int) -> np.ndarray:
        """Return the sampling probabilities [directions] at `update`."""
        if self.monolingual is None:
            return self.mixture.compute_probabilities(update)
        pair_fraction = self.monolingual.objective_fractions[Objective.pairs]
        monolingual = (1 - pair_fraction) * self.monolingual.mixture.compute_probabilities(update)
        return (
            np.append(pair_fraction * self.mixture.compute_probabilities(update), monolingual)
            if pair_fraction
            else monolingual
        )

    def compute_source_ratio(self) -> float:
        """Return the expected number of source tokens, with tag and EOS, for each target token."""
        probabilities = self._compute_bucket_probabilities(self.mixture.temperature_updates)
        return float(probabilities @ self.mean_source_lengths / (probabilities @ self.mean_target_lengths))

    def count_sampled_pairs(self, state: SamplerState) -> np.ndarray:
        """Return the number of examples [directions] that have been sampled up to `state`."""
        counts = np.zeros(len(self.directions), np.int64)
        np.add.at(counts, self.direction_indices, state.cursors)
        return counts

    def sample_update(
        self, state: SamplerState, rank: int = 0, world_size: int = 1
    ) -> tuple[list[MicroBatch], SamplerState]:
        """Return the micro-batches of `rank` in the update that follows `state`, and the state after that update."""
        rng = np.random.default_rng([self.seed, state.update])
        probabilities = self._compute_bucket_probabilities(state.update)
        cdf = np.append(0, np.cumsum(probabilities))
        low, high = cdf[self.first_buckets], cdf[self.last_buckets + 1]
        token_weights = np.add.reduceat(probabilities * self.mean_target_lengths, self.first_buckets)
        groups, synthetic_languages, objectives = self._sample_segments(token_weights, state.update, rng)

        # Round each segment's expected size stochastically, and space its examples evenly over its group's CDF.
        expected_sizes = self.size.token_count / len(groups) * ((high - low) / token_weights)[groups]
        sizes = np.maximum(1, (expected_sizes + rng.random(len(groups))).astype(np.int64))
        segments = np.repeat(np.arange(len(groups)), sizes)  # [examples], as are the following arrays
        quantiles = (compute_range_offsets(sizes) + rng.random(len(sizes))[segments]) / sizes[segments]
        groups = groups[segments]
        buckets = np.searchsorted(cdf, low[groups] + (high - low)[groups] * quantiles, side="right") - 1
        buckets = np.clip(buckets, self.first_buckets[groups], self.last_buckets[groups])  # in case of rounding errors

        sampled_counts = np.bincount(buckets, minlength=len(probabilities))
        cursor_offsets = np.empty_like(buckets)  # earlier examples from the same bucket in this update
        cursor_offsets[np.argsort(buckets, kind="stable")] = compute_range_offsets(sampled_counts)
        batch_indices = segments // self.size.segments_per_micro_batch
        is_local = batch_indices % world_size == rank
        buckets, batch_indices, segments = buckets[is_local], batch_indices[is_local], segments[is_local]
        record_counts = self.record_counts[buckets]
        epochs, positions = np.divmod(state.cursors[buckets] + cursor_offsets[is_local], record_counts)
        record_indices = permute_positions(
            positions, record_counts, hash_uint64(self.shuffle_keys[buckets] + epochs.astype(np.uint64))
        )

        local_indices = range(rank, self.size.micro_batch_count, world_size)
        boundaries = np.searchsorted(batch_indices, local_indices[1:])
        columns = buckets, record_indices, synthetic_languages[segments], objectives[segments]
        rows = zip(local_indices, *(np.split(column, boundaries) for column in columns), strict=True)
        micro_batches = [MicroBatch((state.update, index), *arrays) for index, *arrays in rows]
        return micro_batches, SamplerState(state.update + 1, state.cursors + sampled_counts)

    def read_examples(self, batch: MicroBatch) -> Examples:
        """Return the examples of `batch` as stored: neither its objectives nor back-translation are applied."""
        lengths, side_counts = self.padded_lengths[batch.buckets], self.side_counts[batch.buckets]
        starts = self.token_offsets[batch.buckets] + side_counts * lengths * batch.record_indices
        source_sides = self.source_sides[batch.buckets]
        sources = self._read_sentences(starts + source_sides * lengths, lengths)
        targets = self._read_sentences(starts + (side_counts - 1 - source_sides) * lengths, lengths)
        return Examples(sources, targets, self.target_languages[batch.buckets])

    def get_image_indices(self, batch: MicroBatch) -> np.ndarray:
        """Return each example's index [examples] into `split.image_names`, or -1 if it has no image."""
        first_indices, indices = self.first_image_indices[batch.buckets], np.full(len(batch.buckets), -1)
        indices[first_indices >= 0] = self.split.image_indices[
            (first_indices + batch.record_indices)[first_indices >= 0]
        ]
        return indices

    def _read_sentences(self, starts: np.ndarray, padded_lengths: np.ndarray) -> RaggedTokens:
        ids = self.token_ids.take(concatenate_ranges(starts, padded_lengths))
        token_mask = ids != PAD
        lengths = np.add.reduceat(token_mask, np.cumsum(padded_lengths) - padded_lengths, dtype=np.int64)
        return RaggedTokens(ids[token_mask].astype(np.int64), lengths)

    def _compute_bucket_probabilities(self, update: int) -> np.ndarray:
        pair_probabilities = self.compute_direction_probabilities(update) / self.pair_counts
        return pair_probabilities[self.direction_indices] * self.record_counts

    def _sample_segments(self, weights: np.ndarray, update: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Return each segment's bucket group, synthetic source language or -1, and objective.

        `weights` [bucket groups] are proportional to the expected token counts.
        """
        count = self.size.micro_batch_count * self.size.segments_per_micro_batch
        if self.monolingual is None:
            return *self._sample_pair_segments(weights, count, update, rng), np.full(count, Objective.pairs)
        objectives = _sample_systematically(self.monolingual.objective_fractions, count, rng)
        groups, synthetic_languages = np.empty(count, np.int64), np.full(count, -1)
        is_parallel = self.side_counts[self.first_buckets] == 2
        has_images = self.first_image_indices[self.first_buckets] >= 0
        for objective in np.unique(objectives):
            segments = np.flatnonzero(objectives == objective)
            if objective == Objective.pairs:
                groups[segments], synthetic_languages[segments] = self._sample_pair_segments(
                    weights * is_parallel, len(segments), update, rng
                )
            else:
                is_eligible = ~is_parallel & has_images if objective == Objective.captions else ~is_parallel
                groups[segments] = _sample_systematically(weights * is_eligible, len(segments), rng)
            if objective == Objective.backtranslation:
                targets = self.target_languages[self.first_buckets[groups[segments]]].tolist()
                synthetic_languages[segments] = [
                    rng.choice(self.monolingual.backtranslation_languages[target]) for target in targets
                ]
        return groups, synthetic_languages, objectives

    def _sample_pair_segments(
        self, weights: np.ndarray, count: int, update: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the bucket groups of `count` segments of sentence pairs, and their synthetic languages or -1."""
        config = self.backtranslation
        if config is None or update < config.start_update:
            return _sample_systematically(weights, count, rng), np.full(count, -1)
        targets = self.target_languages[self.first_buckets]
        synthetic_count = min(count, int(count * config.token_fraction + rng.random()))
        stored_groups = _sample_systematically(weights, count - synthetic_count, rng)
        synthetic_groups = _sample_systematically(weights * np.isin(targets, config.languages), synthetic_count, rng)
        shifts = rng.integers(1, len(config.languages), synthetic_count)  # nonzero, so a source is never its target
        indices = (np.searchsorted(config.languages, targets[synthetic_groups]) + shifts) % len(config.languages)
        synthetic_languages = np.append(np.full(len(stored_groups), -1), config.languages[indices])
        return np.append(stored_groups, synthetic_groups), synthetic_languages


def _sample_systematically(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` indices into `weights`, equal ones adjacent. Each occurs its expected number of times, rounded."""
    order = rng.permutation(np.flatnonzero(weights))
    cdf = np.cumsum(weights[order])
    return order[np.searchsorted(cdf[:-1], (np.arange(count) + rng.random()) / max(count, 1) * cdf[-1])]
