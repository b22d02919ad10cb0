"""Each loss of a padded, packed batch against a reference computed one sentence at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import cosine_similarity

from mmnmt.data.examples import Examples, RaggedTokens, RegionFeatures
from mmnmt.generation.length import truncate_repetition
from mmnmt.generation.search import Searcher
from mmnmt.training import alignment_loss
from mmnmt.training.backtranslation import backtranslate_examples
from mmnmt.training.captions import Captions
from mmnmt.training.visual_losses import VisualLosses, sample_caption_pairs
from mmnmt.vocab.vocabulary import EOS
from tests.support.models import build_random_transformer, generate_images, generate_sentences, get_vocabulary
from tests.support.sentences import write_lines

IMAGE_INDICES = np.array([1, 2, -1, 3, 2, 5])  # one sentence has no image, and two share image 2
IMAGES = generate_images(6)
CAPTIONS = [get_vocabulary().encode(generate_sentences(code, 6, max_words=3), code) for code in ("de", "en")]


@pytest.fixture
def model():
    return build_random_transformer(object_width=6).double().requires_grad_()


@pytest.fixture
def batch_examples():
    text = RaggedTokens.from_sequences(get_vocabulary().encode(generate_sentences("de", 7, max_words=4)[:6], "de"))
    return Examples(text, text, np.ones(6, int), RegionFeatures.from_arrays(IMAGES, 6)[np.maximum(IMAGE_INDICES, 0)])


@pytest.fixture
def losses(tmp_path):
    names = [f"{image_index}.jpg" for image_index in range(6)]
    write_lines(tmp_path / "captions.images", names[::-1])
    for code, encoded in zip(("de", "en"), CAPTIONS, strict=True):
        write_lines(tmp_path / f"captions.{code}", get_vocabulary().decode(encoded)[::-1])
    return VisualLosses(1.0, 1.0, 1.0, 100, 0.0, Captions(tmp_path, names, get_vocabulary()))


def compute_next_log_probs(model, source, prefix, language, image):
    """Return the [vocab_size] log-probabilities of the token after `prefix`, unbatched and without a KV cache."""
    example = Examples(
        RaggedTokens.from_sequences([source]),
        RaggedTokens.from_sequences([prefix]),
        np.array([language]),
        RegionFeatures.from_arrays([image], 6),
    )
    state, shortlist = (
        model.decode_batch(model.pack_examples(example)).flatten(0, 1)[len(prefix)],
        model.output_layer.get_token_ids(language).long(),
    )
    scores = (model.embedding.weight[shortlist] @ state).log_softmax(0)
    return torch.full((len(get_vocabulary()),), -torch.inf).double().index_copy(0, shortlist, scores)


def compute_nll(model, source, target, language, image):
    return -sum(
        compute_next_log_probs(model, source, target[:position], language, image)[id_]
        for position, id_ in enumerate([*target, EOS])
    )


@torch.no_grad()
def decode_greedily(model, source, language, image):
    prefix = []
    while len(prefix) < 2 * len(source) + 24:
        if (id_ := int(compute_next_log_probs(model, source, prefix, language, image).argmax())) == EOS:
            return prefix
        prefix.append(id_)
    return truncate_repetition(prefix)


def assert_same_loss_and_gradients(model, actual, expected):
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True) for loss in (actual, expected))
    )


def compute_term_loss(losses, model, batch_examples, name):
    (actual,) = (
        item
        for item in losses.build_terms(Searcher(model), batch_examples, IMAGE_INDICES, 0, np.random.default_rng(0))
        if item.name == name
    )
    return actual.compute_loss(model, 0.0)


def sample_caption_keys(losses, batch_examples):
    """Return (target language, image index) of each caption pair that `build_terms` samples with seed 0."""
    rows = np.flatnonzero(IMAGE_INDICES >= 0)
    pairs, _ = sample_caption_pairs(
        losses.captions, batch_examples.images[rows], IMAGE_INDICES[rows], np.random.default_rng(0)
    )
    image_indices = [
        IMAGE_INDICES[batch_examples.images.starts.tolist().index(start) if start else 0]
        for start in pairs.images.starts
    ]
    assert sorted(image_indices) == sorted(IMAGE_INDICES[rows]) and set(pairs.languages) == {0, 1}
    return zip(pairs.languages.tolist(), image_indices, strict=True)


def test_backtranslation_loss_matches_reference(model, batch_examples):
    german = replace(batch_examples, languages=np.zeros(6, int))
    actual = model(
        model.pack_examples(backtranslate_examples(Searcher(model), german, np.ones(6, int), np.zeros(6, bool)))
    )[0]
    rows = [
        (ids, IMAGES[max(image_index, 0)])
        for ids, image_index in zip(batch_examples.targets.tolist(), IMAGE_INDICES, strict=True)
    ]
    assert_same_loss_and_gradients(
        model,
        actual,
        sum(compute_nll(model, decode_greedily(model, ids, 1, image), ids, 0, image) for ids, image in rows),
    )


def test_paired_caption_loss_matches_reference(model, batch_examples, losses):
    expected = sum(
        compute_nll(
            model, CAPTIONS[1 - language][image_index], CAPTIONS[language][image_index], language, IMAGES[image_index]
        )
        for language, image_index in sample_caption_keys(losses, batch_examples)
    )
    assert_same_loss_and_gradients(model, compute_term_loss(losses, model, batch_examples, "cpt"), expected)


def test_backtranslated_caption_loss_matches_reference(model, batch_examples, losses):
    expected = 0
    for language, image_index in sample_caption_keys(losses, batch_examples):
        caption, image = CAPTIONS[language][image_index], IMAGES[image_index]
        expected += compute_nll(model, decode_greedily(model, caption, 1 - language, image), caption, language, image)
    assert_same_loss_and_gradients(model, compute_term_loss(losses, model, batch_examples, "cbt"), expected)


def compute_similarity(tokens, objects):
    def compute_directed_similarity(queries, keys):
        keys = keys / keys.norm(dim=1, keepdim=True)
        attended = [
            (alignment_loss.INVERSE_TEMPERATURE * cosine_similarity(item[None], keys)).softmax(0) @ keys
            for item in queries
        ]
        return cosine_similarity(queries, torch.stack(attended)).mean()

    return compute_directed_similarity(tokens, objects) / 2 + compute_directed_similarity(objects, tokens) / 2


@pytest.mark.parametrize("chunk_cosines", [1, 2**24])
def test_alignment_loss_matches_reference(model, batch_examples, losses, monkeypatch, chunk_cosines):
    monkeypatch.setattr(alignment_loss, "CHUNK_COSINES", chunk_cosines)
    rows, tokens, objects = np.flatnonzero(IMAGE_INDICES >= 0), {}, {}
    for row in rows:
        example = batch_examples[np.array([row])]
        encoded = model.encode_source(model.pack_source(example.sources, example.languages))
        tokens[row] = encoded.flatten(0, 1)[: example.target_token_count + 1]
        objects[row] = model.object_encoder(torch.from_numpy(IMAGES[IMAGE_INDICES[row]]))
    expected = 0
    for row in rows:
        positive_score, negative_rows = (
            compute_similarity(tokens[row], objects[row]),
            [other for other in rows if IMAGE_INDICES[other] != IMAGE_INDICES[row]],
        )
        expected += (
            0.1 - positive_score + max(compute_similarity(tokens[row], objects[other]) for other in negative_rows)
        ).relu()
        expected += (
            0.1 - positive_score + max(compute_similarity(tokens[other], objects[row]) for other in negative_rows)
        ).relu()
    assert expected > 0
    assert_same_loss_and_gradients(
        model,
        compute_term_loss(losses, model, batch_examples, "vse"),
        expected * batch_examples[rows].target_token_count / len(rows),
    )


def test_alignment_loss_is_zero_without_negative_images(model, batch_examples, losses):
    (actual,) = replace(losses, captions=None).build_terms(
        Searcher(model), batch_examples[np.array([1, 4])], IMAGE_INDICES[[1, 4]], 0, None
    )
    assert actual.compute_loss(model, 0.0) == 0


def test_loss_weights_follow_schedule_and_zero_disables_term(model, batch_examples, losses):
    assert [losses.get_weights(update)["cpt"] for update in (0, 50, 100, 900)] == pytest.approx([1, 0.55, 0.1, 0.1])
    for name in ("vse", "cbt", "cpt"):
        ablated_losses = replace(losses, **{f"{name}_weight": 0.0})
        terms = ablated_losses.build_terms(Searcher(model), batch_examples, IMAGE_INDICES, 50, np.random.default_rng(0))
        assert {item.name: item.weight for item in terms} == {
            other: losses.get_weights(50)[other] for other in ablated_losses.names
        }
        assert len(terms) == 2 and name not in ablated_losses.names


def test_image_dropout_skips_captioning_examples(batch_examples, losses):
    captioning = replace(
        batch_examples, sources=batch_examples.sources.replace_sentences(np.array([1]), RaggedTokens.create_empty(1))
    )
    region_counts = replace(losses, image_dropout=1.0).drop_images(captioning, np.random.default_rng(0)).images.lengths
    assert region_counts.tolist() == [0, len(IMAGES[2]), 0, 0, 0, 0]
