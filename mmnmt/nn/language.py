"""The language-specific modules (Zhang et al. 2020). The language is always the target, in the encoder too.

Each has shared parameters plus a delta for each language that starts at zero, so that a low-resource language starts
from what all have learned. The deltas are one table, whose stored name is `differences`.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mmnmt.nn import hardware
from mmnmt.nn.config import NORM_EPSILON, ModelConfig
from mmnmt.nn.dropout import Dropout
from mmnmt.nn.packing import PackedTokens, copy_to_device
from mmnmt.nn.parameters import get_compute_dtype, lookup_embedding

DELTA_TABLE_SUFFIX = ".differences"  # ends the parameter name of each table of deltas


class LanguageSpecificLayerNorm(nn.Module):
    """Adds the previous sublayer's output to the residual stream, and normalizes the sum. A GPU fuses the two."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(config.embed_dim))
        self.bias = nn.Parameter(torch.zeros(config.embed_dim))
        self.differences = None
        if config.language_norm:
            self.differences = nn.Parameter(torch.zeros(config.num_languages, 2, config.embed_dim))
        self.dropout = Dropout(config.dropout)

    def get_affine(self, languages: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gain and the bias of each of `languages`, both [len(languages), embed_dim]."""
        if self.differences is None:
            return self.weight.expand(len(languages), -1), self.bias.expand(len(languages), -1)
        weight, bias = self.differences.index_select(0, languages).unbind(1)
        return self.weight + weight, self.bias + bias

    def forward(self, residual: Tensor, branch: Tensor | None, languages: Tensor) -> tuple[Tensor, Tensor]:
        """Return `residual + dropout(branch)` and its layer norm.

        Both inputs are [blocks, block_size, embed_dim], and `languages` is [blocks]. `branch` may be None.
        """
        if hardware.supports_kernels(residual.device):
            from mmnmt.nn.kernels.norm import AddAndNormalize

            probability, dtype = self.dropout.p * self.training, get_compute_dtype(residual)
            parameters = self.weight, self.bias, self.differences
            return AddAndNormalize.apply(residual, branch, *parameters, languages, probability, dtype)
        if branch is not None:
            residual = residual + self.dropout(branch)
        if self.differences is None:
            return residual, functional.layer_norm(residual, self.weight.shape, self.weight, self.bias, NORM_EPSILON)
        if residual.is_cpu:
            normalized = _Normalize.apply(residual.to(get_compute_dtype(residual)))  # the next product would cast it
        else:
            normalized = functional.layer_norm(residual, self.weight.shape, eps=NORM_EPSILON)
        weight, bias = (part[:, None].to(normalized.dtype) for part in self.get_affine(languages))
        return residual, torch.addcmul(bias, normalized, weight)


class _Normalize(torch.autograd.Function):
    """Differentiates from its output, which the gain's gradient needs anyway, so that its input need not be saved."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor) -> Tensor:
        normalized, _, inverse_std = torch.native_layer_norm(inputs, inputs.shape[-1:], None, None, NORM_EPSILON)
        ctx.save_for_backward(normalized, inverse_std)
        return normalized

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        normalized, inverse_std = ctx.saved_tensors
        statistics = torch.zeros_like(inverse_std), torch.ones_like(inverse_std)
        unscaled, *_ = torch.ops.aten.native_layer_norm_backward(
            grad_output, normalized, normalized.shape[-1:], *statistics, None, None, (True, False, False)
        )
        return unscaled.mul_(inverse_std)


class LanguageProjection(nn.Module):
    """One matrix for each language on the encoder's output. Its shared part is the identity."""

    row_ids: Tensor
    row_counts: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.differences = nn.Parameter(torch.zeros(config.num_languages, config.embed_dim, config.embed_dim))
        # Adam moves every entry by about the learning rate, which would outweigh the identity within a few updates.
        self.scale = config.embed_dim**-0.5
        row_ids = np.arange(config.num_languages * config.embed_dim, dtype=np.int32).reshape(config.num_languages, -1)
        self.register_buffer("row_ids", torch.from_numpy(row_ids), persistent=False)
        row_counts = np.full(config.num_languages, config.embed_dim, np.int32)
        self.register_buffer("row_counts", torch.from_numpy(row_counts), persistent=False)

    def get_matrices(self, languages: Tensor) -> Tensor:
        """Return [len(languages), embed_dim, embed_dim], to multiply from the right."""
        identity = torch.eye(self.differences.shape[1], device=languages.device, dtype=self.differences.dtype)
        return torch.add(identity, lookup_embedding(self.differences, languages), alpha=self.scale)

    def forward(self, hidden_states: Tensor, tokens: PackedTokens) -> Tensor:
        if hardware.supports_kernels(hidden_states.device):
            from mmnmt.nn.kernels.segment_matmul import ProjectByLanguage, RowSubsets

            subsets = RowSubsets(self.row_ids, self.row_counts, tokens.languages, hidden_states.shape[1])
            outputs = ProjectByLanguage.apply(hidden_states.flatten(0, 1), self.differences, subsets, self.scale)
            return outputs.view(hidden_states.shape)
        segments = tokens.layout.segments
        parts = hidden_states.split([segment.block_count for segment in segments])
        matrices = self.get_matrices(
            copy_to_device(np.array([segment.language for segment in segments]), hidden_states.device)
        )
        return torch.cat([part @ matrix for part, matrix in zip(parts, matrices, strict=True)])
