"""fairseq's `Trainer`, with `TrainStep` in the place of its update loop and its DDP wrapper."""

import ast
import logging
import math
import time
import uuid
from argparse import Namespace
from copy import deepcopy
from enum import Enum
from functools import cached_property
from typing import Any

import fairseq.trainer
import numpy as np
import torch
from fairseq import utils
from fairseq.logging import metrics
from fairseq.optim.dynamic_loss_scaler import DynamicLossScaler
from omegaconf import DictConfig

from mmnmt.checkpoint.records import Checkpoint
from mmnmt.errors import UserError
from mmnmt.fairseq_integration.distributed import Watchdog
from mmnmt.fairseq_integration.optimizers import convert_adam_state
from mmnmt.nn.hardware import configure_cpu_allocator, supports_bf16
from mmnmt.training.batch_builder import SampledUpdate
from mmnmt.training.new_embeddings import NewEmbeddings
from mmnmt.training.step import TrainStep

logger = logging.getLogger(__name__)

LOG_INTERVALS_PER_SAMPLING_LOG = 10
DEFAULT_LOSS_SCALE_WINDOW = 2000  # updates without an overflow after which the fp16 loss scale doubles


class Trainer(fairseq.trainer.Trainer):
    """Runs an update with one host synchronization and one gradient all-reduce, and raises when it fails.

    fairseq skips an update that runs out of memory on that rank alone, while the others wait for its gradients. At any
    other error it first gathers the optimizer state for a crash.pt, which waits for the ranks that have not failed.
    Here the failing rank exits, and the launcher or the broken connection ends the others.
    """

    def __init__(self, cfg: DictConfig, task: Any, model: Any, criterion: Any, quantizer: Any = None) -> None:
        super().__init__(cfg, task, model, criterion, quantizer)
        self.attempt_id = uuid.uuid4().hex  # tells this process's checkpoints from others of the same updates
        self.watchdog = Watchdog(0)  # disabled, until the launcher sets the rank's own
        self.new_embeddings = NewEmbeddings(task.model, task.vocabulary, task.cfg.only_new, task.cfg.new_lr_scale)
        self.data = task.configure_training(cfg, self.cumulative_training_time)
        cfg.optimization.update_freq = [1]  # the iterator yields whole updates
        self.loss_scaler = None
        if task.dtype == torch.float16:
            self.loss_scaler = DynamicLossScaler(
                init_scale=cfg.common.fp16_init_scale,
                scale_window=cfg.common.fp16_scale_window or DEFAULT_LOSS_SCALE_WINDOW,
                tolerance=cfg.common.fp16_scale_tolerance,
                threshold=cfg.common.threshold_loss_scale,
                min_loss_scale=cfg.common.min_loss_scale,
            )
        configure_cpu_allocator()

    @property
    def use_distributed_wrapper(self) -> bool:
        return False  # `TrainStep` reduces the gradients

    @cached_property
    def step(self) -> TrainStep:
        """Built for the first update, when the checkpoint has been loaded."""
        self.data.log_sizes()
        images, label_smoothing = self.data.builder.images, self.criterion.label_smoothing
        term_names = images.losses.names if images else ()
        return TrainStep(self.task.model, self.task.dtype, label_smoothing, term_names)

    @metrics.aggregate("train")
    def train_step(self, samples: list[SampledUpdate], raise_oom: bool = True) -> dict[str, float]:
        (update,) = samples
        metrics.log_start_time("train_wall", priority=800, round=0)
        if not self.model.training:
            self.model.train()
        try:
            statistics = self._run_update(update)
        except FloatingPointError as error:
            raise UserError(
                f"update {self.get_num_updates() + 1} failed ({str(error).split('. ')[0]}); "
                "the last checkpoint is intact, so resume with a lower --lr or another --precision"
            ) from error
        except (RuntimeError, MemoryError) as error:
            self._raise_if_out_of_memory(error, "in update", "--max-tokens", self.cfg.dataset.max_tokens)
            raise
        self.set_num_updates(self.get_num_updates() + 1)
        if self.cfg.ema.store_ema:
            self.ema.step(self.get_model(), self.get_num_updates())
            metrics.log_scalar("ema_decay", self.ema.get_decay(), priority=10000, round=5, weight=0)
        logging_output = self._log_update(statistics)
        metrics.log_stop_time("train_wall")
        return logging_output

    def valid_step(self, sample: Any, raise_oom: bool = True) -> dict[str, float]:
        self.watchdog.start_phase(f"validation after update {self.get_num_updates()}", is_long=True)
        try:  # fairseq's retry would free the gradients, which are views of `TrainStep`'s buffer
            return super().valid_step(sample, raise_oom=True)
        except (RuntimeError, MemoryError) as error:
            limit = self.cfg.dataset.max_tokens_valid
            self._raise_if_out_of_memory(error, "validating before update", "--max-tokens-valid", limit)
            raise

    def step_optimizer(self) -> None:
        """Update the weights from the reduced and clipped gradients."""
        for group in self.optimizer.param_groups:  # in every step, because a checkpoint holds another machine's setting
            group["bf16"] = self._orthogonalizes_in_bf16
        with self.new_embeddings.scale_updates():
            self.optimizer.step()
        self.step.refresh_weights()

    def state_dict(self) -> Checkpoint:
        """Return the checkpoint, without the part of `extra_state` that `CheckpointManager` adds."""
        state = super().state_dict()
        state["optimizer_history"][-1]["attempt_id"] = self.attempt_id
        if self.loss_scaler:
            state["extra_state"]["loss_scale"] = self.loss_scaler.loss_scale
        for key in ("cfg", "extra_state", "optimizer_history"):
            state[key] = _convert_to_builtin_types(state[key])
        return state

    def restore_weights(self, checkpoint: Checkpoint) -> None:
        """Load the weights of `checkpoint` and, with --store-ema, their moving average. Call before any update."""
        self.model.load_state_dict(dict(checkpoint["model"]), strict=True, model_cfg=self.cfg.model)
        if self.cfg.ema.store_ema:
            extra_state = checkpoint["extra_state"]
            self.ema.restore(extra_state.get("ema") or self.model.state_dict(), build_fp32_params=False)
            if self.cfg.ema.ema_fp32:
                self.ema.build_fp32_params(extra_state.get("ema_fp32_params"))

    def restore_progress(self, checkpoint: Checkpoint, reset_lr_scheduler: bool) -> None:
        """Continue the history of `checkpoint`: its update count, optimizer, schedule, meters and training time."""
        self._optim_history = deepcopy(checkpoint["optimizer_history"])  # a reference would keep the file mapped
        if not has_training_state(checkpoint):
            return
        attempt, extra_state = self._optim_history[-1], checkpoint["extra_state"]
        if not reset_lr_scheduler:
            self.lr_scheduler.load_state_dict(attempt["lr_scheduler_state"])
        self._restore_optimizer(checkpoint)
        self.set_num_updates(attempt["num_updates"])
        self._previous_training_time, self._start_time = extra_state["previous_training_time"], time.time()
        if self.loss_scaler:
            self.loss_scaler.loss_scale = extra_state.get("loss_scale", self.loss_scaler.loss_scale)
        if extra_state["train_iterator"]["iterations_in_epoch"] and not self.cfg.checkpoint.reset_meters:
            metrics.load_state_dict(deepcopy(extra_state["metrics"]))  # a new epoch starts with new meters

    def _restore_optimizer(self, checkpoint: Checkpoint) -> None:
        state: Any = checkpoint.get("last_optimizer_state")
        if state is None:
            logger.warning("the checkpoint was saved with --no-save-optimizer-state; the optimizer's moments restart")
            return
        # By flag, not by class as in fairseq: release 0.1.0 saved any optimizer of an fp16 run as "AMPOptimizer".
        saved_name, name = (checkpoint["cfg"] or {})["optimizer"]["_name"], self.cfg.optimizer._name
        if saved_name != name:
            raise UserError(
                f"the checkpoint has --optimizer {saved_name}, not {name}; keep it or add --reset-optimizer"
            )
        if name == "adam":
            state = convert_adam_state(state, self.optimizer.optimizer)
        self.optimizer.load_state_dict(state, ast.literal_eval(self.cfg.checkpoint.optimizer_overrides))

    @cached_property
    def _orthogonalizes_in_bf16(self) -> bool:
        return self.task.dtype != torch.float32 and supports_bf16(self.task.model.device)

    def _set_seed(self) -> None:
        """fairseq gives all ranks one seed, so batches of one shape would share their dropout masks."""
        key = (self.cfg.common.seed % 2**64, self.get_num_updates(), self.data_parallel_rank)
        utils.set_torch_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))

    def _run_update(self, update: SampledUpdate) -> dict[str, float]:
        statistics = self._compute_gradients(update)
        while self.loss_scaler and not math.isfinite(grad_norm := statistics[-1].item()):
            try:
                self.loss_scaler.check_overflow(grad_norm)
            except OverflowError as error:
                if self.loss_scaler.loss_scale == self.loss_scaler.threshold:
                    raise FloatingPointError("gradients overflow at --threshold-loss-scale") from error
                logger.info("gradient overflow, repeating the update; %s", error)
            statistics = self._compute_gradients(update)
        # Launched before the gradient norm is read, so that the GPU does not wait for Python. If the norm is not
        # finite, the run ends without saving these weights.
        self.step_optimizer()
        values = dict(zip([*self.step.statistic_names, "grad_norm"], statistics.tolist(), strict=True))
        if not math.isfinite(values["grad_norm"]):
            raise FloatingPointError("gradients are Nan/Inf")
        return values

    def _compute_gradients(self, update: SampledUpdate) -> torch.Tensor:
        """Return the statistics of `TrainStep.reduce_gradients`, followed by the gradient norm."""
        self._set_seed()
        self.step.begin_update(self.loss_scaler.loss_scale if self.loss_scaler else 1.0)
        for batch in self.data.builder.build_batches(update):
            self.step.accumulate_gradients(batch)
        statistics = self.step.reduce_gradients(self._local_cumulative_training_time())
        self.new_embeddings.mask_gradients()
        grad_norm = self.clip_grad_norm(self.cfg.optimization.clip_norm)
        return torch.cat([statistics, grad_norm.to(statistics).view(1)])

    def _log_update(self, statistics: dict[str, float]) -> dict[str, float]:
        update_count, common = self.get_num_updates(), self.cfg.common
        seconds, grad_norm = statistics.pop("seconds"), torch.tensor(statistics.pop("grad_norm"))
        if self.data_parallel_world_size > 1:  # all ranks must reach --stop-time-hours in the same update
            self._cumulative_training_time = seconds / self.data_parallel_world_size
        if self.loss_scaler:
            self.loss_scaler.update()
            metrics.log_scalar("loss_scale", self.loss_scaler.loss_scale, priority=700, round=4, weight=0)
        if self.cuda and update_count % common.log_interval == 0:
            free_gb = self.cuda_env.total_memory_in_GB - torch.cuda.max_memory_reserved() / 2**30
            torch.cuda.reset_peak_memory_stats()
            metrics.log_scalar("gb_free", free_gb, priority=1500, round=1, weight=0)
        if self.cuda and common.empty_cache_freq > 0 and update_count % common.empty_cache_freq == 0:
            torch.cuda.empty_cache()
        is_last = update_count == self.cfg.optimization.max_update
        if is_last or update_count % (common.log_interval * LOG_INTERVALS_PER_SAMPLING_LOG) == 0:
            self.data.iterator.log_sampled_fractions()
        return self._reduce_and_log_stats([statistics], statistics["ntokens"], grad_norm)

    def _raise_if_out_of_memory(self, error: Exception, phase: str, flag: str, max_tokens: int) -> None:
        if isinstance(error, MemoryError) or "out of memory" in str(error) or "can't allocate memory" in str(error):
            size = self.data.sampler.size
            tokens = (
                min(max_tokens, size.token_count // size.micro_batch_count) if flag == "--max-tokens" else max_tokens
            )
            same_update = "" if self.task.cfg.tokens_per_update else f" --tokens-per-update {size.token_count}"
            raise UserError(
                f"rank {self.data_parallel_rank} ran out of memory {phase} {self.get_num_updates() + 1}; resume with "
                f"{flag} {tokens // 2}{same_update}, or with --checkpoint-activations or --zero-sharding os"
            ) from error


def has_training_state(checkpoint: Checkpoint) -> bool:
    """Return False for an initial checkpoint, which `mmnmt extend` writes with weights alone."""
    return "previous_training_time" in checkpoint["extra_state"]


def _convert_to_builtin_types(value: Any) -> Any:
    """Adafactor's flags are a Namespace and meters may hold numpy numbers; `weights_only=True` rejects both."""
    if isinstance(value, Namespace):
        return _convert_to_builtin_types(vars(value))
    if isinstance(value, dict):
        return {key: _convert_to_builtin_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_convert_to_builtin_types, value))
    if isinstance(value, Enum):
        return value.value
    return value.item() if isinstance(value, np.generic) else value
