"""Attention of one new token for each hypothesis over cached keys and values, which are addressed by index.

Beam search therefore reorders a small table of indices instead of the cache, and the hypotheses of a sentence share one
copy of its source.
"""

import triton
import triton.language as tl
from torch import Tensor

TILE = 16


@triton.jit
def _attend_cached(
    queries, cache, context, done, slots, starts, lengths, query_stride, max_length, scale,
    BEAM_SIZE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    row, sentence = tl.program_id(0).to(tl.int64), tl.program_id(0) // BEAM_SIZE
    columns = tl.program_id(1) * DIM + tl.arange(0, DIM)
    query = tl.load(queries + row * query_stride + columns).to(tl.float32) * scale
    is_active = tl.load(done + sentence) == 0
    if slots is not None:  # self-attention: `lengths` holds the new token's position, and `queries` its key and value
        length = tl.load(lengths).to(tl.int32) + 1
        new_slot = tl.load(slots + row * max_length + length - 1).to(tl.int64)
        if is_active:
            for part in tl.static_range(2):
                projected = tl.load(queries + row * query_stride + (part + 1) * HEADS * DIM + columns)
                tl.store(cache + (2 * new_slot + part) * HEADS * DIM + columns, projected)
        tl.debug_barrier()
    else:
        length = tl.load(lengths + sentence).to(tl.int32)
    row_max, row_sum = tl.full([], -1e30, tl.float32), tl.zeros([TILE], tl.float32)
    mixed = tl.zeros([TILE, DIM], tl.float32)
    for first in range(0, tl.where(is_active, length, 0), TILE):
        positions = first + tl.arange(0, TILE)
        is_valid = positions < length
        if slots is not None:
            indices = tl.load(slots + row * max_length + positions, is_valid, 0)
        else:
            indices = tl.load(starts + sentence) + positions
        pointers = cache + indices[:, None].to(tl.int64) * (2 * HEADS * DIM) + columns[None, :]
        keys, values = (
            tl.load(pointers, is_valid[:, None], 0.0),
            tl.load(pointers + HEADS * DIM, is_valid[:, None], 0.0),
        )
        scores = tl.where(is_valid, tl.sum(keys.to(tl.float32) * query[None, :], 1), -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores))
        weights, decay = tl.exp(scores - new_max), tl.exp(row_max - new_max)
        row_sum, row_max = row_sum * decay + weights, new_max
        mixed = mixed * decay + weights[:, None] * values.to(tl.float32)
    tl.store(context + row * HEADS * DIM + columns, tl.sum(mixed, 0) / tl.maximum(tl.sum(row_sum), 1e-30))


def attend_to_prefix(
    projected: Tensor, cache: Tensor, slots: Tensor, position: Tensor, done: Tensor, num_heads: int
) -> Tensor:
    """Store each hypothesis's new key and value in `cache`, and attend to its tokens up to `position` [1].

    `projected` is [rows, 1, 3 * dim]: query, key and value. `cache` is [slot_count, 2 * dim], and `slots`
    [rows, max_length] gives each token's row in it. Rows of sentences that are `done` [sentences] get zeros.
    """
    return _launch_kernel(projected, cache, done, slots, None, position, slots.shape[1], num_heads)


def attend_to_source(
    queries: Tensor, cache: Tensor, starts: Tensor, lengths: Tensor, done: Tensor, num_heads: int
) -> Tensor:
    """Attend from `queries` [rows, 1, dim] to the rows of `cache` that `starts` and `lengths` [sentences] delimit."""
    return _launch_kernel(queries, cache, done, None, starts, lengths, 0, num_heads)


def _launch_kernel(
    queries: Tensor,
    cache: Tensor,
    done: Tensor,
    slots: Tensor | None,
    starts: Tensor | None,
    lengths: Tensor,
    max_length: int,
    num_heads: int,
) -> Tensor:
    context = queries.new_empty((len(queries), 1, cache.shape[1] // 2))
    head_dim, beam_size = context.shape[2] // num_heads, len(queries) // len(done)
    _attend_cached[len(queries), num_heads](
        queries, cache, context, done, slots, starts, lengths, queries.stride(0), max_length, head_dim**-0.5,
        beam_size, num_heads, head_dim, TILE, num_warps=1,
    )  # fmt: skip
    return context
