from itertools import islice

import numpy as np
import torch

from mmnmt.data.dataset import BinarizedDataset
from mmnmt.data.mixture import Mixture
from mmnmt.data.sampler import BacktranslationConfig, BatchSampler
from mmnmt.data.sizing import UpdateSize
from mmnmt.generation.search import Searcher
from mmnmt.nn.config import ModelConfig
from mmnmt.nn.transformer import Transformer
from mmnmt.tasks.training_iterator import TrainingIterator
from mmnmt.training import batch_builder
from mmnmt.training.batch_builder import BatchBuilder


def test_window_of_updates_gives_the_same_batches_in_fewer_searches(toy_data, monkeypatch):
    monkeypatch.setattr(batch_builder, "BACKTRANSLATION_WINDOW_UPDATES", 4)
    dataset = BinarizedDataset(toy_data)
    split, vocabulary = dataset.get_split("train"), dataset.vocabulary
    torch.manual_seed(0)
    model = Transformer(
        ModelConfig(len(vocabulary), len(vocabulary.languages), 16, 1, 1, 16, 2, 16), vocabulary
    ).double()
    mixture = Mixture(np.array([direction.pair.record_count for direction in split.directions]))
    phase = BacktranslationConfig(1, 0.5, np.arange(len(vocabulary.languages)))
    sampler = BatchSampler(split, split.directions, vocabulary.languages, mixture, UpdateSize(128, 2, 2), 1, phase)
    searches, original = [], Searcher.generate
    monkeypatch.setattr(Searcher, "generate", lambda *args, **kwargs: searches.append(1) or original(*args, **kwargs))

    def build_sources(has_window):
        builder = BatchBuilder(sampler, Searcher(model), prefetch_count=3)
        builder._has_window = has_window  # as on a GPU
        updates = islice(TrainingIterator(sampler, 0, 1, builder.count_upcoming_updates()).next_epoch_itr(), 9)
        searches.clear()
        batches = [batch for update in updates for batch in builder.build_batches(update)]
        return [batch.packed.source.tokens.ids.tolist() for batch in batches], len(searches)

    (expected, single_count), (actual, window_count) = build_sources(False), build_sources(True)
    assert actual == expected
    assert (single_count, window_count) == (8, 2)
