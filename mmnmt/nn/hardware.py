"""Device selection, compute precision and memory allocator settings."""

import ctypes
import logging
import os
import platform
import re
from functools import cache
from importlib.util import find_spec

import torch

from mmnmt.errors import UserError

logger = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_kernels_enabled = True


def resolve_device(name: str) -> torch.device:
    """Return the device `name`: `cpu`, `cuda` or `cuda:N`. Raise `UserError` if torch does not have it."""
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise UserError(f"device must be cpu, cuda or cuda:N, got {name!r}")
    device = torch.device(name)
    if device.type == "cuda" and not (torch.cuda.is_available() and (device.index or 0) < torch.cuda.device_count()):
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        raise UserError(f"device {name} is not available: torch finds {count or 'no'} CUDA device(s); use --device cpu")
    return device


def set_kernels_enabled(enabled: bool) -> None:
    """Allow or forbid the Triton kernels in this process. Call it before any batch is packed."""
    global _kernels_enabled
    _kernels_enabled = enabled


def supports_kernels(device: torch.device) -> bool:
    """Return whether the Triton kernels are enabled and run on `device`: an NVIDIA GPU from the A100 on."""
    return _kernels_enabled and _can_run_triton(device)


@cache
def _can_run_triton(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0) and find_spec("triton") is not None


def supports_bf16(device: torch.device) -> bool:
    """Return whether `device` has native bf16 instructions."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def autocast_to(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    """Return a context in which matrix products on `device` are computed in `dtype`."""
    enabled = dtype != torch.float32
    return torch.autocast("cuda" if device.type == "cuda" else "cpu", dtype if enabled else None, enabled)


def autocast_to_fastest_dtype(device: torch.device) -> torch.autocast:
    """Return a context that autocasts to bf16 if `device` supports it natively, and otherwise has no effect."""
    return torch.autocast(device.type, torch.bfloat16, enabled=supports_bf16(device))


def select_compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype of matrix products on `device` for `precision`: `auto`, `fp32`, `bf16` or `fp16`.

    Weights and optimizer state are always fp32.
    """
    fastest_name = "bf16" if supports_bf16(device) else "fp32"
    if precision == "fp16" and device.type == "cpu":
        logger.warning("fp16 needs a GPU: computing in %s, the fastest precision of this CPU", fastest_name)
        precision = fastest_name
    elif precision == "bf16" != fastest_name:
        logger.warning("this hardware has no bf16 instructions: bf16 is emulated, and fp32 would be much faster")
    return DTYPES[fastest_name if precision == "auto" else precision]


def configure_cpu_allocator() -> None:
    """Stop glibc from returning freed tensors to the kernel, which would zero every page of the next allocation.

    Call it before the first matrix product. oneDNN and torch's wrapper of it each cache about 0.25 MB per
    product shape, for 1,024 shapes by default, and those entries also pin the freed memory around them.
    """
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "256")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX in malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(mmap_max, 0)


def enable_expandable_segments() -> None:
    """Let the CUDA allocator grow its segments, unless the user configures it.

    With fixed segments, each batch shape that is larger than the earlier ones would need new memory for all of its
    activations.
    """
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
