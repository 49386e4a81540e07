"""Jobs of real processes. They are forked from a server that has done the imports, which take far longer than a job."""

import multiprocessing
import os
import signal
import socket
import sys
import time
from contextlib import chdir
from multiprocessing import forkserver
from pathlib import Path
from tempfile import mkdtemp

import torch
from safetensors.torch import load_file

from fastdg.cli import main
from fastdg.engine.trainer import Trainer
from tests.support.runs import CHECKOUT, metrics

PATIENCE = 180  # seconds; only a hang takes this long

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload([__name__, "tests.support.preloaded"])


def started(target, *arguments):
    with chdir(CHECKOUT):  # anywhere else the server would not find its modules, and would silently preload nothing
        forkserver.ensure_running()
    process = context.Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank(environment, logs, arguments, prepare):
    os.environ.update(environment)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{logs}/{environment['RANK']}.{name}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    torch.set_num_threads(1)
    if prepare:
        prepare(int(environment["RANK"]))
    sys.exit(main(["train", *arguments]))


class Job:
    """`fastdg train ARGUMENTS` in `count` processes, with torchrun's variables. Each first calls `prepare(rank)`."""

    def __init__(self, count, arguments, scratch, prepare=None):
        self.logs = Path(mkdtemp(dir=scratch))
        shared = {
            "WORLD_SIZE": count,
            "LOCAL_WORLD_SIZE": count,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": free_port(),
        }
        self.ranks = []
        for rank in range(count):
            environment = {name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            environment["TMPDIR"] = str(self.logs)  # a killed job cannot tidy up
            self.ranks.append(started(_rank, environment, self.logs, arguments, prepare))

    def wait(self):
        """The exit statuses."""
        for process in self.ranks:
            process.join(PATIENCE)
            if process.is_alive():
                self.send(signal.SIGKILL)
                raise AssertionError(f"the job hangs:\n{self.stderr()}")
        return [process.exitcode for process in self.ranks]

    def succeeds(self):
        assert set(self.wait()) == {0}, self.stderr()
        return self

    def until(self, condition):
        until(lambda: condition() or not self.ranks[0].is_alive())
        return self

    def send(self, number, rank=None):
        for process in self.ranks if rank is None else [self.ranks[rank]]:
            if process.is_alive():
                os.kill(process.pid, number)

    def stderr(self, rank="*"):
        return "".join(file.read_text() for file in sorted(self.logs.glob(f"{rank}.err")))

    def stdout(self, rank="*"):
        return "".join(file.read_text() for file in sorted(self.logs.glob(f"{rank}.out")))


def before_step(number, action):
    """For `prepare`: calls `action` just before that step."""
    train = Trainer.train_step

    def training(self, batch):
        if batch.step == number:
            action()
        return train(self, batch)

    Trainer.train_step = training


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def checkpoints(out):
    """The oldest first."""
    return sorted(out.glob("checkpoints/step-*.safetensors"), key=lambda path: int(path.stem.removeprefix("step-")))


def last_state(out):
    return {name: value for name, value in load_file(checkpoints(out)[-1]).items() if not name.startswith("files/")}


def untimed_metrics(out):
    return [{name: value for name, value in line.items() if name != "images_per_second"} for line in metrics(out)]
