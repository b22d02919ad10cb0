"""Attention over packed sentences.

Each query attends to one range of keys, and each key is attended by one range of queries: that covers the encoder, the
causal decoder and cross-attention alike. A tile holds several sentences. Variable-length flash attention gives each
sentence its own tiles, which are mostly empty at the length of a sentence.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from mmnmt.nn.packing import PackedLayout, copy_to_device
from mmnmt.nn.tiled_attention import split_projections

TILE = 32
LAUNCH_OPTIONS = {"num_warps": 2, "num_stages": 2}
LOG2_E = tl.constexpr(1.4426950408889634)


class RangeAttention(NamedTuple):
    """An `AttentionFn`. Both tensors are [blocks, block_size, 2]: a start and an end, which are 0 for padding."""

    key_ranges: Tensor  # for each query
    query_ranges: Tensor  # for each key
    num_heads: int

    def __call__(self, queries: Tensor, keys_values: Tensor | None) -> Tensor:
        return _Attend.apply(queries, keys_values, *self)


def build_range_attention(
    queries: PackedLayout, keys: PackedLayout, causal: bool, num_heads: int, device: torch.device
) -> RangeAttention:
    """Let each sentence in the layout `queries` attend to the same sentence in `keys`."""
    key_ranges = _compute_ranges(queries, keys)
    query_ranges = key_ranges.copy() if keys is queries else _compute_ranges(keys, queries)
    if causal:
        key_ranges[..., 1] = queries.scatter_to_layout(queries.token_indices + 1, 0)
        query_ranges[..., 0] = keys.scatter_to_layout(keys.token_indices, 0)
    return RangeAttention(copy_to_device(key_ranges, device), copy_to_device(query_ranges, device), num_heads)


def _compute_ranges(layout: PackedLayout, other: PackedLayout) -> np.ndarray:
    bounds = (other.starts, other.starts + other.lengths)
    return np.stack([layout.scatter_to_layout(np.repeat(bound, layout.lengths), 0, np.int32) for bound in bounds], -1)


@triton.jit
def _load_ranges(ranges, rows):
    """Return each row's start and end, and the start and end of their union."""
    start, end = tl.load(ranges + 2 * rows), tl.load(ranges + 2 * rows + 1)
    return start[:, None], end[:, None], tl.min(tl.where(end > 0, start, 2**30)), tl.max(end)


@triton.jit
def _get_pointers(base, rows, stride, DIM: tl.constexpr):
    """Return pointers to this program's head in `rows`."""
    return base + rows[:, None].to(tl.int64) * stride + (tl.program_id(1) * DIM + tl.arange(0, DIM))[None, :]


@triton.jit
def _multiply_tiles(left, right):
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")


