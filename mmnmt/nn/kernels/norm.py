"""Dropout, the residual addition and the language-specific layer norm, fused into one pass in each direction."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmnmt.nn.config import NORM_EPSILON
from mmnmt.nn.parameters import get_gradient_buffer

TILE_ELEMENTS = 2048
EPSILON = tl.constexpr(NORM_EPSILON)


@triton.jit
def _apply_dropout(values, seed, rows, probability, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The mask depends only on `seed` and the position, so the backward pass computes it again."""
    counters = rows[:, None] * (COLUMNS // 4) + tl.arange(0, COLUMNS // 4)[None, :]
    first, second, third, fourth = tl.rand4x(tl.load(seed), counters, 7)
    uniform = tl.reshape(tl.join(tl.join(first, second), tl.join(third, fourth)), [ROWS, COLUMNS])
    return tl.where(uniform >= probability, values * (1 / (1 - probability)), 0.0)


@triton.jit
def _normalize_rows(values, mask, DIM: tl.constexpr):
    centered = tl.where(mask, values - tl.sum(values, 1)[:, None] / DIM, 0.0)
    inverse_std = tl.rsqrt(tl.sum(centered * centered, 1) / DIM + EPSILON)[:, None]
    return centered * inverse_std, inverse_std


@triton.jit
def _load_affine(shared, deltas, language, part: tl.constexpr, columns, DIM: tl.constexpr):
    """Load the gain (`part` 0) or the bias (`part` 1) of `language`."""
    values = tl.load(shared + columns, columns < DIM, 0.0)
    if deltas is not None:
        values += tl.load(deltas + (2 * language + part) * DIM + columns, columns < DIM, 0.0)
    return values[None, :]


@triton.jit
def _norm_forward(
    residual, branch, weight, bias, deltas, languages, seed, summed, outputs, probability,
    BLOCK_SIZE: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    offsets, mask = rows[:, None].to(tl.int64) * DIM + columns[None, :], columns[None, :] < DIM
    values = tl.load(residual + offsets, mask, 0.0)
    if branch is not None:
        added = tl.load(branch + offsets, mask, 0.0).to(tl.float32)
        if seed is not None:
            added = _apply_dropout(added, seed, rows, probability, ROWS, COLUMNS)
        values += added
    tl.store(summed + offsets, values, mask)
    language = tl.load(languages + tl.program_id(0) * ROWS // BLOCK_SIZE)
    normalized, _ = _normalize_rows(values, mask, DIM)
    normalized *= _load_affine(weight, deltas, language, 0, columns, DIM)
    tl.store(outputs + offsets, normalized + _load_affine(bias, deltas, language, 1, columns, DIM), mask)


@triton.jit
def _norm_backward(
    summed, grad_summed, grad_outputs, weight, deltas, languages, seed,
    grad_residual, grad_branch, grad_weight, grad_bias, grad_deltas, probability,
    BLOCK_SIZE: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One program handles one block, whose tokens share a language."""
    columns, language = tl.arange(0, COLUMNS), tl.load(languages + tl.program_id(0))
    gain, mask = _load_affine(weight, deltas, language, 0, columns, DIM), columns[None, :] < DIM
    gain_sums, bias_sums = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for first_row in range(0, BLOCK_SIZE, ROWS):
        rows = tl.program_id(0) * BLOCK_SIZE + first_row + tl.arange(0, ROWS)
        offsets = rows[:, None].to(tl.int64) * DIM + columns[None, :]
        values = tl.load(summed + offsets, mask, 0.0)
        grad_output = tl.load(grad_outputs + offsets, mask, 0.0).to(tl.float32)
        gradient = tl.zeros([ROWS, COLUMNS], tl.float32)
        if grad_summed is not None:
            gradient = tl.load(grad_summed + offsets, mask, 0.0)
        normalized, inverse_std = _normalize_rows(values, mask, DIM)
        gain_sums += grad_output * normalized
        bias_sums += grad_output
        scaled = grad_output * gain
        mean_parts = tl.sum(scaled, 1)[:, None] + normalized * tl.sum(scaled * normalized, 1)[:, None]
        gradient += (scaled - mean_parts / DIM) * inverse_std
        tl.store(grad_residual + offsets, gradient, mask)
        if grad_branch is not None:
            if seed is not None:
                gradient = _apply_dropout(gradient, seed, rows, probability, ROWS, COLUMNS)
            tl.store(grad_branch + offsets, gradient, mask)
    gain_sum, bias_sum = tl.sum(gain_sums, 0), tl.sum(bias_sums, 0)
    tl.atomic_add(grad_weight + columns, gain_sum, columns < DIM, sem="relaxed")
    tl.atomic_add(grad_bias + columns, bias_sum, columns < DIM, sem="relaxed")
    if deltas is not None:
        tl.atomic_add(grad_deltas + 2 * language * DIM + columns, gain_sum, columns < DIM, sem="relaxed")
        tl.atomic_add(grad_deltas + (2 * language + 1) * DIM + columns, bias_sum, columns < DIM, sem="relaxed")


def _get_launch_options(hidden_states: Tensor) -> dict[str, int]:
    _, block_size, dim = hidden_states.shape
    columns = max(4, triton.next_power_of_2(dim))
    rows = max(1, min(block_size, TILE_ELEMENTS // columns))
    return {"BLOCK_SIZE": block_size, "DIM": dim, "ROWS": rows, "COLUMNS": columns, "num_warps": 4}


class AddAndNormalize(torch.autograd.Function):
    """Computes `summed = residual + dropout(branch)` in fp32, and its layer norm in `dtype`.

    `residual` and `branch` (which may be None) are [blocks, block_size, dim], with a power of two as `block_size`.
    `languages` is [blocks], and `deltas` is [languages, 2, dim] or None.
    """

    @staticmethod
    def forward(
        ctx: Any,
        residual: Tensor,
        branch: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        deltas: Tensor | None,
        languages: Tensor,
        probability: float,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        summed, outputs = torch.empty_like(residual), torch.empty_like(residual, dtype=dtype)
        seed = torch.randint(2**62, (1,), device=residual.device) if probability and branch is not None else None
        options = _get_launch_options(residual)
        _norm_forward[(len(residual) * options["BLOCK_SIZE"] // options["ROWS"],)](
            residual, branch, weight, bias, deltas, languages, seed, summed, outputs, float(probability), **options
        )
        ctx.parameters, ctx.probability = (weight, bias, deltas), float(probability)
        ctx.branch_dtype = None if branch is None else branch.dtype
        ctx.save_for_backward(summed, languages, seed)
        ctx.set_materialize_grads(False)  # the last norm's `summed` is unused
        return summed, outputs

    @staticmethod
    def backward(ctx: Any, grad_summed: Tensor | None, grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (summed, languages, seed), (weight, _, deltas) = ctx.saved_tensors, ctx.parameters
        grad_residual, grad_summed = torch.empty_like(summed), None if grad_summed is None else grad_summed.contiguous()
        grad_branch = None if ctx.branch_dtype is None else torch.empty_like(summed, dtype=ctx.branch_dtype)
        pairs = [(None, None) if tensor is None else get_gradient_buffer(tensor) for tensor in ctx.parameters]
        buffers, gradients = zip(*pairs, strict=True)
        _norm_backward[(len(summed),)](
            summed, grad_summed, grad_outputs.contiguous(), weight, deltas, languages, seed,
            grad_residual, grad_branch, *buffers, ctx.probability, **_get_launch_options(summed),
        )  # fmt: skip
        return grad_residual, grad_branch, *gradients, None, None, None
