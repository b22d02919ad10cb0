"""Dropout with a fast CPU path. Torch samples a CPU mask one element at a time, which is as slow as all attention."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

UINT16_RANGE = 2**16  # each element's mask is derived from 16 random bits


class Dropout(nn.Dropout):
    def forward(self, inputs: Tensor) -> Tensor:
        if not (inputs.is_cpu and self.training and self.p):
            return super().forward(inputs)
        # Seeded from torch's RNG, so that resuming and activation checkpointing reproduce the mask.
        generator = np.random.SFC64(int(torch.randint(2**62, ())))
        samples = generator.random_raw(-(-inputs.numel() // 4)).view(np.uint16)[: inputs.numel()]
        keep_mask = torch.from_numpy((samples >= round(self.p * UINT16_RANGE)).view(np.uint8)).view(inputs.shape)
        return _ApplyMask.apply(inputs, keep_mask, 1 / (1 - self.p))


class _ApplyMask(torch.autograd.Function):
    """Multiplies by `keep_mask` and `scale`. It saves the mask as uint8 for the backward pass."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, keep_mask: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(keep_mask)
        ctx.scale = scale
        return _apply_mask(inputs, keep_mask, scale)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return _apply_mask(grad_output, ctx.saved_tensors[0], ctx.scale), None, None


def _apply_mask(inputs: Tensor, keep_mask: Tensor, scale: float) -> Tensor:
    return keep_mask.to(inputs.dtype).mul_(inputs).mul_(scale)
