"""A trained model in any stored form (run directory, checkpoint or export): opening, averaging and writing it.

An export opens without torch, and the weights of either format stay on disk until they are used.
"""

import hashlib
import json
import logging
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from mmnmt.checkpoint.records import (
    CHECKPOINT_FORMAT,
    EXPORT_FORMAT,
    Checkpoint,
    DirectionStats,
    FairseqSettings,
    ModelDescription,
    TaskState,
    ValidationRecord,
)
from mmnmt.checkpoint.run_directory import RunDirectory
from mmnmt.checkpoint.serialization import (
    FileSignature,
    get_file_signature,
    read_checkpoint,
    read_history,
    read_record_checksums,
    verify_checkpoint,
    verify_tensors,
    write_checkpoint,
    write_history,
)
from mmnmt.errors import UserError
from mmnmt.nn.config import ModelConfig
from mmnmt.storage.atomic import create_directory_atomically
from mmnmt.storage.manifest import read_manifest
from mmnmt.vocab.vocabulary import Vocabulary

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

MANIFEST_FILE, WEIGHTS_FILE = "model.json", "weights.safetensors"
WEIGHT_PREFIX = "transformer."  # of a weight's name in a checkpoint
MAX_POSITIONS = 1024  # of a source or an output, once the model is converted: CTranslate2 has a fixed table
EXPORT_HINT = "copy or export it again"


@dataclass(frozen=True)
class StoredModel:
    """An opened model.

    `load_weights()` returns the Transformer's state dict in float32 as it was on opening, even if training has replaced
    the file since. It raises `UserError` if a weight fails its checksum.
    """

    path: Path  # the checkpoint file or the export directory
    vocabulary: Vocabulary
    config: ModelConfig
    directions: list[DirectionStats]
    history: list[ValidationRecord]
    fingerprint: str  # changes whenever the weights, the configuration or the vocabulary do
    load_weights: Callable[[], dict[str, "Tensor"]]
    fairseq_settings: FairseqSettings  # of the training run; empty for an export

    @property
    def targets(self) -> list[str]:
        """The target languages of the trained directions, sorted."""
        return sorted({direction["target"] for direction in self.directions})

    def resolve_target_language(self, code: str) -> str:
        """Return the model's code for the language `code`. Raises `UserError` unless it is a trained target."""
        language = self.vocabulary.resolve_language(code)
        if language not in self.targets:
            raise UserError(
                f"target language '{language}' is not supported by this model; "
                f"supported target languages: {', '.join(self.targets)}"
            )
        return language


def open_model(path: Path | str, verify: bool = False) -> StoredModel:
    """Open a checkpoint, an export, or the checkpoint of a run directory that `RunDirectory.find_model` selects.

    With `verify`, the checksums of a whole checkpoint are checked at once, not only those of the weights on use.
    """
    path = Path(path)
    if not path.exists():
        raise UserError(f"{path} does not exist; expected a run directory, a checkpoint or an export")
    if (path / MANIFEST_FILE).is_file():
        return _open_export(path)
    checkpoint_path = RunDirectory(path).find_model() if path.is_dir() else path
    if checkpoint_path is None:
        raise UserError(f"{path} holds no model; expected a run directory, a checkpoint or an export")
    if verify:
        verify_checkpoint(checkpoint_path)
    return _open_checkpoint(checkpoint_path)


def average_checkpoints(run_directory: Path, count: int) -> StoredModel:
    """Return the model whose weights are the mean of the newest `count` checkpoints of the run's current history."""
    if count < 1:
        raise UserError(f"--average must be at least 1, got {count}")
    paths = [summary.path for summary in RunDirectory(run_directory).list_current()[-count:]]
    if not paths:
        raise UserError(f"--average needs a run directory with checkpoints, got {run_directory}")
    if len(paths) < count:
        raise UserError(
            f"{run_directory} has only {len(paths)} checkpoints in its current history; "
            "lower --average, or train with a higher --keep-interval-updates"
        )
    logger.info("Averaging %s", ", ".join(path.name for path in paths))
    newest = open_model(paths[-1], verify=True)
    total = {name: weight.clone() for name, weight in newest.load_weights().items()}
    fingerprints = [newest.fingerprint]
    for path in paths[:-1]:
        model = open_model(path, verify=True)
        weights = model.load_weights()
        if model.vocabulary.checksum != newest.vocabulary.checksum or _get_shapes(weights) != _get_shapes(total):
            raise UserError(f"{path} and {newest.path} are different models; keep each run in its own directory")
        fingerprints.append(model.fingerprint)
        for name, weight in weights.items():
            total[name] += weight
    for weight in total.values():
        weight /= count
    return replace(newest, load_weights=lambda: total, fingerprint="+".join(fingerprints))


