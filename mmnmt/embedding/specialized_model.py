"""The classification head of a specialized model, and the model directory that stores it. Does not import torch.

The directory contains the encoder in its native format, `head.safetensors` and the manifest `specialized.json`.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from mmnmt.errors import UserError
from mmnmt.storage.manifest import read_manifest

FORMAT_VERSION = 1
MANIFEST_FILE, HEAD_FILE = "specialized.json", "head.safetensors"
ENCODER_DIRECTORY = "encoder"  # contains an mmnmt encoder; a sentence-transformers model is saved at the top level
HEAD_TENSOR_KEYS = {  # field of `Head`: key in HEAD_FILE
    "projection_weight": "projection",
    "projection_bias": "offset",
    "classifier_weight": "weight",
    "classifier_bias": "bias",
    "whitening_matrix": "content",
}

WHITENED_NORM = 0.6  # mean L2 norm of the whitened features; a one-hot probability vector has norm 1
# Fraction of the mean variance that is added to each eigenvalue, so that low-variance directions are not amplified.
COVARIANCE_SHRINKAGE = 0.01


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    """Scale each row of `vectors` to unit L2 norm. A zero row stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


@dataclass(frozen=True)
class Head:
    """Maps pooled encoder outputs to features, intent probabilities and embeddings.

    The features alone are a poor embedding: low-confidence sentences cluster between the intents and retrieve each
    other. The embedding is therefore the concatenation of the probabilities and the whitened features. The former make
    the cosine similarity increase with the probability of a shared intent. The latter disperse the low-confidence
    sentences, and rank the sentences of one intent by content.
    """

    projection_weight: np.ndarray  # [dim, dim]
    projection_bias: np.ndarray  # [dim]
    normalize_features: bool  # to unit norm; the classifier's fixed norm is folded into `classifier_weight`
    classifier_weight: np.ndarray  # [intents, dim]
    classifier_bias: np.ndarray  # [intents]
    whitening_matrix: np.ndarray | None = None  # [dim, dim]; if None, the embedding is the normalized features

    def project_features(self, pooled: np.ndarray) -> np.ndarray:
        """Return the classifier's input features for the encoder outputs `pooled`. Both are [sentences, dim]."""
        features = pooled @ self.projection_weight.T + self.projection_bias
        return l2_normalize(features) if self.normalize_features else features

    def compute_probabilities(self, features: np.ndarray) -> np.ndarray:
        """Return the intent probabilities [sentences, intents] for `features` [sentences, dim]."""
        logits = features @ self.classifier_weight.T + self.classifier_bias
        exponentials = np.exp(logits - logits.max(1, keepdims=True))
        return exponentials / exponentials.sum(1, keepdims=True)

    def compute_embeddings(self, features: np.ndarray) -> np.ndarray:
        """Return unit-norm embeddings: [sentences, intents + dim], or [sentences, dim] without a whitening matrix."""
        if self.whitening_matrix is None:
            return l2_normalize(features)
        return l2_normalize(np.hstack([self.compute_probabilities(features), features @ self.whitening_matrix.T]))


def fit_whitening_matrix(features: np.ndarray, language_ids: np.ndarray) -> np.ndarray:
    """Return a float32 matrix [dim, dim] that whitens `features` [sentences, dim] to a mean norm of WHITENED_NORM.

    It also projects out the directions in which the means of the languages in `language_ids` [sentences] differ.
    """
    features = features.astype(np.float64)
    sentence_count, dim = features.shape
    moments = features.T @ features / sentence_count
    # A small sample estimates the variances poorly, so it gets more shrinkage.
    shrinkage = (COVARIANCE_SHRINKAGE + 0.1 * dim / sentence_count) * np.trace(moments) / dim
    variances, eigenvectors = np.linalg.eigh(moments)
    matrix = eigenvectors / np.sqrt(variances + shrinkage) @ eigenvectors.T
    means = np.stack([features[language_ids == language].mean(0) for language in np.unique(language_ids)]) @ matrix
    language_basis = np.linalg.svd(means - means.mean(0), full_matrices=False)[2][: min(len(means) - 1, dim // 4)]
    matrix -= language_basis.T @ language_basis @ matrix
    return (matrix * WHITENED_NORM / np.linalg.norm(features @ matrix.T, axis=1).mean()).astype(np.float32)


class Manifest(TypedDict):
    """The contents of `specialized.json`."""

    intents: list[str]
    target: str | None  # target language given to an mmnmt encoder; None for a sentence-transformers model
    origin: str  # name or path of the encoder before fine-tuning
    settings: dict[str, float | bool | None]  # the fields of `Settings`, for reference only
    format: int
    normalised: bool  # `Head.normalize_features`


@dataclass(frozen=True)
class SpecializedModel:
    """The contents of a specialized model directory, except for the encoder."""

    manifest: Manifest
    head: Head

    def save(self, directory: Path) -> None:
        """Write the manifest and the head into the existing `directory`."""
        (directory / MANIFEST_FILE).write_text(json.dumps(self.manifest, indent=1) + "\n")
        tensors = {key: getattr(self.head, field) for field, key in HEAD_TENSOR_KEYS.items()}
        contiguous = {key: tensor.copy("C") for key, tensor in tensors.items() if tensor is not None}
        (directory / HEAD_FILE).write_bytes(save(contiguous))


def load_specialized_model(directory: Path) -> SpecializedModel | None:
    """Return the manifest and head in `directory`, or None if `specialize` did not write it.

    Raises `UserError` if a file is missing, corrupt or in a newer format.
    """
    if not (directory / MANIFEST_FILE).is_file():
        return None
    hint = "copy the model directory again"
    manifest = read_manifest(directory / MANIFEST_FILE, Manifest, FORMAT_VERSION, hint)
    try:
        tensors = load_file(directory / HEAD_FILE)
        fields = {field: tensors[key] for field, key in HEAD_TENSOR_KEYS.items() if key in tensors}
        return SpecializedModel(manifest, Head(normalize_features=manifest["normalised"], **fields))
    except (TypeError, FileNotFoundError, SafetensorError) as error:
        raise UserError(f"{directory / HEAD_FILE} is missing or corrupt ({error}); {hint}") from None


def is_translation_model(path: Path) -> bool:
    """Return whether `path` exists and has no configuration file of sentence-transformers or transformers."""
    return path.exists() and not any((path / name).is_file() for name in ("modules.json", "config.json"))
