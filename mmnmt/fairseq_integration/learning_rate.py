"""The default learning rate and schedule length, and a dry run of the schedule before training starts."""

from argparse import Namespace
from collections.abc import Container
from copy import copy
from typing import Any

import numpy as np
import torch
from fairseq.optim.lr_scheduler import LR_SCHEDULER_REGISTRY
from fairseq.optim.sgd import SGD

from mmnmt.errors import UserError

DEFAULT_LEARNING_RATES = {"muon": 2e-3, "adamw": 5e-4, "adam": 5e-4}
CHECKED_UPDATE_COUNT = 1000  # the dry run reads the learning rate of this many evenly spaced updates
# A schedule that shrinks by a factor never reaches 0, but below this rate it no longer changes fp32 weights.
MIN_LEARNING_RATE = 1e-12
FINAL_FRACTION = 0.01  # of the updates, in which a decay to 0 may pass below `MIN_LEARNING_RATE`


def configure_learning_rate(args: Namespace, explicit_options: Container[str]) -> None:
    """Set the defaults of `args.lr` and `args.total_num_update`, and raise `UserError` if the schedule cannot train.

    `explicit_options` holds the names of the options on the command line.
    """
    if "lr" not in explicit_options:  # fairseq's default is 0.25 for every optimizer
        if args.optimizer not in DEFAULT_LEARNING_RATES:
            raise UserError(f"--optimizer {args.optimizer} has no default learning rate; add --lr")
        args.lr = [DEFAULT_LEARNING_RATES[args.optimizer]]
    if args.lr_scheduler == "reduce_lr_on_plateau" and args.disable_validation:
        raise UserError("--lr-scheduler reduce_lr_on_plateau follows the validation score; remove --disable-validation")
    # These two apply at epoch boundaries, whose update numbers depend on the data.
    for flag, value in (("--lr", min(args.lr)), ("--lr-shrink", getattr(args, "lr_shrink", 1))):
        if not 0 < value < np.inf:
            raise UserError(f"{flag} must be positive and finite, got {value}")
    try:
        if args.lr_scheduler == "polynomial_decay":
            _configure_polynomial_decay(args)
        _check_schedule(args)
    except (AssertionError, ArithmeticError, SyntaxError, TypeError, ValueError, IndexError) as error:
        reason = "its warm-up or period has 0 updates" if isinstance(error, ZeroDivisionError) else repr(error)
        raise UserError(f"invalid options for --lr-scheduler {args.lr_scheduler}: {reason}") from error


def _configure_polynomial_decay(args: Namespace) -> None:
    if args.total_num_update is None and not args.max_update:
        raise UserError("--lr-scheduler polynomial_decay requires --max-update or --total-num-update")
    args.total_num_update = float(args.total_num_update or args.max_update)  # fairseq's parser leaves it a string
    if args.end_learning_rate <= 0 and (args.max_update or np.inf) > args.total_num_update:
        raise UserError(
            f"the learning rate would be 0 after --total-num-update {args.total_num_update:.0f}, but --max-update is "
            f"{args.max_update or 'unlimited'}; set --max-update alone, or a positive --end-learning-rate"
        )


def _check_schedule(args: Namespace) -> None:
    """Run fairseq's own scheduler on a placeholder optimizer. A warm-up from 0 gives update 1 a rate of 0, as usual."""
    optimizer = SGD(Namespace(lr=args.lr, momentum=0, weight_decay=0), [torch.zeros(1)])
    scheduler: Any = LR_SCHEDULER_REGISTRY[args.lr_scheduler](copy(args), optimizer)  # it modifies its configuration
    if args.lr_scheduler == "manual":  # it would log a warning for each update that its table lacks
        if (lowest := min([*scheduler.epoch2lr.values(), *scheduler.update2lr.values(), *args.lr])) <= 0:
            raise UserError(f"the learning rates in --epoch2lr and --update2lr must be positive, got {lowest}")
        return
    if (initial := scheduler.step_update(0)) <= args.stop_min_lr:  # fairseq would exit with status 0
        raise UserError(
            f"--stop-min-lr {args.stop_min_lr} would end training before update 1, whose learning rate is {initial}; "
            "remove it, or start the warm-up above it with --warmup-init-lr"
        )
    update_count = args.max_update or CHECKED_UPDATE_COUNT
    warmup_end = min(getattr(args, "warmup_updates", 0), update_count - 1)  # reduce_lr_on_plateau keeps this rate
    completed_counts = np.union1d(np.linspace(0, update_count - 1, CHECKED_UPDATE_COUNT, dtype=int), warmup_end)
    for completed in completed_counts[1:].tolist():
        minimum = MIN_LEARNING_RATE if completed < (1 - FINAL_FRACTION) * update_count else 0
        if not (lr := scheduler.step_update(completed)) > minimum:
            raise UserError(
                f"--lr-scheduler {args.lr_scheduler} would run update {completed + 1} at learning rate {lr:.3g}; "
                "change its options or lower --max-update"
            )
