"""`--optimizer adamw` and `--optimizer muon`. Checkpoints store the class names, which a resume compares."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from fairseq.dataclass import FairseqDataclass
from fairseq.optim import FairseqOptimizer, register_optimizer
from omegaconf import II
from torch import Tensor

from mmnmt.errors import UserError
from mmnmt.training.optimizer import MuonAdamW


@dataclass
class AdamWConfig(FairseqDataclass):
    adam_betas: str = field(default="(0.9, 0.98)", metadata={"help": "decay rates of AdamW's two moment estimates"})
    adam_eps: float = field(default=1e-8, metadata={"help": "added to AdamW's denominator"})
    weight_decay: float = field(default=0.01, metadata={"help": "decoupled weight decay; not on the shared norms"})
    lr: Any = II("optimization.lr")


@dataclass
class MuonConfig(AdamWConfig):
    muon_momentum: float = field(default=0.95, metadata={"help": "Nesterov momentum of the hidden weight matrices"})
    adamw_lr_scale: float = field(default=2.0, metadata={"help": "learning rate multiplier of all other parameters"})


def _build_parameter_groups(
    cfg: AdamWConfig, parameters: Iterable[Tensor], hidden_options: dict, other_options: dict
) -> list[dict[str, Any]]:
    """Return three groups: the hidden weight matrices, the other tensors of 2 or more dimensions, and the vectors."""
    try:
        beta1, beta2 = map(float, cfg.adam_betas.strip("()[] ").split(","))
    except ValueError:
        raise UserError(f"--adam-betas must be two numbers such as '(0.9, 0.98)', got {cfg.adam_betas}") from None
    shared = {"betas": (beta1, beta2), "eps": cfg.adam_eps, "weight_decay": cfg.weight_decay}
    groups = [
        {**shared, **options, "params": []}
        for options in (hidden_options, other_options, {**other_options, "weight_decay": 0.0})
    ]
    for parameter in parameters:
        is_hidden = parameter.dim() == 2 and not hasattr(parameter, "is_embedding")
        groups[0 if is_hidden else 1 if parameter.dim() > 1 else 2]["params"].append(parameter)
    return groups


@register_optimizer("adamw", dataclass=AdamWConfig)
class FusedAdamW(FairseqOptimizer):
    def __init__(self, cfg: Any, params: Iterable[Tensor]) -> None:
        super().__init__(cfg)
        groups = _build_parameter_groups(cfg, params, *self.get_group_options())
        self._group_options = [{key: value for key, value in group.items() if key != "params"} for group in groups]
        self._optimizer = MuonAdamW(groups, **self.optimizer_config)

    def get_group_options(self) -> tuple[dict, dict]:
        """Return the optimizer options of the hidden weight matrices, and those of all other parameters."""
        return {}, {}

    @property
    def optimizer_config(self) -> dict[str, float]:
        return {"lr": self.cfg.lr[0]}

    def load_state_dict(self, state_dict: dict, optimizer_overrides: dict | None = None) -> None:
        """Load the state, but keep the hyperparameters of the current command line."""
        groups = zip(state_dict["param_groups"], self._group_options, strict=True)
        merged = {**state_dict, "param_groups": [{**saved, **options} for saved, options in groups]}
        super().load_state_dict(merged, optimizer_overrides)

    def clip_grad_norm(self, max_norm: float, aggregate_norm_fn: Callable | None = None) -> Tensor:
        """Clip to `max_norm` and return the norm, with foreach kernels; fairseq launches one for each tensor."""
        parameters = [parameter for parameter in self.params if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters], foreach=True)
        if max_norm > 0:
            torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm, foreach=True)
        return norm


@register_optimizer("muon", dataclass=MuonConfig)
class Muon(FusedAdamW):
    def get_group_options(self) -> tuple[dict, dict]:
        return {"muon": True, "momentum": self.cfg.muon_momentum}, {"lr_scale": self.cfg.adamw_lr_scale}
