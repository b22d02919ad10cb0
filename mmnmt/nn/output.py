"""The output layer: the embedding's rows in the target's shortlist, fused with label-smoothed cross-entropy."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mmnmt.nn import hardware
from mmnmt.nn.packing import LanguageSegment, PackedTokens
from mmnmt.nn.parameters import allocate_gradient, get_compute_dtype, get_compute_weight

if TYPE_CHECKING:
    from mmnmt.nn.kernels.segment_matmul import RowSubsets

ALIGNMENT = 64  # of a shortlist's size, for the matrix units
PADDING_LOGIT = -1e4  # finite, so that a weight of zero gives zero
CPU_CHUNK_LOGITS, GPU_CHUNK_LOGITS = 2**20, 2**28
MIN_CHUNK_TOKENS = 512  # each chunk reads and writes all of the shortlist's weights

type Gradients = tuple[Tensor, Tensor]  # of the hidden states [tokens, embed_dim] and of the embedding


class OutputLayer(nn.Module):
    """Holds the sorted token ids that each language may generate. They are stored with the vocabulary.

    Languages that were given the same array share one shortlist, as they do under a full output layer.
    """

    ids: Tensor  # [shortlists, max_size] int32; the last id of each is repeated
    sizes: Tensor  # [shortlists] int32
    language_shortlists: Tensor  # [languages]

    def __init__(self, allowed_ids: Sequence[np.ndarray]) -> None:
        super().__init__()
        distinct = {id(ids): ids for ids in allowed_ids}
        self.shortlist_indices = np.array([list(distinct).index(id(ids)) for ids in allowed_ids])
        self.shortlist_sizes = np.array([len(ids) for ids in distinct.values()], np.int32)
        max_size = _align_size(int(self.shortlist_sizes.max()))
        table = np.array([np.pad(ids, (0, max_size - len(ids)), "edge") for ids in distinct.values()], np.int32)
        buffers = {"ids": table, "sizes": self.shortlist_sizes, "language_shortlists": self.shortlist_indices}
        for name, array in buffers.items():
            self.register_buffer(name, torch.from_numpy(array), persistent=False)

    def get_token_ids(self, language: int) -> Tensor:
        """Return the ids that `language` may generate, in ascending order."""
        index = self.shortlist_indices[language]
        return self.ids[index, : self.shortlist_sizes[index]]

    def get_row_subsets(self, languages: Tensor, block_size: int) -> "RowSubsets":
        """Return the kernels' description of the shortlists of `languages` [blocks]."""
        from mmnmt.nn.kernels.segment_matmul import RowSubsets

        return RowSubsets(self.ids, self.sizes, self.language_shortlists[languages], block_size)

    def compute_loss(
        self, hidden_states: Tensor, embedding: Tensor, labels: Tensor, tokens: PackedTokens, smoothing: float
    ) -> tuple[Tensor, Tensor]:
        """Return the summed loss, and each token's negative log-likelihood [blocks * block_size].

        `hidden_states` is [blocks, block_size, embed_dim]. `labels` is [blocks, block_size], and negative for padding.
        """
        compute = self._run_kernels if hardware.supports_kernels(embedding.device) else self._run_segments
        inputs = hidden_states.flatten(0, 1).to(get_compute_dtype(hidden_states))
        with hardware.autocast_to(torch.float32, embedding.device):
            compute = partial(compute, labels.flatten(), tokens, smoothing)
            return _FusedLoss.apply(inputs, embedding, compute, torch.is_grad_enabled())

    def _run_kernels(
        self,
        labels: Tensor,
        tokens: PackedTokens,
        smoothing: float,
        inputs: Tensor,
        embedding: Tensor,
        gradients: Gradients | None,
    ) -> tuple[Tensor, Tensor]:
        from mmnmt.nn.kernels.segment_matmul import accumulate_rows, combine_rows, score_rows
        from mmnmt.nn.kernels.softmax import compute_cross_entropy

        (block_count, block_size), table = tokens.ids.shape, get_compute_weight(embedding, inputs.dtype)
        losses, token_nll = inputs.new_empty((2, len(inputs)), dtype=torch.float32)
        chunk_count = -(-len(inputs) * self.ids.shape[1] // GPU_CHUNK_LOGITS)
        step = -(-block_count // (8 * chunk_count)) * 8
        for first_block in range(0, block_count, step):
            subsets = self.get_row_subsets(tokens.languages[first_block : first_block + step], block_size)
            chunk = slice(first_block * block_size, (first_block + step) * block_size)
            logits = score_rows(inputs[chunk], table, subsets)
            compute_cross_entropy(logits, labels[chunk], subsets, smoothing, losses[chunk], token_nll[chunk])
            if gradients:  # `logits` now holds their gradient
                combine_rows(logits, table, subsets, gradients[0][chunk])
                accumulate_rows(logits, inputs[chunk], subsets, gradients[1], 1.0)
            del logits
        return losses, token_nll

    def _run_segments(
        self,
        labels: Tensor,
        tokens: PackedTokens,
        smoothing: float,
        inputs: Tensor,
        embedding: Tensor,
        gradients: Gradients | None,
    ) -> tuple[Tensor, Tensor]:
        token_mask = labels >= 0
        inputs = inputs * token_mask[:, None]  # so that padding adds nothing to the embedding's gradient
        losses, token_nll = embedding.new_zeros((2, len(inputs)))
        for segment in self._merge_segments(tokens.layout.segments):
            size = len(self.get_token_ids(segment.language))
            ids = self.ids[self.shortlist_indices[segment.language], : _align_size(size)].long()
            weights = embedding.index_select(0, ids).to(inputs.dtype)
            bias, smoothed = weights.new_zeros(len(ids)), embedding.new_full((len(ids),), smoothing / size)
            bias[size:], smoothed[size:] = PADDING_LOGIT, 0
            end = segment.start + -(-segment.token_count // 8) * 8
            chunk_logits = CPU_CHUNK_LOGITS if inputs.is_cpu else GPU_CHUNK_LOGITS // 4
            step = max(chunk_logits // len(ids) // 8 * 8, MIN_CHUNK_TOKENS)
            grad_weights = None
            for start in range(segment.start, end, step):
                chunk = slice(start, min(start + step, end))
                logits, columns = torch.addmm(bias, inputs[chunk], weights.T), torch.searchsorted(ids, labels[chunk])
                losses[chunk], token_nll[chunk], grad_logits = _compute_cross_entropy(
                    logits, columns, smoothed, smoothing
                )
                if gradients:
                    gradients[0][chunk] = grad_logits @ weights
                    part = (grad_logits.T @ inputs[chunk]).to(embedding.dtype)
                    grad_weights = part if grad_weights is None else grad_weights.add_(part)
            if gradients and grad_weights is not None:
                gradients[1].index_add_(0, ids, grad_weights)
        if gradients:
            gradients[0].mul_(token_mask[:, None])
        return losses * token_mask, token_nll * token_mask

    def _merge_segments(self, segments: Sequence[LanguageSegment]) -> list[LanguageSegment]:
        """Join consecutive segments that share a shortlist. The result may have padding inside a segment."""
        merged = [segments[0]]
        for segment in segments[1:]:
            if self.shortlist_indices[segment.language] == self.shortlist_indices[merged[-1].language]:
                merged[-1] = merged[-1]._replace(token_count=segment.start + segment.token_count - merged[-1].start)
            else:
                merged.append(segment)
        return merged


def _align_size(size: int) -> int:
    return size + -size % ALIGNMENT


def _compute_cross_entropy(logits: Tensor, columns: Tensor, smoothed: Tensor, smoothing: float) -> tuple[Tensor, ...]:
    """Return the losses, the NLL and the gradient of `logits`. `smoothed` is each column's smoothing probability."""
    log_probs = functional.log_softmax(logits, -1, dtype=torch.promote_types(logits.dtype, torch.float32))
    nll = -log_probs.gather(1, columns[:, None])[:, 0]
    smoothed_log_prob = log_probs @ smoothed
    gradient = log_probs.exp_().sub_(smoothed).to(logits.dtype)
    # Computed separately, because the difference of two numbers near one needs more digits than bf16 has.
    label_gradient = (-nll).exp() - smoothed[columns] - (1 - smoothing)
    gradient[torch.arange(len(columns), device=columns.device), columns] = label_gradient.to(logits.dtype)
    return (1 - smoothing) * nll - smoothed_log_prob, nll, gradient


class _FusedLoss(torch.autograd.Function):
    """Computes the gradients chunk by chunk in the forward pass, so that the logits are neither held nor recomputed."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, embedding: Tensor, compute: Callable[..., tuple[Tensor, Tensor]], needs_grad: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.embedding = embedding
        ctx.gradients = (torch.zeros_like(inputs), allocate_gradient(embedding)) if needs_grad else None
        losses, token_nll = compute(inputs, embedding, ctx.gradients)
        ctx.mark_non_differentiable(token_nll)
        return losses.sum(), token_nll

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grad_inputs, grad_embedding = ctx.gradients
        del ctx.gradients
        grad_inputs = (grad_inputs.to(scale.dtype) * scale).to(grad_inputs.dtype)  # the loss scale may exceed fp16
        if (main_grad := getattr(ctx.embedding, "main_grad", None)) is None:
            return grad_inputs, grad_embedding.mul_(scale), None, None
        main_grad.addcmul_(grad_embedding, scale)
        return grad_inputs, None, None, None
