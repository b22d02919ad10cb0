"""Turns the sampler's indices into training batches: reading, noising, back-translation, augmentation, packing."""

import logging
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch

from mmnmt.data.augmentation import Augmenter
from mmnmt.data.examples import Examples
from mmnmt.data.objectives import Objective, apply_objectives
from mmnmt.data.sampler import BatchSampler, MicroBatch
from mmnmt.generation.search import Searcher
from mmnmt.training.backtranslation import backtranslate_examples
from mmnmt.training.memory import MemoryBudget
from mmnmt.training.step import TrainingBatch
from mmnmt.training.visual_losses import VisualLosses
from mmnmt.visual.store import Features

logger = logging.getLogger(__name__)

# A GPU takes as long for a decoding step of ten sentences as of a thousand. It therefore back-translates the
# micro-batches of up to this many updates together, until they have this many target tokens to back-translate.
BACKTRANSLATION_WINDOW_UPDATES = 16
BACKTRANSLATION_WINDOW_TOKENS = 2**18


class SampledUpdate(NamedTuple):
    """This rank's micro-batches of one update, and those of the following updates that may be prepared in advance."""

    micro_batches: Sequence[MicroBatch]
    upcoming: Sequence[MicroBatch]


class ImageData(NamedTuple):
    """What training with images needs."""

    features: Features
    feature_rows: np.ndarray  # the row in `features` of each of the split's images; the last entry is for no image
    losses: VisualLosses


class _LoadedBatch(NamedTuple):
    stored: Examples
    examples: Examples  # with the sources that their objectives require
    rng: np.random.Generator  # the micro-batch's own, so that neither the rank nor a resume changes its draws
    parts: list[TrainingBatch] | None  # None until the sources have been back-translated


