"""The number of CPU cores to use."""

import os


def count_available_cores() -> int:
    """Return `OMP_NUM_THREADS` if it is set, else the number of cores in the affinity mask, which SLURM restricts."""
    thread_count = os.environ.get("OMP_NUM_THREADS", "")
    if thread_count.isdecimal() and int(thread_count) > 0:
        return int(thread_count)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
