from dataclasses import astuple

import pytest

from mmnmt.nn.config import ModelConfig

REQUIRED = {
    "vocabulary_size": 500, "languages": 3, "width": 16, "encoder_layers": 2, "decoder_layers": 1,
    "feed_forward_width": 48, "heads": 4, "attention_width": 32,
}  # fmt: skip
OPTIONAL = {
    "language_norm": False, "language_projection": False, "restricted_output": False, "dropout": 0.1,
    "attention_dropout": 0.2, "activation_dropout": 0.3, "object_width": 6,
}  # fmt: skip


def test_stored_config_round_trips():
    config = ModelConfig.from_stored(REQUIRED | OPTIONAL)
    assert astuple(config) == (*REQUIRED.values(), *OPTIONAL.values())
    assert config.to_stored() == REQUIRED | OPTIONAL


def test_from_stored_uses_field_defaults():
    assert ModelConfig.from_stored(REQUIRED) == ModelConfig(*REQUIRED.values())


def test_from_stored_rejects_unknown_key():
    with pytest.raises(KeyError, match="experts"):
        ModelConfig.from_stored(REQUIRED | {"experts": 2})
