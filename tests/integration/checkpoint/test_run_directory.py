"""The best, last and averaged checkpoints belong to the current history, and no trained state is lost."""

import hashlib
import json
import os
import random
import shutil
import signal
from functools import cache, partial
from itertools import count

import pytest
import torch
from fairseq_cli import train as fairseq_train

from mmnmt.checkpoint.serialization import get_file_signature
from mmnmt.checkpoint.stored import average_checkpoints, open_model
from mmnmt.cli.main import dispatch_command
from mmnmt.fairseq_integration.trainer import Trainer
from tests.support import runs

VALIDATION_FLAGS = "--no-valid-scores --valid-sentences 8 --save-interval-updates 2"
# With the loss maximized, the first validated checkpoint stays the best.
FIRST_IS_BEST = f"{VALIDATION_FLAGS} --maximize-best-checkpoint-metric"
ONE_UPDATE_EPOCHS = "--directions ru-en --max-tokens 8192 --tokens-per-update 8192 --save-interval 1"


def list_updates(directory, pattern="*.pt"):
    return {path.name: runs.read_update_count(directory, path.name) for path in directory.glob(pattern)}


def list_validated_updates(directory):
    return [json.loads(line)["update"] for line in (directory / "history.jsonl").read_text().splitlines()]


def train_with_epoch_checkpoints(data, run, max_update, flags=""):
    arguments = runs.build_arguments(data, run, max_update, f"{ONE_UPDATE_EPOCHS} {flags}")
    runs.run_command([argument for argument in arguments if argument != "--no-epoch-checkpoints"])


def convert_to_release_0_2(run):
    for path in run.glob("*.pt"):
        checkpoint = torch.load(path)
        for attempt in checkpoint["optimizer_history"]:
            del attempt["attempt_id"]
        for key in ("file_names", "first_scored_update", "validation_checksum", "parent"):
            del checkpoint["extra_state"][key]
        torch.save(checkpoint, path)


@pytest.fixture(scope="module")
def run_at_update_6(toy_data, tmp_path_factory):
    return runs.run_training(toy_data, tmp_path_factory.mktemp("six"), 6, FIRST_IS_BEST, validate=True)


@pytest.fixture
def run(run_at_update_6, tmp_path):
    return shutil.copytree(run_at_update_6, tmp_path / "run")


@pytest.mark.parametrize(
    ("flags", "expected_name", "expected_update"),
    [
        ("", "checkpoint_best.pt", 2),
        ("--best-checkpoint-metric mean_loss", "checkpoint_best.pt", 8),
        ("--directions de-en --reset-dataloader", "checkpoint_best.pt", 8),
        ("--valid-sentences 120", "checkpoint_best.pt", 8),
        ("--reset-meters", "checkpoint_best.pt", 8),
        ("--disable-validation", "checkpoint_last.pt", 10),
    ],
)
def test_best_checkpoint_restarts_when_scores_are_not_comparable(toy_data, run, flags, expected_name, expected_update):
    runs.run_training(toy_data, run, 10, f"{FIRST_IS_BEST} {flags}", validate=True)
    assert (open_model(run).path.name, runs.read_update_count(run, expected_name)) == (expected_name, expected_update)
    assert list_updates(run / "archive" / "1") == ({"checkpoint_best.pt": 2} if flags else {})


@pytest.mark.parametrize("is_old_release", [False, True])
def test_rollback_keeps_an_earlier_best_and_archives_later_checkpoints(toy_data, run, tmp_path, is_old_release):
    if is_old_release:
        convert_to_release_0_2(run)
    shutil.copyfile(run / "checkpoint_1_2.pt", run / "checkpoint_last.pt")
    runs.run_training(toy_data, run, 4, f"{FIRST_IS_BEST} --keep-interval-updates 2 --dropout 0.2", validate=True)
    assert list_updates(run) == {
        "checkpoint_1_2.pt": 2,
        "checkpoint_1_4.pt": 4,
        "checkpoint_best.pt": 2,
        "checkpoint_last.pt": 4,
    }
    assert list_updates(run / "archive" / "1") == {"checkpoint_1_4.pt": 4, "checkpoint_1_6.pt": 6}
    assert (list_validated_updates(run), list_validated_updates(run / "archive" / "1")) == ([2, 4], [2, 4, 6])
    dispatch_command(["export", str(run), "--average", "1", "--out", str(tmp_path / "export")])
    torch.testing.assert_close(
        open_model(tmp_path / "export").load_weights(), open_model(run / "checkpoint_last.pt").load_weights()
    )


