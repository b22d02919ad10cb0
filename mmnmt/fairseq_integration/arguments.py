"""Validates and adjusts the command-line arguments of our tasks before fairseq acts on them.

Nothing here writes a file or needs a GPU, so `mmnmt submit` runs the same checks on a login node.
"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from typing import Any

from fairseq import options
from fairseq.tasks import TASK_REGISTRY

from mmnmt.errors import UserError
from mmnmt.fairseq_integration.evaluation_commands import configure_evaluation
from mmnmt.fairseq_integration.learning_rate import configure_learning_rate
from mmnmt.fairseq_integration.patch import patch_attribute
from mmnmt.fairseq_integration.supported_options import Command, check_options

DEFAULT_OPTIMIZER = "muon"

# To fairseq, --bf16 means a TPU and --fp16 means half-precision weights. Our tasks use autocast on fp32 weights.
PRECISION_FLAGS = {
    "--bf16": "bf16",
    "--memory-efficient-bf16": "bf16",
    "--fp16": "fp16",
    "--memory-efficient-fp16": "fp16",
    "--amp": "fp16",
}
# One loss scaler serves --fp16 and --amp.
LOSS_SCALE_ALIASES = {"amp_init_scale": "fp16_init_scale", "amp_scale_window": "fp16_scale_window"}
# To fairseq, a negative value disables these limits. Here it selects the default limit, and 0 disables it.
LIMIT_OPTIONS = ("keep_last_epochs", "keep_interval_updates", "heartbeat_timeout")

# The first of these options that a parser has identifies its command.
COMMAND_BY_OPTION = {"max_update": Command.TRAIN, "buffer_size": Command.INTERACTIVE, "beam": Command.GENERATE}


def is_mmnmt_task(name: str | None) -> bool:
    """Return whether `name` is a registered task that trains with this package's `Trainer`."""
    return hasattr(TASK_REGISTRY.get(name), "configure_training")


@patch_attribute(options, "parse_args_and_arch")
def parse_and_validate_arguments(
    original: Callable[..., Any],
    parser: ArgumentParser,
    input_args: list[str] | None = None,
    parse_known: bool = False,
    suppress_defaults: bool = False,
    modify_parser: Callable[[ArgumentParser], None] | None = None,
) -> Any:
    """Parse as fairseq does. For our tasks, also set their defaults and raise `UserError` for unsupported options."""
    argv = sys.argv[1:] if input_args is None else input_args
    task_parser = ArgumentParser(add_help=False, allow_abbrev=False)
    task_parser.add_argument("--task", default=parser.get_default("task"))
    task_parser.add_argument("--arch", "-a", default=parser.get_default("arch"))
    selected, _ = task_parser.parse_known_args(argv)
    if not is_mmnmt_task(selected.task):
        return original(parser, input_args, parse_known, suppress_defaults, modify_parser)

    commands = (command for name, command in COMMAND_BY_OPTION.items() if parser.get_default(name) is not None)
    command = next(commands, Command.VALIDATE)
    if command == Command.TRAIN:
        if selected.arch is None and {"-h", "--help"}.isdisjoint(argv):
            raise UserError(f"{command} requires --arch, such as --arch mmnmt_base")
        parser.set_defaults(optimizer=DEFAULT_OPTIMIZER)  # before parsing, which registers the optimizer's options
    remaining_argv = [argument for argument in argv if argument not in PRECISION_FLAGS]
    parsed = original(parser, remaining_argv, parse_known, suppress_defaults, modify_parser)
    args: Namespace = parsed[0] if isinstance(parsed, tuple) else parsed
    _set_precision(args, argv)
    if suppress_defaults:  # fairseq-validate's second parse, whose result holds only the explicit options
        return parsed

    explicit_options = _get_explicit_options(parser, args, remaining_argv)
    changed_options = {name: value for name, value in explicit_options.items() if value != parser.get_default(name)}
    check_options(command, changed_options)
    if command == Command.TRAIN:
        vars(args).update({name: vars(args)[old] for old, name in LOSS_SCALE_ALIASES.items() if old in changed_options})
        vars(args).update({name: max(explicit_options[name], 0) for name in LIMIT_OPTIONS if name in explicit_options})
        configure_learning_rate(args, explicit_options)
        TASK_REGISTRY[selected.task].adjust_training_arguments(args)
    else:
        configure_evaluation(command, args, changed_options)
    return parsed


def _get_explicit_options(parser: ArgumentParser, args: Namespace, argv: Sequence[str]) -> dict[str, Any]:
    """Return the name and parsed value of each option in `argv`. fairseq's parsers accept no abbreviations."""
    actions = (parser._option_string_actions.get(argument.partition("=")[0]) for argument in argv)
    # A switch counts as set even where fairseq overwrites it after parsing.
    return {action.dest: action.nargs == 0 or vars(args)[action.dest] for action in actions if action}


def _set_precision(args: Namespace, argv: Sequence[str]) -> None:
    """Set the task's `precision` from those of fairseq's precision flags that are in `argv`."""
    for flag, precision in PRECISION_FLAGS.items():
        if flag in argv:
            if getattr(args, "precision", "auto") not in ("auto", precision):
                raise UserError(f"{flag} conflicts with precision {args.precision}, which another flag selects")
            args.precision = precision
