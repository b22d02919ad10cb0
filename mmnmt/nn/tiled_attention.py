"""Attention in plain torch, for any device.

On a CPU, dispatch overhead dominates the matrix products of a short sentence, and oneDNN compiles a kernel for each
shape. Sentences are therefore packed into tiles of a few fixed sizes, with a block-diagonal attention mask.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mmnmt.data.examples import compute_range_offsets
from mmnmt.nn.packing import PackedLayout, copy_to_device

MIN_TILE_SIZE = 32  # in tokens; every tile size is a power of two
QUERY_SIDE, KEY_SIDE = 0, 1


def split_projections(queries: Tensor, keys_values: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the arguments of an `AttentionFn` as separate queries, and keys with values."""
    if keys_values is None:
        dim = queries.shape[-1] // 3
        queries, keys_values = queries.split([dim, 2 * dim], -1)
    return queries, keys_values


class TiledAttention:
    """An `AttentionFn` between two packed layouts of the same sentences. `get_dropout` returns the current rate."""

    def __init__(
        self,
        query_layout: PackedLayout,
        key_layout: PackedLayout,
        causal: bool,
        num_heads: int,
        get_dropout: Callable[[], float],
        device: torch.device,
    ) -> None:
        self.num_heads, self.get_dropout = num_heads, get_dropout
        lengths = np.stack([query_layout.lengths, key_layout.lengths])
        sizes = 2 ** np.ceil(np.log2(np.maximum(lengths.max(0), MIN_TILE_SIZE))).astype(np.int64)
        groups = [_TileGroup(np.flatnonzero(sizes == size), lengths, size) for size in np.unique(sizes).tolist()]
        self.shapes = [[(group.tile_count, num_heads, length) for length in group.padded_lengths] for group in groups]
        self.masks = [copy_to_device(group.build_mask(causal), device) for group in groups]
        self.query_maps = self.key_maps = _build_row_maps(groups, QUERY_SIDE, query_layout, num_heads, device)
        if key_layout is not query_layout:
            self.key_maps = _build_row_maps(groups, KEY_SIDE, key_layout, num_heads, device)

    def __call__(self, queries: Tensor, keys_values: Tensor | None) -> Tensor:
        """Return the context [blocks, block_size, attention_dim] in the layout of the queries."""
        queries, keys_values = split_projections(queries, keys_values)
        head_dim = queries.shape[-1] // self.num_heads
        inputs = []  # queries, keys and values, each as one tensor [tiles, heads, padded_length, head_dim] per group
        for side, packed in zip((QUERY_SIDE, KEY_SIDE, KEY_SIDE), (queries, *keys_values.chunk(2, -1)), strict=True):
            row_maps = self.key_maps if side == KEY_SIDE else self.query_maps
            tiled = _GatherRows.apply(packed.reshape(-1, head_dim), *row_maps)
            shapes = [shape[side] for shape in self.shapes]
            chunks = tiled.split([tile_count * num_heads * length for tile_count, num_heads, length in shapes])
            inputs.append([chunk.view(*shape, head_dim) for chunk, shape in zip(chunks, shapes, strict=True)])
        contexts = [
            self._compute_context(*group).reshape(-1, head_dim) for group in zip(*inputs, self.masks, strict=True)
        ]
        return _GatherRows.apply(torch.cat(contexts), *reversed(self.query_maps)).view(queries.shape)

    def _compute_context(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        mask = mask.to(queries.dtype)
        if queries.is_cpu and queries.dtype == torch.bfloat16:  # here the fused backward pass is many times slower
            weights = torch.add(mask, queries @ keys.mT, alpha=queries.shape[-1] ** -0.5).softmax(-1)
            return functional.dropout(weights, self.get_dropout()) @ values
        return functional.scaled_dot_product_attention(queries, keys, values, mask, self.get_dropout())


class _TileGroup:
    """Tiles of `tile_size` tokens, filled in order with `sentence_indices`. `lengths` is [2 sides, sentences]."""

    def __init__(self, sentence_indices: np.ndarray, lengths: np.ndarray, tile_size: int) -> None:
        self.sentence_indices, self.lengths = sentence_indices, lengths[:, sentence_indices]
        positions, tile_index, query_start, key_start = [], 0, 0, 0
        for query_length, key_length in self.lengths.T.tolist():
            if max(query_start + query_length, key_start + key_length) > tile_size:
                tile_index, query_start, key_start = tile_index + 1, 0, 0
            positions.append((tile_index, query_start, key_start))
            query_start, key_start = query_start + query_length, key_start + key_length
        self.tile_indices, *self.starts = np.array(positions).T
        self.tile_count = _round_up(tile_index + 1, 1 if tile_index < 8 else 4)
        self.padded_lengths = _round_up((self.starts + self.lengths).max(1), 16).tolist()

    def scatter_ranges(self, side: int, first_values: np.ndarray, step: int) -> np.ndarray:
        """Return [tiles, padded_length] with `first_values[i] + step * j` at token j of sentence i. Padding is -1."""
        lengths, values = self.lengths[side], np.full((self.tile_count, self.padded_lengths[side]), -1)
        offsets = compute_range_offsets(lengths)
        indices = np.repeat(self.tile_indices, lengths), np.repeat(self.starts[side], lengths) + offsets
        values[indices] = np.repeat(first_values, lengths) + step * offsets
        return values

    def build_mask(self, causal: bool) -> np.ndarray:
        """Return the additive mask [tiles, 1, queries, keys]. Padding queries are unmasked, to avoid a NaN softmax."""
        query_ids, key_ids = (self.scatter_ranges(side, self.sentence_indices, 0) for side in (QUERY_SIDE, KEY_SIDE))
        is_allowed = query_ids[:, :, None] == key_ids[:, None]
        if causal:
            is_allowed &= np.tri(*self.padded_lengths) > 0
        return np.where(is_allowed | (query_ids < 0)[:, :, None], np.float32(0), np.float32(-np.inf))[:, None]


class _RowMap(NamedTuple):
    """A conversion between two layouts."""

    input_rows: Tensor  # the input row of each output row
    padding_rows: Tensor  # the output rows that have no input row


def _build_row_maps(
    groups: list[_TileGroup], side: int, layout: PackedLayout, num_heads: int, device: torch.device
) -> list[_RowMap]:
    """Return the map from the packed [tokens, heads] to each group's [tiles, heads, padded_length], and its inverse."""
    token_indices = [group.scatter_ranges(side, layout.starts[group.sentence_indices], 1)[:, None] for group in groups]
    head_indices = np.arange(num_heads)[:, None]
    to_tiles = np.concatenate([(indices * num_heads + head_indices).ravel() for indices in token_indices])
    to_packed = np.full(np.prod(layout.shape) * num_heads, -1)
    to_packed[to_tiles[to_tiles >= 0]] = np.flatnonzero(to_tiles >= 0)
    return [
        _RowMap(copy_to_device(rows.clip(0), device), copy_to_device(np.flatnonzero(rows < 0), device))
        for rows in (to_tiles, to_packed)
    ]


class _GatherRows(torch.autograd.Function):
    """Applies `row_map`. No row is read twice, so the backward pass is a gather instead of autograd's scatter-add."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, row_map: _RowMap, inverse_map: _RowMap) -> Tensor:
        ctx.inverse_map = inverse_map
        return _gather_rows(inputs, row_map)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return _gather_rows(grad_output, ctx.inverse_map), None, None


def _gather_rows(inputs: Tensor, row_map: _RowMap) -> Tensor:
    return inputs.index_select(0, row_map.input_rows).index_fill_(0, row_map.padding_rows, 0)


def _round_up(value: Any, multiple: int) -> Any:
    return value + -value % multiple