def test_reset_optimizer_archives_the_whole_history_and_can_be_undone(toy_data, run, run_at_update_6):
    runs.run_training(toy_data, run, 2, f"{FIRST_IS_BEST} --reset-optimizer --keep-interval-updates 1", validate=True)
    assert list_updates(run) == {"checkpoint_1_2.pt": 2, "checkpoint_best.pt": 2, "checkpoint_last.pt": 2}
    assert list_updates(run / "archive" / "1") == list_updates(run_at_update_6)
    assert list_validated_updates(run) == [2]
    runs.run_training(
        toy_data, run, 6, f"{FIRST_IS_BEST} --restore-file {run}/archive/1/checkpoint_last.pt", validate=True
    )
    assert runs.compute_max_weight_difference(run, run_at_update_6) == 0
    assert list_validated_updates(run) == [2, 4, 6]


def test_resume_after_a_half_written_history_line_keeps_all_records(toy_data, run):
    with (run / "history.jsonl").open("a") as file:
        file.write('{"update": 8, "tok')
    runs.run_training(toy_data, run, 10, FIRST_IS_BEST, validate=True)
    assert [record["update"] for record in open_model(run).history] == [2, 4, 6, 8, 10]


def test_keep_best_checkpoints_ranks_by_score(toy_data, tmp_path):
    runs.run_training(toy_data, tmp_path, 6, f"{VALIDATION_FLAGS} --keep-best-checkpoints 2", validate=True)
    assert sorted(list_updates(tmp_path, "checkpoint.best_loss_*").values()) == [4, 6]


def test_update_that_ends_an_epoch_gets_an_interval_checkpoint(toy_data, tmp_path):
    flags = "--save-interval-updates 1 --keep-interval-updates 2 --keep-interval-updates-pattern 2"
    runs.run_training(toy_data, tmp_path, 5, f"{ONE_UPDATE_EPOCHS} {flags}")
    assert set(list_updates(tmp_path, "checkpoint_?_?.pt")) == {f"checkpoint_{n}_{n}.pt" for n in (2, 3, 4, 5)}


def test_default_retention_is_bounded_and_spares_what_it_did_not_write(toy_data, tmp_path):
    train_with_epoch_checkpoints(toy_data, tmp_path, 2, "--save-interval-updates 1")
    convert_to_release_0_2(tmp_path)
    train_with_epoch_checkpoints(
        toy_data, tmp_path, 3, "--save-interval-updates 1 --keep-last-epochs 0 --keep-interval-updates 9"
    )
    train_with_epoch_checkpoints(toy_data, tmp_path, 10, "--save-interval-updates 1")
    for pattern in ("checkpoint[0-9]*.pt", "checkpoint_[0-9]*.pt"):
        assert sorted(list_updates(tmp_path, pattern).values()) == [1, 2, 3, 6, 7, 8, 9, 10]


def test_retention_follows_updates_when_epoch_numbers_restart(toy_data, tmp_path):
    train_with_epoch_checkpoints(toy_data, tmp_path, 3)
    train_with_epoch_checkpoints(toy_data, tmp_path, 4, "--reset-dataloader --keep-last-epochs 2")
    assert list_updates(tmp_path) == {"checkpoint3.pt": 3, "checkpoint1.pt": 4, "checkpoint_last.pt": 4}
    assert list_updates(tmp_path / "archive" / "1") == {"checkpoint1.pt": 1}


# The randomized test identifies a state by its update count and a hash of its weights, and learns each state's parent
# from a log that the training process writes. So it does not rely on the lineage that checkpoints record.

SCORING_FLAGS = ["", "--maximize-best-checkpoint-metric", "--best-checkpoint-metric mean_loss", "--disable-validation"]
ACTIONS = ["resume"] * 3 + ["copy_rollback", "restore_rollback", "change_metric", "reset_optimizer"]


def identify_state(update, weights):
    return f"{update}:{hashlib.sha256(b''.join(weight.numpy().tobytes() for weight in weights.values())).hexdigest()}"


def get_update(state):
    return int(state.partition(":")[0])


def get_score(state):
    """Return a pseudo-random validation score, so that any checkpoint can be the best."""
    return int(state[-6:], 16) / 1000


@cache
def read_state(path, signature):
    checkpoint = torch.load(path)
    return identify_state(checkpoint["optimizer_history"][-1]["num_updates"], checkpoint["model"])


def read_states(paths):
    return {path: read_state(path, get_file_signature(path)) for path in paths}


def instrument_training(log_path, scoring_flags, fatal_operation):
    """Log each update's parent, replace the scores, and kill the process before its `fatal_operation`th step."""
    operations, train_step, validate = count(1), Trainer.train_step, fairseq_train.validate

    def get_state(trainer):
        return identify_state(trainer.get_num_updates(), trainer.model.state_dict())

    def count_and_call(function, *args, **kwargs):
        if next(operations) == fatal_operation:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args, **kwargs)

    def step_and_log(trainer, samples):
        parent = get_state(trainer)
        logging_output = count_and_call(train_step, trainer, samples)
        with log_path.open("a") as file:
            print(json.dumps([get_state(trainer), [parent, scoring_flags]]), file=file)
        return logging_output

    Trainer.train_step = step_and_log
    fairseq_train.validate = lambda cfg, trainer, *args: (
        validate(cfg, trainer, *args) and [get_score(get_state(trainer))]
    )
    for name in ("replace", "rename", "unlink"):
        setattr(os, name, partial(count_and_call, getattr(os, name)))


