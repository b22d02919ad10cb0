"""The checkpoints of one training run: which are current, which is the best, and which are deleted.

`checkpoint_last.pt` is the single source of truth. Each checkpoint records its lineage, and the current history is the
last checkpoint with its ancestors. Readers select from that history only. `RunDirectory.synchronize_names` derives
every other file from it, so replacing `checkpoint_last.pt` commits a save or a rollback, and a kill after that loses
nothing.
"""

import logging
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Self

from mmnmt.checkpoint.records import Checkpoint, DirectionStats, FairseqSettings
from mmnmt.checkpoint.serialization import (
    HISTORY_FILE,
    FileSignature,
    copy_checkpoint,
    get_file_signature,
    is_valid_checkpoint,
    read_checkpoint,
    write_checkpoint,
)
from mmnmt.errors import UserError

logger = logging.getLogger(__name__)

ARCHIVE_DIRECTORY = "archive"
DEFAULT_KEEP_COUNT = 5  # of epoch checkpoints, and of interval checkpoints

# fairseq's file names, without --checkpoint-suffix and ".pt". A file of any other name is never touched.
EPOCH_PATTERN = r"checkpoint\d+"
INTERVAL_PATTERN = r"checkpoint_\d+_\d+"
RANKED_PATTERN = r"checkpoint\.best_.+"  # --keep-best-checkpoints
NUMBERED_PATTERN = f"{EPOCH_PATTERN}|{INTERVAL_PATTERN}"
BEST_PATTERN = f"checkpoint_best|{RANKED_PATTERN}"
ANY_PATTERN = f"{NUMBERED_PATTERN}|{BEST_PATTERN}|checkpoint_last"

# The flags, by fairseq section, that give a validation score its meaning.
SCORING_FLAGS = {
    "checkpoint": ("best_checkpoint_metric", "maximize_best_checkpoint_metric"),
    "dataset": ("disable_validation", "valid_subset"),
    "task": ("valid_directions",),
}


def get_scoring_settings(cfg: FairseqSettings, directions: list[DirectionStats]) -> dict[str, object]:
    """Return the values of `SCORING_FLAGS` and the sampled `directions`. Scores are comparable only if these agree."""
    settings = {name: cfg.get(section, {}).get(name) for section, names in SCORING_FLAGS.items() for name in names}
    sampled = {(entry["source"], entry["target"], entry["checksum"]) for entry in directions if entry.get("share")}
    return settings | {"directions": sampled}


@dataclass(frozen=True)
class CheckpointSummary:
    """What the selection of checkpoints needs to know about one."""

    path: Path
    lineage: tuple[tuple[str | None, int], ...]  # the (attempt_id, num_updates) of each `AttemptRecord`
    score: float | None
    scoring_settings: dict[str, object]
    first_scored_update: int
    file_names: list[str]
    flags: dict[str, int]  # fairseq's checkpoint section at the time of the save

    @classmethod
    def from_checkpoint(cls, path: Path, checkpoint: Checkpoint) -> Self:
        cfg, extra_state = checkpoint.get("cfg") or {}, checkpoint.get("extra_state") or {}
        return cls(
            path,
            tuple((attempt.get("attempt_id"), attempt["num_updates"]) for attempt in checkpoint["optimizer_history"]),
            extra_state.get("val_loss"),
            get_scoring_settings(cfg, checkpoint["task_state"]["directions"]),
            extra_state.get("first_scored_update", 0),
            extra_state.get("file_names", []),
            cfg.get("checkpoint", {}),
        )

    @property
    def update(self) -> int:
        return self.lineage[-1][1]

    @property
    def rank_key(self) -> tuple[float, int]:
        """Higher for a better checkpoint, and for the later one in a tie. Only for one that has a `score`."""
        assert self.score is not None
        return self.score if self.scoring_settings["maximize_best_checkpoint_metric"] else -self.score, self.update

    def descends_from(self, other: Self) -> bool:
        """Return whether training passed through `other`, or a copy of it, on the way to this checkpoint."""
        index = len(other.lineage) - 1
        return (
            index < len(self.lineage)
            and self.lineage[:index] == other.lineage[:index]
            and self.lineage[index][0] == other.lineage[index][0]
            and other.update <= min(self.lineage[index][1], self.update)  # 0.1.0 kept the lineage across a reset
        )

    def is_comparable(self, other: Self) -> bool:
        """Return whether `other` is in the history of this checkpoint and was scored in the same way."""
        is_scored_alike = other.scoring_settings == self.scoring_settings and other.update >= self.first_scored_update
        return is_scored_alike and self.descends_from(other)