@triton.jit
def _attention_forward(
    queries, keys_values, ranges, context, log_sums, query_stride, key_stride, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    start, end, low, high = _load_ranges(ranges, rows)
    query = tl.load(_get_pointers(queries, rows, query_stride, DIM))
    row_max = tl.full([TILE], -1e30, tl.float32)
    row_sum = tl.zeros([TILE], tl.float32)
    mixed = tl.zeros([TILE, DIM], tl.float32)
    for first in range(low, high, TILE):
        columns = first + tl.arange(0, TILE)
        pointers = _get_pointers(keys_values, tl.minimum(columns, high - 1), key_stride, DIM)
        key, value = tl.load(pointers), tl.load(pointers + HEADS * DIM)
        mask = (columns[None, :] >= start) & (columns[None, :] < end)
        scores = tl.where(mask, _multiply_tiles(query, tl.trans(key)) * (scale * LOG2_E), -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_sum = row_sum * decay + tl.sum(weights, 1)
        mixed = mixed * decay[:, None] + _multiply_tiles(weights, value)
        row_max = new_max
    row_sum = tl.where(row_sum > 0, row_sum, 1.0)
    tl.store(_get_pointers(context, rows, HEADS * DIM, DIM), (mixed / row_sum[:, None]).to(query.dtype))
    tl.store(log_sums + rows * HEADS + tl.program_id(1), row_max + tl.log2(row_sum))


@triton.jit
def _attention_backward_queries(
    queries, keys_values, ranges, context, log_sums, grad_outputs, deltas, gradients,
    query_stride, key_stride, scale, HEADS: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    start, end, low, high = _load_ranges(ranges, rows)
    query = tl.load(_get_pointers(queries, rows, query_stride, DIM))
    grad_output = tl.load(_get_pointers(grad_outputs, rows, HEADS * DIM, DIM))
    log_sum = tl.load(log_sums + rows * HEADS + tl.program_id(1))
    output = tl.load(_get_pointers(context, rows, HEADS * DIM, DIM))
    delta = tl.sum(output.to(tl.float32) * grad_output.to(tl.float32), 1)
    tl.store(deltas + rows * HEADS + tl.program_id(1), delta)
    gradient = tl.zeros([TILE, DIM], tl.float32)
    for first in range(low, high, TILE):
        columns = first + tl.arange(0, TILE)
        pointers = _get_pointers(keys_values, tl.minimum(columns, high - 1), key_stride, DIM)
        key, value = tl.load(pointers), tl.load(pointers + HEADS * DIM)
        mask = (columns[None, :] >= start) & (columns[None, :] < end)
        weights = tl.where(
            mask, tl.exp2(_multiply_tiles(query, tl.trans(key)) * (scale * LOG2_E) - log_sum[:, None]), 0.0
        )
        gradient += _multiply_tiles(weights * (_multiply_tiles(grad_output, tl.trans(value)) - delta[:, None]), key)
    tl.store(_get_pointers(gradients, rows, query_stride, DIM), (gradient * scale).to(query.dtype))


@triton.jit
def _attention_backward_keys(
    queries, keys_values, ranges, log_sums, grad_outputs, deltas, gradients,
    query_stride, key_stride, scale, HEADS: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    start, end, low, high = _load_ranges(ranges, rows)
    pointers = _get_pointers(keys_values, rows, key_stride, DIM)
    key, value = tl.load(pointers), tl.load(pointers + HEADS * DIM)
    grad_key = tl.zeros([TILE, DIM], tl.float32)
    grad_value = tl.zeros([TILE, DIM], tl.float32)
    for first in range(low, high, TILE):
        columns = first + tl.arange(0, TILE)
        clamped = tl.minimum(columns, high - 1)
        query = tl.load(_get_pointers(queries, clamped, query_stride, DIM))
        grad_output = tl.load(_get_pointers(grad_outputs, clamped, HEADS * DIM, DIM))
        log_sum = tl.load(log_sums + clamped * HEADS + tl.program_id(1))
        delta = tl.load(deltas + clamped * HEADS + tl.program_id(1))
        mask = (columns[None, :] >= start) & (columns[None, :] < end)
        weights = tl.where(
            mask, tl.exp2(_multiply_tiles(key, tl.trans(query)) * (scale * LOG2_E) - log_sum[None, :]), 0.0
        )
        grad_value += _multiply_tiles(weights, grad_output)
        grad_key += _multiply_tiles(weights * (_multiply_tiles(value, tl.trans(grad_output)) - delta[None, :]), query)
    pointers = _get_pointers(gradients, rows, key_stride, DIM)
    tl.store(pointers, (grad_key * scale).to(key.dtype))
    tl.store(pointers + HEADS * DIM, grad_value.to(key.dtype))


def _get_grid(tokens: Tensor, num_heads: int) -> tuple[int, int]:
    return tokens.shape[0] * tokens.shape[1] // TILE, num_heads  # packing makes the count a multiple of the tile


def _get_sizes(queries: Tensor, keys_values: Tensor, num_heads: int) -> tuple[int, int, float, int, int, int]:
    head_dim = queries.shape[-1] // num_heads
    return queries.stride(1), keys_values.stride(1), head_dim**-0.5, num_heads, head_dim, TILE


class _Attend(torch.autograd.Function):
    """Each gradient has the strides of its input, so that of a fused projection needs no concatenation."""

    @staticmethod
    def forward(
        ctx: Any, first: Tensor, second: Tensor | None, key_ranges: Tensor, query_ranges: Tensor, num_heads: int
    ) -> Tensor:
        queries, keys_values = split_projections(first, second)
        context = queries.new_empty(queries.shape)
        log_sums = queries.new_empty((*queries.shape[:2], num_heads), dtype=torch.float32)
        sizes = _get_sizes(queries, keys_values, num_heads)
        _attention_forward[_get_grid(queries, num_heads)](
            queries, keys_values, key_ranges, context, log_sums, *sizes, **LAUNCH_OPTIONS
        )
        ctx.save_for_backward(first, second, key_ranges, query_ranges, context, log_sums)
        return context

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        first, second, key_ranges, query_ranges, context, log_sums = ctx.saved_tensors
        num_heads, grad_output, deltas = log_sums.shape[-1], grad_output.contiguous(), torch.empty_like(log_sums)
        gradients = torch.empty_like(first), None if second is None else torch.empty_like(second)
        queries, keys_values = split_projections(first, second)
        grad_queries, grad_keys_values = split_projections(*gradients)
        sizes = _get_sizes(queries, keys_values, num_heads)
        _attention_backward_queries[_get_grid(queries, num_heads)](
            queries, keys_values, key_ranges, context, log_sums, grad_output, deltas, grad_queries,
            *sizes, **LAUNCH_OPTIONS,
        )  # fmt: skip
        _attention_backward_keys[_get_grid(keys_values, num_heads)](
            queries, keys_values, query_ranges, log_sums, grad_output, deltas, grad_keys_values,
            *sizes, **LAUNCH_OPTIONS,
        )  # fmt: skip
        return *gradients, None, None, None
