import numpy as np
import pytest
import torch
from fairseq.sequence_generator import SequenceGenerator

from mmnmt.checkpoint.stored import open_model
from mmnmt.checkpoint.weights import load_transformer
from mmnmt.data.examples import RaggedTokens
from mmnmt.generation.search import GenerationConfig, Searcher
from mmnmt.models.transformer import MultilingualModel
from mmnmt.tasks.held_out import TextDictionary
from mmnmt.vocab.vocabulary import EOS, PAD

COUNT, MAX_LENGTH = 60, 80


@pytest.mark.parametrize("beam_size", [1, 4])
def test_search_equals_fairseq_generator_on_mixed_targets(toy_run, beam_size):
    stored, rng = open_model(toy_run), np.random.default_rng(0)
    model, vocabulary = load_transformer(stored).double(), stored.vocabulary
    # Random tokens make the model uncertain, so that beam search differs from greedy search.
    sources = RaggedTokens.from_sequences(
        [rng.integers(300, len(vocabulary), rng.integers(1, 14)) for _ in range(COUNT)]
    )
    languages, max_lengths = np.sort(rng.integers(len(vocabulary.languages), size=COUNT)), np.full(COUNT, MAX_LENGTH)

    tagged = sources.prepend_token(model.tag_ids[languages]).append_token(EOS).tolist()
    tokens, adapter = (
        torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, tagged)), True, PAD),
        MultilingualModel(model),
    )
    generator = SequenceGenerator(
        [adapter], TextDictionary(vocabulary, None), beam_size, max_len_b=MAX_LENGTH, min_len=0
    )
    sample = {"net_input": {"src_tokens": tokens, "src_lengths": (tokens != PAD).sum(1)}}
    expected = [best["tokens"][:-1].tolist() for best, *_ in generator.generate([adapter], sample)]

    searcher = Searcher(model)
    actual = searcher.generate(sources, languages, max_lengths, GenerationConfig(beam_size)).tolist()
    # At the maximum length fairseq forces an EOS, and we return the best unfinished hypothesis.
    finished = [row for row in range(COUNT) if max(len(expected[row]), len(actual[row])) < MAX_LENGTH]
    assert len(finished) > 0.9 * COUNT
    assert [actual[row] for row in finished] == [expected[row] for row in finished]
    assert (actual == searcher.generate(sources, languages, max_lengths).tolist()) == (beam_size == 1)
