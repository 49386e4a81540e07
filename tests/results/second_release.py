"""Has the second release itself, from this repository's history, write folders for today's code to read.

For each command there is a run in `whole`, and one in `stopped` that got SIGTERM in step 4. `sweep` has finished.
"""

import io
import os
import subprocess
import tarfile

import pytest

from tests.support.runs import CHECKOUT, python

COMMIT = "5aa434d82107ce218c5ffd7e41762e2b3e22168a"
KEYS = "data.root=data data.target=fog data.image_size=16 data.backend=torch train.device=cpu train.precision=fp32"
KEYS += " model.name=digits_cnn model.pretrained=weights.safetensors train.steps=8 train.eval_every=2 train.log_every=3"
DEMO = f"demo {KEYS} data.batch_per_domain=3"
RUNS = {
    "auto": f"auto {KEYS} train.minutes=null",
    "crossgrad": f"{DEMO} method=crossgrad",
    "miro_and_swad": f"{DEMO} method=miro swad.enabled=true",
}
SWEEP = f"{DEMO} method=erm,coral"

WRITING = f"""
import itertools, pathlib, signal
import numpy, torch
from PIL import Image
from safetensors.torch import save_file
from fastdg.cli import main
from fastdg.models.backbones import create_backbone
from fastdg.training.trainer import Trainer

rng = numpy.random.default_rng(0)
for domain, (name, level), number in itertools.product(["day", "fog", "night"], [("dark", 0), ("light", 99)], range(5)):
    pathlib.Path("data", domain, name).mkdir(parents=True, exist_ok=True)
    pixels = rng.integers(level, level + 150, (16, 16, 3), "uint8")
    Image.fromarray(pixels).save(f"data/{{domain}}/{{name}}/{{number}}.png")
torch.manual_seed(0)
save_file(create_backbone("digits_cnn", False, 16).network.state_dict(), "weights.safetensors")

assert main(["sweep", *{SWEEP!r}.split(), "out=sweep"]) == 0
for name, words in {RUNS!r}.items():
    assert main(["train", *words.split(), f"out=whole/{{name}}"]) == 0

def stopping(self, batch, step=Trainer.train_step):
    if batch.step == 4:
        signal.raise_signal(signal.SIGTERM)
    return step(self, batch)

Trainer.train_step = stopping
for name, words in {RUNS!r}.items():
    assert main(["train", *words.split(), f"out=stopped/{{name}}"]) != 0
"""


def write(code, folder):
    archive = subprocess.run(
        ["git", "archive", COMMIT, "fastdg", "kernels", "configs"], cwd=CHECKOUT, capture_output=True
    )
    if archive.returncode:
        pytest.skip("needs the repository's history, for the code of the second release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(code, filter="data")
    done = python("-c", WRITING, cwd=folder, env=os.environ | {"PYTHONPATH": str(code)})
    assert done.returncode == 0, done.stderr
