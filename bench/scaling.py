"""More processes, each with the same batch: what they exchange, and how much faster the job gets."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import mkdtemp

import timm
import torch

from bench.end_to_end import headline
from bench.machine import CORES
from bench.setting import Setting
from bench.table import Figure, Row
from fastdg.config import to_yaml
from fastdg.run import Run

COUNTS = (1, 2, 4, 8)
TURNS = 10  # a job's length. Its rate leaves out start-up and evaluation


def exchange(setting: Setting) -> Iterator[Row]:
    figures = []
    for network in dict.fromkeys([setting.sizes.network, setting.sizes.large]):
        with torch.device("meta"):
            parameters = timm.create_model(network, num_classes=7).parameters()
        figures.append(Figure(network, [sum(parameter.nbytes for parameter in parameters) / 1e6], "MB"))
    yield Row("gradients that processes sum in a step (`--only scaling` times them)", figures)


def measure(setting: Setting) -> Iterator[Row]:
    on_gpu, case = setting.runtime.device.type == "cuda", headline(setting)
    counts = [count for count in COUNTS if count <= (torch.cuda.device_count() if on_gpu else CORES)]
    title = f"scaling of {setting.title(case)} in each process, {'NCCL' if on_gpu else 'gloo, one thread each'}"
    if len(counts) == 1:
        yield Row(title, problem=f"not measured: this machine has one {'GPU' if on_gpu else 'core'}")
        return
    rounds = [[_rate(setting, count) for count in counts] for _ in range(setting.sizes.few_rounds)]
    rates = [Figure(f"on {count}:", [rates[i] for rates in rounds], "images/s") for i, count in enumerate(counts)]
    efficiencies = [
        Figure(f"efficiency on {count}:", [100 * rates[i] / (count * rates[0]) for rates in rounds], "%")
        for i, count in enumerate(counts)
    ]
    yield Row(title, rates + efficiencies[1:])


def _rate(setting: Setting, count: int) -> float:
    """Of the command itself, as torchrun starts it."""
    folder, steps = Path(mkdtemp(dir=setting.folder)), 1 + TURNS * setting.sizes.turn
    keys = [f"data.batch_per_domain={count * setting.sizes.per_domain}", f"train.steps={steps}", f"out={folder}/run"]
    (folder / "job.yaml").write_text(to_yaml(setting.config(headline(setting), *keys, f"train.eval_every={steps}")))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(count)]
    command = [*torchrun, "-m", "fastdg.train", str(folder / "job.yaml")]
    done = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the job of {count} processes failed\n{done.stderr}")
    return float(Run(folder / "run").result.images_per_second)
