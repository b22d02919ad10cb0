"""Sentence embeddings from the mean-pooled encoder output of a trained translation model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from mmnmt.checkpoint.stored import export_model, open_model
from mmnmt.checkpoint.weights import load_transformer
from mmnmt.data.examples import RaggedTokens
from mmnmt.embedding.encoder import EncoderInputs, truncate_layers, unfreeze_top_layers
from mmnmt.embedding.specialized_model import ENCODER_DIRECTORY, Head
from mmnmt.nn.config import MAX_POSITIONS

DROPOUT = 0.1


class TranslationEncoder:
    """An `Encoder` for the model at `path`.

    The encoder output depends on the target language, so all inputs use the same `target_language`. The default is the
    one with the most training pairs.
    """

    learning_rate = 2e-3
    max_length: float = MAX_POSITIONS

    def __init__(self, path: Path, device: torch.device, target_language: str | None = None) -> None:
        stored = open_model(path)
        self.stored = replace(stored, config=replace(stored.config, dropout=DROPOUT))
        self.target_language: str | None = target_language or max(stored.targets, key=self._count_target_pairs)
        self.language_index = stored.vocabulary.languages.index(self.target_language)
        self.transformer = load_transformer(self.stored).requires_grad_(False).to(device)

    def _count_target_pairs(self, language: str) -> int:
        return sum(entry["pairs"] for entry in self.stored.directions if entry["target"] == language != entry["source"])

    def count_tokens(self, line: str) -> int:
        return len(self.stored.vocabulary.encode([line])[0]) + 2

    def prepare_inputs(self, lines: Sequence[str]) -> EncoderInputs:
        sentences = RaggedTokens.from_sequences(
            [ids[: MAX_POSITIONS - 2] for ids in self.stored.vocabulary.encode(lines)]
        )

        def encode_batch(indices: np.ndarray, training: bool) -> Tensor:
            source = self.transformer.pack_source(sentences[indices], np.full(len(indices), self.language_index))
            token_indices, token_mask = source.tokens.layout.get_padded_indices(self.transformer.device)
            hidden_states = self.transformer.train(training).encode_source(source).flatten(0, 1)[token_indices]
            return (hidden_states * token_mask[..., None]).sum(1) / token_mask.sum(1, keepdim=True)

        return EncoderInputs(sentences.lengths + 2, encode_batch, self.transformer.device)

    def unfreeze_layers(self, layers: int | None, tuned_layers: int) -> list[nn.Parameter]:
        if layers:
            truncate_layers(self.transformer.encoder, layers)
        return unfreeze_top_layers(self.transformer.encoder, tuned_layers)

    def save(self, directory: Path, head: Head) -> None:
        """Write an export without directions: the decoder no longer matches the encoder, so it must not translate."""
        config = replace(self.stored.config, encoder_layers=len(self.transformer.encoder))
        weights = {name: weight.cpu() for name, weight in self.transformer.state_dict().items()}
        fine_tuned = replace(self.stored, config=config, directions=[], history=[], load_weights=lambda: weights)
        export_model(fine_tuned, directory / ENCODER_DIRECTORY)
