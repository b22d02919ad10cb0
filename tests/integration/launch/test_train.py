import pytest
import torch

from mmnmt.errors import UserError
from mmnmt.launch.rank_assignment import find_free_port
from tests.support import recipes, runs


def test_enroot_tasks_use_all_gpus_of_their_nodes(toy_data, tmp_path, monkeypatch):
    """A mismatching --distributed-world-size makes the command report its world size before it starts any rank."""
    environment = {"SLURM_PROCID": 1, "SLURM_LOCALID": 0, "SLURM_NTASKS": 2, "SLURM_STEP_NUM_TASKS": 2}
    environment |= {"SLURM_STEP_NUM_NODES": 2, "RANK": 1, "WORLD_SIZE": 2, "LOCAL_RANK": 0}
    for name, value in (environment | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port()}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    with pytest.raises(UserError, match="the launcher started 16 ranks"):
        recipes.train_recipe("tiny", toy_data, tmp_path, ["--distributed-world-size", "3"])


def test_learning_rate_schedule_follows_max_update(toy_data, tmp_path):
    (tmp_path / "recipe.yaml").write_text("lr-scheduler: polynomial_decay\nmax-update: 2\ntotal-num-update: 2")
    weights = []
    for update_count in (3, 4):
        arguments = f"{runs.DEFAULT_FLAGS} --max-update {update_count} --disable-validation".split()
        recipes.train_recipe(tmp_path / "recipe.yaml", toy_data, tmp_path / str(update_count), arguments)
        checkpoint = runs.load_checkpoint(tmp_path / str(update_count))
        assert checkpoint["cfg"]["lr_scheduler"]["total_num_update"] == update_count
        weights.append(checkpoint["model"])
    assert any(not torch.equal(weights[0][name], weights[1][name]) for name in weights[0])
