"""The visual-semantic embedding loss: a sentence's tokens should be closer to its own image than to any other."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

MARGIN = 0.1
INVERSE_TEMPERATURE = 10.0  # a softmax over plain cosines, which lie in [-1, 1], would be almost uniform
CHUNK_COSINES = 2**24
EPSILON = 1e-8


class PaddedVectors(NamedTuple):
    vectors: Tensor  # [rows, max_length, embed_dim]
    mask: Tensor  # [rows, max_length]; false for padding

    def select_rows(self, rows: Tensor | slice) -> "PaddedVectors":
        return PaddedVectors(self.vectors[rows], self.mask[rows])


def compute_alignment_loss(sentences: PaddedVectors, images: PaddedVectors, same_image: Tensor) -> Tensor:
    """Return the sum of the hinge losses of each sentence and each image against its hardest negative.

    Sentence `i` belongs to image `i`. `same_image` [sentences, images] marks the pairs that are not negatives.
    """
    sentences, images = (
        PaddedVectors(functional.normalize(side.vectors, dim=-1), side.mask) for side in (sentences, images)
    )
    with torch.no_grad():  # only the hardest negatives have a gradient, so those are computed again
        negatives = compute_similarities(sentences, images).masked_fill_(same_image, -torch.inf)
    positives = _compute_paired_similarities(sentences, images)
    hardest = (
        _compute_paired_similarities(sentences, images.select_rows(negatives.argmax(1))),
        _compute_paired_similarities(sentences.select_rows(negatives.argmax(0)), images),
    )
    return (functional.relu(MARGIN - positives + torch.stack(hardest)) * ~same_image.all(1)).sum()


def compute_similarities(sentences: PaddedVectors, images: PaddedVectors) -> Tensor:
    """Return the similarity [sentences, images] of each sentence with each image. All vectors have unit length."""
    return (_compute_directed_similarities(sentences, images).T + _compute_directed_similarities(images, sentences)) / 2


def _compute_directed_similarities(queries: PaddedVectors, keys: PaddedVectors) -> Tensor:
    """Return [key rows, query rows]."""
    step = max(1, CHUNK_COSINES // (queries.mask.numel() * keys.mask.shape[1]))
    chunks = (keys.select_rows(slice(start, start + step)) for start in range(0, len(keys.mask), step))
    parts = (_compute_attention_cosines(queries.vectors.flatten(0, 1), chunk) for chunk in chunks)
    return torch.cat([_compute_masked_mean(part.unflatten(1, queries.mask.shape), queries.mask) for part in parts])


def _compute_paired_similarities(sentences: PaddedVectors, images: PaddedVectors) -> Tensor:
    from_tokens = _compute_masked_mean(_compute_attention_cosines(sentences.vectors, images), sentences.mask)
    return (from_tokens + _compute_masked_mean(_compute_attention_cosines(images.vectors, sentences), images.mask)) / 2


def _compute_attention_cosines(queries: Tensor, keys: PaddedVectors) -> Tensor:
    """Return [key rows, queries]: the cosine between each query and its attention context in each row of `keys`.

    The contexts are never formed, because they would be `embed_dim` times larger. Their norms follow from the Gram
    matrix of each row.
    """
    cosines = keys.vectors @ queries.mT
    weights = (INVERSE_TEMPERATURE * cosines).masked_fill_(~keys.mask[..., None], -torch.inf).softmax(1)
    squared_norms = (keys.vectors @ keys.vectors.mT @ weights * weights).sum(1)
    return (weights * cosines).sum(1) * (squared_norms + EPSILON).rsqrt()


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum(-1) / mask.sum(-1)
