"""A worker is a process that trains run after run, so that it starts, compiles and reads its images only once.

It gets each task as a line of JSON, and answers "done". A run that fails ends it. cli/worker.py is its side.
"""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from queue import SimpleQueue

from fastdg.common.atomic import writing
from fastdg.common.processes import JOBS_PER_GPU, cores
from fastdg.sweep.jobs import LOG
from fastdg.sweep.schedule import Task

GPU, THREADS = "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"

Slot = dict[str, str]  # the environment that puts a worker in it
Answers = SimpleQueue[tuple["Worker", int | None]]  # with its exit status, if it has ended


def slots(gpus: int, per_device: int) -> list[Slot]:
    """Every GPU gets a worker before any gets a second. The cores and each GPU's memory are divided among them."""
    visible = os.environ.get(GPU)
    names = (visible.split(",") if visible else list(map(str, range(gpus))))[:gpus]
    devices = ([{GPU: name.strip()} for name in names] or [{}]) * per_device
    threads = os.environ.get(THREADS, str(max(1, cores() // len(devices))))
    limits = {THREADS: threads, "LOCAL_WORLD_SIZE": str(len(devices))} if len(devices) > 1 else {}
    if names and per_device > 1:
        limits[JOBS_PER_GPU] = str(per_device)
    return [device | limits for device in devices]


class Worker:
    def __init__(self, slot: Slot, first: Task, answers: Answers) -> None:
        """If it cannot even start, it says why in the log of its first task."""
        self.tasks = 0
        with writing(first.job.folder), (first.job.folder / LOG).open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "fastdg.cli.worker"],
                env=os.environ | slot,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                process_group=0,  # Ctrl-C reaches it once, through the sweep
            )
        self._listener = threading.Thread(target=self._listen, args=[answers], name="fastdg-worker", daemon=True)
        self._listener.start()

    def give(self, task: Task) -> None:
        job, twins, pause_at = task
        sent = {"run": job.command, "twins": [twin.command for twin in twins], "pause_at": pause_at}
        sent |= {"log": str(job.folder / LOG), "keeps_checkpoints": job.keeps_checkpoints}
        self.tasks += 1
        assert self._process.stdin is not None
        with suppress(OSError, ValueError):  # it has ended, and its status is on its way
            self._process.stdin.write(f"{json.dumps(sent)}\n".encode())
            self._process.stdin.flush()

    def dismiss(self) -> None:
        """It saves its run and ends. It does the same if this process is killed."""
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.close()

    def wait(self) -> None:
        self._listener.join()

    def _listen(self, answers: Answers) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                if line == b"done\n":  # a library may print something as it is imported
                    answers.put((self, None))
        answers.put((self, self._process.wait()))
