"""The backend for GPUs, and for images on any device: the multilingual model itself, with one copy of its weights."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

from mmnmt.checkpoint.stored import StoredModel
from mmnmt.checkpoint.weights import load_transformer
from mmnmt.data.examples import RaggedTokens, RegionFeatures
from mmnmt.errors import UserError
from mmnmt.generation.search import GenerationConfig, Searcher
from mmnmt.nn.hardware import resolve_device, supports_bf16

GPU_COMPUTE_TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}


class TorchBackend:
    """A `Backend` on `device`. A GPU computes in `compute_type`, by default float16, and a CPU in float32."""

    def __init__(self, model: StoredModel, device: str, compute_type: str | None = None) -> None:
        self.device, self.languages, dtype = resolve_device(device), model.vocabulary.languages, torch.float32
        if self.device.type == "cuda":
            supported = [name for name in GPU_COMPUTE_TYPES if name != "bfloat16" or supports_bf16(self.device)]
            if (compute_type := compute_type or "float16") not in supported:
                raise UserError(f"compute type on this GPU must be one of {', '.join(supported)}, got {compute_type!r}")
            dtype = GPU_COMPUTE_TYPES[compute_type]
            if self.device.index is None:
                self.device = torch.device("cuda", torch.cuda.current_device())
        self._lock = threading.Lock()
        transformer = load_transformer(model).requires_grad_(False)
        _, *matrices = transformer.get_matmul_parameters()
        for matrix in matrices:
            matrix.data = matrix.data.to(dtype)
        with self._use_device():
            embedding = transformer.to(self.device).embedding.weight
            vars(embedding)["compute_weight"] = embedding.detach().to(dtype)  # the input side stays in float32
            self.searcher = Searcher(transformer, dtype)

    def generate(
        self,
        sources: Sequence[Sequence[int]],
        language: str,
        beam_size: int,
        max_lengths: np.ndarray,
        images: Sequence[np.ndarray] = (),
    ) -> list[list[int]]:
        """See `Backend`."""
        languages, config = np.full(len(sources), self.languages.index(language)), GenerationConfig(beam_size, 1)
        regions = RegionFeatures.from_arrays(images, self.searcher.model.config.image_feature_dim) if images else None
        with self._use_device():
            return self.searcher.generate(
                RaggedTokens.from_sequences(sources), languages, max_lengths, config, regions
            ).tolist()

    @contextmanager
    def _use_device(self) -> Iterator[None]:
        """Hold the lock, and select the device: Triton launches on the thread's current one."""
        with self._lock, torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            try:
                yield
            except torch.OutOfMemoryError:
                raise UserError(f"{self.device} is out of memory; free it, or use another device or cpu") from None
