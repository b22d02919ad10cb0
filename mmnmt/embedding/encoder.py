"""The interface that fine-tuning and float32 inference require of a sentence encoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from mmnmt.data.batching import batch_consecutive
from mmnmt.embedding.specialized_model import Head
from mmnmt.errors import UserError
from mmnmt.nn.hardware import autocast_to_fastest_dtype

MAX_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}  # on a CPU, the hidden states of a batch should fit in the cache


@dataclass(frozen=True)
class EncoderInputs:
    """Sentences after the preprocessing that fine-tuning does not affect: tokenization and the frozen layers.

    `encode(indices, training)` returns the pooled outputs [len(indices), dim]. `training` enables dropout.
    """

    lengths: np.ndarray  # [sentences], in tokens
    encode: Callable[[np.ndarray, bool], Tensor]
    device: torch.device

    def wrap_in_autocast(self) -> "EncoderInputs":
        """Return a copy whose `encode` runs in bf16 if the device supports it. Its outputs remain float32."""

        def encode(indices: np.ndarray, training: bool) -> Tensor:
            with autocast_to_fastest_dtype(self.device):
                return self.encode(indices, training).float()

        return replace(self, encode=encode)

    @torch.no_grad()
    def encode_in_batches(self, indices: np.ndarray | None = None) -> Tensor:
        """Return the pooled outputs [len(indices), dim] without dropout or gradients. The default is all sentences."""
        indices = np.arange(len(self.lengths)) if indices is None else indices
        order = np.argsort(self.lengths[indices], kind="stable")
        batches = batch_consecutive(self.lengths[indices[order]], MAX_BATCH_TOKENS[self.device.type])
        return torch.cat([self.encode(indices[order[batch]], False) for batch in batches])[np.argsort(order)]


class Encoder(Protocol):
    learning_rate: float  # the default for this encoder type
    max_length: float  # maximum input length in tokens; infinite if there is none
    target_language: str | None  # target language given to a translation model's encoder

    def count_tokens(self, line: str) -> int:
        """Return the length of `line` in tokens, special tokens included. It may be capped at the maximum length."""

    def prepare_inputs(self, lines: Sequence[str]) -> EncoderInputs:
        """Tokenize `lines` and, if the encoder supports it, run its frozen layers on them."""

    def unfreeze_layers(self, layers: int | None, tuned_layers: int) -> list[nn.Parameter]:
        """Keep the lowest `layers` layers, unfreeze the top `tuned_layers` of them, and return their parameters."""

    def save(self, directory: Path, head: Head) -> None:
        """Write the encoder in its native format, including `head` if that format can represent it."""


def truncate_layers(layers: nn.ModuleList, layer_count: int) -> None:
    """Delete all but the lowest `layer_count` of `layers`, in place."""
    if layer_count > len(layers):
        raise UserError(f"--layers must be at most {len(layers)}, the depth of the encoder, got {layer_count}")
    del layers[layer_count:]


def unfreeze_top_layers(layers: nn.ModuleList, layer_count: int) -> list[nn.Parameter]:
    """Enable gradients for the top `layer_count` of `layers`, and return their parameters."""
    return list(layers[max(0, len(layers) - layer_count) :].requires_grad_().parameters())
