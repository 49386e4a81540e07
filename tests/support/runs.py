import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors import safe_open

from fastdg.cli import main
from fastdg.config import load_config
from fastdg.data.loading.batches import Batch
from fastdg.engine.trainer import Trainer
from fastdg.progress import hide_progress
from fastdg.recipe import run
from fastdg.run import Run
from fastdg.runtime.device import Runtime
from fastdg.runtime.isolation import own_torch_state
from fastdg.runtime.ranks import ALONE
from tests.support.images import as_batch, picture

CHECKOUT = Path(__file__).resolve().parents[2]
CLASSES, DOMAINS, PER_DOMAIN = ["a", "b", "c", "d"], ["x", "y", "z"], 3
# The baselines that take the step into their own hands, and keys with which a few steps run every part of them.
OWN_UPDATE = ("ddaig", "eisnet", "mdsdi", "crossgrad", "jigen", "mldg", "cdann", "epi_fcr", "masf", "l2a_ot", "metareg")
OWN_UPDATE += ("mmd_aae", "dann", "sagnet")
SMALL_METHODS = "ddaig.width=4 ddaig.warmup=1 l2a_ot.width=4 l2a_ot.warmup=2 metareg.warmup=2 epi_fcr.warmup=1"
SMALL_METHODS += " mmd_aae.width=32 jigen.ordered=0.6 eisnet.ordered=0.6 eisnet.queue=20 cdann.penalty=0.1"
SMALL_METHODS += " vrex.anneal=2"


def make_trainer(device, settings, precision="fp32", compiled=False, **options):
    """A trainer for four classes and three domains, on the digits network unless `settings` say otherwise."""
    config = load_config("demo", ["augment.flip=0.5", f"data.batch_per_domain={PER_DOMAIN}", *settings.split()])
    split = SimpleNamespace(classes=CLASSES, train=dict.fromkeys(DOMAINS))
    return config, Trainer(config, split, Runtime(device, precision, compiled, **options))


def gradients_seen(learner):
    """A list that holds, after each step, the gradients with which the model's parameters stepped."""
    seen = []

    def note(*_):
        seen[:] = [parameter.grad for parameter in learner.model.parameters()]

    learner.optimizer.register_step_post_hook(note)
    return seen


def make_batch(step, size, device, ranks=ALONE):
    count = len(DOMAINS) * PER_DOMAIN
    images = as_batch([picture(100 * step + i, size, size) for i in range(count)])
    labels = torch.randint(len(CLASSES), (count,), generator=torch.Generator().manual_seed(step))
    domains = torch.arange(len(DOMAINS)).repeat_interleave(PER_DOMAIN)
    shard = ranks.shard(count)
    return Batch(step, images[shard.rows].contiguous().to(device), labels[shard.rows], domains[shard.rows], shard)


def short_run(root, out):
    sizes = "data.batch_per_domain=4 train.steps=6 train.eval_every=2 train.log_every=2 train.device=cpu"
    sizes += " train.precision=fp32"  # `auto` would make the tests' bounds depend on the processor
    methods = "sfa.warmup=1 sfa.update_every=2 teacher.decay=0.5"
    return ["demo", f"data.root={root}", f"out={out}", *sizes.split(), *methods.split()]


def train(root, out, settings=""):
    """A short run of the command, in this process. Returns its result."""
    assert main(["train", *short_run(root, out), *settings.split()]) == 0
    return json.loads((out / "result.json").read_text())


def train_as_worker(root, out, settings=""):
    """The same run, as a sweep's worker takes it."""
    name, *keys = short_run(root, out)
    config = load_config(name, [*keys, *settings.split()])
    with own_torch_state(on_gpu=config.train.device != "cpu"):
        return run.train(config, hide_progress)


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def outcome_of(out):
    """All that a run has stored, but for its speed, its folder and which libraries its process had imported."""
    with safe_open(out / "model.safetensors", "pt") as file:
        model = file.metadata() | {name: file.get_tensor(name).numpy().tobytes() for name in file.keys()}  # noqa: SIM118
    timeless = [
        line | {"images_per_second": 0, "versions": 0}
        for line in (json.loads((out / "result.json").read_text()), *metrics(out))
    ]
    return {"result": timeless[0], "metrics": timeless[1:], "model": model, "skipped": Run(out).skipped}


def python(*arguments, cwd=CHECKOUT, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, **options)