class BatchBuilder:
    """Builds the batches of `sampler` for the model of `searcher`.

    `thread_count` threads prepare up to `prefetch_count` micro-batches in advance. A micro-batch that exceeds `budget`
    is split into several batches. `augmenter` is applied to real and back-translated sentence pairs.
    """

    def __init__(
        self,
        sampler: BatchSampler,
        searcher: Searcher,
        images: ImageData | None = None,
        budget: MemoryBudget | None = None,
        thread_count: int = 1,
        prefetch_count: int = 0,
        augmenter: Augmenter | None = None,
    ) -> None:
        self.sampler, self.searcher, self.model, self.images, self.budget = (
            sampler,
            searcher,
            searcher.model,
            images,
            budget,
        )
        self.augmenter = augmenter
        # The (source, target) language indices of the directions in which a source may be translated for another pair.
        self.source_directions: Collection[tuple[int, int]] = ()
        self._prefetch_count = prefetch_count if thread_count else 0
        self._has_window = self.model.device.type == "cuda" and images is None
        self._executor = ThreadPoolExecutor(max(thread_count, 1), "batch_builder", self._select_device)
        self._futures: dict[tuple[int, int], Future[_LoadedBatch]] = {}

    def count_upcoming_updates(self) -> int:
        """Return the number of updates that `SampledUpdate.upcoming` should cover."""
        monolingual = self.sampler.monolingual
        if not (
            self._has_window
            and (self.sampler.backtranslation or (monolingual and monolingual.backtranslation_languages))
        ):
            return 1
        return max(1, min(BACKTRANSLATION_WINDOW_UPDATES - 1, 16 * BACKTRANSLATION_WINDOW_TOKENS // self._local_tokens))

    def build_batches(self, update: SampledUpdate) -> Iterator[TrainingBatch]:
        """Yield the batches of `update.micro_batches`, in order."""
        if (phase := self.sampler.backtranslation) and update.micro_batches[0].key[0] == phase.start_update:
            logger.info(
                "back-translation starts after %d updates, for %.0f%% of the tokens",
                phase.start_update,
                100 * phase.token_fraction,
            )
        queue = [*update.micro_batches, *update.upcoming]
        for index, micro_batch in enumerate(update.micro_batches):
            if self._submit_load(micro_batch).result().parts is None:
                self._backtranslate_window(queue[index:] if self._has_window else [micro_batch])
            loaded = self._futures.pop(micro_batch.key).result()
            assert loaded.parts is not None
            yield from self._add_terms(loaded.parts, micro_batch, loaded)
            for upcoming in queue[index + 1 : index + 1 + self._prefetch_count]:
                self._submit_load(upcoming)

    @property
    def _local_tokens(self) -> int:
        world_size = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        return max(1, self.sampler.size.token_count // world_size)

    def _select_device(self) -> None:
        if self.model.device.type == "cuda":  # a new thread starts on device 0
            torch.cuda.set_device(self.model.device)

    def _submit_load(self, micro_batch: MicroBatch) -> Future[_LoadedBatch]:
        if micro_batch.key not in self._futures:
            self._futures[micro_batch.key] = self._executor.submit(self._load_batch, micro_batch)
        return self._futures[micro_batch.key]

    def _load_batch(self, micro_batch: MicroBatch) -> _LoadedBatch:
        stored = self.sampler.read_examples(micro_batch)
        if self.images:
            feature_rows = self.images.feature_rows[self.sampler.get_image_indices(micro_batch)]
            stored = replace(stored, images=self.images.features.read_batch(feature_rows))
        rng = np.random.default_rng([self.sampler.seed, micro_batch.key[0], 1 + micro_batch.key[1]])
        loaded = _LoadedBatch(stored, apply_objectives(stored, micro_batch.objectives, rng), rng, None)
        return self._pack_batch(micro_batch, loaded) if micro_batch.synthetic_languages.max() < 0 else loaded

    def _pack_batch(self, micro_batch: MicroBatch, loaded: _LoadedBatch) -> _LoadedBatch:
        examples = self.images.losses.drop_images(loaded.examples, loaded.rng) if self.images else loaded.examples
        if self.augmenter:
            synthetic, stored = micro_batch.synthetic_languages, self.sampler.source_languages[micro_batch.buckets]
            is_pair = np.isin(micro_batch.objectives, [Objective.pairs, Objective.backtranslation])
            source_languages = np.where(synthetic >= 0, synthetic, stored)
            examples = self.augmenter.augment_examples(examples, source_languages, is_pair, loaded.rng)
        parts = [examples]
        if self.budget and (count := self.budget.count_parts(examples)) > 1:
            parts = [examples[np.arange(start, len(examples), count)] for start in range(count)]
        return loaded._replace(
            parts=[TrainingBatch(self.model.pack_examples(part), part.target_token_count, len(part)) for part in parts]
        )

    def _backtranslate_window(self, queue: Sequence[MicroBatch]) -> None:
        """Back-translate the first micro-batch of `queue`, and as many of the others as the window holds."""
        window: list[tuple[MicroBatch, _LoadedBatch]] = []
        token_count = 0
        for micro_batch in queue:
            if token_count >= BACKTRANSLATION_WINDOW_TOKENS:
                break
            if (
                micro_batch.synthetic_languages.max() >= 0
                and (loaded := self._submit_load(micro_batch).result()).parts is None
            ):
                window.append((micro_batch, loaded))
                token_count += (loaded.examples.targets.lengths[micro_batch.synthetic_languages >= 0] + 1).sum()
        # Some sources are generated without the image. Otherwise the model could learn to ignore the text.
        parts = [
            self.images.losses.drop_images(loaded.examples, loaded.rng) if self.images else loaded.examples
            for _, loaded in window
        ]
        languages = np.concatenate([micro_batch.synthetic_languages for micro_batch, _ in window])
        from_source = np.concatenate([self._select_source_side(micro_batch) for micro_batch, _ in window])
        sources = backtranslate_examples(
            self.searcher, reduce(_concatenate_text, parts), languages, from_source
        ).sources
        bounds = np.cumsum([len(part) for part in parts])
        results = [sources[rows] for rows in np.split(np.arange(bounds[-1]), bounds[:-1])]
        for (micro_batch, loaded), sources in zip(window, results, strict=True):
            translated = loaded._replace(examples=replace(loaded.examples, sources=sources))
            self._futures[micro_batch.key] = self._executor.submit(self._pack_batch, micro_batch, translated)

    def _select_source_side(self, micro_batch: MicroBatch) -> np.ndarray:
        """Return for each pair whether its source, rather than its target, is translated into the new source."""
        from_source = np.zeros(len(micro_batch.buckets), bool)
        rows = np.flatnonzero(micro_batch.synthetic_languages >= 0)
        directions = zip(
            self.sampler.source_languages[micro_batch.buckets[rows]].tolist(),
            micro_batch.synthetic_languages[rows].tolist(),
            strict=True,
        )
        from_source[rows] = [direction in self.source_directions for direction in directions]
        return from_source

    def _add_terms(
        self, parts: list[TrainingBatch], micro_batch: MicroBatch, loaded: _LoadedBatch
    ) -> list[TrainingBatch]:
        if not self.images:
            return parts
        languages = np.where(
            micro_batch.synthetic_languages >= 0, micro_batch.synthetic_languages, loaded.stored.languages
        )
        examples = replace(loaded.stored, languages=languages)
        image_indices = self.sampler.get_image_indices(micro_batch)
        terms = self.images.losses.build_terms(self.searcher, examples, image_indices, micro_batch.key[0], loaded.rng)
        return [parts[0]._replace(terms=terms), *parts[1:]]


def _concatenate_text(first: Examples, second: Examples) -> Examples:
    return Examples(
        first.sources + second.sources, first.targets + second.targets, np.append(first.languages, second.languages)
    )
