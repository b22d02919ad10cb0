import numpy as np
import pytest
import torch

from mmnmt.data.examples import Examples, RaggedTokens, RegionFeatures
from mmnmt.generation import search
from mmnmt.generation.decoder import PaddedDecoderState
from mmnmt.generation.search import GenerationConfig, Searcher
from mmnmt.training.backtranslation import backtranslate_examples
from mmnmt.vocab.vocabulary import EOS
from tests.support.models import (
    build_constant_transformer,
    build_random_transformer,
    build_terminating_transformer,
    generate_images,
)


def compute_next_logits(model, source, prefix, language):
    """Return the allowed ids and their logits after `prefix`, without a cache."""
    batch = model.pack_examples(
        Examples(RaggedTokens.from_sequences([source]), RaggedTokens.from_sequences([prefix]), np.array([language]))
    )
    ids = model.output_layer.get_token_ids(language).long()
    if not model.config.use_shortlist:
        ids = ids[~torch.isin(ids, torch.tensor(model.special_token_ids))]
    return ids, model.embedding.weight[ids] @ model.decode_batch(batch).flatten(0, 1)[len(prefix)]


def decode_without_cache(model, source, language, max_length):
    output = []
    while len(output) < max_length:
        ids, logits = compute_next_logits(model, source, output, language)
        if (best := int(ids[logits.argmax()])) == EOS:
            break
        output.append(best)
    return output


@pytest.mark.parametrize(("restricted", "batch_slots"), [(True, 40), (True, 8192), (False, 8192)])
def test_greedy_search_equals_decoding_without_cache(examples, monkeypatch, restricted, batch_slots):
    monkeypatch.setattr(search, "CPU_BATCH_SLOTS", batch_slots)
    model = build_random_transformer(restricted_output=restricted, decoder_layers=2).double()
    max_lengths = np.arange(12) * 7 % 15
    rows = zip(examples.sources.tolist(), examples.languages, max_lengths, strict=True)
    expected = [decode_without_cache(model, *row) for row in rows]
    assert len({tuple(output[:2]) for output in expected}) > 3
    assert Searcher(model).generate(examples.sources, examples.languages, max_lengths).tolist() == expected


@pytest.mark.parametrize("beam_size", [1, 3])
def test_search_stops_at_eos(examples, monkeypatch, beam_size):
    lengths, original = [], PaddedDecoderState.compute_logits
    monkeypatch.setattr(
        PaddedDecoderState,
        "compute_logits",
        lambda state, *rest: lengths.append(state.length) or original(state, *rest),
    )
    config = GenerationConfig(beam_size, min_length=2)
    outputs = Searcher(build_constant_transformer(EOS)).generate(
        examples.sources, examples.languages, np.full(12, 9), config
    )
    assert outputs.lengths.tolist() == [2] * 12
    assert lengths == [0, 1, 2]


def test_each_hypothesis_keeps_its_sentence_and_image(examples):
    searcher = Searcher(build_terminating_transformer(examples.sources, object_width=6).double())
    images = RegionFeatures.from_arrays(generate_images(12), 6)
    max_lengths = np.arange(12) % 7 + 2
    config = GenerationConfig(3, 1)

    def generate(rows):
        return searcher.generate(
            examples.sources[rows], examples.languages[rows], max_lengths[rows], config, images[rows]
        )

    assert generate(np.arange(12)).tolist() == [generate(row).tolist()[0] for row in np.arange(12)[:, None]]


def test_sampling_follows_the_tempered_distribution():
    model, source, count = build_random_transformer(), [300, 301], 4000
    model.embedding.weight.mul_(20)
    ids, logits = compute_next_logits(model, source, [], 0)
    expected = (logits / 2).softmax(0)
    config = GenerationConfig(sampling_temperature=2.0)
    outputs = Searcher(model).generate(
        RaggedTokens.from_sequences([source] * count), np.zeros(count, int), np.ones(count, int), config
    )
    likeliest = [column for column in expected.topk(5).indices.tolist() if ids[column] != EOS]
    assert 0.04 < expected.max() < 0.9
    actual = [np.sum(outputs.ids == int(ids[column])) / count for column in likeliest]
    np.testing.assert_allclose(actual, expected[likeliest], atol=0.02)


def test_search_disables_dropout_and_restores_training_mode(examples):
    model, arguments = build_random_transformer(dropout=0.5), (examples.sources, examples.languages, np.full(12, 5))
    assert Searcher(model.eval()).generate(*arguments).tolist() == Searcher(model.train()).generate(*arguments).tolist()
    assert model.training


def test_backtranslation_replaces_only_the_selected_sources(examples):
    model, languages, from_source = build_random_transformer(), np.full(12, -1), np.zeros(12, bool)
    languages[[1, 6]], from_source[6] = [2, 0], True
    result = backtranslate_examples(Searcher(model), examples, languages, from_source)
    sources, targets, outputs = examples.sources.tolist(), examples.targets.tolist(), result.sources.tolist()
    assert result.targets.tolist() == targets
    assert [row for row in range(12) if outputs[row] != sources[row]] == [1, 6]
    assert outputs[1] == decode_without_cache(model, targets[1], 2, len(outputs[1])) != []
    assert outputs[6] == decode_without_cache(model, sources[6], 0, len(outputs[6])) != []
