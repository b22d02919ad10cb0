import shutil

import pytest
import torch

from mmnmt.fairseq_integration.optimizers import convert_adam_state
from mmnmt.fairseq_integration.trainer import Trainer
from tests.support import runs


def assert_sharded_state():
    original = Trainer.step_optimizer

    def step_and_check(trainer):
        original(trainer)
        assert not trainer.optimizer.optimizer.state
        assert 0 < len(trainer.optimizer.optimizer.optim.state) < len(list(trainer.model.parameters()))

    Trainer.step_optimizer = step_and_check


@pytest.mark.parametrize("name", ["muon", "adamw", "adam", "adafactor --scale-parameter --beta1 0.9"])
def test_sharded_state_resumes_at_other_world_sizes(toy_data, tmp_path, name):
    flags, run = f"--optimizer {name} --zero-sharding os", tmp_path / "sharded"
    runs.RankProcesses(2, runs.build_arguments(toy_data, run, 2, flags), assert_sharded_state).assert_success()
    runs.RankProcesses(3, runs.build_arguments(toy_data, run, 4, flags), assert_sharded_state).assert_success()
    runs.run_training(toy_data, run, 6, flags)
    reference_run = runs.run_training(toy_data, tmp_path / "reference", 6, f"--optimizer {name}")
    assert runs.compute_max_weight_difference(run, reference_run) < 2e-5  # one step is 1e-3


@pytest.mark.parametrize("omitted_patches", [(), ["preserve_adafactor_lr", "scale_scheduled_lr"]])
def test_adafactor_scales_each_tensors_step_by_its_own_rms(toy_data, tmp_path, omitted_patches):
    flags = "--optimizer adafactor --scale-parameter --lr 0.01"
    before, after = (
        runs.load_checkpoint(runs.run_training(toy_data, tmp_path, update, flags, omitted_patches))["model"]
        for update in (1, 2)
    )
    relative_steps = [
        (after[name] - weight).norm() / weight.norm() for name, weight in before.items() if weight.dim() == 2
    ]
    assert all(0.003 < step < 0.0101 for step in relative_steps) == (not omitted_patches)


def rename_to_amp_optimizer(checkpoint):
    checkpoint["optimizer_history"][-1]["optimizer_name"] = "AMPOptimizer"


def convert_to_apex_layout(checkpoint):
    """Count steps by group, as `apex.optimizers.FusedAdam` does."""
    optimizer_state = checkpoint["last_optimizer_state"]
    (step,) = {state.pop("step") for state in optimizer_state["state"].values()}
    for group in optimizer_state["param_groups"]:
        del group["amsgrad"]
        group.update(step=step, bias_correction=True)


@pytest.mark.parametrize(("name", "convert"), [("muon", rename_to_amp_optimizer), ("adam", convert_to_apex_layout)])
def test_resume_reads_the_state_of_another_implementation(toy_data, tmp_path, name, convert):
    reference_run = runs.run_training(toy_data, tmp_path / "reference", 2, f"--optimizer {name}")
    converted_run = shutil.copytree(reference_run, tmp_path / "converted")
    checkpoint = runs.load_checkpoint(reference_run)
    convert(checkpoint)
    torch.save(checkpoint, converted_run / "checkpoint_last.pt")
    for run in (reference_run, converted_run):
        runs.run_training(toy_data, run, 4, f"--optimizer {name}")
    assert runs.compute_max_weight_difference(converted_run, reference_run) == 0


def test_adam_state_converts_to_the_apex_layout():
    apex_adam = torch.optim.Optimizer([torch.zeros(2)], {"bias_correction": True, "lr": 1.0})
    apex_adam.multi_tensor_adam = None
    saved = {"state": {0: {"step": 7, "exp_avg": 0.5}}, "param_groups": [{"params": [0], "lr": 0.1}]}
    assert convert_adam_state(saved, apex_adam) == {
        "state": {0: {"exp_avg": 0.5}},
        "param_groups": [{"params": [0], "lr": 0.1, "bias_correction": True, "step": 7}],
    }


def test_sharded_run_saves_its_empty_state_after_reset_optimizer(toy_data, tmp_path):
    runs.run_training(toy_data, tmp_path, 2)
    runs.RankProcesses(
        2, runs.build_arguments(toy_data, tmp_path, 1, "--zero-sharding os --reset-optimizer")
    ).assert_success()
    assert (runs.read_update_count(tmp_path), runs.read_update_count(tmp_path / "archive" / "1")) == (1, 2)
