"""Kernels over the logits of `score_rows`, whose rows differ in length: cross-entropy and top-k selection."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmnmt.nn.kernels.segment_matmul import RowSubsets

TILE = 2048


@triton.jit
def _compute_log_normalizer(logits, size, TILE: tl.constexpr):
    maxima, sums = tl.full([TILE], -1e30, tl.float32), tl.zeros([TILE], tl.float32)
    for first in range(0, size, TILE):
        values = _load_logits(logits, first + tl.arange(0, TILE), size)
        maxima = tl.maximum(maxima, values)
    row_max = tl.max(maxima)
    for first in range(0, size, TILE):
        sums += tl.exp(_load_logits(logits, first + tl.arange(0, TILE), size) - row_max)
    return row_max + tl.log(tl.sum(sums))


@triton.jit
def _load_logits(logits, columns, size):
    values = tl.load(logits + columns, columns < tl.cdiv(size, 16) * 16, 0.0)  # an aligned mask allows wide loads
    return tl.where(columns < size, values.to(tl.float32), -float("inf"))


@triton.jit
def _cross_entropy(
    logits, labels, losses, token_nll, ids, sizes, block_subsets, max_size, smoothing,
    BLOCK_SIZE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    subset, label = tl.load(block_subsets + row // BLOCK_SIZE), tl.load(labels + row).to(tl.int32)
    size = tl.load(sizes + subset)
    logits += row.to(tl.int64) * max_size
    log_normalizer = _compute_log_normalizer(logits, size, TILE)
    label_logits, logit_sums = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    for first in range(0, size, TILE):
        columns = first + tl.arange(0, TILE)
        values, is_stored = _load_logits(logits, columns, size), columns < tl.cdiv(size, 16) * 16
        is_label = (tl.load(ids + subset * max_size + columns, is_stored, 0) == label) & (columns < size)
        label_logits += tl.where(is_label, values, 0.0)
        logit_sums += tl.where(columns < size, values, 0.0)
        gradient = tl.exp(values - log_normalizer) - smoothing / size - tl.where(is_label, 1 - smoothing, 0.0)
        tl.store(logits + columns, tl.where((columns < size) & (label >= 0), gradient, 0.0), is_stored)
    nll = log_normalizer - tl.sum(label_logits)
    loss = (1 - smoothing) * nll + smoothing * (log_normalizer - tl.sum(logit_sums) / size)
    tl.store(losses + row, tl.where(label >= 0, loss, 0.0))
    tl.store(token_nll + row, tl.where(label >= 0, nll, 0.0))


@triton.jit
def _select_top(
    logits, log_probs, token_ids, ids, sizes, block_subsets, max_size, count, TILE: tl.constexpr
):  # fmt: skip
    """Each pass over the row finds the best entry after the previous one, ordered by value and then by column."""
    row = tl.program_id(0)
    subset = tl.load(block_subsets + row)
    size = tl.load(sizes + subset)
    logits += row.to(tl.int64) * max_size
    log_normalizer = _compute_log_normalizer(logits, size, TILE)
    last_value, last_column = tl.full([], float("inf"), tl.float32), tl.full([], -1, tl.int32)
    for rank in range(count):
        best_values, best_columns = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.int32)
        for first in range(0, size, TILE):
            columns = first + tl.arange(0, TILE)
            values = _load_logits(logits, columns, size)
            is_after = (values < last_value) | ((values == last_value) & (columns > last_column))
            is_better = is_after & (values > best_values)
            best_values = tl.where(is_better, values, best_values)
            best_columns = tl.where(is_better, columns, best_columns)
        last_value = tl.max(best_values)
        last_column = tl.min(tl.where(best_values == last_value, best_columns, size - 1))
        tl.store(log_probs + row * count + rank, last_value - log_normalizer)
        tl.store(token_ids + row * count + rank, tl.load(ids + subset * max_size + last_column))


def compute_cross_entropy(
    logits: Tensor, labels: Tensor, subsets: RowSubsets, smoothing: float, losses: Tensor, token_nll: Tensor
) -> None:
    """Write the smoothed `losses` and the `token_nll` of `labels` [tokens], and replace `logits` by their gradient.

    `logits` is [tokens, max_size], with a multiple of 16 as `max_size`. A negative label gives zeros.
    """
    _cross_entropy[(len(logits),)](
        logits, labels, losses, token_nll, *subsets[:3], logits.shape[1], float(smoothing), subsets.block_size, TILE
    )


def select_top_tokens(logits: Tensor, subsets: RowSubsets, count: int) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities and the ids of each row's `count` best tokens, both [rows, count]."""
    log_probs, token_ids = (
        logits.new_empty((len(logits), count)),
        logits.new_empty((len(logits), count), dtype=torch.long),
    )
    _select_top[(len(logits),)](logits, log_probs, token_ids, *subsets[:3], logits.shape[1], count, TILE)
    return log_probs, token_ids
