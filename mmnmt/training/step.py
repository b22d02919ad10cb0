"""The forward and backward passes of one update, and the reduction of its gradients across ranks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mmnmt.nn import hardware
from mmnmt.nn.packing import copy_to_device
from mmnmt.nn.transformer import PackedBatch, Transformer

TOKEN_COUNT_SUFFIX = "_tokens"  # appended to a loss term's name for the count that its sum is over


class LossTerm(NamedTuple):
    """An auxiliary loss of one micro-batch."""

    name: str
    weight: float
    token_count: int
    compute_loss: Callable[[Transformer, float], Tensor]  # (model, label_smoothing) -> the summed loss


class TrainingBatch(NamedTuple):
    """One micro-batch on the model's device."""

    packed: PackedBatch
    token_count: int  # target tokens, without padding
    sentence_count: int
    terms: Sequence[LossTerm] = ()


class TrainStep:
    """Accumulates gradients and loss sums over the micro-batches of an update, without host synchronization.

    For each update call `begin_update`, `accumulate_gradients` for each micro-batch, `reduce_gradients`, the optimizer,
    and `refresh_weights`.
    `dtype` is that of the matrix products. `term_names` lists every `LossTerm` that any rank may get.
    """

    def __init__(
        self,
        model: Transformer,
        dtype: torch.dtype,
        label_smoothing: float,
        term_names: Sequence[str] = (),
    ) -> None:
        self.model, self.dtype, self.label_smoothing = model, dtype, label_smoothing
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._sum_names = ["loss", "nll_loss", *term_names]
        self._count_names = ["ntokens", "nsentences", *(name + TOKEN_COUNT_SUFFIX for name in term_names)]
        self._sums = torch.zeros(len(self._sum_names), dtype=torch.float64, device=model.device)
        self._counts = dict.fromkeys(self._count_names, 0)
        self._loss_scale = torch.ones((), device=model.device)
        self._flat_gradients: Tensor | None = None
        # A single CPU process saves memory by letting autograd allocate the gradients as the activations are freed.
        uses_kernels = hardware.supports_kernels(model.device)
        if model.device.type == "cuda":
            hardware.enable_expandable_segments()
        if uses_kernels or dist.is_initialized():
            self._flat_gradients = self._allocate_gradients()
        if dist.is_initialized():
            for parameter in model.parameters():
                dist.broadcast(parameter.detach(), 0)
        self._cast_parameters = model.get_matmul_parameters() if uses_kernels and dtype != torch.float32 else []
        for matrix in self._cast_parameters:
            vars(matrix)["compute_weight"] = matrix.detach().to(dtype)
        for parameter in self.parameters if uses_kernels else ():
            vars(parameter)["main_grad"] = parameter.grad

    @property
    def statistic_names(self) -> list[str]:
        """The name of each entry in the result of `reduce_gradients`."""
        return [*self._sum_names, *self._count_names, "seconds"]

    def begin_update(self, loss_scale: float = 1.0) -> None:
        """Start an update. `loss_scale` multiplies the loss in the backward pass, so that fp16 does not underflow."""
        if self._flat_gradients is None:
            self.model.zero_grad()
        else:
            self._flat_gradients.zero_()
        self._sums.zero_()
        self._counts = dict.fromkeys(self._count_names, 0)
        self._loss_scale.fill_(loss_scale)

    def accumulate_gradients(self, batch: TrainingBatch) -> None:
        """Add the gradients of `batch`'s summed loss."""
        self._counts["ntokens"] += batch.token_count
        self._counts["nsentences"] += batch.sentence_count
        for term in batch.terms:
            self._counts[term.name + TOKEN_COUNT_SUFFIX] += term.token_count
        self._run_forward_backward(batch.packed, batch.terms)

    def reduce_gradients(self, seconds: float) -> Tensor:
        """Sum the gradients over all ranks and divide them by the update's token count and the loss scale.

        Returns the sums over all ranks of the losses, the counts and `seconds`, as float64 on the device.
        """
        counts = copy_to_device(np.array([*self._counts.values(), seconds], np.float64), self.model.device)
        statistics = torch.cat([self._sums, counts])
        if dist.is_initialized() and self._flat_gradients is not None:
            dist.all_reduce(statistics)
            dist.all_reduce(self._flat_gradients)
        for parameter in self.parameters:
            if parameter.grad is None:  # no image in this update; the optimizer must step as it would on several ranks
                parameter.grad = torch.zeros_like(parameter)
        scale = (1 / (statistics[len(self._sums)] * self._loss_scale)).float()
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        torch._foreach_mul_(gradients if self._flat_gradients is None else [self._flat_gradients], scale)
        return statistics

    def refresh_weights(self) -> None:
        """Update the model's cached low-precision weights after an optimizer step."""
        if parameters := self._cast_parameters:
            with torch.no_grad():
                torch._foreach_copy_([vars(parameter)["compute_weight"] for parameter in parameters], parameters)

    def _allocate_gradients(self) -> Tensor:
        """Make every `grad` a view of one buffer, which has a fixed address and takes a single all-reduce."""
        sizes = [parameter.numel() + -parameter.numel() % 64 for parameter in self.parameters]  # aligned for cuBLAS
        flat_gradients = torch.zeros(sum(sizes), device=self.model.device)
        for parameter, buffer in zip(self.parameters, flat_gradients.split(sizes), strict=True):
            parameter.grad = buffer[: parameter.numel()].view_as(parameter)
        return flat_gradients

    def _run_forward_backward(self, packed: PackedBatch, terms: Sequence[LossTerm]) -> None:
        with hardware.autocast_to(self.dtype, self.model.device):
            loss, token_nll = self.model(packed, self.label_smoothing)
            term_losses = [term.compute_loss(self.model, self.label_smoothing) for term in terms]
        self._sums[:2] += torch.stack([loss.detach(), token_nll.sum()])
        for term, term_loss in zip(terms, term_losses, strict=True):
            self._sums[self._sum_names.index(term.name)] += term_loss.detach()
            loss = loss + term.weight * term_loss
        loss.backward(self._loss_scale.to(loss.dtype))
