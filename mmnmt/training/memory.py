"""Estimates the GPU memory of training, to choose the micro-batch size."""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist

from mmnmt.data.examples import Examples
from mmnmt.nn.transformer import Transformer

DEFAULT_MAX_TOKENS = 4096  # where memory is not estimated; on a CPU, larger micro-batches are no faster
MAX_USEFUL_TOKENS = 2**17  # larger micro-batches are no faster on a GPU either
# The rest of the free memory is for the optimizer's temporaries, the search's cache, validation and fragmentation.
USABLE_MEMORY_FRACTION = 0.75
SOURCE_LENGTH_MARGIN = 1.25  # the sources of a micro-batch may be this much longer than the mean without a split
LOGITS_CHUNK_BYTES = 2**30


@dataclass(frozen=True)
class MemoryBudget:
    """The memory that one micro-batch's activations may take, and what each token of it takes."""

    available_bytes: float
    source_token_bytes: float
    target_token_bytes: float

    def compute_max_tokens(self, source_ratio: float) -> int:
        """Return the most target tokens that fit, given `source_ratio` source tokens for each on average."""
        token_bytes = self.target_token_bytes + SOURCE_LENGTH_MARGIN * source_ratio * self.source_token_bytes
        return max(256, min(int(self.available_bytes / token_bytes), MAX_USEFUL_TOKENS))

    def count_parts(self, examples: Examples) -> int:
        """Return the number of parts into which `examples` must be split to fit: 1 unless their sources are long."""
        source_tokens = len(examples.sources.ids) + 2 * len(examples)
        needed_bytes = source_tokens * self.source_token_bytes + examples.target_token_count * self.target_token_bytes
        return min(math.ceil(needed_bytes / max(self.available_bytes, 2**28)), len(examples))


def estimate_budget(model: Transformer, dtype: torch.dtype, state_bytes: float, free_bytes: float) -> MemoryBudget:
    """Estimate the budget of `model`, computing in `dtype`, on a device with `free_bytes` beside its weights.

    `state_bytes` is the size of the optimizer's state and the moving average, for each parameter on this rank.
    """
    config, item_bytes = model.config, dtype.itemsize
    norm = config.embed_dim * (4 + item_bytes)  # the residual stream in fp32, and the normalized input of the sublayer
    attention = config.attention_dim * item_bytes  # one of queries, keys, values and context
    ffn = config.ffn_dim * item_bytes * (2.5 if config.activation_dropout else 1)
    encoder_layer, decoder_layer = 2 * norm + 4 * attention + ffn, 3 * norm + 6 * attention + ffn
    cross_attention = 2 * attention * config.decoder_layers  # the source's keys and values
    backward = 2 * ffn + 3 * norm  # the gradients that are alive at one time
    if model.checkpoint_activations:
        source = config.encoder_layers * norm + encoder_layer
        target = config.decoder_layers * norm + decoder_layer
    else:
        source, target = config.encoder_layers * encoder_layer, config.decoder_layers * decoder_layer
    factor = 1.1 if model.has_static_shapes else 2.5  # attention in plain torch keeps padded copies and masks
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    fixed_bytes = parameter_count * (4 + item_bytes + state_bytes) + 4 * model.embedding.weight.numel()
    return MemoryBudget(
        USABLE_MEMORY_FRACTION * (free_bytes - fixed_bytes) - LOGITS_CHUNK_BYTES,
        factor * (source + 2 * norm + cross_attention),
        factor * (target + 2 * norm + backward),
    )


def get_free_bytes(device: torch.device) -> int:
    """Return the least free memory of any rank's `device`, so that all ranks choose the same micro-batch size."""
    free_bytes = torch.tensor(torch.cuda.mem_get_info(device)[0], device=device)
    if dist.is_initialized():
        dist.all_reduce(free_bytes, dist.ReduceOp.MIN)
    return int(free_bytes)
