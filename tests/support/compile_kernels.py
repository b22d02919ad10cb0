"""Compiles, without a GPU, every kernel that a training step and a search step launch.

python -m tests.support.compile_kernels CAPABILITY DTYPE

Prints the shared memory of each kernel as JSON. It needs a process of its own, without Triton's interpreter.
"""

import json
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import KernelInterface

from mmnmt.generation.search import GenerationConfig, Searcher
from mmnmt.nn import hardware
from mmnmt.training.step import TrainingBatch, TrainStep
from tests.support import models


def main():
    target, dtype, shared_bytes = GPUTarget("cuda", int(sys.argv[1]), 32), getattr(torch, sys.argv[2]), {}

    def compile_kernel(kernel, grid, *arguments, **options):
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **options)
        shared_bytes[compiled.name] = max(compiled.metadata.shared, shared_bytes.get(compiled.name, 0))

    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    triton.runtime.driver.set_active(driver)
    KernelInterface.__getitem__ = lambda kernel, grid: (
        lambda *args, **options: compile_kernel(kernel, grid, *args, **options)
    )
    hardware.supports_kernels = lambda device: True
    model = models.build_random_transformer(width=256, attention_width=256, encoder_layers=1, dropout=0.1)
    examples = models.build_examples()[np.arange(12).repeat(4)]  # enough tokens for the large tiles
    step = TrainStep(model.train().requires_grad_(), dtype, 0.1)
    step.accumulate_gradients(TrainingBatch(model.pack_examples(examples), 1, 1))
    with hardware.autocast_to(dtype, model.device), torch.no_grad():
        arguments = examples.sources, examples.languages, np.full(len(examples), 9), GenerationConfig(4, 1), None
        state = Searcher(model.eval(), dtype)._start_search(*arguments)
        state.decoder.select_top_tokens(state.decoder.compute_logits(state.tokens.flatten(), state.done), 5)
    print(json.dumps(shared_bytes))


if __name__ == "__main__":
    main()
