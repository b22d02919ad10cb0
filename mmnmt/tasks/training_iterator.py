"""The sampler as fairseq's training dataset and epoch iterator."""

import logging
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from fairseq.data import FairseqDataset
from fairseq.data.iterators import CountingIterator

from mmnmt.checkpoint.records import IteratorState
from mmnmt.data.sampler import BatchSampler, MicroBatch, SamplerState
from mmnmt.training.batch_builder import SampledUpdate

logger = logging.getLogger(__name__)


class TrainingIterator(FairseqDataset):
    """Yields one `SampledUpdate` for each update, with `upcoming_count` further updates sampled in advance.

    `sampler_state` counts the updates that were yielded, not those sampled in advance, and is the same on every rank.
    """

    def __init__(self, sampler: BatchSampler, rank: int, world_size: int, upcoming_count: int) -> None:
        self.sampler, self.rank, self.world_size, self.upcoming_count = sampler, rank, world_size, upcoming_count
        self.updates_per_epoch = sampler.updates_per_epoch
        self.sampler_state = sampler.initial_state
        self.epoch, self.updates_in_epoch = 1, 0
        self._executor = ThreadPoolExecutor(1, "sampler")
        self._sampled: deque[tuple[list[MicroBatch], SamplerState]] = deque()
        self._sampling: Future[tuple[list[MicroBatch], SamplerState]] | None = None

    def __len__(self) -> int:
        return self.updates_per_epoch

    @property
    def first_batch(self) -> str:
        return "DUMMY"  # fairseq's value for no dummy batch: every rank gets real micro-batches in every update

    @property
    def next_epoch_idx(self) -> int:
        return self.epoch + self.end_of_epoch()

    def end_of_epoch(self) -> bool:
        return self.updates_in_epoch >= self.updates_per_epoch

    def next_epoch_itr(self, **_: Any) -> CountingIterator:
        if self.end_of_epoch():
            self.epoch, self.updates_in_epoch = self.epoch + 1, 0
        return CountingIterator(self._iterate_updates(), self.updates_in_epoch, len(self))

    def state_dict(self) -> IteratorState:
        return {
            "version": 2,
            "epoch": self.next_epoch_idx,
            "iterations_in_epoch": 0 if self.end_of_epoch() else self.updates_in_epoch,
            "update": self.sampler_state.update,
            "cursors": torch.from_numpy(self.sampler_state.cursors),
        }

    def load_state_dict(self, state: IteratorState) -> None:
        self.epoch, self.updates_in_epoch = state["epoch"], state["iterations_in_epoch"]
        self.sampler_state = SamplerState(state["update"], state["cursors"].numpy())

    def set_update_count(self, update_count: int) -> None:
        """Set the update count, which the sampling schedules follow, and keep the position in the data."""
        self.sampler_state = SamplerState(update_count, self.sampler_state.cursors)

    def log_sampled_fractions(self) -> None:
        """Log each direction's fraction of the pairs sampled so far, and its number of epochs."""
        counts = self.sampler.count_sampled_pairs(self.sampler_state)
        rows = zip(self.sampler.directions, counts / counts.sum(), counts / self.sampler.pair_counts, strict=True)
        summary = ", ".join(f"{direction.name} {fraction:.2%} ({epochs:.2f})" for direction, fraction, epochs in rows)
        logger.info("sampled fractions (epochs) after %d updates: %s", self.sampler_state.update, summary)

    def _iterate_updates(self) -> Iterator[SampledUpdate]:
        while not self.end_of_epoch():
            while len(self._sampled) <= self.upcoming_count:
                self._sampled.append((self._sampling or self._submit_sampling(self.sampler_state)).result())
                self._sampling = self._submit_sampling(self._sampled[-1][1])
            micro_batches, self.sampler_state = self._sampled.popleft()
            self.updates_in_epoch += 1
            yield SampledUpdate(micro_batches, [batch for batches, _ in self._sampled for batch in batches])

    def _submit_sampling(self, state: SamplerState) -> Future[tuple[list[MicroBatch], SamplerState]]:
        return self._executor.submit(self.sampler.sample_update, state, self.rank, self.world_size)
