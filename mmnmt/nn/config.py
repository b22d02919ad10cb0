"""The model configuration, its stored form, and the named architectures. This module does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmnmt.errors import UserError

NORM_EPSILON = 1e-5
DROPOUT_FLAGS = ("--dropout", "--attention-dropout", "--activation-dropout")
MAX_POSITIONS = 1024  # rows of the position table; the limit for generated output, and for CTranslate2's input


def compute_sinusoids(length: int, embed_dim: int) -> np.ndarray:
    """Return the position table [length, embed_dim]: sines in the first half of a row, and cosines in the second."""
    angles = np.arange(length)[:, None] * 10_000 ** -(np.arange(embed_dim // 2) / (embed_dim // 2))
    return np.concatenate([np.sin(angles), np.cos(angles)], 1).astype(np.float32)


@dataclass(frozen=True)
class ModelConfig:
    """The hyperparameters of a `Transformer`. Stored keys and flags have their own names, which must not change."""

    vocab_size: int
    num_languages: int
    embed_dim: int
    encoder_layers: int
    decoder_layers: int
    ffn_dim: int
    num_heads: int
    attention_dim: int  # total dimension of all attention heads
    language_norm: bool = True
    language_projection: bool = True
    use_shortlist: bool = True
    dropout: float = 0.0
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    image_feature_dim: int = 0  # dimension of an image's region features; 0 for a text-only model

    def __post_init__(self) -> None:
        options = self.to_options()
        for flag in ("--encoder-layers", "--decoder-layers", "--heads"):
            if options[flag] < 1:
                raise UserError(f"{flag} must be at least 1, got {options[flag]}")
        for flag in DROPOUT_FLAGS:
            if not 0 <= options[flag] < 1:
                raise UserError(f"{flag} must be in [0, 1), got {options[flag]}")
        if self.attention_dim % self.num_heads:
            raise UserError(f"--heads must divide --attention-width {self.attention_dim}, got {self.num_heads}")
        if self.embed_dim % 2:
            raise UserError(f"--width must be even, got {self.embed_dim}")

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "ModelConfig":
        """Invert `to_stored`. Keys with a default may be absent; any other missing or unknown key is a `KeyError`."""
        config = ModelConfig(
            vocab_size=stored["vocabulary_size"],
            num_languages=stored["languages"],
            embed_dim=stored["width"],
            encoder_layers=stored["encoder_layers"],
            decoder_layers=stored["decoder_layers"],
            ffn_dim=stored["feed_forward_width"],
            num_heads=stored["heads"],
            attention_dim=stored["attention_width"],
            language_norm=stored.get("language_norm", True),
            language_projection=stored.get("language_projection", True),
            use_shortlist=stored.get("restricted_output", True),
            dropout=stored.get("dropout", 0.0),
            attention_dropout=stored.get("attention_dropout", 0.0),
            activation_dropout=stored.get("activation_dropout", 0.0),
            image_feature_dim=stored.get("object_width", 0),
        )
        if unknown_keys := stored.keys() - config.to_stored().keys():
            raise KeyError(*sorted(unknown_keys))
        return config

    def to_stored(self) -> dict[str, Any]:
        """Return the `config` entry of a checkpoint's `task_state` and of an export's `model.json`."""
        return {
            "vocabulary_size": self.vocab_size,
            "languages": self.num_languages,
            "width": self.embed_dim,
            "encoder_layers": self.encoder_layers,
            "decoder_layers": self.decoder_layers,
            "feed_forward_width": self.ffn_dim,
            "heads": self.num_heads,
            "attention_width": self.attention_dim,
            "language_norm": self.language_norm,
            "language_projection": self.language_projection,
            "restricted_output": self.use_shortlist,
            "dropout": self.dropout,
            "attention_dropout": self.attention_dropout,
            "activation_dropout": self.activation_dropout,
            "object_width": self.image_feature_dim,
        }

    def to_options(self) -> dict[str, float]:
        """Return the value of each `fairseq-train` flag that produces this configuration, given its vocabulary."""
        return {
            "--encoder-layers": self.encoder_layers,
            "--decoder-layers": self.decoder_layers,
            "--width": self.embed_dim,
            "--feed-forward-width": self.ffn_dim,
            "--heads": self.num_heads,
            "--attention-width": self.attention_dim,
            "--no-language-norm": not self.language_norm,
            "--no-language-projection": not self.language_projection,
            "--full-output-layer": not self.use_shortlist,
            "--dropout": self.dropout,
            "--attention-dropout": self.attention_dropout,
            "--activation-dropout": self.activation_dropout,
            "--object-width": self.image_feature_dim,
        }

    def check_image_feature_dim(self, feature_dim: int) -> None:
        """Raise `UserError` unless the model takes image features of dimension `feature_dim`."""
        if not self.image_feature_dim:
            raise UserError("this model is text-only; omit the images, or train it with --features")
        if feature_dim != self.image_feature_dim:
            raise UserError(
                f"the model expects image features of dimension {self.image_feature_dim}, got {feature_dim}; "
                "use the feature extractor that it was trained with"
            )


@dataclass(frozen=True)
class Architecture:
    """The default sizes of an `--arch`."""

    encoder_layers: int
    decoder_layers: int
    embed_dim: int
    ffn_dim: int
    num_heads: int
    attention_expansion: int = 1  # ratio of the attention dimension to the embedding dimension


ARCHITECTURES = {
    "mmnmt_tiny": Architecture(2, 2, 128, 512, 4),
    "mmnmt_small": Architecture(3, 3, 256, 1024, 4),
    "mmnmt_base": Architecture(6, 6, 512, 2048, 8),
    "mmnmt_fast": Architecture(6, 2, 512, 2048, 8),
    "mmnmt_big": Architecture(6, 6, 1024, 8192, 16),
    "mmnmt_deep": Architecture(24, 24, 1024, 8192, 16),
    "mmnmt_wide": Architecture(12, 12, 1024, 16384, 32, attention_expansion=2),
}
