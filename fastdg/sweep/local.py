"""Runs a sweep's jobs on this machine: a few on each GPU, or on the CPU."""

import logging
import os
import signal
import subprocess
import time
from collections import deque
from contextlib import ExitStack

from fastdg.common.errors import Stopped
from fastdg.common.processes import JOBS_PER_GPU, cores, handling, signals_among
from fastdg.common.tracking import tracked
from fastdg.sweep.jobs import LOG, Job, step_reached

log = logging.getLogger(__name__)

SIGNALS = signals_among("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")
POLL = 0.25  # seconds

Slot = dict[str, str]  # the environment that puts a job in it


def slots(gpus: int, per_device: int) -> list[Slot]:
    """Every GPU gets a job before any gets a second. The cores and each GPU's memory are divided among the jobs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = (visible.split(",") if visible else list(map(str, range(gpus))))[:gpus]
    devices = ([{"CUDA_VISIBLE_DEVICES": name.strip()} for name in names] or [{}]) * per_device
    threads = os.environ.get("OMP_NUM_THREADS", str(max(1, cores() // len(devices))))
    limits = {"OMP_NUM_THREADS": threads, "LOCAL_WORLD_SIZE": str(len(devices))} if len(devices) > 1 else {}
    if names and per_device > 1:
        limits[JOBS_PER_GPU] = str(per_device)
    return [device | limits for device in devices]


def run_here(jobs: list[Job], free: list[Slot]) -> dict[str, str]:
    """Returns why each job that failed did so, by its name. A signal stops them all, saved, and raises `Stopped`."""
    waiting = deque(jobs)
    received: list[int] = []
    failed: dict[str, str] = {}
    running: dict[subprocess.Popen[bytes], tuple[Job, Slot]] = {}
    reached = {job.name: 0 for job in jobs}
    counts_steps = all(job.steps is not None for job in jobs)  # a run may choose its own
    wanted = [number for number in SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # nohup ignores SIGHUP

    def stop_all() -> None:
        for process in running:
            process.terminate()
        for process in running:
            process.wait()

    with handling(wanted, lambda number, _: received.append(number)), ExitStack() as stack:
        stack.callback(stop_all)
        lengths = {job.name: (job.steps or 0) if counts_steps else 1 for job in jobs}
        with tracked("training", sum(lengths.values()), "steps" if counts_steps else "runs") as advance:
            while (waiting or running) and not received:
                while waiting and free:
                    job, slot = waiting.popleft(), free.pop(0)
                    running[job.start(slot)] = job, slot
                time.sleep(POLL)
                for process, (job, slot) in list(running.items()):
                    status = process.poll()
                    so_far = step_reached(job.folder) if counts_steps else 0
                    step = max(reached[job.name], so_far if status is None else lengths[job.name])
                    advance(step - reached[job.name])
                    reached[job.name] = step
                    if status is not None and not received:
                        del running[process]
                        free.append(slot)
                        ended = len(jobs) - len(waiting) - len(running)
                        failed |= _report(job, status, f"[{ended}/{len(jobs)}]")
    if received:
        log.info("stopped, with every run saved. Run the same command again to go on")
        raise Stopped(signal.Signals(received[0]))
    return failed


def _report(job: Job, status: int, count: str) -> dict[str, str]:
    if status == 0 and (result := job.result()):
        log.info("%s %s: source validation %.1f%%", count, job.name, 100 * result["val_accuracy"])
        return {}
    why = f"killed by {signal.Signals(-status).name}" if status < 0 else job.last_message()
    log.warning("%s %s failed: %s (%s)", count, job.name, why, job.folder / LOG)
    return {job.name: why}
