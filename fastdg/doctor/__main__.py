"""The process of one part: `python -m fastdg.doctor PART FOLDER`."""

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

from fastdg.common.errors import UserError
from fastdg.config.schema import TrainConfig
from fastdg.doctor import FINDINGS, decoders, device, training
from fastdg.doctor.findings import Finding
from fastdg.runtime.device import Runtime, choose_runtime

CHECKS: dict[str, Callable[[Runtime, Path], Iterator[Finding]]] = {
    "device": device.check,
    "decoders": decoders.check,
    "resnet": partial(training.check, model="resnet18", method="dcaug_label"),
    "vit": partial(training.check, model="vit_small_patch16_224", method="erm"),
}


def run(part: str, folder: Path) -> None:
    try:
        runtime = choose_runtime(TrainConfig(compile=False))
    except UserError:  # a card that torch cannot use, of which the finding on the driver tells
        runtime = choose_runtime(TrainConfig(device="cpu"))
    for finding in CHECKS[part](runtime, folder):
        with (folder / FINDINGS).open("a") as file:
            file.write(json.dumps(asdict(finding)) + "\n")


if __name__ == "__main__":
    run(sys.argv[1], Path(sys.argv[2]))
