"""The Triton kernels run on a GPU if there is one, and otherwise on the CPU in Triton's interpreter."""

import copy
from contextlib import contextmanager

import pytest
import torch

from mmnmt.nn import hardware

pytest.importorskip("triton")


@pytest.fixture
def use_kernels():
    """Return a context manager that yields a copy of a CPU model, which runs on the kernels within the block."""

    @contextmanager
    def copy_model(model):
        with pytest.MonkeyPatch.context() as patch:
            if not torch.cuda.is_available():
                patch.setattr(hardware, "supports_kernels", lambda device: True)
            yield copy.deepcopy(model).to("cuda" if torch.cuda.is_available() else "cpu")

    return copy_model
