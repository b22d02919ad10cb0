"""fairseq's training options take effect or are rejected, through the real fairseq-train."""

import json
import logging
import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest
import torch
from fairseq.logging import progress_bar
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mmnmt.errors import UserError
from mmnmt.nn.config import ARCHITECTURES
from mmnmt.storage.resources import PACKAGE_DIRECTORY
from mmnmt.training.optimizer import MuonAdamW
from tests.support import runs


@pytest.fixture
def train(toy_data, tmp_path):
    """Return a function that trains for 3 updates with `flags`, mostly defaults otherwise, and returns the run."""

    def run_training(flags, name="run", arch="mmnmt_tiny"):
        model = (
            f"--task mmnmt --arch {arch} {runs.TINY_MODEL_FLAGS} --cpu --dropout 0 --max-update 3 --valid-sentences 1"
        )
        arguments = [toy_data, "--user-dir", PACKAGE_DIRECTORY, "--save-dir", tmp_path / name]
        arguments += f"{model} {flags}".split()
        runs.run_command([str(argument) for argument in arguments])
        return tmp_path / name

    return run_training


FAST_FLAGS = "--max-tokens 128 --disable-validation"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--weight-decay 0.3 --muon-momentum 0.9", ("muon", [2e-3], 0.3)),
        ("--lr 0.25", ("muon", [0.25], 0.01)),
        ("--optimizer adam", ("adam", [5e-4], 0)),
    ],
)
def test_optimizer_defaults(train, flags, expected):
    cfg = runs.load_checkpoint(train(f"{FAST_FLAGS} {flags}"))["cfg"]
    assert (cfg["optimizer"]["_name"], cfg["optimization"]["lr"], cfg["optimizer"]["weight_decay"]) == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", [4e-3, 3e-3, 2e-3, 1e-3]),
        ("--total-num-update 8", [4e-3, 3.5e-3, 3e-3, 2.5e-3]),
        ("--total-num-update 2 --end-learning-rate 1e-3", [4e-3, 2.5e-3, 1e-3, 1e-3]),
    ],
)
def test_polynomial_decay_follows_max_update_by_default(train, monkeypatch, flags, expected):
    rates, step = [], MuonAdamW.step
    monkeypatch.setattr(MuonAdamW, "step", lambda self, *_: (rates.append(self.param_groups[0]["lr"]), step(self)))
    train(f"{FAST_FLAGS} --lr 4e-3 --lr-scheduler polynomial_decay --max-update 4 {flags}")
    assert rates == pytest.approx(expected)


def test_store_ema_saves_the_moving_average(train):
    run = train(f"{FAST_FLAGS} --max-update 1 --store-ema --ema-decay 0.5")
    first = runs.load_checkpoint(run)["extra_state"]["ema"]
    second = runs.load_checkpoint(train(f"{FAST_FLAGS} --max-update 2 --store-ema --ema-decay 0.5"))
    for name, weight in second["model"].items():
        torch.testing.assert_close(second["extra_state"]["ema"][name], (first[name] + weight) / 2)


def test_wandb_receives_the_validation_scores(train, monkeypatch):
    wandb = mock.Mock(__spec__=ModuleSpec("wandb", None))
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setattr(progress_bar, "wandb", wandb)
    train("--max-tokens 128 --wandb-project test")
    assert wandb.init.call_args.kwargs["project"] == "test"
    assert {"valid/chrf", "train/loss"} <= {name for call in wandb.log.call_args_list for name in call.args[0]}


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_explicit_sizes_override_the_architecture(train, arch):
    config = runs.load_checkpoint(train(f"{FAST_FLAGS} --decoder-layers 1", arch=arch))["task_state"]["config"]
    assert (config["width"], config["decoder_layers"]) == (16, 1)
    assert config["encoder_layers"] == ARCHITECTURES[arch].encoder_layers
    assert config["attention_width"] == (32 if arch == "mmnmt_wide" else 16)


