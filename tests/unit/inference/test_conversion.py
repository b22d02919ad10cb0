import ctranslate2
import numpy as np
import pytest
import torch

from mmnmt.checkpoint.stored import export_model, open_model
from mmnmt.data.examples import Examples, RaggedTokens
from mmnmt.errors import UserError
from mmnmt.generation.scoring import compute_log_probs
from mmnmt.inference.conversion import Converter
from tests.support.models import (
    LANGUAGES,
    build_random_transformer,
    generate_sentences,
    get_vocabulary,
    save_checkpoint,
)


def iter_log_prob_errors(transformer, directory, int8):
    """Yield |CTranslate2 - torch| of the token log-probabilities for each target language, from one converter."""
    export_model(open_model(save_checkpoint(directory / "checkpoint.pt", transformer)), directory / "export")
    converter = Converter(open_model(directory / "export"), int8)
    sources = get_vocabulary().encode(generate_sentences("en", 3) + generate_sentences("ru", 1, max_words=60))
    for index, language in enumerate(LANGUAGES):
        targets = get_vocabulary().encode([*generate_sentences(language, 3), "Ünknown 雪 42"], language)
        examples = Examples(
            RaggedTokens.from_sequences(sources), RaggedTokens.from_sequences(targets), np.full(4, index)
        )
        expected = np.concatenate(compute_log_probs(transformer, examples))
        (directory / language).mkdir()
        converter.write_model(language, directory / language)
        pieces = [[[get_vocabulary().pieces[id_] for id_ in ids] for ids in side] for side in (sources, targets)]
        results = ctranslate2.Translator(str(directory / language)).score_batch(*pieces)
        yield np.abs(np.concatenate([result.log_probs for result in results]) - expected)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"restricted_output": False},
        {"encoder_layers": 1, "decoder_layers": 3},
        {"attention_width": 64},
        {"attention_width": 16},
        {"heads": 1},
        {"language_norm": False},
        {"language_projection": False},
    ],
    ids=str,
)
def test_float32_conversion_matches_torch_log_probs(tmp_path, settings):
    for errors in iter_log_prob_errors(build_random_transformer(**settings), tmp_path, int8=False):
        assert errors.max() < 2e-4


@pytest.mark.parametrize("restricted", [True, False])
def test_int8_conversion_error_is_small_for_every_target(tmp_path, restricted):
    for errors in iter_log_prob_errors(build_random_transformer(restricted_output=restricted), tmp_path, int8=True):
        assert 1e-3 < errors.mean() < 0.15


def test_converter_rejects_nan_weights(tmp_path):
    transformer = build_random_transformer()
    transformer.decoder_norm.bias[3] = torch.nan
    with pytest.raises(UserError, match="NaN"):
        Converter(open_model(save_checkpoint(tmp_path / "checkpoint.pt", transformer)), int8=True)
