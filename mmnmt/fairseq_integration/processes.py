"""Starts the ranks of a training run, and runs fairseq's training loop in each with our patches applied.

On CPUs, upstream fairseq trains independent copies under torchrun and nothing under srun, and exits 0 both times.
"""

import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import resource_tracker
from typing import Any

import torch
import torch.distributed as dist
from fairseq import checkpoint_utils
from fairseq.distributed import utils as distributed_utils
from fairseq_cli import train as fairseq_train
from omegaconf import DictConfig

from mmnmt.fairseq_integration import optimizers
from mmnmt.fairseq_integration.checkpoint_manager import CheckpointManager, TrainingComplete
from mmnmt.fairseq_integration.distributed import Watchdog, is_true_on_any_rank
from mmnmt.fairseq_integration.patch import Patch, apply_patches
from mmnmt.fairseq_integration.trainer import Trainer
from mmnmt.launch.rank_assignment import DistributedConfig, RankAssignment, assign_ranks
from mmnmt.launch.signals import STALLED, STOPPED, USER_ERROR, block_stop_signals, handle_stop_signals

logger = logging.getLogger(__name__)

GRACE_PERIOD_SECONDS = 5  # after one spawned rank fails, before the others get SIGTERM, and again before SIGKILL


STATELESS_PATCHES = [
    optimizers.preserve_adafactor_lr,
    optimizers.scale_scheduled_lr,
    optimizers.shard_optimizer,
]


