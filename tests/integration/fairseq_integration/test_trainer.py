from functools import partial

import pytest
import torch

from mmnmt.errors import UserError
from mmnmt.fairseq_integration.trainer import Trainer
from mmnmt.launch.signals import USER_ERROR
from mmnmt.training.memory import MemoryBudget
from mmnmt.training.step import TrainStep
from tests.support import runs


def print_rng_state_in_each_update():
    original = TrainStep.begin_update

    def print_and_reset(step, loss_scale):
        print(f"random number {torch.rand(()).item()}", flush=True)
        original(step, loss_scale)

    TrainStep.begin_update = print_and_reset


def test_each_rank_and_update_has_its_own_dropout_seed(toy_data, tmp_path):
    ranks = runs.RankProcesses(
        2, runs.build_arguments(toy_data, tmp_path, 2), print_rng_state_in_each_update
    ).assert_success()
    lines = [line for rank in (0, 1) for line in ranks.read_log(rank).splitlines() if line.startswith("random number")]
    assert len(set(lines)) == len(lines) == 4


def inject_error(error_kind, rank=1, set_attribute=setattr):
    """Make the fourth update fail on `rank`."""
    original = Trainer._compute_gradients

    def compute_or_fail(trainer, update):
        if (runs.get_rank(), trainer.get_num_updates()) == (rank, 3):
            if error_kind == "memory":
                raise torch.OutOfMemoryError("CUDA out of memory")
            if error_kind == "bug":
                raise KeyError("injected")
            next(trainer.model.parameters()).register_hook(lambda gradient: gradient * torch.nan)
        return original(trainer, update)

    set_attribute(Trainer, "_compute_gradients", compute_or_fail)


@pytest.mark.parametrize(
    ("error_kind", "status", "message"),
    [
        ("memory", USER_ERROR, "mmnmt: rank 1 ran out of memory in update 4; resume with --max-tokens 32,"),
        ("nan", USER_ERROR, "mmnmt: update 4 failed (gradients are Nan/Inf)"),
        ("bug", 1, "KeyError: 'injected'"),
    ],
)
def test_failure_on_one_rank_ends_all_and_keeps_the_checkpoint(toy_data, tmp_path, error_kind, status, message):
    arguments = runs.build_arguments(toy_data, tmp_path, 8, "--save-interval-updates 2 --zero-sharding os")
    ranks = runs.RankProcesses(2, arguments, partial(inject_error, error_kind))
    first_status, second_status = ranks.wait()
    assert first_status in (1, USER_ERROR)
    assert second_status == status
    assert ranks.read_log(1).splitlines()[-1].startswith(message)
    assert runs.read_update_count(tmp_path) == 2
    assert not (tmp_path / "crash.pt").exists()


def test_out_of_memory_in_a_single_process_is_an_error(toy_data, tmp_path, monkeypatch):
    inject_error("memory", 0, monkeypatch.setattr)
    with pytest.raises(UserError, match="out of memory in update 4"):
        runs.run_training(toy_data, tmp_path, 8)


def test_fp16_unscales_gradients_once_and_repeats_an_update_that_overflows(toy_data, tmp_path, monkeypatch, caplog):
    flags = "--optimizer sgd --lr 0.5"  # its step is proportional to the gradient
    reference_run = runs.run_training(toy_data, tmp_path / "fp32", 2, flags)
    monkeypatch.setattr("mmnmt.tasks.translation.select_compute_dtype", lambda *_: torch.float16)
    with caplog.at_level("INFO"):
        fp16_run = runs.run_training(toy_data, tmp_path / "fp16", 2, f"{flags} --fp16-init-scale {2**17}")
    assert "gradient overflow, repeating the update" in caplog.text
    assert runs.read_update_count(fp16_run) == 2
    assert (
        runs.compute_max_weight_difference(reference_run, runs.run_training(toy_data, tmp_path / "one", 1, flags))
        > 0.05
    )
    assert runs.compute_max_weight_difference(reference_run, fp16_run) < 0.005


def test_automatic_max_tokens_is_logged_stored_and_restored(toy_data, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("mmnmt.tasks.training_data.DEFAULT_MAX_TOKENS", 96)
    with caplog.at_level("INFO"):
        resumed_run = runs.run_training(toy_data, tmp_path / "resumed", 2, "--max-tokens 0")
    assert "automatic micro-batch size: --max-tokens 96" in caplog.text
    monkeypatch.setattr("mmnmt.tasks.training_data.DEFAULT_MAX_TOKENS", 384)  # as on a device with more memory
    runs.run_training(toy_data, resumed_run, 4, "--max-tokens 0")
    assert runs.load_checkpoint(resumed_run)["cfg"]["dataset"]["max_tokens"] == 96
    assert (
        runs.compute_max_weight_difference(
            resumed_run, runs.run_training(toy_data, tmp_path / "fixed", 4, "--max-tokens 96")
        )
        == 0
    )


def test_splitting_a_micro_batch_that_exceeds_the_budget_keeps_the_update(toy_data, tmp_path, monkeypatch):
    reference_run = runs.run_training(toy_data, tmp_path / "reference", 3)
    token_counts, original_init, original_accumulate = [], Trainer.__init__, TrainStep.accumulate_gradients

    def init_with_budget(trainer, *arguments):
        original_init(trainer, *arguments)
        trainer.data.builder.budget = MemoryBudget(2**30, 2**30 / 50, 2**30 / 50)

    def count_and_accumulate(step, batch):
        token_counts.append(batch.token_count)
        original_accumulate(step, batch)

    monkeypatch.setattr(Trainer, "__init__", init_with_budget)
    monkeypatch.setattr(TrainStep, "accumulate_gradients", count_and_accumulate)
    assert runs.compute_max_weight_difference(reference_run, runs.run_training(toy_data, tmp_path / "split", 3)) < 2e-5
    assert len(token_counts) >= 2 * 3 * 6  # 3 updates of 6 micro-batches
