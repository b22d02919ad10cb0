"""Argument parsing for our task: the classification of fairseq's options, precision, and learning rate schedules."""

import sys
from argparse import ArgumentParser
from dataclasses import fields
from importlib import import_module

import pytest
from fairseq import options
from fairseq.registry import REGISTRIES

import mmnmt.tasks.translation  # noqa: F401  (registers the task)
from mmnmt.errors import UserError
from mmnmt.fairseq_integration import supported_options
from mmnmt.fairseq_integration.supported_options import (
    REDUNDANT_OPTIONS,
    REJECTED_OPTIONS,
    REJECTED_VALUES,
    SUPPORTED_CRITERIA,
    SUPPORTED_OPTIONS,
    Command,
    get_rejection_reason,
)
from mmnmt.tasks.flags import TaskConfig

BASE_FLAGS = "data --task mmnmt --arch mmnmt_tiny"
CLASSIFIED_OPTIONS = set().union(*SUPPORTED_OPTIONS.values(), REDUNDANT_OPTIONS, REJECTED_OPTIONS)


def parse_training_flags(flags, parse_arguments=options.parse_args_and_arch):
    return parse_arguments(options.get_training_parser(), flags.split())


def list_command_options(command, monkeypatch):
    """Return the names of the options that the real entry point of `command` gives its parser."""

    def raise_parser(parser, **_):
        raise LookupError(parser)

    monkeypatch.setattr(options, "parse_args_and_arch", raise_parser)
    monkeypatch.setattr(sys, "argv", [command])
    with pytest.raises(LookupError) as raised:
        import_module(f"fairseq_cli.{command.name.lower()}").cli_main()
    return {action.dest for action in raised.value.args[0]._actions}


def list_component_options():
    """Return the names of the options that the accepted optimizers, schedulers, criteria and scorers add."""
    parser = ArgumentParser(conflict_handler="resolve")
    for kind in REGISTRIES.keys() - REJECTED_OPTIONS.keys():
        for name, component in REGISTRIES[kind]["registry"].items():
            if (kind, name) in REJECTED_VALUES or (kind == "criterion" and name not in SUPPORTED_CRITERIA):
                continue
            if hasattr(component, "add_args"):
                component.add_args(parser)
            elif hasattr(component, "__dataclass"):
                options.gen_parser_from_dataclass(parser, getattr(component, "__dataclass")())
    return {action.dest for action in parser._actions}


def test_every_fairseq_option_is_classified_and_every_classified_option_exists(monkeypatch):
    task_options = {field.name for field in fields(TaskConfig)}
    command_options = {command: list_command_options(command, monkeypatch) for command in Command}
    fairseq_options = list_component_options().union(*command_options.values())
    assert fairseq_options - CLASSIFIED_OPTIONS == set()
    assert CLASSIFIED_OPTIONS - fairseq_options - task_options == set()
    assert {name for name in task_options if get_rejection_reason(Command.TRAIN, name)} == set()


def test_redundant_options_and_default_values_are_accepted():
    flags = """--ddp-backend legacy_ddp --find-unused-parameters --skip-invalid-size-inputs-valid-test
        --dataset-impl mmap --model-parallel-size 1 --curriculum=0"""
    assert parse_training_flags(f"{BASE_FLAGS} {flags}").ddp_backend == "legacy_ddp"


def test_upstream_bf16_selects_a_tpu():
    assert parse_training_flags(f"{BASE_FLAGS} --bf16", options.parse_args_and_arch.__wrapped__).tpu


@pytest.mark.parametrize("flag", ["--bf16", "--memory-efficient-bf16", "--fp16", "--memory-efficient-fp16", "--amp"])
def test_precision_flags_set_the_task_precision(flag):
    args = parse_training_flags(f"{BASE_FLAGS} --cpu {flag}")
    assert args.precision == ("bf16" if "bf16" in flag else "fp16")
    assert not any([args.tpu, args.bf16, args.fp16, args.amp, args.memory_efficient_fp16])


def test_amp_options_configure_the_loss_scaler():
    args = parse_training_flags(f"{BASE_FLAGS} --amp --amp-init-scale 4 --amp-scale-window 9")
    assert (args.fp16_init_scale, args.fp16_scale_window) == (4, 9)


