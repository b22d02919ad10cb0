from dataclasses import replace

import numpy as np
import pytest
import torch

from mmnmt.data.examples import RegionFeatures
from mmnmt.generation.scoring import compute_log_probs
from mmnmt.generation.search import Searcher
from mmnmt.nn.attention import attend_padded
from mmnmt.nn.layers import ImageContext
from tests.support.models import build_random_transformer, generate_images


@pytest.fixture
def multimodal_examples(examples):
    return replace(examples, images=RegionFeatures.from_arrays(generate_images(len(examples)), 6))


def copy_without_image_parameters(model):
    text_model = build_random_transformer(decoder_layers=2)
    text_model.load_state_dict({name: model.state_dict()[name] for name in text_model.state_dict()})
    return text_model


def test_text_only_model_has_no_image_parameters():
    text_model, multimodal_model = build_random_transformer(), build_random_transformer(object_width=6)
    assert not text_model.get_image_parameters()
    assert (
        multimodal_model.state_dict().keys() - text_model.state_dict().keys()
        == multimodal_model.get_image_parameters().keys()
        != set()
    )


def test_rows_without_image_equal_text_only_model_bitwise(examples, multimodal_examples):
    model = build_random_transformer(object_width=6, decoder_layers=2)
    expected = compute_log_probs(copy_without_image_parameters(model), examples)
    assert all(map(np.array_equal, compute_log_probs(model, examples), expected))
    is_equal = [
        np.array_equal(*pair) for pair in zip(compute_log_probs(model, multimodal_examples), expected, strict=True)
    ]
    assert is_equal == (multimodal_examples.images.lengths == 0).tolist() and any(is_equal) and not all(is_equal)


def test_batched_loss_equals_per_sentence_loss_with_variable_region_counts(multimodal_examples):
    model = build_random_transformer(object_width=6).double().requires_grad_()
    single_examples = [multimodal_examples[np.array([row])] for row in range(len(multimodal_examples))]
    losses = (
        model(model.pack_examples(multimodal_examples), 0.1)[0],
        sum(model(model.pack_examples(item), 0.1)[0] for item in single_examples),
    )
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in losses]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*gradients)
    assert all(gradient.any() for gradient in gradients[0])


def test_image_attention_matches_reference_formula():
    block = build_random_transformer(object_width=6).decoder[0].cross_attention.image
    states, text, keys_values = torch.randn(1, 3, 32), torch.randn(1, 3, 32), torch.randn(1, 5, 64)

    def compute_attention(queries, memory):
        return attend_padded(queries, memory, 4, None)

    actual = block(states, text, ImageContext(keys_values, compute_attention, torch.tensor(True)))
    for token in range(3):
        query, keys, values = (
            item.view(-1, 4, 8) for item in (block.query(states[0, token]), *keys_values[0].chunk(2, 1))
        )
        heads = [(keys[:, head] @ query[0, head] / 8**0.5).softmax(0) @ values[:, head] for head in range(4)]
        contexts = torch.stack([text[0, token], block.output(torch.cat(heads))])
        weights = torch.cosine_similarity(contexts, block.choice(states[0, token])[None]).softmax(0)
        torch.testing.assert_close(actual[0, token], weights @ contexts)


def test_incremental_decoding_with_images_matches_teacher_forced_argmax(multimodal_examples):
    model, max_lengths = (
        build_random_transformer(object_width=6, decoder_layers=2),
        np.arange(len(multimodal_examples)) % 5 + 1,
    )
    hypotheses = Searcher(model).generate(
        multimodal_examples.sources, multimodal_examples.languages, max_lengths, images=multimodal_examples.images
    )
    batch = model.pack_examples(replace(multimodal_examples, targets=hypotheses))
    states = model.decode_batch(batch).flatten(0, 1)
    for ids, start, language in zip(
        hypotheses.tolist(), batch.target.layout.starts, multimodal_examples.languages, strict=True
    ):
        shortlist = model.output_layer.get_token_ids(language).long()
        assert shortlist[(states[start:][: len(ids)] @ model.embedding.weight[shortlist].T).argmax(1)].tolist() == ids
    assert (
        hypotheses.tolist()
        != Searcher(model).generate(multimodal_examples.sources, multimodal_examples.languages, max_lengths).tolist()
    )
