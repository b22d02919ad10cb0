"""Packs sentences end to end for the model.

A batch is a few segments of sentences with one target language each. Its tokens have the shape [blocks, block_size],
and each segment starts a new block, so that a block has one language and a language's norm is a broadcast. The few
padding tokens that this takes are not attended to and have no loss.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmnmt.data.examples import RaggedTokens, RegionFeatures, compute_range_offsets
from mmnmt.nn import hardware
from mmnmt.nn.config import MAX_POSITIONS, compute_sinusoids
from mmnmt.vocab.vocabulary import PAD

KERNEL_BLOCK_SIZE, TORCH_BLOCK_SIZE = 32, 8
# Distinct block counts between a power of two and the next. They bound the number of batch shapes, and the padding
# costs up to the inverse. A training batch has a nearly constant number of target tokens, so those buckets are finer.
SOURCE_BUCKETS, TARGET_BUCKETS = 32, 64


class LanguageSegment(NamedTuple):
    """Consecutive sentences with one target language."""

    language: int
    start: int  # in tokens
    token_count: int  # without padding
    block_count: int


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device` without waiting for the device's earlier work."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def round_up_to_bucket(count: int, bucket_count: int) -> int:
    """Round `count` up to one of `bucket_count` evenly spaced values between two consecutive powers of two."""
    step = max(1, 2 ** (count.bit_length() - 1) // bucket_count)
    return count + -count % step


class PackedLayout:
    """The positions in a packed batch of sentences with `lengths` and target `languages`, both [sentences].

    `shape` is [blocks, block_size]. If `bucket_count` is set, the number of blocks is rounded up to a bucket.
    """

    def __init__(self, lengths: np.ndarray, languages: np.ndarray, block_size: int, bucket_count: int = 0) -> None:
        first_sentences = np.flatnonzero(np.diff(languages, prepend=-1))
        token_counts = np.add.reduceat(lengths, first_sentences)
        block_counts = -(-token_counts // block_size)
        block_counts[-1] += -block_counts.sum() % 8  # fewer shapes for the libraries that cache a kernel for each
        if bucket_count:
            block_counts[-1] += round_up_to_bucket(int(block_counts.sum()), bucket_count) - block_counts.sum()
        segment_starts = (np.cumsum(block_counts) - block_counts) * block_size
        dense_starts, sentence_counts = np.cumsum(lengths) - lengths, np.diff(first_sentences, append=len(lengths))
        self.lengths = lengths
        self.starts = dense_starts + np.repeat(segment_starts - dense_starts[first_sentences], sentence_counts)
        self.offsets = compute_range_offsets(lengths)  # each token's index in its sentence
        self.token_indices = np.repeat(self.starts, lengths) + self.offsets  # each token's index in the flattened batch
        self.shape = (int(block_counts.sum()), block_size)
        self.block_languages = np.repeat(languages[first_sentences], block_counts)
        columns = np.stack([languages[first_sentences], segment_starts, token_counts, block_counts], 1)
        self.segments = [LanguageSegment(*segment) for segment in columns.tolist()]

    def scatter_to_layout(self, values: np.ndarray, padding: int, dtype: type = np.int64) -> np.ndarray:
        """Return `values` [tokens] in the layout's shape, with `padding` where there is no token."""
        result: np.ndarray = np.full(self.shape, padding, dtype)
        result.reshape(-1)[self.token_indices] = values
        return result

    def get_padded_indices(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return each sentence's token indices, with the last one repeated, and their mask: [sentences, max_length]."""
        offsets = np.arange(self.lengths.max())
        indices = self.starts[:, None] + np.minimum(offsets, self.lengths[:, None] - 1)
        return copy_to_device(indices, device), copy_to_device(offsets < self.lengths[:, None], device)


class PackedTokens(NamedTuple):
    """The source or the target side of a batch, on the model's device."""

    ids: Tensor  # [blocks, block_size]
    positions: Tensor  # [blocks, block_size]
    languages: Tensor  # [blocks]
    position_table: Tensor | None  # replaces the model's if a position is beyond it
    layout: PackedLayout  # on the host; the kernels do not use it


class PackedRegions(NamedTuple):
    """The region features of a batch's images. A sentence without an image gets one region of zeros."""

    vectors: Tensor  # [blocks, block_size, image_feature_dim]
    layout: PackedLayout


def pack_tokens(
    sentences: RaggedTokens,
    languages: np.ndarray,
    embedding: Tensor,
    bucket_count: int,
    first_positions: np.ndarray | None = None,
) -> PackedTokens:
    """Pack `sentences` for the device and dimension of `embedding`. `first_positions` [sentences] defaults to 0."""
    device = embedding.device
    layout = _build_layout(sentences.lengths, languages, device, bucket_count)
    positions = layout.offsets + (0 if first_positions is None else np.repeat(first_positions, sentences.lengths))
    table = None
    if positions.max() >= MAX_POSITIONS:
        table = copy_to_device(compute_sinusoids(2 ** int(positions.max()).bit_length(), embedding.shape[1]), device)
    arrays = (
        layout.scatter_to_layout(sentences.ids, PAD),
        layout.scatter_to_layout(positions, 0),
        layout.block_languages,
    )
    ids, packed_positions, block_languages = (copy_to_device(array, device) for array in arrays)
    return PackedTokens(ids, packed_positions, block_languages, table, layout)


def pack_regions(images: RegionFeatures, device: torch.device) -> PackedRegions:
    """Pack the regions of each sentence's image."""
    layout = _build_layout(np.maximum(images.lengths, 1), np.zeros_like(images.lengths), device, 0)
    vectors = np.zeros((*layout.shape, images.vectors.shape[1]), images.vectors.dtype)
    indices = layout.token_indices[np.repeat(images.lengths > 0, layout.lengths)]
    vectors.reshape(-1, vectors.shape[2])[indices] = images.gather_vectors()
    return PackedRegions(copy_to_device(vectors, device), layout)


def _build_layout(lengths: np.ndarray, languages: np.ndarray, device: torch.device, bucket_count: int) -> PackedLayout:
    if hardware.supports_kernels(device):
        return PackedLayout(lengths, languages, KERNEL_BLOCK_SIZE, bucket_count)
    return PackedLayout(lengths, languages, TORCH_BLOCK_SIZE)
