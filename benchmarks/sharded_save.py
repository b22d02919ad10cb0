"""Times the save of sharded optimizer state, with our consolidation and with torch's, on two CPU ranks over gloo.

python -m benchmarks.sharded_save [--megabytes 200]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

from mmnmt.checkpoint.serialization import write_checkpoint
from mmnmt.fairseq_integration.optimizers import ShardedOptimizer

WORLD_SIZE = 2
MATRIX_SHAPE = (512, 1024)
STATE_MEGABYTES_PER_MATRIX = 4  # AdamW's two float32 moments


def time_save(implementation: Any, optimizer: ShardedOptimizer, path: Path) -> tuple[float, float]:
    """Save `optimizer` to `path` with the methods of `implementation`. Returns the seconds to gather and to write."""
    dist.barrier()
    start = time.perf_counter()
    implementation.consolidate_state_dict(optimizer)
    state: Any = implementation.state_dict(optimizer) if dist.get_rank() == 0 else None
    gathered = time.perf_counter()
    if state:
        write_checkpoint(path, state)
    return gathered - start, time.perf_counter() - gathered


def run_rank(rank: int, megabytes: int, directory: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(directory / "store").as_uri(), rank=rank, world_size=WORLD_SIZE)
    parameters = [torch.nn.Parameter(torch.zeros(MATRIX_SHAPE)) for _ in range(megabytes // STATE_MEGABYTES_PER_MATRIX)]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    assert dist.group.WORLD is not None
    optimizer = ShardedOptimizer(torch.optim.AdamW(parameters), dist.group.WORLD)
    optimizer.step()
    gather, write = time_save(ShardedOptimizer, optimizer, directory / "mmnmt.pt")
    baseline_gather, baseline_write = time_save(ZeroRedundancyOptimizer, optimizer, directory / "torch.pt")
    if rank == 0:
        actual, expected = (torch.load(directory / name) for name in ("mmnmt.pt", "torch.pt"))
        torch.testing.assert_close(actual["state"], expected["state"], rtol=0, atol=0)
        assert actual["param_groups"] == expected["param_groups"]
        result = {
            "megabytes": megabytes,
            "gather_seconds": gather,
            "write_seconds": write,
            "torch_gather_seconds": baseline_gather,
            "torch_write_seconds": baseline_write,
            "gather_speedup": baseline_gather / gather,
            "save_speedup": (baseline_gather + baseline_write) / (gather + write),
        }
        print(json.dumps({name: round(value, 3) for name, value in result.items()}))
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=200, help="of optimizer state over both ranks")
    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.spawn(run_rank, (parser.parse_args().megabytes, Path(directory)), WORLD_SIZE)


if __name__ == "__main__":
    main()
