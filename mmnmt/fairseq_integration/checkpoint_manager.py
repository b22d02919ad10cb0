"""Loads and saves the checkpoints of a training run, in place of fairseq's `load_checkpoint` and `save_checkpoint`."""

import logging
import math
import time
import zlib
from contextlib import ExitStack
from copy import deepcopy
from itertools import count
from pathlib import Path
from typing import Any, Self

from fairseq import checkpoint_utils, utils
from fairseq_cli.train import should_stop_early
from omegaconf import DictConfig

from mmnmt.checkpoint.locking import RunLock
from mmnmt.checkpoint.records import Checkpoint, ExtraState
from mmnmt.checkpoint.run_directory import RANKED_PATTERN, CheckpointSummary, RunDirectory, get_scoring_settings
from mmnmt.checkpoint.serialization import read_checkpoint, read_history, verify_checkpoint, write_history
from mmnmt.errors import UserError, format_flag
from mmnmt.fairseq_integration.distributed import broadcast_errors, is_first_rank, is_true_on_any_rank
from mmnmt.fairseq_integration.trainer import Trainer, has_training_state

logger = logging.getLogger(__name__)

DEFAULT_RESTORE_FILE = "checkpoint_last.pt"
RESET_FLAGS = ("reset_optimizer", "reset_lr_scheduler", "reset_meters", "reset_dataloader")


class TrainingComplete(Exception):
    """The checkpoint has already reached a limit. fairseq checks limits only after an update, so it would make one."""


