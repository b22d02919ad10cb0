"""Triton kernels. Import them only where `hardware.supports_kernels` returns true."""

import os

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns that its default is about to change
