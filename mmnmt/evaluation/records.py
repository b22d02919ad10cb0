"""The schema of `scores.json`. The keys are a stored format, documented in docs/evaluation.md."""

from typing import NotRequired, TypedDict

SCORES_FILE, SCORES_FORMAT = "scores.json", 1

# `bleu` is None if its tokenizer is not installed. `spbleu` requires --spbleu-model.
MetricScores = TypedDict(
    "MetricScores", {"bleu": float | None, "chrf": float, "chrf++": float, "spbleu": NotRequired[float]}
)


class SystemScores(MetricScores):
    """One system's scores on one direction, or their means over a group."""

    off_target: float | None  # None if language identification (LID) is unavailable or unreliable for the target
    copy_rate: float


class DirectionComparison(SystemScores):
    """The baseline's scores on one direction, and its comparison with the system by metric."""

    difference: dict[str, float]  # system minus baseline
    p_value: dict[str, float]


class TestSetKey(TypedDict):
    source: str
    target: str
    checksum: str  # of the source and reference text


class DirectionScores(TestSetKey, SystemScores):
    groups: list[str]
    lines: int
    identifier_error: float | None  # LID error rate: the off-target rate of the references
    signatures: dict[str, str]  # metric -> sacrebleu signature
    unavailable: NotRequired[dict[str, str]]  # metric -> cause
    pivot: NotRequired[SystemScores]
    baseline: NotRequired[DirectionComparison]


class GroupMeans(SystemScores):
    """One system's means over the directions of a group."""

    directions: int
    lines: int
    pooled: MetricScores  # of all lines as one test set
    identifier_error: float | None
    net_off_target: float | None  # `off_target` minus `identifier_error`, at least 0
    identified_directions: int  # the directions that the three LID-based rates cover


class GroupComparison(GroupMeans):
    """The baseline's means over the shared directions, and its comparison with the system by metric."""

    difference: dict[str, float]
    win_ratio: dict[str, float]
    pooled_difference: dict[str, float]
    pooled_p_value: dict[str, float]


class GroupScores(GroupMeans):
    pivot: NotRequired[GroupMeans]
    baseline: NotRequired[GroupComparison]


class EvaluationResult(TypedDict):
    format: int
    model: str
    tests: list[str]
    split: str
    beam: int
    protect: NotRequired[bool]  # whether protected spans were copied; absent in release 0.1.0, which had none
    pivot: str | None
    features: str | None
    baseline: str | None
    identifier: str  # name and version of the LID model
    summary: dict[str, float | None]
    groups: dict[str, GroupScores]
    directions: dict[str, DirectionScores]
    skipped: dict[str, list[str]]  # reason -> direction names


class BaselineManifest(TypedDict):
    """The part of `EvaluationResult` that --baseline reads. The baseline's hypotheses are scored again."""

    directions: dict[str, TestSetKey]
