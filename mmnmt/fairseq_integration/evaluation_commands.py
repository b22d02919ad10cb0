"""Options of fairseq-generate, fairseq-interactive and fairseq-validate: model paths, shards and search strategies."""

import os
from argparse import Namespace
from collections.abc import Callable, Container
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fairseq import checkpoint_utils
from fairseq.dataclass.utils import overwrite_args_by_name
from fairseq.tasks import TASK_DATACLASS_REGISTRY
from omegaconf import OmegaConf

from mmnmt.checkpoint.stored import WEIGHT_PREFIX, build_task_state, open_model
from mmnmt.errors import UserError, format_flag
from mmnmt.fairseq_integration.patch import patch_attribute
from mmnmt.fairseq_integration.supported_options import Command
from mmnmt.training.memory import DEFAULT_MAX_TOKENS

SEARCH_STRATEGY_OPTIONS = ("sampling", "diverse_beam_groups", "diversity_rate", "constraints")


def configure_evaluation(command: Command, args: Namespace, changed_options: Container[str]) -> None:
    """Adjust the parsed `args` of `command` in place, and raise `UserError` where fairseq would fail an assertion.

    `changed_options` holds the names of the options that the command line sets to a non-default value.
    """
    if not args.path:
        raise UserError(f"{command} requires --path: a checkpoint, a run directory or an export")
    paths = args.path.split(os.pathsep)
    if command == Command.VALIDATE and len(paths) > 1:
        raise UserError(f"{command} takes one model in --path, got {len(paths)}")
    args.path = os.pathsep.join(str(open_model(path, verify=True).path) for path in paths)
    if command == Command.VALIDATE:
        args.max_tokens = args.max_tokens or (None if args.batch_size else DEFAULT_MAX_TOKENS)
    else:
        _check_search(args, changed_options)
    if command == Command.GENERATE:
        _configure_shard(args)
        # Both ask for BLEU on text, whereas fairseq's default scorer compares token IDs.
        if args.scoring == "bleu" and (args.sacrebleu or args.post_process):
            args.scoring = "sacrebleu"
    if command == Command.INTERACTIVE and (args.batch_size or 1) > max(args.buffer_size, 1):
        raise UserError(f"--batch-size {args.batch_size} must not exceed --buffer-size {max(args.buffer_size, 1)}")
    args.post_process = None  # `TextDictionary` returns detokenized text


def _check_search(args: Namespace, changed_options: Container[str]) -> None:
    strategies = [format_flag(name) for name in SEARCH_STRATEGY_OPTIONS if name in changed_options]
    if len(strategies) > 1:
        raise UserError(f"{' and '.join(strategies)} are mutually exclusive")
    if not 1 <= args.nbest <= args.beam:
        raise UserError(f"--nbest must be from 1 to --beam {args.beam}, got {args.nbest}")
    if args.sampling and args.nbest != args.beam:
        raise UserError(f"--sampling requires --nbest equal to --beam, got {args.nbest} and {args.beam}")
    if args.diverse_beam_groups > 0 and args.beam % args.diverse_beam_groups:
        raise UserError(f"--diverse-beam-groups {args.diverse_beam_groups} must divide --beam {args.beam}")


def _configure_shard(args: Namespace) -> None:
    if not 0 <= args.shard_id < args.num_shards:
        raise UserError(f"--shard-id must be in [0, --num-shards {args.num_shards}), got {args.shard_id}")
    # fairseq-generate passes these two to the task as `num_shards` and `shard_id`. It starts no process group.
    args.distributed_world_size, args.distributed_rank = args.num_shards, args.shard_id
    if args.results_path and args.num_shards > 1:  # every shard writes a file of the same name
        args.results_path = str(Path(args.results_path, f"shard{args.shard_id}"))


@patch_attribute(checkpoint_utils, "load_checkpoint_to_cpu")
def load_checkpoint_or_export(
    original: Callable[..., dict[str, Any]], path: str, arg_overrides: dict[str, Any] | None = None, **kwargs: Any
) -> dict[str, Any]:
    """Return the export directory `path` as the checkpoint entries that `load_model_ensemble_and_task` reads."""
    if not Path(path).is_dir():
        return original(path, arg_overrides, **kwargs)
    model = open_model(path)
    task_state = build_task_state(model.vocabulary, model.config, model.directions)
    model_options = {flag[2:].replace("-", "_"): value for flag, value in model.config.to_options().items()}
    sections = {"task": asdict(TASK_DATACLASS_REGISTRY["mmnmt"]()), "model": model_options, "criterion": {}}
    cfg = OmegaConf.create({section: values | {"_name": "mmnmt"} for section, values in sections.items()})
    overwrite_args_by_name(cfg, arg_overrides or {})
    weights = {WEIGHT_PREFIX + name: weight for name, weight in model.load_weights().items()}
    return {"cfg": cfg, "task_state": task_state, "model": weights}