class CheckpointManager:
    """Implements the flags of fairseq's checkpoint section, `flags`, on a `RunDirectory`.

    As a context manager it locks the directory and repairs what a crash left there. Every rank must call each method at
    the same point. All ranks read checkpoints, and only the first one writes.
    """

    def __init__(self, flags: DictConfig) -> None:
        self.flags = flags
        self.directory = RunDirectory(Path(flags.save_dir), flags.checkpoint_suffix)
        self.saved_update: int | None = None
        self._lock, self._exit_stack = RunLock(self.directory.path), ExitStack()
        self._best_score: float | None = None
        self._inherited_state = ExtraState(
            first_scored_update=0, parent=flags.finetune_from_model or flags.continue_once
        )
        self._restore_path = self.directory.last_path
        if flags.restore_file != DEFAULT_RESTORE_FILE:
            path = Path(flags.restore_file)
            path = path.with_name(path.stem + flags.checkpoint_suffix + path.suffix)
            if path.resolve() != self.directory.last_path.resolve():
                self._restore_path = path

    def __enter__(self) -> Self:
        vars(should_stop_early).clear()  # fairseq keeps the state of --patience in attributes of this function
        with ExitStack() as stack:
            with broadcast_errors():
                if is_first_rank():
                    self._check_flags()
                    stack.enter_context(self._lock)
                    self.directory.remove_partial_files()
                    if self._restore_path == self.directory.last_path:
                        self.directory.recover_last_checkpoint()
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def load_checkpoint(self, trainer: Trainer, **iterator_options: Any) -> Any:
        """Restore `trainer` from the checkpoint that the flags select, and return the training iterator.

        Raises `UserError`, with the directory unchanged, if the checkpoint does not fit this run, and
        `TrainingComplete` if nothing is left to train.
        """
        path = self._select_checkpoint()
        self._inherited_state["validation_checksum"] = _compute_validation_checksum(trainer)
        checkpoint = read_checkpoint(path) if path else None
        is_finetuning = bool(self.flags.finetune_from_model) and path != self.directory.last_path
        is_resuming = checkpoint is not None and has_training_state(checkpoint) and not is_finetuning
        keeps_data = is_resuming and not self.flags.reset_dataloader
        keeps_history = not is_finetuning and not (is_resuming and self.flags.reset_optimizer)
        keeps_scores = False
        if path and checkpoint:
            if path == self.directory.last_path:
                self._check_parent(checkpoint)
            trainer.task.check_resume(checkpoint["task_state"], same_data=keeps_data)
            if keeps_data:
                trainer.data.restore_max_tokens((checkpoint["cfg"] or {})["dataset"]["max_tokens"])
            trainer.restore_weights(checkpoint)
            if keeps_history:
                keeps_scores = is_resuming and self._restore_scores(path, checkpoint, trainer)
                follows_scores = trainer.cfg.lr_scheduler._name == "reduce_lr_on_plateau"
                trainer.restore_progress(
                    checkpoint, self.flags.reset_lr_scheduler or (follows_scores and not keeps_scores)
                )

        iterator = trainer.get_train_iterator(epoch=1, load_dataset=True, **iterator_options)
        if checkpoint and keeps_data:
            iterator.load_state_dict(deepcopy(checkpoint["extra_state"]["train_iterator"]))
        iterator.set_update_count(trainer.get_num_updates())  # the flags can reset either of the two alone
        trainer.lr_step(iterator.epoch)
        if path:
            logger.info("Loaded checkpoint %s (epoch %d @ %d updates)", path, iterator.epoch, trainer.get_num_updates())

        if not self.flags.no_save:
            score = checkpoint["extra_state"].get("val_loss") if checkpoint and keeps_scores else None
            self._switch_history(trainer, iterator, path, keeps_history, score)
        if keeps_scores and is_first_rank() and (best := self.directory.find_best()):
            self._record_score(best.score)
        self._check_limits(trainer)
        return iterator

    def save_checkpoint(self, trainer: Trainer, iterator: Any, score: float | None) -> None:
        """Save the state of `trainer` and `iterator` under all names that are due, then delete expired checkpoints.

        `score` is the --best-checkpoint-metric of this update, or None if it was not validated.
        """
        update = trainer.get_num_updates()
        # fairseq checks gradients but not the resulting weights, and would take a NaN score for the best so far.
        is_finite = all(weight.isfinite().all() for weight in trainer.get_model().parameters())
        if not is_finite or (score is not None and math.isnan(score)):
            raise UserError(
                f"the model has diverged by update {update} and was not saved; "
                "resume from the last checkpoint with a lower --lr"
            )
        self._record_score(score)
        self.saved_update = update
        if not self.flags.no_save:
            self._write_checkpoint(trainer, iterator, score, is_scheduled=True)

    def _check_flags(self) -> None:
        flags = self.flags
        sources = {"--finetune-from-model": flags.finetune_from_model, "--continue-once": flags.continue_once}
        sources["--restore-file"] = self._restore_path != self.directory.last_path and self._restore_path
        sources = {flag: Path(path) for flag, path in sources.items() if path}
        resets = [format_flag(name) for name in RESET_FLAGS if flags[name] and flags.finetune_from_model]
        if len(conflicting := [*sources, *resets]) > 1:
            raise UserError(f"{conflicting[0]} cannot be combined with {conflicting[1]}; keep one")
        for flag, path in sources.items():
            if not path.is_file():
                problem = "is not a file" if path.exists() else "does not exist"
                raise UserError(f"{flag} {path} {problem}; pass a checkpoint, or remove the flag to resume a run")
            is_external = not path.resolve().is_relative_to(self.directory.path.resolve())
            if flag == "--restore-file" and is_external and self.directory.list_paths():
                raise UserError(
                    f"--restore-file {path} is outside {self.directory.path}, which already has checkpoints; "
                    "use a new directory, or remove the flag to resume this run"
                )

    def _select_checkpoint(self) -> Path | None:
        """Return the checkpoint to load, which has passed its checksums, or None to start from random weights."""
        path, parent = self._restore_path, self._inherited_state["parent"]
        if not (_is_shared_file(path) or (parent and _is_shared_file(path := Path(parent)))):
            return None
        if path != self.directory.last_path:  # which `recover_last_checkpoint` has verified
            with broadcast_errors():
                if is_first_rank():
                    verify_checkpoint(path)
        return path

    def _check_parent(self, checkpoint: Checkpoint) -> None:
        """A parent is loaded only at the first start, so reject one that this run did not start from."""
        parent = self._inherited_state["parent"]
        actual = self._inherited_state["parent"] = checkpoint["extra_state"].get("parent", parent)
        if parent and (actual is None or (Path(actual).exists() and not Path(actual).samefile(parent))):
            raise UserError(
                f"{self.directory.path} holds a run that did not start from {parent}; "
                "use a new directory, or remove --finetune-from-model or --continue-once to resume it"
            )

    def _restore_scores(self, path: Path, checkpoint: Checkpoint, trainer: Trainer) -> bool:
        """Return whether the scores up to `checkpoint` are comparable with this run's, and if so restore --patience."""
        summary, extra_state = CheckpointSummary.from_checkpoint(path, checkpoint), checkpoint["extra_state"]
        settings = get_scoring_settings(trainer.cfg, trainer.task.state_dict()["directions"])
        changes = [name for name, value in settings.items() if summary.scoring_settings[name] != value]
        checksum = self._inherited_state["validation_checksum"]
        changes += ["validation data"] * (extra_state.get("validation_checksum", checksum) != checksum)
        changes += ["reset_meters"] * self.flags.reset_meters
        self._inherited_state["first_scored_update"] = summary.update + 1 if changes else summary.first_scored_update
        if changes:
            logger.warning("the best score and --patience restart, because of a change in: %s", ", ".join(changes))
        else:  # fairseq does not save this, so a run that is often preempted would never stop early
            vars(should_stop_early).update(extra_state.get("patience", {}))
        return not changes

    def _switch_history(
        self, trainer: Trainer, iterator: Any, path: Path | None, keeps_history: bool, score: float | None
    ) -> None:
        """Make the state that was loaded from `path` the run directory's current history."""
        directory, update = self.directory, trainer.get_num_updates()
        is_branch = not (keeps_history and path == directory.last_path)
        if is_branch and is_true_on_any_rank(is_first_rank() and bool(directory.list_paths())):
            self._write_checkpoint(trainer, iterator, score, is_scheduled=False)
        with broadcast_errors():
            if is_first_rank():
                directory.synchronize_names()
                history = read_history(path.parent) if path and keeps_history else []
                history = [record for record in history if record["update"] <= update]
                if history != read_history(directory.path):
                    write_history(directory.path, history)

    def _check_limits(self, trainer: Trainer) -> None:
        update, limits = trainer.get_num_updates(), trainer.cfg.optimization
        if 0 < limits.max_update <= update:
            raise TrainingComplete(f"the run has made {update} updates; raise --max-update to continue")
        if 0 < limits.stop_time_hours * 3600 < trainer._previous_training_time:
            raise TrainingComplete("the run has reached its time limit; raise --stop-time-hours to continue")
        if 0 < self.flags.patience <= vars(should_stop_early).get("num_runs", 0):
            raise TrainingComplete("the run has stopped early; raise --patience to continue")

    def _record_score(self, score: float | None) -> None:
        if score is not None:
            select_best = max if self.flags.maximize_best_checkpoint_metric else min
            self._best_score = score if self._best_score is None else select_best(score, self._best_score)
            checkpoint_utils.save_checkpoint.best = self._best_score  # where fairseq's validation log reads it

    def _write_checkpoint(self, trainer: Trainer, iterator: Any, score: float | None, is_scheduled: bool) -> None:
        """Commit a checkpoint. Only one that `is_scheduled` by the training loop gets numbered copies or prunes."""
        flags, update, start_time = self.flags, trainer.get_num_updates(), time.perf_counter()
        trainer.watchdog.start_phase(f"saving update {update}", is_long=True)
        trainer.consolidate_optimizer()
        with broadcast_errors():
            if is_first_rank():
                self._lock.check_ownership()
                names = self._list_file_names(update, iterator, score) if is_scheduled else []
                checkpoint = utils.move_to_cpu(trainer.state_dict())
                extra_state = checkpoint["extra_state"]
                extra_state.update(self._inherited_state, train_iterator=iterator.state_dict(), file_names=names)
                extra_state.update(val_loss=score, patience=dict(vars(should_stop_early)))
                if self._best_score is not None:
                    extra_state["best"] = self._best_score
                self.directory.commit_checkpoint(checkpoint)
                if is_scheduled:
                    self.directory.prune_checkpoints(
                        flags.keep_last_epochs,
                        flags.keep_interval_updates,
                        flags.keep_interval_updates_pattern,
                        flags.keep_best_checkpoints,
                    )
                logger.info(
                    "Saved checkpoint %s (epoch %d @ %d updates, score %s) (writing took %.2f seconds)",
                    self.directory.get_path(names[0]) if names else self.directory.last_path,
                    *(iterator.epoch, update, score, time.perf_counter() - start_time),
                )

    def _list_file_names(self, update: int, iterator: Any, score: float | None) -> list[str]:
        """Return fairseq's numbered names for this save. fairseq omits the interval name at the end of an epoch."""
        flags, epoch, names = self.flags, iterator.epoch, []
        if iterator.end_of_epoch() and not flags.no_epoch_checkpoints and epoch % flags.save_interval == 0:
            names.append(f"checkpoint{epoch}")
        if flags.save_interval_updates > 0 and update % flags.save_interval_updates == 0:
            names.append(f"checkpoint_{epoch}_{update}")
        if score is not None and flags.keep_best_checkpoints > 0:
            signed_score = score if flags.maximize_best_checkpoint_metric else -score
            better_count = sum(
                summary.update >= self._inherited_state["first_scored_update"] and summary.rank_key[0] > signed_score
                for summary in self.directory.list_summaries(RANKED_PATTERN)
            )
            if better_count < flags.keep_best_checkpoints:
                # The digits after the third decimal resolve ties.
                candidates = (f"checkpoint.best_{flags.best_checkpoint_metric}_{score:.3f}{index}" for index in count())
                names.append(next(name for name in candidates if not self.directory.get_path(name).exists()))
        return names


def _is_shared_file(path: Path) -> bool:
    """Return whether `path` is a file. Raises `UserError` if the ranks disagree."""
    is_present, is_missing = is_true_on_any_rank(path.is_file()), is_true_on_any_rank(not path.is_file())
    if is_present and is_missing:
        raise UserError(f"only some ranks can see {path}; put it on a file system that all nodes share")
    return is_present


def _compute_validation_checksum(trainer: Trainer) -> int | None:
    """Return a checksum of the sentence lengths of the subset that selects the best checkpoint, if it is loaded."""
    dataset = trainer.task.datasets.get(trainer.cfg.dataset.valid_subset.split(",")[0])
    return None if dataset is None else zlib.crc32(dataset.sizes.astype("<i8").tobytes())