def trace_history(state, updates):
    """Return `state` and its ancestors, newest first."""
    return [state, *trace_history(updates[state][0], updates)] if state in updates else [state]


def assert_consistent(run, updates, previous_states, is_complete):
    states = read_states(run.glob("*.pt"))
    history = trace_history(states[run / "checkpoint_last.pt"], updates)
    kept_states = {*states.values(), *read_states(run.glob("archive/*/*.pt")).values()}
    assert previous_states <= kept_states | set(history), "a state is neither kept nor superseded by a descendant"

    scoring_flags = updates.get(history[0], (None, "--disable-validation"))[1]
    scored_count = next(index for index, state in enumerate(history) if updates.get(state, (0, 0))[1] != scoring_flags)
    scored_states = [] if "disable" in scoring_flags else history[:scored_count]
    candidates = [state for state in scored_states if state in states.values()]
    expected = (max if "maximize" in scoring_flags else min)(candidates, key=get_score, default=history[0])
    assert states[open_model(run).path] == expected

    paths = {state: path for path, state in states.items() if "best" not in path.name}
    newest = [open_model(paths[state]).load_weights() for state in history if state in paths][:2]
    expected_mean = {name: sum(weights[name] for weights in newest) / len(newest) for name in newest[0]}
    torch.testing.assert_close(average_checkpoints(run, len(newest)).load_weights(), expected_mean)

    if is_complete:
        assert set(states.values()) <= set(history)
        assert states.get(run / "checkpoint_best.pt") == (expected if candidates else None)
        assert states[run / f"checkpoint_1_{get_update(history[0])}.pt"] == history[0]
        assert len(list(run.glob("checkpoint_1_*.pt"))) <= 3
        validated = list_validated_updates(run)
        assert validated == sorted(set(validated)) and max(validated, default=0) <= get_update(history[0])


@pytest.mark.parametrize("seed", range(int(os.environ.get("MMNMT_TEST_SEEDS", 1))))
def test_random_sequence_of_kills_rollbacks_and_metric_changes(toy_data, tmp_path, seed):
    rng, run, log_path = random.Random(seed), tmp_path / "run", tmp_path / "updates.jsonl"
    scoring_flags, updates, last_path = "", {}, run / "checkpoint_last.pt"
    for step in range(14):
        action, flags, start_path = rng.choice(ACTIONS) if step else "start", "", last_path
        if action.endswith("rollback"):
            states = read_states(sorted(run.glob("*.pt")))
            start_path = rng.choice(list(states))
            scoring_flags = updates.get(states[start_path], (None, scoring_flags))[1]
            flags = f"--restore-file {start_path}" if action == "restore_rollback" else ""
        if action == "copy_rollback" and start_path != last_path:
            shutil.copyfile(start_path, last_path)
            assert_consistent(run, updates, set(), is_complete=False)
        elif action == "change_metric":
            scoring_flags = rng.choice([other for other in SCORING_FLAGS if other != scoring_flags])
        elif action == "reset_optimizer":
            flags = "--reset-optimizer"
        start_update = 0 if action in ("start", "reset_optimizer") else runs.read_update_count(run, start_path.name)
        max_update = start_update + rng.choice([2, 4, 6])
        fatal_operation = rng.randint(1, 16) if step and rng.random() < 0.5 else None
        print(f"step {step}: {action} {start_path.name} {scoring_flags!r} to {max_update}, kill at {fatal_operation}")

        previous_states = set(read_states(run.rglob("*.pt")).values())
        # A dropout rate for each step makes the weights of all histories differ.
        flags += f" {VALIDATION_FLAGS} {scoring_flags} --keep-interval-updates 3 --dropout {step / 100}"
        flags += " --tokens-per-update 64 --directions de-en"
        arguments = runs.build_arguments(toy_data, run, max_update, flags, validate=True)
        ranks = runs.RankProcesses(1, arguments, partial(instrument_training, log_path, scoring_flags, fatal_operation))
        (status,) = ranks.wait()
        assert status in (0, -signal.SIGKILL), ranks.read_log()
        updates = dict(map(json.loads, log_path.read_text().splitlines()))
        assert status or runs.read_update_count(run) == max_update
        assert_consistent(run, updates, previous_states, is_complete=status == 0)
