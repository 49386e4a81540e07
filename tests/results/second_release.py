"""Has the second release itself, from this repository's history, write folders for today's code to read.

For each command there is a run in `whole`, and one in `stopped` that got SIGTERM in step 4. Both sweeps have finished.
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
    "miro_with_other_defaults": f"pacs {KEYS} data.batch_per_domain=3 method=miro",
    "coral_without_batch_norm": f"{DEMO} method=coral model.freeze_bn=false",
    "mixup": f"{DEMO} method=mixup model.dropout=0.2",
    "rsc": f"{DEMO} method=rsc rsc.feature_drop=0.5",
}
CORRECTED = {
    "dann": f"{DEMO} method=dann",
    "coral": f"{DEMO} method=coral model.name=test_resnet model.pretrained=false model.freeze_bn=false",
    "rsc": f"{DEMO} method=rsc rsc.batch_drop=0.05",
}
COMMANDS = RUNS | {f"corrected/{name}": words for name, words in CORRECTED.items()}
CHANGED_SWEEP = f"pacs {KEYS} data.batch_per_domain=3 method=dann,miro"
SWEEP = f"{DEMO} method=erm,coral"

WRITING = f"""
import itertools, pathlib, signal, subprocess
import numpy, torch
from PIL import Image
from safetensors.torch import save_file
from fastdg.cli import main
from fastdg.models.backbones import create_backbone
from fastdg.sweep.jobs import Job
from fastdg.training.trainer import Trainer

rng = numpy.random.default_rng(0)
for domain, (name, level), number in itertools.product(["day", "fog", "night"], [("dark", 0), ("light", 99)], range(5)):
    pathlib.Path("data", domain, name).mkdir(parents=True, exist_ok=True)
    pixels = rng.integers(level, level + 150, (16, 16, 3), "uint8")
    Image.fromarray(pixels).save(f"data/{{domain}}/{{name}}/{{number}}.png")
torch.manual_seed(0)
save_file(create_backbone("digits_cnn", False, 16).network.state_dict(), "weights.safetensors")

assert main(["sweep", *{SWEEP!r}.split(), "out=sweep"]) == 0

def in_this_process(job, environment):
    assert main(["train", *job.arguments, f"out={{job.folder}}"]) == 0
    return subprocess.Popen(["true"])

Job.start = in_this_process
assert main(["sweep", *{CHANGED_SWEEP!r}.split(), "out=changed"]) == 0
for name, words in {COMMANDS!r}.items():
    assert main(["train", *words.split(), f"out=whole/{{name}}"]) == 0

def stopping(self, batch, step=Trainer.train_step):
    if batch.step == 4:
        signal.raise_signal(signal.SIGTERM)
    return step(self, batch)

Trainer.train_step = stopping
for name, words in {COMMANDS!r}.items():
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
