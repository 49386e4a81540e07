"""Trains on the null GPU and counts what each step asks of it.

    tests/null_gpu/run python -m tests.null_gpu.measure REPORT.json "CONFIG key=value …" …

Each quoted argument is one `fastdg train` command. They share a process, because starting one takes longer than a run.
"""

import json
import logging
import os
import shlex
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch
import torch._inductor.config
import torchvision
import triton
from torch._dynamo.utils import counters

from fastdg.cli import main
from fastdg.data.loading.resident import ResidentLoader
from fastdg.engine.trainer import Trainer
from fastdg.kernels import noise_triton, select_triton
from fastdg.recipe import loaders
from tests.null_gpu.counts import counts, since
from tests.support import networks  # noqa: F401 (it adds its backbones to timm)

FALLBACKS = (
    "fastdg.engine.capture",
    "fastdg.runtime.ways",
    "fastdg.models",
    "fastdg.kernels",
    "fastdg.data.loading",
)


def measure(command):
    """A step's counts run until the next step begins, so they hold the loop's work too.

    A decoding loader works ahead in threads, so its counts are apart. A resident one's are in the step's.
    """
    report = {"steps": {}, "messages": [], "decoded_on": [], "in_graph": Counter(), "compiled": []}
    traced = counters["frames"]["total"]
    triton.knobs.runtime.jit_post_compile_hook = lambda **kernel: report["compiled"].append(kernel["repr"])
    load, train, last = loaders.training_batches, Trainer.train_step, {}

    def load_first(*arguments):
        if isinstance(arguments[3], ResidentLoader):
            return load(*arguments)
        before = counts()
        batches = list(load(*arguments))
        report["loader"] = {name: total / max(1, len(batches)) for name, total in since(before).items()}
        return iter(batches)

    def count_step(trainer, batch):
        if last:
            report["steps"][last["step"]] = since(last["counts"])
        last.update(step=batch.step, counts=counts())
        report["phases"] = len(trainer.graphs)
        return train(trainer, batch)

    def noting(owner, name):
        function = getattr(owner, name)

        def noted(*arguments, **options):
            report["in_graph"][name] += torch.cuda.is_current_stream_capturing()
            return function(*arguments, **options)

        return patch.object(owner, name, noted)

    def decode_jpeg(*arguments, **options):
        is_default = torch.cuda.current_stream() == torch.cuda.default_stream()
        report["decoded_on"] = sorted({*report["decoded_on"], "training's stream" if is_default else "its own stream"})
        return decode(*arguments, **options)

    decode, handler = torchvision.io.decode_jpeg, logging.Handler()
    handler.emit = lambda record: report["messages"].append(f"{record.levelname} {record.getMessage()}")
    for name in FALLBACKS:
        logging.getLogger(name).handlers = [handler]
    torch.cuda.reset_peak_memory_stats()
    before, arguments = counts(), shlex.split(command)
    with (
        patch.object(loaders, "training_batches", load_first),
        patch.object(Trainer, "train_step", count_step),
        patch.object(torch.testing, "assert_close"),  # the kernels' checks run, and their values mean nothing here
        patch.object(torchvision.io, "decode_jpeg", decode_jpeg),
        noting(select_triton, "select_triton"),
        noting(noise_triton, "add_noise_triton"),
        noting(torch, "cudnn_convolution_relu"),
        noting(torch, "cudnn_convolution_add_relu"),
    ):
        report["status"] = main(["train", *arguments])
    result = Path(dict(argument.split("=", 1) for argument in arguments[1:])["out"], "result.json")
    report["result"] = json.loads(result.read_text()) if result.exists() else None
    report["compiled"] += ["a function"] * (counters["frames"]["total"] - traced)
    return report | {"total": since(before), "peak": torch.cuda.max_memory_allocated()}


if __name__ == "__main__":
    torch._inductor.config.triton.autotune_pointwise = False  # every timing is a tie, so one block size will do
    reports = [measure(command) for command in sys.argv[2:]]
    Path(sys.argv[1].format(rank=os.environ.get("RANK", 0))).write_text(json.dumps(reports))
