"""Sets up the sampler, the batch builder and the iterator of a training run from its flags."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from omegaconf import DictConfig

from mmnmt.corpus.languages import find_language
from mmnmt.data.augmentation import AugmentationConfig, Augmenter
from mmnmt.data.dataset import BinarizedDataset, Direction
from mmnmt.data.mixture import DEFAULT_TEMPERATURE, Mixture
from mmnmt.data.objectives import Objective
from mmnmt.data.sampler import BacktranslationConfig, BatchSampler, MonolingualConfig
from mmnmt.data.sizing import UpdateSize, parse_token_count
from mmnmt.errors import UserError, format_flag
from mmnmt.generation.search import Searcher
from mmnmt.nn.transformer import Transformer
from mmnmt.tasks.flags import TaskConfig
from mmnmt.tasks.selection import DataSelection
from mmnmt.tasks.training_iterator import TrainingIterator
from mmnmt.training.batch_builder import BatchBuilder, ImageData
from mmnmt.training.captions import Captions
from mmnmt.training.memory import DEFAULT_MAX_TOKENS, MemoryBudget, estimate_budget, get_free_bytes
from mmnmt.training.visual_losses import VisualLosses
from mmnmt.visual.store import Features
from mmnmt.vocab.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

IMAGE_FLAGS = ("captions", "image_dropout", "vse_weight", "cbt_weight", "cpt_weight", "cpt_epochs")
AUGMENTATION_FLAGS = ("uppercase_prob", "titlecase_prob", "copy_prob")


class TrainingData:
    """The data pipeline of a run with fairseq's configuration `cfg`: `iterator` samples, and `builder` makes batches.

    A `cfg.dataset.max_tokens` of 0 is replaced by an automatic choice, which checkpoints then store.
    """

    def __init__(
        self,
        cfg: DictConfig,
        flags: TaskConfig,
        dataset: BinarizedDataset,
        model: Transformer,
        dtype: torch.dtype,
        features: Features | None,
    ) -> None:
        self.cfg, self.flags, self.languages = cfg, flags, dataset.vocabulary.languages
        self.world_size = cfg.distributed_training.distributed_world_size
        self.is_automatic, self._follows_max_tokens = not cfg.dataset.max_tokens, not cfg.dataset.max_tokens_valid
        update_tokens = cfg.dataset.max_tokens * cfg.optimization.update_freq[0] * self.world_size
        if flags.tokens_per_update:
            update_tokens = parse_token_count(flags.tokens_per_update)
        split = dataset.get_split(cfg.dataset.train_subset)
        self.selection = selection = DataSelection(flags, dataset, split)
        monolingual = build_monolingual(flags, selection)
        pair_tokens = round(
            update_tokens * cfg.optimization.max_update * selection.objective_fractions[Objective.pairs]
        )
        self.sampler = BatchSampler(
            split,
            selection.parallel_directions,
            self.languages,
            build_mixture(flags, selection.parallel_directions, self.languages, pair_tokens),
            UpdateSize(update_tokens, self.world_size, flags.targets_per_update),
            cfg.common.seed,
            build_backtranslation(flags, selection),
            monolingual,
        )
        images = build_image_data(flags, self.sampler, dataset.vocabulary, features)
        budget = None
        if self.is_automatic and model.device.type == "cuda" and not images:
            budget = self._estimate_budget(model, dtype)
        self._set_max_tokens(cfg.dataset.max_tokens or self._choose_max_tokens(budget))
        self.builder = BatchBuilder(
            self.sampler,
            Searcher(model, dtype),
            images,
            budget,
            cfg.dataset.num_workers,
            cfg.dataset.data_buffer_size,
            build_augmenter(flags, selection, dataset.vocabulary),
        )
        rank = cfg.distributed_training.distributed_rank
        self.iterator = TrainingIterator(self.sampler, rank, self.world_size, self.builder.count_upcoming_updates())

    def restore_max_tokens(self, max_tokens: int) -> None:
        """Replace an automatic choice by the checkpoint's `max_tokens`, on which the sampled examples depend."""
        if self.is_automatic:
            self._set_max_tokens(max_tokens)

    def set_trained_directions(self, directions: Iterable[tuple[str, str]]) -> None:
        """Tell back-translation the (source, target) `directions` that this run or an earlier one trains."""
        if not self.flags.backtranslate_targets:
            indices = {language: index for index, language in enumerate(self.languages)}
            self.builder.source_directions = {(indices[source], indices[target]) for source, target in directions}

    def log_sizes(self) -> None:
        """Log the sizes of an update and of an epoch, and the objectives."""
        size, selection = self.sampler.size, self.selection
        if self.is_automatic:
            logger.info("automatic micro-batch size: --max-tokens %d", self.cfg.dataset.max_tokens)
        logger.info(
            "%d directions; %d target tokens per update in %d micro-batches, %d per rank; %d updates per epoch",
            len(selection.parallel_directions),
            size.token_count,
            size.micro_batch_count,
            size.micro_batch_count // self.world_size,
            self.iterator.updates_per_epoch,
        )
        if selection.monolingual_corpora:
            fractions = zip(Objective, selection.objective_fractions, strict=True)
            summary = ", ".join(f"{objective.name} {fraction:.0%}" for objective, fraction in fractions if fraction)
            logger.info("monolingual text in %d languages; objectives: %s", len(selection.monolingual_corpora), summary)

    def _estimate_budget(self, model: Transformer, dtype: torch.dtype) -> MemoryBudget:
        is_sharded = self.cfg.distributed_training.zero_sharding == "os"
        state_bytes = 8 / (self.world_size if is_sharded else 1) + 8 * self.cfg.ema.store_ema  # two fp32 values each
        return estimate_budget(model, dtype, state_bytes, get_free_bytes(model.device))

    def _choose_max_tokens(self, budget: MemoryBudget | None) -> int:
        if budget is None:
            return DEFAULT_MAX_TOKENS
        local_tokens = self.sampler.size.token_count / self.world_size
        local_count = math.ceil(local_tokens / budget.compute_max_tokens(self.sampler.compute_source_ratio()))
        return math.ceil(local_tokens / local_count)

    def _set_max_tokens(self, max_tokens: int) -> None:
        self.cfg.dataset.max_tokens = max_tokens
        if self._follows_max_tokens:
            self.cfg.dataset.max_tokens_valid = max_tokens
        size = self.sampler.size
        self.sampler.size = UpdateSize.from_max_tokens(
            size.token_count, max_tokens, size.min_segment_count, self.world_size
        )