def test_label_smoothed_cross_entropy_equals_the_fused_criterion(train):
    fused = train(f"{FAST_FLAGS} --criterion mmnmt --label-smoothing 0.2", "fused")
    upstream = "--criterion label_smoothed_cross_entropy --label-smoothing"
    assert runs.compute_max_weight_difference(fused, train(f"{FAST_FLAGS} {upstream} 0.2", "same")) == 0
    assert runs.compute_max_weight_difference(fused, train(f"{FAST_FLAGS} {upstream} 0", "other")) > 1e-4


def test_update_freq_accumulates(train):
    accumulated = train(f"{FAST_FLAGS} --update-freq 3", "accumulated")
    assert runs.compute_max_weight_difference(accumulated, train(f"{FAST_FLAGS} --tokens-per-update 384", "sized")) == 0
    assert runs.compute_max_weight_difference(accumulated, train(FAST_FLAGS, "plain")) > 1e-4


def test_adam_equals_adamw_without_weight_decay(train):
    flags = f"{FAST_FLAGS} --lr 1e-3 --adam-betas (0.9,0.99) --adam-eps 1e-12 --weight-decay 0"
    adam, adamw, muon = (train(f"{flags} --optimizer {name}", name) for name in ("adam", "adamw", "muon"))
    assert runs.compute_max_weight_difference(adam, adamw) < 1e-4 < runs.compute_max_weight_difference(adam, muon)


def test_bf16_changes_the_weights_and_fp16_warns_on_cpu(train, caplog):
    assert (
        runs.compute_max_weight_difference(
            train(f"{FAST_FLAGS} --bf16", "bf16"), train(f"{FAST_FLAGS} --precision fp32", "fp32")
        )
        > 0
    )
    train(f"{FAST_FLAGS} --fp16")
    assert "fp16 needs a GPU" in caplog.text


def test_tensorboard_receives_the_validation_scores(train, tmp_path):
    run = train(f"--max-tokens 128 --tensorboard-logdir {tmp_path}/board")
    progress_bar._close_writers()
    events = EventAccumulator(str(tmp_path / "board" / "valid")).Reload()
    expected = json.loads((run / "history.jsonl").read_text())["groups"]["low"]["chrf"]
    assert events.Scalars("chrf_low")[0].value == pytest.approx(expected, abs=0.01)


def test_source_and_target_lang_select_one_direction(train, caplog):
    caplog.set_level(logging.INFO)
    run = train("--max-tokens 128 --source-lang deu --target-lang en")
    assert list(json.loads((run / "history.jsonl").read_text())["directions"]) == ["de-en"]
    assert "sampled fractions (epochs) after 3 updates: de-en 100.00% (0.0" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch-size 8", "use --max-tokens"),
        ("--optimizer sgd", "no default learning rate"),
        ("--lr-scheduler polynomial_decay --total-num-update 2", "would be 0 after --total-num-update 2"),
        ("--only-new", "requires --weight-decay 0, got 0.01"),
        ("--criterion adaptive_loss", "choose from: mmnmt"),
        ("--update-freq 2 --tokens-per-update 1k", "mutually exclusive"),
        ("--sampling-temperature 2 --unimax-passes 2", "--sampling-weights are mutually exclusive"),
        ("--initial-temperature 1", "must be given together"),
        ("--backtranslation-share 0.9", "--backtranslation-start"),
        ("--backtranslation-start 0 --backtranslation-languages de", "at least two"),
        ("--target-lang sw", "choose from: de, en, fr, ru"),
        ("--valid-subset valid,train", "streamed for training"),
        ("--dropout 1", r"--dropout must be in \[0, 1\), got 1"),
        ("--heads 3", "--heads must divide"),
        ("--max-tokens 64 --no-valid-scores --best-checkpoint-metric chrf", "no --best-checkpoint-metric chrf"),
    ],
)
def test_train_rejects_ineffective_or_invalid_options(train, flags, message):
    with pytest.raises(UserError, match=message):
        train(flags)


def test_checkpoint_at_end_of_epoch_is_validated(train):
    run = train("--directions ru-en --max-tokens 4096 --save-interval-updates 1 --validate-interval 1000")
    assert runs.load_checkpoint(run)["extra_state"]["train_iterator"]["epoch"] > 1
    assert [json.loads(line)["update"] for line in (run / "history.jsonl").read_text().splitlines()] == [1, 2, 3]
