from dataclasses import replace

import numpy as np
import pytest
import torch

from mmnmt.data.examples import Examples, RaggedTokens
from mmnmt.generation.scoring import compute_log_probs
from tests.support.models import LANGUAGES, build_random_transformer

ABLATIONS = [{}, {"language_norm": False}, {"language_projection": False}, {"restricted_output": False}]


@pytest.mark.parametrize("settings", [*ABLATIONS, {"attention_width": 64, "decoder_layers": 3}])
def test_multilingual_batch_equals_per_sentence_results(examples, settings):
    model = build_random_transformer(**settings).double().requires_grad_()
    single_examples = [examples[np.array([row])] for row in range(len(examples))]
    for batched, single in zip(compute_log_probs(model, examples), single_examples, strict=True):
        np.testing.assert_allclose(batched, compute_log_probs(model, single)[0], atol=1e-5)
    losses = (
        model(model.pack_examples(examples), 0.1)[0],
        sum(model(model.pack_examples(example), 0.1)[0] for example in single_examples),
    )
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))


def test_language_options_remove_only_their_own_parameters():
    def get_language_parameter_names(**settings):
        return {name for name, _ in build_random_transformer(**settings).named_parameters() if "differences" in name}

    assert get_language_parameter_names(language_norm=False) == {"projection.differences"}
    assert get_language_parameter_names() - get_language_parameter_names(language_projection=False) == {
        "projection.differences"
    }
    assert len(get_language_parameter_names(language_projection=False)) == 2 * 2 + 1 + 3 + 1  # every norm


def test_backward_reaches_every_parameter_but_only_languages_in_batch(examples):
    model = build_random_transformer().requires_grad_()
    model(model.pack_examples(examples), 0.1)[0].backward()
    for name, parameter in model.named_parameters():
        assert parameter.grad.any(), name
        if name.endswith("differences"):
            assert parameter.grad.flatten(1).any(1).tolist() == [code != "fr" for code in LANGUAGES], name


def test_decoder_is_causal():
    model, source = build_random_transformer(), RaggedTokens.from_sequences([[300, 301]] * 2)
    ids = model.output_layer.get_token_ids(0).long()[1:].tolist()
    targets = RaggedTokens.from_sequences([ids[:6], ids[:3] + ids[10:13]])
    first, second = compute_log_probs(model, Examples(source, targets, np.zeros(2, int)))
    np.testing.assert_allclose(first[:3], second[:3], atol=1e-5)
    assert abs(first[-1] - second[-1]) > 1e-3


def test_activation_checkpointing_preserves_gradients_with_dropout(examples):
    def compute_gradients(checkpointed):
        model = build_random_transformer(dropout=0.2, attention_dropout=0.1).train().requires_grad_()
        model.checkpoint_activations = checkpointed
        return torch.autograd.grad(model(model.pack_examples(examples), 0.1)[0], list(model.parameters()))

    torch.testing.assert_close(compute_gradients(True), compute_gradients(False))


def test_forward_accepts_sentence_longer_than_position_table():
    long_sentence = RaggedTokens.from_sequences([[300] * 1500])
    assert (
        np.isfinite(
            compute_log_probs(build_random_transformer(), Examples(long_sentence, long_sentence, np.zeros(1, int)))[0]
        ).sum()
        == 1501
    )


def test_span_keeps_its_positions_and_preceding_token():
    model = build_random_transformer()
    ids = model.output_layer.get_token_ids(0).long()[5:12].tolist()
    full_examples = Examples(
        RaggedTokens.from_sequences([ids, ids]), RaggedTokens.from_sequences([ids, ids]), np.zeros(2, int)
    )
    span_examples = replace(full_examples, spans=np.array([[0, 3], [5, 3]]))
    batch = model.pack_examples(span_examples)
    token_indices = batch.target.layout.token_indices
    assert batch.target.ids.flatten()[token_indices].tolist() == [2, *ids[:2], *ids[4:]]
    assert batch.target.positions.flatten()[token_indices].tolist() == [0, 1, 2, 5, 6, 7]
    assert batch.labels[batch.labels >= 0].tolist() == [*ids[:3], *ids[5:], 2]
    assert span_examples.target_token_count == 6
    np.testing.assert_allclose(
        compute_log_probs(model, span_examples)[0], compute_log_probs(model, full_examples)[0][:3], atol=1e-5
    )
