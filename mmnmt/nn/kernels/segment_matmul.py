"""Matrix products in which each token uses its own subset of a table's rows, with all subsets in one launch.

They serve the output layer, whose subsets are the target shortlists, and the encoder projection, whose subsets are the
languages' matrices. Consecutive tokens with one subset form a segment. The kernels find the segments themselves, so
the launch does not depend on them, and a tile that spans several is computed once for each.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmnmt.nn.parameters import get_compute_weight, get_gradient_buffer

LARGE_TILES = (128, 128, 64, 8, 3)
ACCUMULATION_TOKENS = 2048  # summed by one program before it adds to the table's gradient


class RowSubsets(NamedTuple):
    """Which rows of a table each token uses."""

    ids: Tensor  # [subsets, max_size] int32, padded with any valid row
    sizes: Tensor  # [subsets] int32
    block_subsets: Tensor  # [blocks]: the subset of each block of consecutive tokens
    block_size: int


@triton.jit
def _find_segment(block_subsets, sizes, rows, start, end, BLOCK_SIZE: tl.constexpr, ALIGNMENT: tl.constexpr):
    """Return the subset of token `start`, its size rounded up to `ALIGNMENT`, and the end of its segment."""
    subset = tl.load(block_subsets + start // BLOCK_SIZE)
    subsets = tl.load(block_subsets + tl.minimum(rows, end - 1) // BLOCK_SIZE)
    size = tl.cdiv(tl.load(sizes + subset), ALIGNMENT) * ALIGNMENT  # the compiler can then vectorize masked loads
    return subset, size, tl.min(tl.where((rows > start) & (subsets != subset), rows, end))


@triton.jit(do_not_specialize=["token_count"])
def _score_rows(
    inputs, table, outputs, ids, sizes, block_subsets, token_count, max_size,
    DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, ALIGNMENT: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    start, first_column = tl.program_id(1) * TILE_M, tl.program_id(0) * TILE_N
    end = tl.minimum(start + TILE_M, token_count)
    rows, columns = start + tl.arange(0, TILE_M), first_column + tl.arange(0, TILE_N)
    input_rows = inputs + tl.minimum(rows, end - 1)[:, None].to(tl.int64) * DIM
    while start < end:
        subset, size, stop = _find_segment(block_subsets, sizes, rows, start, end, BLOCK_SIZE, ALIGNMENT)
        if first_column < size:
            table_ids = tl.load(ids + subset * max_size + columns, columns < size, 0)
            table_rows = table + table_ids[None, :].to(tl.int64) * DIM
            sums = tl.zeros([TILE_M, TILE_N], tl.float32)
            for first in range(0, DIM, TILE_K):
                inner = first + tl.arange(0, TILE_K)
                left = tl.load(input_rows + inner[None, :], inner[None, :] < DIM, 0.0)
                right = tl.load(table_rows + inner[:, None], inner[:, None] < DIM, 0.0)
                sums = tl.dot(left, right, sums, input_precision="ieee")
            mask = ((rows >= start) & (rows < stop))[:, None] & (columns < size)[None, :]
            tl.store(outputs + rows[:, None].to(tl.int64) * max_size + columns[None, :], sums, mask)
        start = stop


@triton.jit(do_not_specialize=["token_count"])
def _combine_rows(
    coefficients, table, outputs, ids, sizes, block_subsets, token_count, max_size,
    DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, ALIGNMENT: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    start = tl.program_id(1) * TILE_M
    end = tl.minimum(start + TILE_M, token_count)
    rows, columns = start + tl.arange(0, TILE_M), tl.program_id(0) * TILE_N + tl.arange(0, TILE_N)
    coefficient_rows = coefficients + tl.minimum(rows, end - 1)[:, None].to(tl.int64) * max_size
    while start < end:
        subset, size, stop = _find_segment(block_subsets, sizes, rows, start, end, BLOCK_SIZE, ALIGNMENT)
        sums = tl.zeros([TILE_M, TILE_N], tl.float32)
        for first in range(0, size, TILE_K):
            inner = first + tl.arange(0, TILE_K)
            table_ids = tl.load(ids + subset * max_size + inner, inner < size, 0)
            left = tl.load(coefficient_rows + inner[None, :], inner[None, :] < size, 0.0)
            right = tl.load(
                table + table_ids[:, None].to(tl.int64) * DIM + columns[None, :], columns[None, :] < DIM, 0.0
            )
            sums = tl.dot(left, right, sums, input_precision="ieee")
        mask = ((rows >= start) & (rows < stop))[:, None] & (columns < DIM)[None, :]
        tl.store(outputs + rows[:, None].to(tl.int64) * DIM + columns[None, :], sums, mask)
        start = stop


@triton.jit(do_not_specialize=["token_count"])
def _accumulate_rows(
    coefficients, inputs, gradient, ids, sizes, block_subsets, token_count, max_size, scale, TOKENS: tl.constexpr,
    DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, ALIGNMENT: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    start, first_entry = tl.program_id(2) * TOKENS, tl.program_id(1) * TILE_M
    end = tl.minimum(start + TOKENS, token_count)
    block_starts = start + tl.arange(0, TOKENS // BLOCK_SIZE) * BLOCK_SIZE
    entries, columns = first_entry + tl.arange(0, TILE_M), tl.program_id(0) * TILE_N + tl.arange(0, TILE_N)
    while start < end:
        subset, size, stop = _find_segment(block_subsets, sizes, block_starts, start, end, BLOCK_SIZE, ALIGNMENT)
        if first_entry < size:
            sums = tl.zeros([TILE_M, TILE_N], tl.float32)
            for first in range(start, stop, TILE_K):
                rows = (first + tl.arange(0, TILE_K)).to(tl.int64)
                left_mask = (entries < size)[:, None] & (rows < stop)[None, :]
                left = tl.load(coefficients + rows[None, :] * max_size + entries[:, None], left_mask, 0.0)
                right_mask = (rows < stop)[:, None] & (columns < DIM)[None, :]
                right = tl.load(inputs + rows[:, None] * DIM + columns[None, :], right_mask, 0.0)
                sums = tl.dot(left, right, sums, input_precision="ieee")
            table_ids = tl.load(ids + subset * max_size + entries, entries < size, 0)
            pointers = gradient + table_ids[:, None].to(tl.int64) * DIM + columns[None, :]
            tl.atomic_add(pointers, sums * scale, (entries < size)[:, None] & (columns < DIM)[None, :], sem="relaxed")
        start = stop


def _get_launch_options(inputs: Tensor, dim: int, subsets: RowSubsets) -> dict[str, int]:
    is_large = inputs.element_size() == 2 and len(inputs) > 256
    values = LARGE_TILES if is_large else (16, 64, 256 // inputs.element_size(), 4, 3)
    options = dict(zip(("TILE_M", "TILE_N", "TILE_K", "num_warps", "num_stages"), values, strict=True))
    return options | {"DIM": dim, "BLOCK_SIZE": subsets.block_size, "ALIGNMENT": math.gcd(subsets.ids.shape[1], 16)}


def score_rows(inputs: Tensor, table: Tensor, subsets: RowSubsets, dtype: torch.dtype | None = None) -> Tensor:
    """Return [tokens, max_size]: the product of `inputs` [tokens, dim] with each row of the token's subset.

    The columns beyond the subset's size are undefined. The result has `dtype`, by default that of `inputs`.
    """
    max_size, options = subsets.ids.shape[1], _get_launch_options(inputs, table.shape[1], subsets)
    outputs = inputs.new_empty((len(inputs), max_size), dtype=dtype)
    grid = triton.cdiv(max_size, options["TILE_N"]), triton.cdiv(len(inputs), options["TILE_M"])
    _score_rows[grid](inputs, table, outputs, *subsets[:3], len(inputs), max_size, **options)
    return outputs


def combine_rows(coefficients: Tensor, table: Tensor, subsets: RowSubsets, outputs: Tensor) -> None:
    """Write to `outputs` [tokens, dim] the sum of each token's rows, weighted by `coefficients` [tokens, max_size].

    The coefficients between a subset's size and the next multiple of 16 must be zero.
    """
    options = _get_launch_options(coefficients, table.shape[1], subsets)
    grid = triton.cdiv(table.shape[1], options["TILE_N"]), triton.cdiv(len(outputs), options["TILE_M"])
    _combine_rows[grid](coefficients, table, outputs, *subsets[:3], *coefficients.shape, **options)


def accumulate_rows(coefficients: Tensor, inputs: Tensor, subsets: RowSubsets, gradient: Tensor, scale: float) -> None:
    """Add `scale * coefficients.T @ inputs` of each segment to its rows of `gradient` [rows, dim].

    `coefficients` is as in `combine_rows`, and `inputs` is [tokens, dim].
    """
    (token_count, max_size), dim = coefficients.shape, inputs.shape[1]
    options = _get_launch_options(inputs, dim, subsets)
    tile_counts = triton.cdiv(dim, options["TILE_N"]), triton.cdiv(max_size, options["TILE_M"])
    _accumulate_rows[(*tile_counts, triton.cdiv(token_count, ACCUMULATION_TOKENS))](
        coefficients, inputs, gradient, *subsets[:3], token_count, max_size, scale, ACCUMULATION_TOKENS, **options
    )


class ProjectByLanguage(torch.autograd.Function):
    """Computes `inputs + scale * inputs @ deltas[language]` for `inputs` [tokens, dim]."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, deltas: Tensor, subsets: RowSubsets, scale: float) -> Tensor:
        table, outputs = get_compute_weight(deltas, inputs.dtype).flatten(0, 1), torch.empty_like(inputs)
        combine_rows(inputs, table, subsets, outputs)
        ctx.deltas, ctx.subsets, ctx.scale = deltas, subsets, scale
        ctx.save_for_backward(inputs, table)
        return torch.add(inputs, outputs, alpha=scale, out=outputs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        (inputs, table), grad_output, grad_deltas = ctx.saved_tensors, grad_output.contiguous(), None
        if ctx.needs_input_grad[1]:
            buffer, grad_deltas = get_gradient_buffer(ctx.deltas)
            accumulate_rows(inputs, grad_output, ctx.subsets, buffer, ctx.scale)
        return grad_output.add(score_rows(grad_output, table, ctx.subsets), alpha=ctx.scale), grad_deltas, None, None
