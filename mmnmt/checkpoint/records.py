"""The records that checkpoints and exports store. The keys are part of the stored formats."""

from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

if TYPE_CHECKING:
    from torch import Tensor

CHECKPOINT_FORMAT = 1
EXPORT_FORMAT = 1

type FairseqSettings = dict[str, Any]  # fairseq's configuration: section -> flag -> value


class DirectionStats(TypedDict):
    """One trained direction. Monolingual text is listed with `source == target`."""

    source: str
    target: str
    pairs: int  # sentence pairs in the training data
    # Training writes the next three. Inference does not need them.
    checksum: NotRequired[str]  # of the stored token ids
    share: NotRequired[float]  # sampling probability; 0 for a direction that only an earlier run trained
    seen: NotRequired[int]  # sentence pairs sampled so far
    captioned: NotRequired[bool]  # whether the captioning objective trained this language


class ValidationRecord(TypedDict):
    """One line of `history.jsonl`. The top-level scores are means over the main group of directions."""

    update: int
    tokens: int  # target tokens trained on
    seconds: int  # cumulative training time
    loss: float
    bleu: NotRequired[float]
    chrf: NotRequired[float]
    groups: dict[str, dict[str, float]]  # group name -> metric -> score
    directions: dict[str, dict[str, float]]  # direction name -> metric -> score


class ModelDescription(TypedDict):
    """An export's `model.json`."""

    format: int
    config: dict[str, Any]  # see `ModelConfig.to_stored`
    directions: list[DirectionStats]


class TaskState(ModelDescription):
    """A checkpoint's `task_state`."""

    vocabulary: dict[str, bytes]  # file name -> content


class AttemptRecord(TypedDict):
    """One entry of fairseq's `optimizer_history`: how far one start of the training command got."""

    num_updates: int
    criterion_name: str
    optimizer_name: str
    lr_scheduler_state: dict[str, Any]
    attempt_id: NotRequired[str]  # random; absent up to release 0.1.0 and in an initial checkpoint


class IteratorState(TypedDict):
    """A checkpoint's `train_iterator`. An initial checkpoint has only the first two keys."""

    epoch: int
    iterations_in_epoch: int  # updates
    version: NotRequired[int]
    update: NotRequired[int]
    cursors: NotRequired["Tensor"]  # see `SamplerState`


class ExtraState(TypedDict, total=False):
    """A checkpoint's `extra_state`. The keys from `file_names` on are absent up to release 0.1.0."""

    train_iterator: IteratorState
    metrics: dict[str, Any]  # fairseq's meters
    previous_training_time: float  # seconds
    val_loss: float | None  # the --best-checkpoint-metric of these weights, if they were validated
    best: float  # the best `val_loss` so far
    patience: dict[str, float]  # the attributes of fairseq's `should_stop_early`
    ema: dict[str, "Tensor"]
    ema_fp32_params: dict[str, "Tensor"]
    file_names: list[str]  # the numbered names that the checkpoint is saved under
    first_scored_update: int  # the scores of earlier updates are not comparable with `val_loss`
    validation_checksum: int | None  # of the validation set's sentence lengths
    parent: str | None  # the --finetune-from-model or --continue-once that the run started from
    loss_scale: float  # with fp16


class Checkpoint(TypedDict):
    """The content of a checkpoint file, in fairseq's layout."""

    cfg: FairseqSettings | None
    model: dict[str, "Tensor"]
    task_state: TaskState
    optimizer_history: list[AttemptRecord]  # oldest first; the last entry wrote this checkpoint
    extra_state: ExtraState
    last_optimizer_state: NotRequired[dict[str, Any]]
