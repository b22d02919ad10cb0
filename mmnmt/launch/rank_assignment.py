"""Rank assignment: which ranks this process runs, according to the launcher's environment variables."""

import logging
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from mmnmt.errors import UserError

logger = logging.getLogger(__name__)

TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class DistributedConfig:
    """fairseq's --distributed-* flags."""

    world_size: int | None = None  # None if the flag has its default value
    rank: int = 0
    init_method: str | None = None
    port: int | None = None
    device_id: int = 0
    allow_spawn: bool = True  # False with --distributed-no-spawn


@dataclass(frozen=True)
class RankAssignment:
    """The `process_count` consecutive ranks from `first_rank`, on consecutive devices from `first_device`."""

    world_size: int
    first_rank: int = 0
    process_count: int = 1
    first_device: int = 0
    init_method: str | None = None  # the rendezvous URL; None for a single rank


def assign_ranks(config: DistributedConfig, environment: Mapping[str, str], gpu_count: int) -> RankAssignment:
    """Return the ranks that this process must run, given the launcher's variables in `environment`.

    `gpu_count` is the number of GPUs visible to this process, or 0 for training on CPUs. Raises `UserError` for a
    launch in which ranks would train independent models, share a GPU, or never start.
    """
    # `srun --pty bash` is a job step with many tasks, of which only one runs the shell.
    task_count = 1 if "SLURM_PTY_PORT" in environment else int(environment.get("SLURM_STEP_NUM_TASKS", 1))
    has_rank_variables = bool({"RANK", "WORLD_SIZE"} & environment.keys()) and not _mirrors_slurm_task(environment)
    if config.init_method is not None and task_count == 1 and not (has_rank_variables and "RANK" in environment):
        assignment = _assign_explicit_ranks(config, gpu_count)
    elif has_rank_variables:
        assignment = _assign_torchrun_rank(config, environment)
        if assignment.world_size < task_count:
            raise UserError(
                f"srun started {task_count} tasks but WORLD_SIZE is {assignment.world_size}, so they would train "
                "separate copies; pass --nnodes and a shared --rdzv-endpoint to torchrun, or use srun alone"
            )
    elif task_count > 1:
        assignment = _assign_srun_ranks(config, environment, gpu_count, task_count)
    elif max(int(environment.get(name, 1)) for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")) > 1:
        raise UserError("processes started by mpirun would train separate copies; start them with torchrun or srun")
    else:
        assignment = _assign_local_ranks(config, gpu_count)
        if int(environment.get("SLURM_JOB_NUM_NODES", 1)) > 1:
            logger.warning("this job has several nodes but trains on one; start the command with srun to use them all")

    if config.world_size not in (None, assignment.world_size):
        raise UserError(
            f"--distributed-world-size is {config.world_size} but the launcher started {assignment.world_size} "
            "ranks; remove the flag"
        )
    if gpu_count and assignment.first_device + assignment.process_count > gpu_count:
        raise UserError(
            f"{assignment.first_device + assignment.process_count} or more ranks on this node would share {gpu_count} "
            "GPUs; start one rank per GPU, and use torchrun or srun for several nodes"
        )
    return assignment


def _mirrors_slurm_task(environment: Mapping[str, str]) -> bool:
    """Return whether `RANK` and `WORLD_SIZE` are copies of SLURM's variables, as enroot's PyTorch hook exports them.

    They then count tasks, and a task may have several GPUs. torchrun also sets `LOCAL_WORLD_SIZE`; the hook does not.
    """
    return "LOCAL_WORLD_SIZE" not in environment and all(
        slurm_name in environment and environment.get(name) == environment[slurm_name]
        for name, slurm_name in (("RANK", "SLURM_PROCID"), ("WORLD_SIZE", "SLURM_NTASKS"))
    )


def _assign_local_ranks(config: DistributedConfig, gpu_count: int) -> RankAssignment:
    world_size = config.world_size or (max(gpu_count, 1) if config.allow_spawn else 1)
    if world_size == 1:
        return RankAssignment(1, first_device=config.device_id)
    if not config.allow_spawn:
        raise UserError(
            f"with --distributed-no-spawn nothing starts the other {world_size - 1} ranks; "
            "remove the flag, or use torchrun or srun"
        )
    return RankAssignment(
        world_size, process_count=world_size, init_method=f"tcp://127.0.0.1:{config.port or find_free_port()}"
    )


def _assign_explicit_ranks(config: DistributedConfig, gpu_count: int) -> RankAssignment:
    world_size = config.world_size or max(gpu_count, 1)
    if not 0 <= config.rank < world_size:
        raise UserError(f"--distributed-rank must be in [0, --distributed-world-size={world_size}), got {config.rank}")
    process_count = min(max(gpu_count, 1), world_size - config.rank) if config.allow_spawn else 1
    return RankAssignment(world_size, config.rank, process_count, config.device_id, config.init_method)


def _assign_torchrun_rank(config: DistributedConfig, environment: Mapping[str, str]) -> RankAssignment:
    if missing := [name for name in TORCHRUN_VARIABLES if name not in environment]:
        raise UserError(f"the environment sets RANK or WORLD_SIZE but lacks {', '.join(missing)}; use torchrun")
    return RankAssignment(
        world_size=int(environment["WORLD_SIZE"]),
        first_rank=int(environment["RANK"]),
        first_device=int(environment.get("LOCAL_RANK", config.device_id)),
        init_method=config.init_method or "env://",
    )


def _assign_srun_ranks(
    config: DistributedConfig, environment: Mapping[str, str], gpu_count: int, task_count: int
) -> RankAssignment:
    has_one_task_per_node = task_count == int(environment["SLURM_STEP_NUM_NODES"])
    process_count = max(gpu_count, 1) if has_one_task_per_node and config.allow_spawn else 1
    return RankAssignment(
        world_size=task_count * process_count,
        first_rank=int(environment["SLURM_PROCID"]) * process_count,
        process_count=process_count,
        # With --gpus-per-task 1, each task's only visible GPU has index 0.
        first_device=int(environment["SLURM_LOCALID"]) if gpu_count > 1 else 0,
        init_method=config.init_method or _get_slurm_init_method(config, environment),
    )


def _get_slurm_init_method(config: DistributedConfig, environment: Mapping[str, str]) -> str:
    host = environment.get("MASTER_ADDR")
    if host is None:
        command = ["scontrol", "show", "hostnames", environment["SLURM_STEP_NODELIST"]]
        try:
            host = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]
        except (OSError, subprocess.CalledProcessError) as error:
            raise UserError("`scontrol show hostnames` failed; set MASTER_ADDR to the job's first node") from error
    # All tasks must derive the same port without communicating, and jobs that share a node need different ports.
    # Ephemeral ports start at 32768.
    port = config.port or environment.get("MASTER_PORT") or 20000 + int(environment["SLURM_JOB_ID"]) % 10000
    return f"tcp://{host}:{port}"


def find_free_port() -> int:
    """Return a TCP port that is currently unused on the loopback interface."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
