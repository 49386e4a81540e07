"""How much memory is left for keeping images and features."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from fastdg.common.processes import jobs_per_gpu

ON_A_CPU = 1e9  # bytes. A scheduler's limit may be far below what looks free, and decoding is a small part there
OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For each version of Linux's control groups, by its folder: the file with a group's limit, and the name of its use
LIMITS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def spare_memory(device: torch.device, share: float, for_step: int = 0) -> float:
    """That share of the bytes that are this job's to take, once `for_step` are left for a training step."""
    if device.type != "cuda":
        return ON_A_CPU
    torch.cuda.empty_cache()  # CUDA counts torch's idle blocks as used. This frees those that lie apart
    (free, total), jobs = torch.cuda.mem_get_info(device), jobs_per_gpu()
    # The other jobs may see the same free memory at this moment, or may not have started yet.
    ours = min(free / jobs, total / jobs - torch.cuda.memory_reserved(device))
    return float(share * max(0, ours + sum(idle_blocks(device)) - for_step))


def host_has_room() -> bool:
    """Whether over half of the host's memory is free, and of what a scheduler or a container allows this job."""
    host = psutil.virtual_memory()
    return all(2 * used < limit for used, limit in [(host.total - host.available, host.total), *_groups()])


def _groups() -> Iterator[tuple[int, int]]:
    """The bytes that each control group around this process uses, and may use. Cached files do not count."""
    lines = OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else []
    for _, kind, path in (line.split(":", 2) for line in lines):
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents) if kind in LIMITS else ():
            folder, (limit, use) = GROUPS / kind / group, LIMITS[kind]
            with suppress(OSError, KeyError, ValueError):  # it is not shown, or has no limit
                uses = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int(uses[use]), int((folder / limit).read_text())


def idle_blocks(device: torch.device) -> list[int]:
    """The sizes of those that torch would hand out next. A graph's and another stream's are not among them."""
    if device.type != "cuda" or torch.cuda.get_allocator_backend() != "native":
        return []
    ours = device.index, torch.cuda.current_stream(device).cuda_stream, (0, 0)
    segments = [s for s in torch.cuda.memory_snapshot() if (s["device"], s["stream"], s["segment_pool_id"]) == ours]
    return [block["size"] for segment in segments for block in segment["blocks"] if block["state"] == "inactive"]


def working_memory(work: Callable[[], object], device: torch.device) -> int:
    """The bytes that `work` takes on a GPU, and gives back."""
    work()  # the first call tries out algorithms, in buffers that no later one needs
    torch.cuda.reset_peak_memory_stats(device)
    work()
    return torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
