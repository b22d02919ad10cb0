"""Loads sentence encoders, and computes embeddings and intent predictions with them.

The torch encoders are imported on demand, so that a cached int8 model runs without torch.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.lib.format import write_array_header_1_0

from mmnmt.embedding.int8_encoder import Int8Encoder, Int8UnsupportedError, load_int8_encoder
from mmnmt.embedding.specialized_model import (
    ENCODER_DIRECTORY,
    Head,
    is_translation_model,
    l2_normalize,
    load_specialized_model,
)
from mmnmt.errors import UserError
from mmnmt.storage.atomic import write_file_atomically

if TYPE_CHECKING:
    from mmnmt.embedding.encoder import Encoder

logger = logging.getLogger(__name__)

MAX_SPECIAL_TOKENS = 8  # that a tokenizer adds to a line; every other token covers at least one byte


class Prediction(NamedTuple):
    intent: str
    probability: float


class Embedder:
    """Embeds sentences and predicts their intents.

    `model` is a specialized model, an mmnmt model, or the directory or Hugging Face ID of a sentence-transformers
    model. `device` is "cpu" or "cuda". `compute_type` is "int8" or "float32"; the default is int8 if the model supports
    it and the quantization error is small.
    """

    def __init__(self, model: Path | str, device: str = "cpu", compute_type: str | None = None) -> None:
        if device not in ("cpu", "cuda"):
            raise UserError(f"device must be 'cpu' or 'cuda', got {device!r}")
        if compute_type not in (None, "int8", "float32"):
            raise UserError(f"compute_type must be 'int8' or 'float32', got {compute_type!r}")
        self.name, self.device = str(model), device
        self.specialized = load_specialized_model(Path(model))
        self.intents = self.specialized.manifest["intents"] if self.specialized else []
        self.compute_type, self._encoder, self._encode = self._load_backend(compute_type)

    def embed(self, lines: Iterable[str]) -> np.ndarray:
        """Return float32 embeddings [len(lines), dim] with unit L2 norm, in the order of `lines`."""
        return self.compute_embeddings(self.encode_lines(lines))

    def predict(self, lines: Iterable[str], top: int = 1) -> list[list[Prediction]]:
        """Return the `top` most probable intents of each line, in descending order. A blank line gets an empty list."""
        if top < 1:
            raise UserError(f"the number of intents to predict must be at least 1, got {top}")
        head, lines = self.head, _collect_lines(lines)
        probabilities = head.compute_probabilities(head.project_features(self.encode_lines(lines)))
        top_indices = np.argsort(-probabilities, axis=1, kind="stable")[:, :top]
        return [
            [Prediction(self.intents[index], float(row[index])) for index in indices] if line.strip() else []
            for line, row, indices in zip(lines, probabilities, top_indices, strict=True)
        ]

    def encode_lines(self, lines: Iterable[str]) -> np.ndarray:
        """Return the pooled encoder outputs [len(lines), dim]. Lines are stripped, and duplicates are encoded once."""
        unique_lines: dict[str, int] = {}
        indices = [unique_lines.setdefault(line.strip(), len(unique_lines)) for line in _collect_lines(lines)]
        warn_if_truncated(self._encoder, list(unique_lines))
        return self._encode(list(unique_lines) or ["."])[indices]  # the placeholder gives an empty result its `dim`

    def compute_embeddings(self, pooled: np.ndarray) -> np.ndarray:
        """Return the unit-norm embeddings for `pooled`, a result of `encode_lines`."""
        if not self.specialized:
            return l2_normalize(pooled)
        return self.head.compute_embeddings(self.head.project_features(pooled))

    @property
    def head(self) -> Head:
        if not self.specialized:
            raise UserError(f"{self.name} has no intent classifier; pass a model written by `mmnmt specialize`")
        return self.specialized.head

    def _load_backend(
        self, compute_type: str | None
    ) -> tuple[str, "Encoder | Int8Encoder", Callable[[Sequence[str]], np.ndarray]]:
        """Return the effective compute type, the encoder, and its function from lines to pooled outputs."""
        supports_int8 = self.device == "cpu" and not is_translation_model(Path(self.name))
        if compute_type == "int8" and not supports_int8:
            raise UserError("int8 requires a sentence-transformers model on a CPU; omit --compute-type")
        load_float32_encoder = cache(lambda: load_encoder(self.name, self.device))  # the fallback reuses the encoder
        if compute_type != "float32" and supports_int8:
            try:
                int8_encoder = load_int8_encoder(self.name, load_float32_encoder)
                return "int8", int8_encoder, int8_encoder.encode_lines
            except Int8UnsupportedError as error:
                if compute_type:
                    raise UserError(f"{self.name} cannot run in int8: {error}; omit --compute-type") from None
                logger.info("%s runs in float32: %s", self.name, error)
        encoder = load_float32_encoder()
        return "float32", encoder, lambda lines: encoder.prepare_inputs(lines).encode_in_batches().cpu().numpy()


def load_encoder(name: str, device: str = "cpu") -> "Encoder":
    """Load the float32 encoder for `name`, a path or Hugging Face model ID. A specialized model's head is excluded."""
    from mmnmt.embedding.sentence_transformer_encoder import load_sentence_transformer
    from mmnmt.embedding.translation_encoder import TranslationEncoder
    from mmnmt.nn.hardware import resolve_device

    path, torch_device = Path(name), resolve_device(device)
    if (specialized := load_specialized_model(path)) and specialized.manifest["target"]:
        return TranslationEncoder(path / ENCODER_DIRECTORY, torch_device, specialized.manifest["target"])
    if is_translation_model(path):
        return TranslationEncoder(path, torch_device)
    if not path.exists() and (name.startswith((".", "/")) or (len(path.parts) > 1 and Path(path.parts[0]).is_dir())):
        raise UserError(f"{name} does not exist; pass a model directory or a Hugging Face model ID")
    return load_sentence_transformer(name, torch_device)


def warn_if_truncated(encoder: "Encoder | Int8Encoder", lines: Sequence[str]) -> None:
    """Log how many of `lines` reach the maximum length of `encoder`. Only lines with enough bytes are tokenized."""
    candidates = (line for line in lines if len(line.encode()) + MAX_SPECIAL_TOKENS >= encoder.max_length)
    if count := sum(encoder.count_tokens(line) >= encoder.max_length for line in candidates):
        logger.warning(
            "%d line(s) reach the maximum length of %d tokens; any excess is truncated", count, encoder.max_length
        )


def write_embeddings(path: Path, dim: int, batches: Iterable[np.ndarray]) -> int:
    """Stream `batches`, each [rows, dim], into the float32 `.npy` file `path` atomically, and return the row count.

    numpy pads the header so that it can be rewritten in place with a longer first axis.
    """
    header, row_count = {"descr": "<f4", "fortran_order": False}, 0
    with write_file_atomically(path) as file:
        write_array_header_1_0(file, header | {"shape": (row_count, dim)})
        for batch in batches:
            file.write(batch.astype("<f4").tobytes())
            row_count += len(batch)
        file.seek(0)
        write_array_header_1_0(file, header | {"shape": (row_count, dim)})
    return row_count


def _collect_lines(lines: Iterable[str]) -> list[str]:
    if isinstance(lines, str | bytes):
        raise TypeError(f"lines must be a list of strings, got {type(lines).__name__}; pass a single line as [line]")
    return list(lines)
