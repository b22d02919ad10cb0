"""Attention within each sentence of a packed batch.

An `AttentionFn` is built once for a batch and used by every layer. It takes queries [blocks, block_size, dim] and
concatenated keys and values [blocks, block_size, 2 * dim], and returns the context in the queries' shape. For
self-attention it takes one tensor that concatenates all three, and None.
"""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from mmnmt.nn import hardware
from mmnmt.nn.config import ModelConfig
from mmnmt.nn.packing import PackedLayout
from mmnmt.nn.tiled_attention import TiledAttention

type AttentionFn = Callable[[Tensor, Tensor | None], Tensor]


def attend_padded(queries: Tensor, keys_values: Tensor, num_heads: int, mask: Tensor | None) -> Tensor:
    """Attend from `queries` [sentences, query_length, dim] to `keys_values` [sentences, key_length, 2 * dim]."""
    keys, values = keys_values.unflatten(-1, (2, num_heads, -1)).permute(2, 0, 3, 1, 4)
    queries = queries.unflatten(-1, (num_heads, -1)).transpose(1, 2)
    return functional.scaled_dot_product_attention(queries, keys, values, mask).transpose(1, 2).flatten(2)


def supports_attention_kernels(config: ModelConfig, device: torch.device) -> bool:
    """Return whether the Triton attention kernels, which have no dropout, can run this model's heads on `device`."""
    return hardware.supports_kernels(device) and config.attention_dim // config.num_heads in (16, 32, 64, 128)


def build_attention(
    queries: PackedLayout,
    keys: PackedLayout,
    causal: bool,
    config: ModelConfig,
    get_dropout: Callable[[], float],
    device: torch.device,
) -> AttentionFn:
    """Let each sentence in the layout `queries` attend to the same sentence in `keys`.

    `get_dropout` is called when attention runs, because a training batch may be packed while the model is validating.
    """
    if supports_attention_kernels(config, device) and not config.attention_dropout:
        from mmnmt.nn.kernels.attention import build_range_attention

        return cast(AttentionFn, build_range_attention(queries, keys, causal, config.num_heads, device))
    return TiledAttention(queries, keys, causal, config.num_heads, get_dropout, device)
