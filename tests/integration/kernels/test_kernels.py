"""The kernels against the plain torch implementation on the CPU."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from mmnmt import Translator
from mmnmt.data.examples import RegionFeatures
from mmnmt.generation import search
from mmnmt.generation.search import GenerationConfig, Searcher
from mmnmt.nn import output
from mmnmt.training.optimizer import MuonAdamW
from mmnmt.training.step import TrainingBatch, TrainStep
from tests.support import models

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

# The largest relative error of the loss or of any one gradient. A ReLU that rounding flips determines it.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.15}


def compute_gradients(step, batches):
    """Return the statistics and the gradients of one update."""
    step.begin_update()
    for examples in batches:
        step.accumulate_gradients(
            TrainingBatch(step.model.pack_examples(examples), examples.target_token_count, len(examples))
        )
    return [
        tensor.cpu().clone()
        for tensor in (step.reduce_gradients(0)[:2], *(parameter.grad for parameter in step.parameters))
    ]


def compute_max_error(actual, expected):
    return np.max([((left - right).norm() / right.norm()).item() for left, right in zip(actual, expected, strict=True)])


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({"width": 40}, torch.float32),
        ({"language_norm": False, "restricted_output": False, "object_width": 6}, torch.float16),
        pytest.param({}, torch.bfloat16, marks=needs_gpu),  # the interpreter has no bf16
        pytest.param({"heads": 4}, torch.float32, marks=needs_gpu),  # heads of 8 use attention in plain torch
    ],
)
def test_loss_and_gradients_equal_plain_torch(examples, use_kernels, monkeypatch, settings, dtype):
    monkeypatch.setattr(output, "GPU_CHUNK_LOGITS", 2**17)
    reference = models.build_random_transformer(**{"heads": 2, "encoder_layers": 1} | settings).train().requires_grad_()
    if reference.config.image_feature_dim:
        examples = replace(examples, images=RegionFeatures.from_arrays(models.generate_images(len(examples)), 6))
    with use_kernels(reference) as model:
        actual = compute_gradients(TrainStep(model, dtype, 0.1), [examples])
    assert (
        compute_max_error(actual, compute_gradients(TrainStep(reference, torch.float32, 0.1), [examples]))
        < TOLERANCES[dtype]
    )


def test_norm_dropout_has_its_rate_and_one_mask_in_both_passes(use_kernels):
    with use_kernels(models.build_random_transformer(dropout=0.25).train().requires_grad_()) as model:
        branch = torch.ones(8, 32, 32, device=model.device, requires_grad=True)
        languages = torch.zeros(8, dtype=torch.long, device=model.device)
        (summed, normalized), (second, _) = (
            model.encoder_norm(0 * branch.detach(), branch, languages) for _ in range(2)
        )
        (summed + 0 * normalized).sum().backward()
    assert summed.unique().tolist() == pytest.approx([0, 4 / 3])
    assert summed.eq(0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert (summed.eq(0) & second.eq(0)).float().mean().item() == pytest.approx(0.25**2, abs=0.02)
    torch.testing.assert_close(branch.grad, summed)


@pytest.mark.parametrize(("beam_size", "restricted"), [(1, False), (3, True)])
def test_search_equals_plain_torch(examples, use_kernels, monkeypatch, beam_size, restricted):
    monkeypatch.setattr(search, "MIN_GPU_ROWS", 1)
    if not torch.cuda.is_available():  # the interpreter is slow
        examples = examples[np.array([0, 1, 5, 6, 10])]
    reference = models.build_terminating_transformer(examples.sources, heads=2, restricted_output=restricted)
    max_lengths = np.arange(len(examples)) * 5 % (40 if torch.cuda.is_available() else 7) + 1
    arguments = examples.sources, examples.languages, max_lengths, GenerationConfig(beam_size, 1)
    expected = Searcher(reference).generate(*arguments).tolist()
    assert len(set(map(len, expected))) > 2
    with use_kernels(reference) as model:
        searcher = Searcher(model)
        for _ in range(2 if torch.cuda.is_available() else 1):  # the second call reuses the cache
            assert searcher.generate(*arguments).tolist() == expected


@needs_gpu
@pytest.mark.parametrize("checkpoint_activations", [False, True])
def test_several_updates_equal_plain_torch(examples, use_kernels, checkpoint_activations):
    reference = models.build_random_transformer(heads=2).train().requires_grad_()
    reference.checkpoint_activations = checkpoint_activations
    rng = np.random.default_rng(0)
    updates = [[examples[np.sort(rng.choice(12, size))] for size in (12, 40, 12, 300)] for _ in range(4)]
    results = []
    with use_kernels(reference) as kernel_model:
        for model in (kernel_model, copy.deepcopy(reference)):
            step = TrainStep(model, torch.float32, 0.1)
            groups = [
                {"params": [parameter for parameter in step.parameters if (parameter.dim() == 2) == muon], "muon": muon}
                for muon in (True, False)
            ]
            optimizer = MuonAdamW(groups, 0.0, eps=1e-3, weight_decay=0.1)
            for index, batches in enumerate(updates):
                compute_gradients(step, batches)
                for group in optimizer.param_groups:
                    group["lr"] = 1e-3 * (1 + index)
                optimizer.step()
                step.refresh_weights()
            pairs = zip(model.parameters(), reference.parameters(), strict=True)
            results.append([trained.detach().cpu() - initial.detach() for trained, initial in pairs])
    assert compute_max_error(*results) < 0.05


@needs_gpu
def test_dropout_masks_follow_the_seed(examples, use_kernels):
    with use_kernels(models.build_random_transformer(heads=2, dropout=0.3).train().requires_grad_()) as model:
        step, losses = TrainStep(model, torch.bfloat16, 0.1), []
        for seed in (0, 1, 2, 1):
            torch.manual_seed(seed)
            losses.append(compute_gradients(step, [examples])[0][0].item())
    assert len(set(losses[:3])) == 3
    assert losses[3] == losses[1]


@needs_gpu
@pytest.mark.parametrize("heads", [2, 4])
def test_translator_on_gpu_equals_cpu(examples, tmp_path, heads):
    model = models.build_terminating_transformer(examples.sources, heads=heads, object_width=6)
    path, lines = models.save_checkpoint(tmp_path / "checkpoint_last.pt", model), models.generate_sentences("en", 12)
    on_cpu, on_gpu = (Translator(path, device, "float32") for device in ("cpu", "cuda:0"))
    for options in ({"to": "de"}, {"to": "ru", "beam": 1}, {"to": "de", "images": models.generate_images(12)}):
        assert on_gpu.translate(lines, **options) == on_cpu.translate(lines, **options)
    default = Translator(path, "auto")
    assert default.device == "cuda"
    assert np.mean(np.array(default.translate(lines, "de")) == on_cpu.translate(lines, "de")) > 0.5  # in float16