class TrainingRank:
    """One rank's training: fairseq's loop with our `Trainer`, a `CheckpointManager`, a `Watchdog` and stop signals."""

    def __init__(self, cfg: DictConfig) -> None:
        self.cfg, flags = cfg, cfg.distributed_training
        self.watchdog = Watchdog(flags.heartbeat_timeout, flags.distributed_rank)
        self.checkpoints = CheckpointManager(cfg.checkpoint)
        self._is_stop_requested = self._is_stopped = False

    def run_training(self) -> int:
        """Train until a limit or a stop signal, and return the exit status."""
        patches = [
            *STATELESS_PATCHES,
            Patch(dist, "init_process_group", self._create_process_group),
            Patch(dist, "new_group", self._create_process_group),
            Patch(fairseq_train, "Trainer", self._build_trainer),
            Patch(fairseq_train, "validate_and_save", self._finish_update),
            Patch(checkpoint_utils, "load_checkpoint", self._load_checkpoint),
            Patch(checkpoint_utils, "save_checkpoint", self._save_checkpoint),
        ]
        is_distributed = self.cfg.distributed_training.distributed_world_size > 1
        with handle_stop_signals(self._request_stop), self.watchdog, apply_patches(patches):
            if is_distributed:
                distributed_utils.distributed_init(self.cfg)
            with self.checkpoints:
                try:
                    fairseq_train.main(self.cfg)
                except TrainingComplete as reason:
                    logger.info("nothing to train: %s", reason)
            if is_distributed:
                dist.barrier()  # a launcher kills all ranks when one exits, and the first may still hold the lock
                dist.destroy_process_group()
        return STOPPED if self._is_stopped else 0

    def _request_stop(self) -> None:
        self._is_stop_requested = True

    def _create_process_group(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(*args, **{"timeout": self.watchdog.collective_timeout, **kwargs})

    def _build_trainer(self, original: Callable[..., Any], *args: Any) -> Trainer:
        trainer = Trainer(*args)
        trainer.watchdog = self.watchdog
        return trainer

    def _load_checkpoint(self, original: Callable[..., Any], _: DictConfig, trainer: Trainer, **kwargs: Any) -> Any:
        iterator = self.checkpoints.load_checkpoint(trainer, **kwargs)
        self.watchdog.start_phase(f"update {trainer.get_num_updates() + 1}", is_long=True)  # it includes compilation
        return None, iterator

    def _save_checkpoint(self, original: Callable[..., Any], _: DictConfig, *args: Any) -> None:
        self.checkpoints.save_checkpoint(*args)

    def _finish_update(
        self, original: Callable[..., Any], cfg: DictConfig, trainer: Trainer, task: Any, iterator: Any, *args: Any
    ) -> tuple[list[float | None], bool]:
        """Validate and save as fairseq does, then agree on a stop signal, so that all ranks stop at the same update."""
        self.watchdog.record_update_duration()
        update = trainer.get_num_updates()
        scores, is_complete = original(cfg, trainer, task, iterator, *args)
        self.watchdog.start_phase("shutdown" if is_complete else f"update {update + 1}", is_long=is_complete)
        if not is_complete and is_true_on_any_rank(self._is_stop_requested):
            logger.info("stopping on a signal after update %d; the same command resumes", update)
            self._is_stopped = True
            if self.checkpoints.saved_update != update:  # the time after a signal is too short to save twice
                self.checkpoints.save_checkpoint(trainer, iterator, scores[0])
        return scores, is_complete or self._is_stopped


def start_training(cfg: DictConfig, initialize_process: Callable[[], None]) -> None:
    """Run the ranks that the launcher assigns to this process. A spawned one calls `initialize_process` first."""
    _redirect_logs_to_stderr()
    flags = cfg.distributed_training
    default_world_size = max(1, torch.cuda.device_count())
    distributed_config = DistributedConfig(
        world_size=None if flags.distributed_world_size == default_world_size else flags.distributed_world_size,
        rank=flags.distributed_rank,
        init_method=flags.distributed_init_method,
        port=flags.distributed_port if flags.distributed_port > 0 else None,
        device_id=flags.device_id,
        allow_spawn=not flags.distributed_no_spawn,
    )
    assignment = assign_ranks(distributed_config, os.environ, _count_gpus(cfg))
    if assignment.process_count == 1:
        _run_rank(0, cfg, assignment)
    else:
        _spawn_ranks(cfg, assignment, initialize_process)


def _count_gpus(cfg: DictConfig) -> int:
    return 0 if cfg.common.cpu else torch.cuda.device_count()


def _redirect_logs_to_stderr() -> None:
    for handler in logging.getLogger().handlers:
        if isinstance(handler, logging.StreamHandler) and handler.stream is sys.stdout:
            handler.setStream(sys.stderr)


def _run_rank(index: int, cfg: DictConfig, assignment: RankAssignment) -> None:
    flags = cfg.distributed_training
    flags.distributed_world_size = assignment.world_size
    flags.distributed_rank = assignment.first_rank + index
    flags.distributed_init_method = assignment.init_method
    flags.device_id = assignment.first_device + index
    if _count_gpus(cfg):
        torch.cuda.set_device(flags.device_id)
    else:
        flags.distributed_backend = "gloo"
    if status := TrainingRank(cfg).run_training():
        sys.exit(status)


def _run_spawned_rank(index: int, cfg: DictConfig, assignment: RankAssignment, initialize: Callable[[], None]) -> None:
    initialize()
    _redirect_logs_to_stderr()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // assignment.process_count))
    try:
        _run_rank(index, cfg, assignment)
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)  # multiprocessing would not call it


def _spawn_ranks(cfg: DictConfig, assignment: RankAssignment, initialize: Callable[[], None]) -> None:
    resource_tracker.ensure_running()  # starting it later would unblock the stop signals
    block_stop_signals()
    ranks = torch.multiprocessing.spawn(
        _run_spawned_rank, (cfg, assignment, initialize), assignment.process_count, join=False
    )

    def forward_signal() -> None:
        for process in ranks.processes:
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGUSR1)

    with handle_stop_signals(forward_signal):
        try:
            while not ranks.join(grace_period=GRACE_PERIOD_SECONDS):
                pass
        except torch.multiprocessing.ProcessExitedException as error:
            # The other ranks fail on the broken connection, and one of them may exit first.
            statuses = {process.exitcode for process in ranks.processes}
            if error.exit_code < 0:
                sys.exit(f"mmnmt: {error}")
            sys.exit(next((status for status in (USER_ERROR, STALLED) if status in statuses), error.exit_code))
