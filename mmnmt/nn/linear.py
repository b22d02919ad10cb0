"""The linear layer, which has no bias."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mmnmt.nn import hardware
from mmnmt.nn.parameters import get_compute_dtype, get_compute_weight, get_gradient_buffer


class Linear(nn.Module):
    """`inputs @ weight.T`, followed by a ReLU if `relu`. The weights start normal, with `gain / sqrt(input_dim)`."""

    def __init__(self, input_dim: int, output_dim: int, gain: float = 1.0, relu: bool = False) -> None:
        super().__init__()
        self.weight, self.relu = nn.Parameter(torch.empty(output_dim, input_dim)), relu
        nn.init.normal_(self.weight, std=gain * input_dim**-0.5)

    def forward(self, inputs: Tensor) -> Tensor:
        if hardware.supports_kernels(inputs.device):
            matrix = inputs.flatten(0, -2).to(get_compute_dtype(self.weight))
            return _MixedPrecisionLinear.apply(matrix, self.weight, self.relu).unflatten(0, inputs.shape[:-1])
        outputs = functional.linear(inputs, self.weight)
        return outputs.relu_() if self.relu else outputs


class _MixedPrecisionLinear(torch.autograd.Function):
    """Uses the cached low-precision weight, and lets cuBLAS apply the ReLU and accumulate the gradient in fp32."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, parameter: Tensor, relu: bool) -> Tensor:
        weight = get_compute_weight(parameter, inputs.dtype)
        # cuBLAS fuses an activation only together with a bias.
        outputs = (
            torch._addmm_activation(weight.new_zeros(len(weight)), inputs, weight.T) if relu else inputs @ weight.T
        )
        ctx.parameter = parameter
        ctx.save_for_backward(inputs, weight, outputs if relu else None)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        inputs, weight, relu_outputs = ctx.saved_tensors
        if relu_outputs is not None:
            grad_output = torch.ops.aten.threshold_backward(grad_output, relu_outputs, 0)
        grad_weight = None
        if ctx.needs_input_grad[1]:
            buffer, grad_weight = get_gradient_buffer(ctx.parameter)
            if buffer.is_cuda and buffer.dtype != inputs.dtype:
                torch.addmm(buffer, grad_output.T, inputs, out_dtype=buffer.dtype, out=buffer)
            else:
                buffer.addmm_(grad_output.T.to(buffer.dtype), inputs.to(buffer.dtype))
        return grad_output @ weight if ctx.needs_input_grad[0] else None, grad_weight, None