def export_model(model: StoredModel, output_directory: Path) -> None:
    """Write `model` as an export, which has no optimizer state and no pickle, to the new `output_directory`."""
    manifest = ModelDescription(format=EXPORT_FORMAT, config=model.config.to_stored(), directions=model.directions)
    with create_directory_atomically(output_directory) as directory:
        (directory / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1) + "\n")
        write_history(directory, model.history)
        model.vocabulary.save(directory)
        arrays = {name: weight.contiguous().numpy(force=True) for name, weight in model.load_weights().items()}
        checksum = _compute_checksum(arrays[name] for name in sorted(arrays))
        save_file(arrays, directory / WEIGHTS_FILE, metadata={"crc32": checksum})
        (directory / WEIGHTS_FILE).chmod((directory / MANIFEST_FILE).stat().st_mode)  # safetensors ignores the umask


def build_task_state(vocabulary: Vocabulary, config: ModelConfig, directions: list[DirectionStats]) -> TaskState:
    """Return the `task_state` of a checkpoint."""
    return TaskState(
        format=CHECKPOINT_FORMAT, vocabulary=vocabulary.to_files(), config=config.to_stored(), directions=directions
    )


def write_initial_checkpoint(
    run_directory: Path,
    vocabulary: Vocabulary,
    config: ModelConfig,
    weights: Mapping[str, "Tensor"],
    directions: list[DirectionStats],
    fairseq_settings: FairseqSettings,
) -> None:
    """Write the `checkpoint_last.pt` of a run that has made no update, and starts from the Transformer's `weights`.

    `directions` are those that the weights were trained on. `fairseq_settings` are the parent run's, or empty.
    """
    checkpoint: Checkpoint = {
        "cfg": fairseq_settings or None,
        "model": {WEIGHT_PREFIX + name: weight for name, weight in weights.items()},
        "optimizer_history": [{"num_updates": 0, "criterion_name": "", "optimizer_name": "", "lr_scheduler_state": {}}],
        "task_state": build_task_state(vocabulary, config, directions),
        "extra_state": {"train_iterator": {"epoch": 1, "iterations_in_epoch": 0}, "parent": None},
    }
    write_checkpoint(RunDirectory(run_directory, "").last_path, checkpoint)


def _open_checkpoint(path: Path) -> StoredModel:
    (checkpoint, checksums), signature = _read_consistently(
        path, lambda: (read_checkpoint(path), read_record_checksums(path))
    )
    state, task_state = checkpoint["model"], checkpoint["task_state"]
    verify_once = cache(lambda: verify_tensors(path, state.values(), checksums))  # callers may modify the tensors

    def load_weights() -> dict[str, "Tensor"]:
        verify_once()
        names = [name for name in state if name.startswith(WEIGHT_PREFIX)]
        return {name.removeprefix(WEIGHT_PREFIX): state[name].float() for name in names}

    vocabulary = Vocabulary.from_files(task_state["vocabulary"])
    return _build_model(path, task_state, vocabulary, signature, load_weights, checkpoint.get("cfg") or {})


def _open_export(directory: Path) -> StoredModel:
    manifest = read_manifest(directory / MANIFEST_FILE, ModelDescription, EXPORT_FORMAT, EXPORT_HINT)
    weights_path = directory / WEIGHTS_FILE
    try:
        file, signature = _read_consistently(weights_path, lambda: safe_open(weights_path, framework="numpy"))
    except (FileNotFoundError, SafetensorError) as error:
        raise UserError(f"{weights_path} is missing or corrupt ({error}); {EXPORT_HINT}") from None

    def load_weights() -> dict[str, "Tensor"]:
        import torch

        arrays = {name: file.get_tensor(name) for name in sorted(file.keys())}
        expected = (file.metadata() or {}).get("crc32")  # absent up to release 0.1.0
        if expected and _compute_checksum(arrays.values()) != expected:
            raise UserError(f"{weights_path} is corrupt (it fails its CRC check); {EXPORT_HINT}")
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    return _build_model(directory, manifest, Vocabulary.load(directory), signature, load_weights, {})


def _read_consistently[Content](path: Path, read: Callable[[], Content]) -> tuple[Content, FileSignature]:
    """Return the result of `read` and the signature of the version of `path` that it read: training may replace it."""
    while True:
        signature = get_file_signature(path)
        content = read()
        if get_file_signature(path) == signature:
            return content, signature


def _build_model(
    path: Path,
    description: ModelDescription,
    vocabulary: Vocabulary,
    signature: FileSignature,
    load_weights: Callable[[], dict[str, "Tensor"]],
    fairseq_settings: FairseqSettings,
) -> StoredModel:
    try:
        config = ModelConfig.from_stored(description["config"])
    except (KeyError, TypeError) as error:
        raise UserError(f"the model configuration in {path} is corrupt ({error!r}); {EXPORT_HINT}") from None
    # The signature stands for the weights, because hashing gigabytes would take longer than translating.
    inputs = [signature, description["config"], vocabulary.checksum]
    fingerprint = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()
    history = read_history(path if path.is_dir() else path.parent)
    return StoredModel(
        path, vocabulary, config, description["directions"], history, fingerprint, load_weights, fairseq_settings
    )


def _compute_checksum(arrays: Iterable[np.ndarray]) -> str:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(array.data, checksum)
    return f"{checksum:08x}"


def _get_shapes(weights: Mapping[str, "Tensor"]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(weight.shape) for name, weight in weights.items()}