def build_mixture(
    flags: TaskConfig, directions: Sequence[Direction], languages: Sequence[str], token_budget: int
) -> Mixture:
    """Return the mixture of `directions`. `token_budget` is the run's token count, or 0 without --max-update."""
    mixture = _build_base_mixture(flags, directions, languages, token_budget)
    if not flags.old_share:  # at 0, the parent's directions are already excluded
        return mixture
    if not 0 < flags.old_share < 1:
        raise UserError(f"--old-share must be in [0, 1), got {flags.old_share}")
    parent_mask = np.array([direction.pair.from_parent for direction in directions])
    if parent_mask.all() or not parent_mask.any():
        raise UserError("--old-share requires data from `mmnmt extend` with both old and new directions")
    return replace(mixture, parent_mask=parent_mask, parent_probability=flags.old_share)


def _build_base_mixture(
    flags: TaskConfig, directions: Sequence[Direction], languages: Sequence[str], token_budget: int
) -> Mixture:
    uses_temperature = flags.sampling_temperature is not None or flags.initial_temperature is not None
    if uses_temperature + (flags.unimax_passes is not None) + (flags.sampling_weights is not None) > 1:
        raise UserError("--sampling-temperature, --unimax-passes and --sampling-weights are mutually exclusive")
    if (flags.initial_temperature is None) != (flags.temperature_updates <= 0):
        raise UserError("--initial-temperature and --temperature-updates must be given together")
    if flags.sampling_weights is not None:
        return Mixture.from_weights(directions, flags.sampling_weights, languages)
    if flags.unimax_passes is not None:
        if not token_budget:
            raise UserError("--unimax-passes requires --max-update, which determines its token budget")
        return Mixture.from_unimax(directions, flags.unimax_passes, token_budget)
    return _build_temperature_mixture(flags, directions)


def _build_temperature_mixture(flags: TaskConfig, directions: Sequence[Direction]) -> Mixture:
    sizes = np.array([direction.pair.record_count for direction in directions])
    temperature = DEFAULT_TEMPERATURE if flags.sampling_temperature is None else flags.sampling_temperature
    return Mixture(sizes, temperature, flags.initial_temperature, flags.temperature_updates)


def build_monolingual(flags: TaskConfig, selection: DataSelection) -> MonolingualConfig | None:
    """Return the sampler's configuration for the monolingual corpora of `selection`, or None if it has none."""
    if not selection.monolingual_corpora:
        return None
    for name in ("unimax_passes", "sampling_weights", "backtranslation_start"):
        if getattr(flags, name) is not None and not selection.parallel_directions:
            raise UserError(f"{format_flag(name)} requires `pairs` in --objectives")
    return MonolingualConfig(
        selection.monolingual_corpora,
        _build_temperature_mixture(flags, selection.monolingual_corpora),
        selection.objective_fractions,
        selection.backtranslation_languages,
    )


