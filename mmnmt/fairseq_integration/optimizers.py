"""Sharded optimizer state without fairscale, portable Adam state, and Adafactor's step size."""

import logging
from collections.abc import Callable
from typing import Any, TypedDict

import torch
import torch.distributed as dist
from fairseq import optim
from fairseq.optim.adafactor import Adafactor
from torch import Tensor
from torch.distributed.optim import ZeroRedundancyOptimizer

from mmnmt.fairseq_integration.patch import patch_attribute

logger = logging.getLogger(__name__)

type ParameterStates = dict[int, dict[str, Any]]  # parameter index -> name -> tensor or number


class OptimizerState(TypedDict):
    """The `state_dict()` of a torch optimizer."""

    state: ParameterStates
    param_groups: list[dict[str, Any]]


class ShardedOptimizer(ZeroRedundancyOptimizer):
    """Keeps the state of a subset of the parameters on each rank. Its state dict is that of the unsharded optimizer."""

    def __init__(self, unsharded: torch.optim.Optimizer, process_group: dist.ProcessGroup) -> None:
        def restrict_optimizer(local_groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
            unsharded.param_groups = local_groups  # they carry every setting, so no constructor has to be known
            return unsharded

        groups = [dict(group) for group in unsharded.param_groups]
        super().__init__(groups, restrict_optimizer, process_group)  # type: ignore[arg-type]
        self._parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        self._indices = {parameter: index for index, parameter in enumerate(self._parameters)}
        self._consolidated_states: ParameterStates | None = None

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Collect all shards in the host memory of rank `to`. Every rank must call this at the same point.

        torch's version pickles each shard and converts it to a tensor byte by byte. This one pickles only shapes and
        numbers. It broadcasts the tensors, because NCCL would allocate a communicator for each pair that uses `send`.
        """
        local_states = {self._indices[parameter]: state for parameter, state in self.optim.state.items()}
        local_layout = {index: _replace_tensors_by_specs(state) for index, state in local_states.items()}
        layouts: list[Any] = [None] * self.world_size
        dist.all_gather_object(layouts, local_layout, self.process_group)
        device = self._parameters[0].device
        states: ParameterStates = {}
        for rank, layout in enumerate(layouts):
            states |= layout
            for index, state in layout.items():
                for name in [name for name, value in state.items() if isinstance(value, tuple)]:
                    shape, dtype = state[name]
                    if rank == self.rank:
                        tensor = local_states[index][name].to(device).contiguous()
                    else:
                        tensor = torch.empty(shape, dtype=dtype, device=device)
                    if rank != to:
                        dist.broadcast(tensor, group=self.process_group, group_src=rank)
                    if self.rank == to:
                        state[name] = tensor.cpu()
        self._consolidated_states = dict(sorted(states.items())) if self.rank == to else None

    def state_dict(self) -> dict[str, Any]:
        """Return, and release, the state that `consolidate_state_dict` collected on this rank."""
        states, self._consolidated_states = self._consolidated_states, None
        assert states is not None, "call consolidate_state_dict first"
        groups = [{**group, "params": self._get_indices(group["params"])} for group in self.param_groups]
        return {"state": states, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch's version keeps a second copy of the shard, and moves step counts off the GPU, away from fused Adam."""
        groups = [
            {**saved_group, "params": self._get_indices(local_group["params"])}
            for saved_group, local_group in zip(state_dict["param_groups"], self.optim.param_groups, strict=True)
        ]
        local_indices = {index for group in groups for index in group["params"]}
        states = {index: state for index, state in state_dict["state"].items() if index in local_indices}
        self.optim.load_state_dict({"state": states, "param_groups": groups})
        for group, local_group in zip(self.param_groups, self.optim.param_groups, strict=True):
            group.update({name: value for name, value in local_group.items() if name != "params"})

    def _get_indices(self, parameters: list[Tensor]) -> list[int]:
        return [self._indices[parameter] for parameter in parameters]


def _replace_tensors_by_specs(state: dict[str, Any]) -> dict[str, Any]:
    """Return one parameter's `state` with a (shape, dtype) tuple in place of each tensor."""
    return {
        name: (list(value.shape), value.dtype) if torch.is_tensor(value) else value for name, value in state.items()
    }


@patch_attribute(optim, "shard_")
def shard_optimizer(original: Callable[..., None], optimizer: optim.FairseqOptimizer, process_group: Any) -> None:
    """fairseq's version needs fairscale."""
    if process_group is None:
        logger.info("--zero-sharding os: the only rank keeps all of the optimizer state")
    else:
        optimizer.optimizer = ShardedOptimizer(optimizer.optimizer, process_group)


def convert_adam_state(saved: OptimizerState, optimizer: torch.optim.Optimizer) -> OptimizerState:
    """Return the state `saved` by any implementation of `--optimizer adam` in the layout of `optimizer`.

    fairseq picks the implementation by what is installed. Its own and apex's deprecated one count steps for each
    parameter, apex's current one counts them for each group, and each has group settings that the others lack.
    """
    optimizer = optimizer.optim if isinstance(optimizer, ShardedOptimizer) else optimizer
    converted = OptimizerState(state={}, param_groups=[])
    for saved_group in saved["param_groups"]:
        group = {**optimizer.defaults, **saved_group}
        states = {index: dict(saved["state"][index]) for index in group["params"] if index in saved["state"]}
        step = max([group.pop("step", 0), *(state.pop("step", 0) for state in states.values())])
        for owner in [group] if hasattr(optimizer, "multi_tensor_adam") else states.values():
            owner["step"] = step
        for state in states.values():
            for name in ("exp_avg", "exp_avg_sq"):
                if f"{name}_scale" in state:  # --fp16-adam-stats
                    state[name] = state[name].float() * state.pop(f"{name}_scale")
        converted["state"] |= states
        converted["param_groups"].append(group)
    return converted


@patch_attribute(Adafactor, "step")
def preserve_adafactor_lr(original: Callable[..., Any], optimizer: Adafactor, *args: Any, **kwargs: Any) -> Any:
    """With --scale-parameter, fairseq multiplies the group's `lr` by the RMS of each tensor in turn, towards 0."""
    for group in optimizer.param_groups:
        group["scheduled_lr"] = group["lr"]
    try:
        return original(optimizer, *args, **kwargs)
    finally:
        for group in optimizer.param_groups:
            group["lr"] = group.pop("scheduled_lr")


@patch_attribute(Adafactor, "_get_lr")
def scale_scheduled_lr(original: Callable[..., Any], optimizer: Adafactor, group: dict, state: dict) -> Any:
    """Compute a tensor's learning rate from the value that `preserve_adafactor_lr` saved."""
    return original(optimizer, {**group, "lr": group["scheduled_lr"]}, state)
