"""`--task mmnmt`: many-to-many translation. Importing this module registers the plugin and patches fairseq."""

import logging
from argparse import Namespace
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from fairseq.data import FairseqDataset, LanguagePairDataset
from fairseq.logging import metrics
from fairseq.tasks import FairseqTask, register_task
from torch import Tensor

import mmnmt.fairseq_integration.entry
import mmnmt.fairseq_integration.muon
import mmnmt.models.transformer
from mmnmt.checkpoint import task_state
from mmnmt.checkpoint.records import DirectionStats, TaskState
from mmnmt.checkpoint.stored import build_task_state
from mmnmt.data.dataset import BinarizedDataset
from mmnmt.errors import UserError
from mmnmt.evaluation.metrics import find_unavailable_metrics
from mmnmt.fairseq_integration.criterion import FusedCriterion
from mmnmt.nn.hardware import autocast_to, select_compute_dtype, set_kernels_enabled
from mmnmt.nn.transformer import Transformer
from mmnmt.tasks import flags
from mmnmt.tasks.held_out import HeldOutDataset, HeldOutSample, TextDictionary
from mmnmt.tasks.selection import DataSelection, ValidationSubset
from mmnmt.tasks.training_data import TrainingData
from mmnmt.tasks.training_iterator import TrainingIterator
from mmnmt.tasks.validation import Validation
from mmnmt.visual.store import Features
from mmnmt.vocab.vocabulary import EOS

mmnmt.fairseq_integration.entry.install_patches()
logger = logging.getLogger(__name__)

MIN_VALID_SENTENCES_PER_SUBSET = 8


