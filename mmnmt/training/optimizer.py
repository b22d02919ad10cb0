"""Muon for the hidden matrices and fused AdamW for the rest, as one optimizer.

`torch.optim.Muon` processes the matrices one at a time and always in bf16, which a CPU without bf16 instructions
emulates. This one processes all matrices of a shape together, and in bf16 only where a group has `bf16` set.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from mmnmt.nn import hardware

# Five Newton-Schulz steps x -> A x + B x^3 + C x^5 bring a singular value in [0.002, 1] near 1 (Jordan et al. 2024).
A, B, C, NEWTON_SCHULZ_STEPS = 3.4445, -4.7750, 2.0315, 5
MAX_STACK_ELEMENTS = 2**26  # bounds the memory of one batched iteration
# The state's keys in checkpoints.
EXP_AVG, EXP_AVG_SQ, STEP = "mean", "square", "steps"


def orthogonalize_matrices(matrices: Tensor, bf16: bool = False) -> Tensor:
    """Return `matrices` [count, rows, columns] with their singular values moved near one, in bf16 if `bf16`."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT, bf16).mT
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    if bf16:
        matrices = matrices.bfloat16()
    if matrices.dtype == torch.bfloat16 or matrices.shape[2] < 2 * matrices.shape[1]:
        for _ in range(NEWTON_SCHULZ_STEPS):
            matrices = _evaluate_polynomial(matrices @ matrices.mT) @ matrices
        return matrices
    # The same steps on the small Gram matrix alone: half the work for a wide matrix, but too inexact in bf16.
    gram = matrices @ matrices.mT
    product = factor = _evaluate_polynomial(gram)
    for _ in range(NEWTON_SCHULZ_STEPS - 1):
        gram = factor @ gram @ factor
        factor = _evaluate_polynomial(gram)
        product = factor @ product
    return product @ matrices


def _evaluate_polynomial(gram: Tensor) -> Tensor:
    result = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
    result.diagonal(dim1=1, dim2=2).add_(A)
    return result


class MuonAdamW(torch.optim.Optimizer):
    """A group with `muon` set takes Muon steps, scaled like AdamW's so that one rate suits both (Liu et al. 2025).

    A group's learning rate is `lr * lr_scale`, because fairseq's schedulers give every group the same `lr`.
    With the Triton kernels the rates are tensors on the device, so that the launches of a step do not depend on them.
    """

    def __init__(self, params: Iterable[Any], lr: float, **defaults: Any) -> None:
        adamw_defaults = {"lr": lr, "lr_scale": 1.0, "betas": (0.9, 0.98), "eps": 1e-8, "weight_decay": 0}
        super().__init__(params, {"muon": False, "momentum": 0.95, **adamw_defaults, **defaults})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        rates = [group["lr"] * group["lr_scale"] for group in self.param_groups]
        parameter = next((tensor for group in self.param_groups for tensor in group["params"]), None)
        if parameter is not None and hardware.supports_kernels(parameter.device):
            self._update_groups([parameter.new_full((), rate) for rate in rates])
        else:
            self._update_groups(rates)

    def _update_groups(self, rates: list[float] | list[Tensor]) -> None:
        for group, lr in zip(self.param_groups, rates, strict=True):
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                (self._step_muon if group["muon"] else self._step_adamw)(parameters, group, lr)

    def _get_buffers(self, parameters: list[Any], name: str) -> list[Tensor]:
        for parameter in parameters:
            if name not in self.state[parameter]:
                self.state[parameter][name] = parameter.new_zeros(() if name == STEP else parameter.shape)
        return [self.state[parameter][name] for parameter in parameters]

    def _step_adamw(self, parameters: list[Any], group: dict[str, Any], lr: Any) -> None:
        exp_avgs, exp_avg_sqs, steps = (self._get_buffers(parameters, name) for name in (EXP_AVG, EXP_AVG_SQ, STEP))
        gradients = [parameter.grad for parameter in parameters]
        adamw(
            parameters, gradients, exp_avgs, exp_avg_sqs, [], steps, fused=True, amsgrad=False, maximize=False, lr=lr,
            beta1=group["betas"][0], beta2=group["betas"][1], eps=group["eps"], weight_decay=group["weight_decay"],
        )  # fmt: skip

    def _step_muon(self, parameters: list[Any], group: dict[str, Any], lr: Any) -> None:
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[parameter.shape].append(parameter)
        for shape, same_shape in by_shape.items():
            count = max(1, MAX_STACK_ELEMENTS // shape.numel())
            for stack in (same_shape[start : start + count] for start in range(0, len(same_shape), count)):
                exp_avgs, gradients = self._get_buffers(stack, EXP_AVG), [parameter.grad for parameter in stack]
                torch._foreach_lerp_(exp_avgs, gradients, 1 - group["momentum"])
                nesterov = torch.stack(torch._foreach_lerp(gradients, exp_avgs, group["momentum"]))
                updates = orthogonalize_matrices(nesterov, group.get("bf16", False))
                updates = updates.to(nesterov.dtype, memory_format=torch.contiguous_format)
                step_size = -lr * 0.2 * max(shape) ** 0.5
                if isinstance(step_size, Tensor):  # `alpha` must be a number
                    updates, step_size = updates.mul_(step_size), 1
                torch._foreach_mul_(stack, 1 - lr * group["weight_decay"])
                torch._foreach_add_(stack, updates.unbind(), alpha=step_size)
