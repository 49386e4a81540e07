"""How much of the machine this process may use."""

import os

JOBS_PER_GPU = "FASTDG_JOBS_PER_GPU"  # a sweep sets it for the jobs that share one


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def jobs_per_gpu() -> int:
    return int(os.environ.get(JOBS_PER_GPU, 1))
