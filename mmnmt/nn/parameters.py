"""How the model's autograd functions read a parameter and write its gradient.

`TrainStep` may attach two tensors to a parameter. `compute_weight` is a copy in the dtype of the matrix products, cast
once an update. `main_grad` is an fp32 buffer to which the backward kernels add directly, which saves a temporary
gradient and two passes over it in every micro-batch.
"""

import weakref
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

MIN_POOLED_ELEMENTS = 2**24  # a smaller gradient fits among the freed activations


def get_compute_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype in which a matrix product with `tensor` is computed: autocast's, or else its own."""
    device_type = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else tensor.dtype


def get_compute_weight(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `parameter` in `dtype`, detached."""
    cached = getattr(parameter, "compute_weight", None)
    return cached if cached is not None and cached.dtype == dtype else parameter.detach().to(dtype)


def get_gradient_buffer(parameter: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the tensor to which a backward function adds `parameter`'s gradient, and what it returns to autograd."""
    if (main_grad := getattr(parameter, "main_grad", None)) is not None:
        return main_grad, None
    gradient = allocate_gradient(parameter)
    return gradient, gradient


def allocate_gradient(parameter: Tensor) -> Tensor:
    """Return zeros of `parameter`'s shape. On a CPU, large buffers are pooled.

    A freed buffer would be split up for activations, so the heap would grow by one table in every step, and the first
    write to a new page costs more than all the arithmetic on it.
    """
    if not parameter.is_cpu or parameter.numel() < MIN_POOLED_ELEMENTS:
        return torch.zeros_like(parameter)
    pool = _get_buffer_pool(parameter.shape, parameter.dtype)
    buffer = pool.pop() if pool else torch.empty_like(parameter)
    array = buffer.zero_().numpy()
    weakref.finalize(array, pool.append, buffer)  # when the last tensor that views the array is freed
    return torch.from_numpy(array)


def lookup_embedding(table: Tensor, ids: Tensor) -> Tensor:
    """Return `table[ids]`, of shape [*ids.shape, *table.shape[1:]]."""
    return _Lookup.apply(table, ids)


@lru_cache(maxsize=2)  # one model's embedding and projections
def _get_buffer_pool(shape: torch.Size, dtype: torch.dtype) -> list[Tensor]:
    return []


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor) -> Tensor:
        ctx.table = table
        ctx.save_for_backward(ids)
        return table.index_select(0, ids.flatten()).unflatten(0, ids.shape)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, None]:
        (ids,) = ctx.saved_tensors
        buffer, gradient = get_gradient_buffer(ctx.table)
        buffer.index_add_(0, ids.flatten(), grad_output.flatten(0, ids.dim() - 1))
        return gradient, None