@register_task("mmnmt", dataclass=flags.TaskConfig)
class MultilingualTask(FairseqTask):
    """Connects the dataset, the model and validation to fairseq's four commands."""

    model: Transformer
    validation: Validation
    get_training_seconds: Callable[[], float]

    def __init__(self, cfg: flags.TaskConfig, **kwargs: Any) -> None:
        super().__init__(cfg, **kwargs)
        set_kernels_enabled(not cfg.no_compile)
        self.binarized_dataset = BinarizedDataset(Path(cfg.data))
        self.vocabulary = self.binarized_dataset.vocabulary
        self.dictionary = TextDictionary(self.vocabulary, cfg.target_lang)
        self.fairseq_cfg: Any = None  # all of fairseq's configuration, in training
        self.training_data: TrainingData | None = None
        self.pair_counts: dict[tuple[str, str], int] = {}  # of each trained (source, target) direction
        self.parent_directions: list[DirectionStats] = []  # of the checkpoint that training continues from

    adjust_training_arguments: Callable[[Namespace], None] = staticmethod(flags.adjust_training_arguments)

    @property
    def source_dictionary(self) -> TextDictionary:
        return self.dictionary

    @property
    def target_dictionary(self) -> TextDictionary:
        return self.dictionary

    def has_sharded_data(self, split: str) -> bool:
        return False

    def build_model(self, cfg: Any, from_checkpoint: bool = False) -> Any:
        model = super().build_model(cfg, from_checkpoint)
        if not isinstance(model, mmnmt.models.transformer.MultilingualModel):
            raise UserError("--task mmnmt requires one of its own architectures, such as --arch mmnmt_base")
        self.model = model.transformer
        return model

    def build_criterion(self, cfg: Any, *_: Any, **__: Any) -> FusedCriterion:
        return FusedCriterion(self, cfg.get("label_smoothing", 0.0))

    # Data

    @cached_property
    def features(self) -> Features | None:
        if not self.cfg.features:
            return None
        features = Features(self.cfg.features)
        self.model.config.check_image_feature_dim(features.feature_dim)
        return features

    def configure_training(self, cfg: Any, get_training_seconds: Callable[[], float]) -> TrainingData:
        """Build the data pipeline from fairseq's `cfg`, once the world size and the device are known.

        `get_training_seconds` returns the training time, summed across resumes.
        """
        self.fairseq_cfg, self.get_training_seconds = cfg, get_training_seconds
        self._check_metrics({subset.direction.target for data in self.datasets.values() for subset in data.subsets})
        self.training_data = TrainingData(cfg, self.cfg, self.binarized_dataset, self.model, self.dtype, self.features)
        self.datasets[cfg.dataset.train_subset] = self.training_data.iterator
        self._update_trained_directions()
        return self.training_data

    def _update_trained_directions(self) -> None:
        assert self.training_data is not None
        self.pair_counts = task_state.get_pair_counts(self.state_dict())
        self.training_data.set_trained_directions(self.pair_counts)

    def load_dataset(self, split: str, combine: bool = False, task_cfg: Any = None, **kwargs: Any) -> None:
        if split in self.datasets:
            return
        held_out, max_subset_size, pivots = self.binarized_dataset.get_split(split), None, {}
        selection = DataSelection(
            self.cfg, self.binarized_dataset, self.binarized_dataset.splits.get("train", held_out)
        )
        if "epoch" in kwargs:  # only validation passes it; generation takes the whole split
            subsets, pivots = selection.select_validation_subsets(held_out), selection.backtranslation_languages
            max_subset_size = max(self.cfg.valid_sentences // len(subsets), MIN_VALID_SENTENCES_PER_SUBSET)
        else:
            subsets = [ValidationSubset(direction) for direction in selection.select_parallel_directions(held_out)]
        self.datasets[split] = HeldOutDataset(
            held_out, subsets, self.vocabulary, max_subset_size, self.features, pivots
        )

    def _check_metrics(self, target_languages: set[str]) -> None:
        """Warn of metrics that validation cannot compute, or raise if one of them selects the best checkpoint."""
        for language in () if self.cfg.no_valid_scores else sorted(target_languages):
            for metric, cause in find_unavailable_metrics(language).items():
                message = f"{metric} into {language} is unavailable, also for its groups: {cause}"
                if self.fairseq_cfg.checkpoint.best_checkpoint_metric.partition("_")[0] == metric:
                    raise UserError(f"{message}; use --best-checkpoint-metric chrf")
                logger.warning("%s", message)

    def get_batch_iterator(self, dataset: FairseqDataset, **kwargs: Any) -> Any:
        if isinstance(dataset, TrainingIterator):
            return dataset
        if isinstance(dataset, HeldOutDataset) and dataset.is_validation:
            self.validation = Validation(dataset, self.pair_counts, translate=not self.cfg.no_valid_scores)
        elif isinstance(dataset, HeldOutDataset):
            # fairseq shards batches, so a shard would depend on the batch size, and could be empty.
            shard_id, shard_count = kwargs.pop("shard_id", 0), kwargs.pop("num_shards", 1)
            if shard_count > len(dataset):
                raise UserError(f"--num-shards {shard_count} exceeds the {len(dataset)} sentences of {dataset.name}")
            dataset.shard = slice(shard_id, None, shard_count)
        # The model has no maximum sentence length, so a batch must hold any sentence.
        kwargs["max_tokens"] = kwargs["max_tokens"] and max(kwargs["max_tokens"], int(dataset.sizes.max()))
        # With any multiple but 1, fairseq silently drops a last batch whose size is below it.
        kwargs.update(required_batch_size_multiple=1, max_positions=None, num_workers=0)
        return super().get_batch_iterator(dataset, **kwargs)

    # Steps

    @cached_property
    def dtype(self) -> torch.dtype:
        """The dtype of the matrix multiplications. Read it only once the model is on its device."""
        dtype = select_compute_dtype(str(self.cfg.precision), self.model.device)
        logger.info("matrix products in %s", dtype)
        return dtype

    def valid_step(self, sample: HeldOutSample, *_: Any, **__: Any) -> tuple:
        with autocast_to(self.dtype, self.model.device):
            self.validation.add_batch(sample["id"].cpu().numpy(), sample["examples"], self.model, self.vocabulary)
        return None, sample["ntokens"], {"validated": sample["nsentences"]}

    def reduce_metrics(self, logging_outputs: list[dict], criterion: Any) -> None:
        if "validated" not in logging_outputs[0]:
            super().reduce_metrics(logging_outputs, criterion)
            return
        self.validation.reduce_statistics()
        if not self.validation.is_complete:
            metrics.log_scalar("loss", 0.0, weight=0, round=3)  # without a loss, fairseq would average in a -1
            return
        results = self.validation.compute_results()
        logged_values = results.flatten_scores()
        for name, value in logged_values.items():
            metrics.log_scalar(name, value, weight=0, round=3 if "loss" in name else 2)
        if self.training_data is None:
            for name, scores in results.directions.items():
                logger.info("%s | %s", name, " | ".join(f"{metric} {value:.2f}" for metric, value in scores.items()))
        elif self.validation.data.name == self.fairseq_cfg.dataset.valid_subset.split(",")[0]:
            if (best_metric := self.fairseq_cfg.checkpoint.best_checkpoint_metric) not in logged_values:
                choices = ", ".join(logged_values)
                raise UserError(f"there is no --best-checkpoint-metric {best_metric}; choose from: {choices}")
            if self.training_data.iterator.rank == 0:
                update, seconds = self.training_data.iterator.sampler_state.update, float(self.get_training_seconds())
                tokens = update * self.training_data.sampler.size.token_count
                results.append_to_history(
                    Path(self.fairseq_cfg.checkpoint.save_dir), update=update, tokens=tokens, seconds=round(seconds)
                )

    # Generation

    def get_interactive_tokens_and_lengths(self, lines: list[str], encode_fn: Any) -> tuple[list[Tensor], list[int]]:
        if not self.cfg.target_lang:
            raise UserError("fairseq-interactive requires --target-lang")
        tag = self.vocabulary.get_tag_id(self.cfg.target_lang)
        tokens = [torch.tensor([tag, *ids, EOS]) for ids in self.vocabulary.encode(lines, self.cfg.source_lang)]
        return tokens, [len(ids) for ids in tokens]

    def build_dataset_for_inference(self, src_tokens: list[Tensor], src_lengths: list[int], **kwargs: Any) -> Any:
        return LanguagePairDataset(src_tokens, src_lengths, self.dictionary, constraints=kwargs.get("constraints"))

    def inference_step(self, generator: Any, models: Any, sample: dict, *args: Any, **kwargs: Any) -> Any:
        with autocast_to(self.dtype, self.model.device):
            try:
                return super().inference_step(generator, models, sample, *args, **kwargs)
            except AssertionError as error:  # fairseq asserts that every sentence ends within the maximum length
                if kwargs.get("constraints") is None:
                    raise
                raise UserError("no hypothesis met its --constraints; raise --max-len-b or --beam") from error

    # Checkpoints

    def state_dict(self) -> TaskState:
        assert self.training_data is not None
        directions = task_state.list_directions(
            self.training_data.sampler, self.training_data.iterator.sampler_state, self.parent_directions
        )
        return build_task_state(self.vocabulary, self.model.config, directions)

    def load_state_dict(self, state_dict: TaskState) -> None:
        """Only fairseq-generate, fairseq-interactive and fairseq-validate call this; training calls `check_resume`."""
        task_state.check_vocabulary(state_dict, self.vocabulary, self.cfg.data)
        self.pair_counts = task_state.get_pair_counts(state_dict)

    def check_resume(self, saved: TaskState, same_data: bool = True) -> None:
        """Raise `UserError` unless training can continue from the task state `saved`, and adopt its directions.

        With `same_data`, the checkpoint must also have been trained on this run's data.
        """
        task_state.check_vocabulary(saved, self.vocabulary, self.cfg.data)
        finetuning = bool(self.fairseq_cfg.checkpoint.finetune_from_model) and not same_data
        task_state.check_model(
            saved, self.state_dict(), new_optimizer=finetuning or self.fairseq_cfg.checkpoint.reset_optimizer
        )
        if same_data:
            task_state.check_data(saved, self.state_dict())
        self.parent_directions = saved["directions"]
        self._update_trained_directions()
