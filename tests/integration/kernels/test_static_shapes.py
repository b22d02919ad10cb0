"""That the GPU path has few shapes and no host synchronization, checked without a GPU.

Tensors on the meta device have no data, so any operation that reads a value on the host raises.
"""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from mmnmt.data.dataset import BinarizedDataset
from mmnmt.data.mixture import Mixture
from mmnmt.data.sampler import BatchSampler
from mmnmt.data.sizing import UpdateSize
from mmnmt.generation.search import GenerationConfig, Searcher
from mmnmt.nn import hardware
from mmnmt.nn.config import ModelConfig
from mmnmt.nn.transformer import Transformer
from mmnmt.training.memory import estimate_budget
from mmnmt.training.step import TrainingBatch, TrainStep
from tests.support.models import build_random_transformer


def get_signature(batch):
    return tuple(leaf.shape for leaf in tree_leaves(batch) if torch.is_tensor(leaf))


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Select the kernels, and record each launch's kernel and grid instead of running it."""
    recorded = []
    monkeypatch.setattr(hardware, "supports_kernels", lambda device: True)
    monkeypatch.setattr(
        KernelInterface, "__getitem__", lambda kernel, grid: lambda *_, **__: recorded.append((kernel, grid))
    )
    return recorded


def test_training_step_has_no_host_synchronization_and_depends_only_on_shapes(examples, launches):
    model = build_random_transformer(heads=2, dropout=0.1).to("meta").train().requires_grad_()
    step, results = TrainStep(model, torch.float32, 0.1), []
    for rows in (np.arange(12), np.arange(5)):  # four segments, and one
        batch = model.pack_examples(examples[rows])
        step.begin_update()
        step.accumulate_gradients(TrainingBatch(batch, 1, 1))
        assert step.reduce_gradients(0).is_meta
        results.append((get_signature(batch), launches.copy()))
        launches.clear()
    assert results[0] == results[1]
    assert len(results[0][1]) > 20


@pytest.mark.parametrize("config", [GenerationConfig(), GenerationConfig(4, 1), GenerationConfig(1, 0, 0.7)])
def test_search_step_has_no_host_synchronization(examples, launches, config):
    searcher = Searcher(build_random_transformer(heads=2, restricted_output=False).to("meta"))
    state = searcher._start_search(examples.sources, examples.languages, np.full(12, 9), config, None)
    launches.clear()
    searcher._run_step(state)
    assert len(launches) == 8  # 4 norms, 2 attentions, the logits and the selection


def test_number_of_batch_shapes_is_bounded(toy_data):
    dataset = BinarizedDataset(toy_data)
    split, vocabulary = dataset.get_split("train"), dataset.vocabulary
    model = Transformer(ModelConfig(len(vocabulary), len(vocabulary.languages), 32, 1, 1, 32, 2, 32), vocabulary)
    mixture = Mixture(np.array([direction.pair.record_count for direction in split.directions]))
    sampler = BatchSampler(split, split.directions, vocabulary.languages, mixture, UpdateSize(4096, 1, 2), 1)
    state, signatures, token_counts = sampler.initial_state, set(), set()
    for _ in range(1000):
        (micro_batch,), state = sampler.sample_update(state)
        examples = sampler.read_examples(micro_batch)
        signatures.add(get_signature(model.pack_examples(examples)))
        token_counts.add((len(examples.sources.ids), examples.target_token_count))
    assert len(token_counts) > 900
    assert len(signatures) <= 40


@pytest.mark.parametrize("settings", [{}, {"encoder_layers": 12, "decoder_layers": 2, "attention_width": 1024}])
def test_memory_estimate_bounds_the_saved_activations(examples, settings):
    base = {"width": 512, "attention_width": 512, "feed_forward_width": 2048, "heads": 8, "decoder_layers": 3}
    model = build_random_transformer(**base | settings).to("meta").train().requires_grad_()
    examples, weights = examples[np.arange(12).repeat(200)], {id(each.untyped_storage()) for each in model.parameters()}
    storages = {}

    def record_storage(tensor):
        storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        model(model.pack_examples(examples))
    saved_bytes = sum(storage.nbytes() for key, storage in storages.items() if key not in weights)
    budget = estimate_budget(model, torch.float32, 8, 80 * 2**30)
    source_bytes = (len(examples.sources.ids) + 2 * len(examples)) * budget.source_token_bytes
    # The rest of the estimate is for the gradients that exist during the backward pass.
    assert 0.65 < saved_bytes / (source_bytes + examples.target_token_count * budget.target_token_bytes) < 0.9
