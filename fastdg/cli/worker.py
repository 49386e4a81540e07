"""`python -m fastdg.cli.worker`, which a sweep starts. sweep/workers.py is the other side."""

import gc
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from fastdg.cli import status_of
from fastdg.cli.train import summary
from fastdg.common.atomic import writing
from fastdg.common.errors import Diverged, Paused
from fastdg.common.kept import keeping
from fastdg.common.paths import user_path
from fastdg.common.processes import signals_among
from fastdg.config import Config, load_config
from fastdg.config.loading import load_quietly
from fastdg.progress import show_progress
from fastdg.run import Run

log = logging.getLogger("fastdg.cli.worker")


def serve() -> int:
    for number in signals_among("SIGUSR2"):  # Slurm's warning to submitit reaches every process
        signal.signal(number, signal.SIG_IGN)
    # The pipes move aside, so that nothing that a run reads or prints meets them.
    given, answers = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with keeping():
        for task in _tasks(given, is_idle := threading.Event()):
            status = status_of(partial(_do, task))
            sys.stdout.flush()
            if status:
                return status
            is_idle.set()
            os.write(answers, b"done\n")
            if not gc.get_freeze_count():  # or each later run would search all that is imported for garbage
                gc.collect()
                gc.freeze()
    return 0


def _tasks(pipe: int, is_idle: threading.Event) -> Iterator[dict[str, Any]]:
    """The pipe closes when the sweep is over, stopped or killed. A run under way then saves, as it does on SIGTERM."""
    tasks: SimpleQueue[Any] = SimpleQueue()

    def read() -> None:
        with os.fdopen(pipe, "rb") as lines:
            for line in lines:
                is_idle.clear()
                tasks.put(json.loads(line))
        tasks.put(None)
        if not is_idle.is_set():
            signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=read, name="fastdg-tasks", daemon=True).start()
    return iter(tasks.get, None)


def _do(task: dict[str, Any]) -> None:
    with writing(path := Path(task["log"])), path.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    source, *arguments = task["run"]
    config, twins = load_config(source, arguments), [load_quietly(each[0], each[1:]) for each in task["twins"]]

    from fastdg.run.run_folder import RunFolder

    folder = RunFolder(user_path(str(config.out)))
    earlier = folder.result.is_file() and folder.result.read_bytes()
    if not _finishes(config, twins, task["pause_at"]):
        return
    if not task["keeps_checkpoints"] and folder.result.read_bytes() != earlier:  # only of a run that it has trained
        folder.drop_checkpoints(config)
    print(summary(dict(Run(folder.path).result), str(config.out)))


def _finishes(config: Config, twins: list[Config], pause_at: float) -> bool:
    from fastdg.recipe.run import train
    from fastdg.runtime.allocator import keep_freed_memory
    from fastdg.runtime.driver import has_gpu
    from fastdg.runtime.isolation import own_torch_state

    if not (on_gpu := config.train.device != "cpu" and has_gpu()):
        keep_freed_memory()
    with own_torch_state(on_gpu):  # it frees the run's memory, which an exception on its way out would still hold
        try:
            train(config, show_progress, twins=twins, pause_at=pause_at)
            return True
        except Paused:
            log.info("paused after step %d, to be compared with the other trials", pause_at)
        except Diverged as error:  # which leaves the process sound
            print(f"error: {error}", file=sys.stderr)
    return False


if __name__ == "__main__":
    raise SystemExit(serve())
