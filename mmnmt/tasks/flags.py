"""The task's command-line options, and its defaults for fairseq's training options."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Optional

from fairseq.dataclass import ChoiceEnum, FairseqDataclass
from omegaconf import MISSING

from mmnmt.errors import UserError
from mmnmt.fairseq_integration.option_fields import define_option
from mmnmt.training.memory import DEFAULT_MAX_TOKENS
from mmnmt.visual.store import Features

MAXIMIZED_METRICS = ("bleu", "chrf")


@dataclass
class TaskConfig(FairseqDataclass):
    """The options of `--task mmnmt`. Each field name is a flag, and a key in a checkpoint's `cfg`."""

    data: str = define_option(MISSING, "a data directory written by `mmnmt prepare`")
    directions: Optional[str] = define_option(None, "patterns such as de-en, 'en-*' or '*-en,en-de' (default: all)")
    source_lang: Optional[str] = define_option(None, "use only directions from this language", argparse_alias="-s")
    target_lang: Optional[str] = define_option(None, "use only directions into this language", argparse_alias="-t")

    sampling_temperature: Optional[float] = define_option(
        None, "sample a direction of n pairs with probability proportional to n^(1/T) (default: 5)"
    )
    initial_temperature: Optional[float] = define_option(None, "anneal linearly from this to --sampling-temperature")
    temperature_updates: int = define_option(0, "number of updates over which the temperature is annealed")
    unimax_passes: Optional[float] = define_option(None, "UniMax sampling, with at most this many epochs a direction")
    sampling_weights: Optional[str] = define_option(None, "explicit sampling weights, such as '*-*=1,en-de=3'")
    old_share: Optional[float] = define_option(None, "after `mmnmt extend`: fraction of pairs from the parent's data")
    only_new: bool = define_option(False, "after `mmnmt extend`: train only the new pieces' and languages' parameters")
    new_lr_scale: float = define_option(1.0, "after `mmnmt extend`: learning rate multiplier of the new parameters")

    tokens_per_update: Optional[str] = define_option(None, "target tokens per update on all ranks, such as 64k or 4M")
    targets_per_update: int = define_option(32, "minimum number of single-target-language segments in an update")
    precision: ChoiceEnum(["auto", "fp32", "bf16", "fp16"]) = define_option(  # type: ignore[valid-type]
        "auto", "dtype of the matrix multiplications; auto is bf16 where the hardware supports it, otherwise fp32"
    )
    no_compile: bool = define_option(False, "on a GPU, use plain torch instead of the Triton kernels; slower")

    backtranslation_start: Optional[int] = define_option(None, "the update at which online back-translation starts")
    backtranslation_share: float = define_option(0.25, "fraction of the tokens that get a back-translated source")
    backtranslation_languages: Optional[str] = define_option(
        None, "comma-separated languages to back-translate among (default: all target languages)"
    )
    backtranslate_targets: bool = define_option(False, "generate the synthetic source from the target, not the source")

    uppercase_prob: float = define_option(0.0, "probability that both sides of a pair are converted to upper case")
    titlecase_prob: float = define_option(0.0, "probability that both sides of a pair are converted to title case")
    copy_prob: float = define_option(0.0, "probability that a pair gets random numbers and identifiers to copy")

    objectives: Optional[str] = define_option(
        None, "token weights of pairs, mass, denoising, captions and backtranslation, such as 'pairs=3,mass=1'"
    )

    features: Optional[str] = define_option(None, "image region features written by `mmnmt visual features`")
    captions: Optional[str] = define_option(None, "generated image captions written by `mmnmt visual captions`")
    image_dropout: float = define_option(0.5, "probability that a sentence is trained without its image")
    vse_weight: float = define_option(0.0, "weight of the visual-semantic embedding (VSE) loss")
    cbt_weight: float = define_option(0.0, "weight of the back-translation loss on generated captions (CBT)")
    cpt_weight: float = define_option(0.0, "initial weight of the translation loss on generated caption pairs (CPT)")
    cpt_epochs: float = define_option(10.0, "number of epochs over which --cpt-weight decays to a tenth")

    valid_directions: Optional[str] = define_option(None, "validation directions (default: trained and zero-shot)")
    valid_sentences: int = define_option(10_000, "number of validation sentences, divided evenly among the directions")
    no_valid_scores: bool = define_option(False, "compute only the validation loss, without BLEU and chrF")


def adjust_training_arguments(args: Namespace) -> None:
    """Set the task's defaults in the parsed `args` of fairseq-train, and raise `UserError` for conflicting options."""
    if not args.max_tokens:  # 0 stands for the automatic micro-batch size, because fairseq rejects None
        args.max_tokens = 0 if args.tokens_per_update else DEFAULT_MAX_TOKENS
    args.max_tokens_valid = args.max_tokens_valid or 0  # 0 follows --max-tokens
    # Otherwise fairseq does not validate a checkpoint whose update also ends an epoch.
    args.validate_interval_updates = args.validate_interval_updates or args.save_interval_updates
    if args.features and not getattr(args, "object_width", 0):  # a checkpoint must build its model without the features
        args.object_width = Features(args.features).feature_dim
    if args.only_new and getattr(args, "weight_decay", 0):
        raise UserError(
            f"--only-new requires --weight-decay 0, got {args.weight_decay}: weight decay changes the frozen parameters"
        )
    if args.best_checkpoint_metric.partition("_")[0] in MAXIMIZED_METRICS:
        args.maximize_best_checkpoint_metric = True
    if args.train_subset in args.valid_subset.split(","):
        raise UserError(f"--valid-subset must not include {args.train_subset}, which is streamed for training")
    if len(args.update_freq) > 1:
        raise UserError(f"--update-freq takes one value, got {args.update_freq}; resume with another to change it")
    if args.tokens_per_update and args.update_freq[0] > 1:
        raise UserError("--tokens-per-update and --update-freq are mutually exclusive: each sets the accumulation")
