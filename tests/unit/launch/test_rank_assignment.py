import pytest

from mmnmt.errors import UserError
from mmnmt.launch.rank_assignment import DistributedConfig, RankAssignment, assign_ranks


def build_torchrun_environment(rank, world_size, local_rank):
    variables = {
        "RANK": rank,
        "WORLD_SIZE": world_size,
        "LOCAL_RANK": local_rank,
        "MASTER_PORT": 1,
        "LOCAL_WORLD_SIZE": 1,
    }
    return {"MASTER_ADDR": "first", **{name: str(value) for name, value in variables.items()}}


def build_srun_environment(task, task_count, node_count):
    variables = {
        "PROCID": task,
        "LOCALID": task % (task_count // node_count),
        "STEP_NUM_TASKS": task_count,
        "STEP_NUM_NODES": node_count,
    }
    return {
        "MASTER_ADDR": "first",
        "SLURM_JOB_ID": "7",
        **{f"SLURM_{name}": str(value) for name, value in variables.items()},
    }


def build_enroot_environment(task, task_count, node_count):
    variables = build_srun_environment(task, task_count, node_count) | {"SLURM_NTASKS": str(task_count)}
    copies = {"RANK": "SLURM_PROCID", "WORLD_SIZE": "SLURM_NTASKS", "LOCAL_RANK": "SLURM_LOCALID"}
    return variables | {name: variables[slurm_name] for name, slurm_name in copies.items()} | {"MASTER_PORT": "20007"}


SLURM_URL = "tcp://first:20007"


@pytest.mark.parametrize(
    ("config", "environment", "gpu_count", "expected"),
    [
        (DistributedConfig(), {}, 0, RankAssignment(1)),
        (DistributedConfig(), {}, 1, RankAssignment(1)),
        (DistributedConfig(port=5), {}, 8, RankAssignment(8, 0, 8, 0, "tcp://127.0.0.1:5")),
        (DistributedConfig(world_size=1, device_id=3), {}, 8, RankAssignment(1, first_device=3)),
        (DistributedConfig(world_size=2, port=5), {}, 0, RankAssignment(2, 0, 2, 0, "tcp://127.0.0.1:5")),
        (DistributedConfig(), build_torchrun_environment(1, 2, 1), 0, RankAssignment(2, 1, 1, 1, "env://")),
        (DistributedConfig(), build_torchrun_environment(11, 16, 3), 8, RankAssignment(16, 11, 1, 3, "env://")),
        (
            DistributedConfig(),
            build_srun_environment(1, 2, 2) | build_torchrun_environment(11, 16, 3),
            8,
            RankAssignment(16, 11, 1, 3, "env://"),
        ),
        (DistributedConfig(), build_srun_environment(1, 2, 2), 0, RankAssignment(2, 1, 1, 0, SLURM_URL)),
        (DistributedConfig(), build_srun_environment(11, 16, 2), 8, RankAssignment(16, 11, 1, 3, SLURM_URL)),
        (
            DistributedConfig(),
            build_srun_environment(11, 16, 2),
            1,
            RankAssignment(16, 11, 1, 0, SLURM_URL),
        ),  # --gpus-per-task 1
        (
            DistributedConfig(world_size=16),
            build_srun_environment(1, 2, 2),
            8,
            RankAssignment(16, 8, 8, 0, SLURM_URL),
        ),  # one task per node
        (DistributedConfig(), build_srun_environment(0, 4, 1) | {"SLURM_PTY_PORT": "1"}, 0, RankAssignment(1)),
        (DistributedConfig(), build_enroot_environment(1, 2, 2), 8, RankAssignment(16, 8, 8, 0, SLURM_URL)),
        (DistributedConfig(), build_enroot_environment(11, 16, 2), 8, RankAssignment(16, 11, 1, 3, SLURM_URL)),
        (DistributedConfig(), build_enroot_environment(11, 16, 2), 1, RankAssignment(16, 11, 1, 0, SLURM_URL)),
        (
            DistributedConfig(port=5),
            build_enroot_environment(0, 1, 1),
            8,
            RankAssignment(8, 0, 8, 0, "tcp://127.0.0.1:5"),
        ),
        (DistributedConfig(), build_enroot_environment(0, 4, 1) | {"SLURM_PTY_PORT": "1"}, 0, RankAssignment(1)),
        # torchrun --nproc-per-node 1 inside the container sets the same RANK and WORLD_SIZE as the hook.
        (
            DistributedConfig(),
            build_enroot_environment(1, 2, 2) | build_torchrun_environment(1, 2, 0),
            8,
            RankAssignment(2, 1, 1, 0, "env://"),
        ),
        (DistributedConfig(16, rank=8, init_method="tcp://a:1"), {}, 8, RankAssignment(16, 8, 8, 0, "tcp://a:1")),
    ],
)
def test_assign_ranks(config, environment, gpu_count, expected):
    assert assign_ranks(config, environment, gpu_count) == expected


@pytest.mark.parametrize(
    ("config", "environment", "gpu_count", "message"),
    [
        (DistributedConfig(world_size=4), build_torchrun_environment(0, 2, 0), 0, "started 2 ranks"),
        (
            DistributedConfig(),
            build_srun_environment(1, 2, 2) | build_torchrun_environment(0, 1, 0),
            0,
            "separate copies",
        ),
        (DistributedConfig(), {"OMPI_COMM_WORLD_SIZE": "2"}, 0, "separate copies"),
        (DistributedConfig(), {"WORLD_SIZE": "2", "RANK": "0"}, 0, "lacks MASTER_ADDR, MASTER_PORT"),
        (DistributedConfig(world_size=2, allow_spawn=False), {}, 0, "nothing starts the other 1"),
        (DistributedConfig(world_size=16, port=5), {}, 8, "share 8 GPUs"),
        (DistributedConfig(), build_torchrun_environment(1, 2, 1), 1, "share 1 GPUs"),
        (DistributedConfig(rank=1, init_method="tcp://a:1"), {}, 0, "--distributed-rank must be in"),
    ],
)
def test_assign_ranks_rejects_invalid_launch(config, environment, gpu_count, message):
    with pytest.raises(UserError, match=message):
        assign_ranks(config, environment, gpu_count)