def test_explicit_negative_limit_disables_it():
    args = parse_training_flags(f"{BASE_FLAGS} --keep-last-epochs -1 --heartbeat-timeout 5")
    assert (args.keep_last_epochs, args.heartbeat_timeout, args.keep_interval_updates) == (0, 5, -1)


def test_validate_overrides_hold_the_task_precision(toy_run):
    argv = ["data", "--task", "mmnmt", "--path", str(toy_run), "--bf16"]
    overrides = options.parse_args_and_arch(options.get_validation_parser(), argv, suppress_defaults=True)
    assert overrides.precision == "bf16" and "bf16" not in overrides


def test_other_tasks_are_parsed_as_upstream():
    args = parse_training_flags("data --task translation --arch transformer --fp16 --sentence-avg")
    assert (args.fp16, args.optimizer, args.lr) == (True, None, [0.25])


def test_train_requires_arch():
    with pytest.raises(UserError, match="requires --arch"):
        parse_training_flags("data --task mmnmt")


def test_missing_logger_package_is_an_error(monkeypatch):
    monkeypatch.setattr(supported_options, "find_spec", lambda _: None)
    with pytest.raises(UserError, match="requires the Python package wandb"):
        parse_training_flags(f"{BASE_FLAGS} --wandb-project test")


@pytest.mark.parametrize(
    "flags",
    [
        "inverse_sqrt",
        "inverse_sqrt --warmup-init-lr 1e-7 --stop-min-lr 1e-9",
        "polynomial_decay --warmup-updates 40000 --power 3",
        "cosine --warmup-updates 4000",
        "reduce_lr_on_plateau --warmup-updates 10",
        "step --lr-deacy-period 100000",
        "tri_stage --phase-ratio 0.25,0.25,0.5",
        "triangular --max-lr 0.01",
        "manual --epoch2lr {'1':0.001}",
    ],
)
def test_common_schedules_are_accepted(flags):
    assert parse_training_flags(f"{BASE_FLAGS} --max-update 1000000 --lr-scheduler {flags}").lr == [2e-3]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--bf16 --fp16", "--fp16 conflicts with precision bf16"),
        ("--bf16 --precision fp32", "--bf16 conflicts with precision fp32"),
        ("--bf16 --tpu", "--tpu is not supported"),
        ("--save-async", "--write-checkpoints-asynchronously .* stale"),
        ("--ddp-backend=fully_sharded", "--zero-sharding os"),
        ("--criterion label_smoothed_cross_entropy --report-accuracy", "--report-accuracy"),
        ("--num-shards 2", "only in fairseq-generate"),
        ("--ema-decay 0.9", "no effect without --store-ema"),
        ("--lr 0", "--lr must be positive"),
        ("--lr 1e-3,0", "--lr must be positive"),
        ("--force-anneal 2 --lr-shrink 0", "--lr-shrink must be positive"),
        ("--lr-scheduler polynomial_decay", "requires --max-update or --total-num-update"),
        ("--lr-scheduler polynomial_decay --total-num-update 300", "--max-update is unlimited"),
        ("--lr-scheduler cosine --lr-period-updates 100 --max-update 5000", r"update \d+ at learning rate"),
        ("--lr-scheduler cosine", "invalid options for --lr-scheduler cosine"),
        ("--lr-scheduler step --lr-decay 0 --lr-deacy-period 5 --max-update 9", "update 6 at learning rate 0"),
        ("--lr-scheduler manual --update2lr {'5':0}", "must be positive, got 0"),
        ("--lr-scheduler inverse_sqrt --warmup-updates 0", "warm-up or period has 0 updates"),
        ("--lr-scheduler inverse_sqrt --stop-min-lr 1e-9", "before update 1"),
        ("--lr-scheduler reduce_lr_on_plateau --disable-validation", "remove --disable-validation"),
    ],
)
def test_invalid_options_are_rejected(flags, message):
    with pytest.raises(UserError, match=message):
        parse_training_flags(f"{BASE_FLAGS} {flags}")