class RunDirectory:
    """The checkpoint files in `path` that have the --checkpoint-suffix `suffix`, by default that of the last one.

    The methods from `recover_last_checkpoint` on modify the directory, and need its `RunLock`.
    """

    def __init__(self, path: Path, suffix: str | None = None) -> None:
        if suffix is None:
            suffixes = (file.stem.removeprefix("checkpoint_last") for file in path.glob("checkpoint_last*.pt"))
            suffix = min(suffixes, key=len, default="")
        self.path, self.suffix = path, suffix
        self.last_path, self.best_path = self.get_path("checkpoint_last"), self.get_path("checkpoint_best")
        self._summaries: dict[FileSignature, CheckpointSummary] = {}
        self._archive_directory: Path | None = None

    def get_path(self, name: str) -> Path:
        return self.path / f"{name}{self.suffix}.pt"

    def list_paths(self, pattern: str = ANY_PATTERN) -> list[Path]:
        """Return the files whose name, without suffix and extension, matches the regular expression `pattern`."""
        full_pattern = rf"({pattern}){re.escape(self.suffix)}\.pt"
        return sorted(path for path in self.path.glob("checkpoint*") if re.fullmatch(full_pattern, path.name))

    def read_summary(self, path: Path) -> CheckpointSummary | None:
        """Return the summary of the checkpoint `path`, or None if it is missing or unreadable."""
        try:
            signature = (str(path), *get_file_signature(path)[1:])
            if signature not in self._summaries:
                self._summaries[signature] = CheckpointSummary.from_checkpoint(path, read_checkpoint(path))
        except (UserError, FileNotFoundError):
            return None
        return self._summaries[signature]

    def list_summaries(self, pattern: str = ANY_PATTERN) -> list[CheckpointSummary]:
        """Return the readable checkpoints that match `pattern`, by increasing update."""
        return sorted(
            filter(None, map(self.read_summary, self.list_paths(pattern))), key=lambda summary: summary.update
        )

    def list_current(self) -> list[CheckpointSummary]:
        """Return one checkpoint for each saved update of the current history, oldest first, without the best's copies.

        Raises `UserError` if one is unreadable, because it may belong to that history.
        """
        paths = [*self.list_paths("checkpoint_last"), *self.list_paths(NUMBERED_PATTERN)]
        summaries = [self.read_summary(path) or _summarize_file(path) for path in paths]
        last = self.read_summary(self.last_path) or max(summaries, key=lambda summary: summary.update, default=None)
        by_update = {summary.update: summary for summary in summaries if last and last.descends_from(summary)}
        return [by_update[update] for update in sorted(by_update)]

    def find_best(self) -> CheckpointSummary | None:
        """Return the best-scoring checkpoint of the current history, or None if none has a comparable score."""
        last, best = self.read_summary(self.last_path), self.read_summary(self.best_path)
        if last is None or last.scoring_settings["disable_validation"]:
            return None
        best = best if best and last.is_comparable(best) else None
        candidates = [best, last] if best else self.list_summaries()
        scored = [summary for summary in candidates if summary.score is not None and last.is_comparable(summary)]
        return max(scored, key=lambda summary: summary.rank_key, default=best)

    def find_model(self) -> Path | None:
        """Return the checkpoint for inference: the best of the current history, else the last, else the newest."""
        if self.best_path.is_file() and not (self.read_summary(self.best_path) and self.read_summary(self.last_path)):
            return self.best_path  # its history is unknown; if it is corrupt, reading it says so
        if self.last_path.is_file():
            return best.path if (best := self.find_best()) else self.last_path
        return current[-1].path if (current := self.list_current()) else None

    def recover_last_checkpoint(self) -> None:
        """Replace a corrupt or missing last checkpoint by the newest valid one. Raises `UserError` if there is none."""
        if not self.list_paths() or is_valid_checkpoint(self.last_path):
            return
        candidates = (summary for summary in reversed(self.list_summaries()) if summary.path != self.last_path)
        fallback = next((summary for summary in candidates if is_valid_checkpoint(summary.path)), None)
        if fallback is None:
            raise UserError(f"every checkpoint in {self.path} is corrupt; restore one, or remove them to start over")
        cause = "corrupt" if self.last_path.exists() else "missing"
        logger.warning(
            "%s is %s; falling back to %s (update %d)", self.last_path, cause, fallback.path.name, fallback.update
        )
        if self.last_path.exists():
            self.last_path.replace(self.last_path.with_name(f"{self.last_path.name}.damaged"))
        copy_checkpoint(fallback.path, self.last_path)

    def remove_partial_files(self) -> None:
        """Delete the temporary files of writes that were killed."""
        for pattern in (".checkpoint*.partial", f"{ARCHIVE_DIRECTORY}/*/.checkpoint*.partial"):
            for path in self.path.glob(pattern):
                path.unlink()

    def commit_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Make `checkpoint` the last one. The previous one is archived unless `checkpoint` descends from it."""
        previous = self.read_summary(self.last_path)
        summary = CheckpointSummary.from_checkpoint(self.last_path, checkpoint)
        if self.last_path.exists() and not (previous and summary.descends_from(previous)):
            copy_checkpoint(self.last_path, self._reserve_archive_path(self.last_path, "is not in the new history"))
        write_checkpoint(self.last_path, checkpoint)
        self.synchronize_names()

    def synchronize_names(self) -> None:
        """Archive the files outside the current history, and write the last checkpoint's copies and the best one."""
        if (last := self.read_summary(self.last_path)) is None:
            return
        for path in self.list_paths(f"{NUMBERED_PATTERN}|{BEST_PATTERN}"):
            summary = self.read_summary(path)
            if summary is None or not last.descends_from(summary):
                self._archive_file(path, "is not in the current history" if summary else "is unreadable")
        for summary in self.list_summaries(BEST_PATTERN):
            if not last.is_comparable(summary):
                self._archive_file(summary.path, "was selected by a score that is no longer comparable")
        for name in last.file_names:
            if not re.fullmatch(f"{NUMBERED_PATTERN}|{RANKED_PATTERN}", name) or "/" in name:
                continue
            existing = self.read_summary(path := self.get_path(name))
            if existing and existing.lineage != last.lineage:  # --reset-dataloader restarts the epoch numbers
                self._archive_file(path, "has the name of a newer checkpoint")
            if not path.exists():
                copy_checkpoint(self.last_path, path)
        if (best := self.find_best()) and best.path != self.best_path:
            copy_checkpoint(best.path, self.best_path)

    def prune_checkpoints(
        self, keep_last_epochs: int, keep_interval_updates: int, kept_multiple: int, keep_best: int
    ) -> None:
        """Delete all but the newest epoch and interval checkpoints and the `keep_best` best.

        Call after `synchronize_names`.
        A count of 0 keeps all. A negative epoch or interval count means `DEFAULT_KEEP_COUNT`, which spares checkpoints
        that were saved by release 0.1.0 or under an explicit count. Interval checkpoints at multiples of a positive
        `kept_multiple` are always kept.
        """
        intervals = self.list_summaries(INTERVAL_PATTERN)
        intervals = [summary for summary in intervals if kept_multiple <= 0 or summary.update % kept_multiple]
        for summaries, flag, keep_count in (
            (self.list_summaries(EPOCH_PATTERN), "keep_last_epochs", keep_last_epochs),
            (intervals, "keep_interval_updates", keep_interval_updates),
        ):
            if keep_count < 0:
                expired = summaries[:-DEFAULT_KEEP_COUNT]
                _delete_files(summary for summary in expired if summary.lineage[-1][0] and summary.flags[flag] < 0)
            else:
                _delete_files(summaries[:-keep_count])
        if keep_best > 0:
            _delete_files(sorted(self.list_summaries(RANKED_PATTERN), key=lambda best: best.rank_key)[:-keep_best])

    def _archive_file(self, path: Path, reason: str) -> None:
        path.rename(self._reserve_archive_path(path, reason))

    def _reserve_archive_path(self, path: Path, reason: str) -> Path:
        """Return an unused path for the file `path` in a numbered archive directory, beside a copy of the history."""
        if self._archive_directory is None or (self._archive_directory / path.name).exists():
            directories = (self.path / ARCHIVE_DIRECTORY / str(index) for index in count(1))
            self._archive_directory = next(directory for directory in directories if not directory.exists())
            self._archive_directory.mkdir(parents=True)
            if (self.path / HISTORY_FILE).exists():
                shutil.copyfile(self.path / HISTORY_FILE, self._archive_directory / HISTORY_FILE)
        logger.warning("%s %s; moving it to %s", path.name, reason, self._archive_directory)
        return self._archive_directory / path.name


def _summarize_file(path: Path) -> CheckpointSummary:
    return CheckpointSummary.from_checkpoint(path, read_checkpoint(path))


def _delete_files(summaries: Iterable[CheckpointSummary]) -> None:
    for summary in summaries:
        summary.path.unlink(missing_ok=True)
