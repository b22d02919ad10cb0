"""The hyperparameters of `specialize`. `--help` imports this module, so it imports no numerical library."""

import math
from dataclasses import dataclass

from mmnmt.errors import UserError, format_flag


@dataclass(frozen=True)
class Settings:
    """Each field is a flag of `mmnmt specialize` and a key in `specialized.json`.

    A norm or loss weight of 0 disables its component. None selects a default by encoder type or dataset size.
    """

    norm: float = 10.0  # L2 norm of the classifier's input features
    centre_weight: float = 0.02
    adversarial_weight: float = 0.005
    self_training_weight: float = 1.0
    intent_part: bool = True  # concatenate the intent probabilities and the whitened features; see `Head`
    layers: int | None = None  # number of encoder layers to keep, counted from the input
    tuned_layers: int = 4  # number of trainable layers at the top of those
    epochs: float | None = None
    learning_rate: float | None = None  # of the encoder
    seed: int = 1

    def __post_init__(self) -> None:
        for name in ("norm", "centre_weight", "adversarial_weight", "self_training_weight", "tuned_layers", "seed"):
            if not 0 <= (value := getattr(self, name)) < math.inf:
                raise UserError(f"{format_flag(name)} must be finite and at least 0, got {value}")
        for name in ("layers", "epochs", "learning_rate"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise UserError(f"{format_flag(name)} must be finite and greater than 0, got {value}")
