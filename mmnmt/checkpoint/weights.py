"""Builds the Transformer of a stored model. Separate from `stored`, which must not import torch."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mmnmt.checkpoint.stored import EXPORT_HINT, StoredModel
from mmnmt.errors import UserError
from mmnmt.nn.transformer import Transformer


class _SkipRandomInitialization(TorchFunctionMode):
    """Initializing weights that are about to be replaced would take longer than a conversion to CTranslate2.

    The meta device does not avoid it, because `nn.utils.skip_init` allocates on the CPU regardless.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if function is torch.nn.init.normal_ else function(*args, **(kwargs or {}))


def load_transformer(model: StoredModel) -> Transformer:
    """Return the Transformer of `model`, on the CPU and in eval mode. Raises `UserError` for invalid weights."""
    with _SkipRandomInitialization():
        transformer = Transformer(model.config, model.vocabulary)
    try:
        transformer.load_state_dict(model.load_weights(), assign=True)
    except RuntimeError:
        raise UserError(f"the weights in {model.path} do not match its configuration; {EXPORT_HINT}") from None
    if not all(weight.sum().isfinite() for weight in transformer.state_dict().values()):
        raise UserError(f"{model.path} holds NaN or infinite weights; use an earlier checkpoint")
    return transformer.eval()