def build_backtranslation(flags: TaskConfig, selection: DataSelection) -> BacktranslationConfig | None:
    """Return the configuration for back-translating sentence pairs, or None without --backtranslation-start."""
    directions, languages = selection.parallel_directions, selection.languages
    if flags.backtranslation_start is None:
        names = ["backtranslation_share", "backtranslate_targets"]
        if not selection.objective_fractions[Objective.backtranslation]:
            names.append("backtranslation_languages")
        if flag := _find_changed_flag(flags, names):
            raise UserError(f"{flag} requires --backtranslation-start")
        return None
    if not 0 < flags.backtranslation_share <= 1:
        raise UserError(f"--backtranslation-share must be in (0, 1], got {flags.backtranslation_share}")
    selected = targets = {direction.target for direction in directions}
    if flags.backtranslation_languages:
        selected = {find_language(code.strip(), sorted(targets)) for code in flags.backtranslation_languages.split(",")}
    if len(selected) < 2:
        raise UserError(f"back-translation requires at least two trained target languages, got {', '.join(selected)}")
    indices = np.array(sorted(languages.index(language) for language in selected))
    return BacktranslationConfig(flags.backtranslation_start, flags.backtranslation_share, indices)


def build_augmenter(flags: TaskConfig, selection: DataSelection, vocabulary: Vocabulary) -> Augmenter | None:
    """Validate the augmentation flags, and return their augmenter, or None if all are 0."""
    if not (flag := _find_changed_flag(flags, AUGMENTATION_FLAGS)):
        return None
    for name in AUGMENTATION_FLAGS:
        if not 0 <= (value := getattr(flags, name)) <= 1:
            raise UserError(f"{format_flag(name)} must be in [0, 1], got {value}")
    if (total := flags.uppercase_prob + flags.titlecase_prob) > 1:
        raise UserError(f"the sum of --uppercase-prob and --titlecase-prob must be at most 1, got {total:g}")
    if not selection.objective_fractions[[Objective.pairs, Objective.backtranslation]].any():
        raise UserError(f"{flag} requires `pairs` or `backtranslation` in --objectives")
    return Augmenter(vocabulary, AugmentationConfig(flags.uppercase_prob, flags.titlecase_prob, flags.copy_prob))


def build_image_data(
    flags: TaskConfig, sampler: BatchSampler, vocabulary: Vocabulary, features: Features | None
) -> ImageData | None:
    """Validate the image flags, and return what training with `features` needs, or None without them."""
    if not features:
        if flag := _find_changed_flag(flags, IMAGE_FLAGS):
            raise UserError(f"{flag} requires --features")
        return None
    feature_rows = features.get_indices([*sampler.split.image_names, ""])  # so that image index -1 selects no image
    if not any(direction.pair.has_images for direction in sampler.directions):
        raise UserError(f"the text in {flags.data} has no images; prepare it with an image list such as train.images")
    if not 0 <= flags.image_dropout <= 1:
        raise UserError(f"--image-dropout must be in [0, 1], got {flags.image_dropout}")
    weights = flags.vse_weight, flags.cbt_weight, flags.cpt_weight
    if not all(weight >= 0 for weight in weights):
        raise UserError(f"--vse-weight, --cbt-weight and --cpt-weight must be at least 0, got {weights}")
    if not flags.cpt_epochs > 0:
        raise UserError(f"--cpt-epochs must be positive, got {flags.cpt_epochs}")
    captions = None
    if flags.cbt_weight or flags.cpt_weight:
        if not flags.captions:
            raise UserError("--cbt-weight and --cpt-weight require --captions, created by `mmnmt visual captions`")
        captions = Captions(Path(flags.captions), [features.names[row] for row in feature_rows[:-1]], vocabulary)
    elif flags.captions:
        raise UserError("--captions has no effect unless --cbt-weight or --cpt-weight is positive")
    losses = VisualLosses(*weights, flags.cpt_epochs * sampler.updates_per_epoch, flags.image_dropout, captions)
    return ImageData(features, feature_rows, losses)


def _find_changed_flag(flags: TaskConfig, names: Sequence[str]) -> str | None:
    """Return the flag of the first option in `names` that differs from its default, if any."""
    changed_names = (name for name in names if getattr(flags, name) != getattr(TaskConfig, name))
    return next((format_flag(name) for name in changed_names), None)
