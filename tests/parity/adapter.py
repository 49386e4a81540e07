"""`method=domainbed:NAME` against running the class directly, with one line for each of DomainBed's algorithms.

Both sides get one tiny ResNet with dropout, the same batches and the same seeds. Every warm-up is cut to two steps.
fastdg's side is stopped after each of two steps, and goes on in a new trainer from a checkpoint's file.

"state" is the largest difference between the two instances' tensors after the last step. "saved" is the difference
between the saved model's logits and those of their `predict`, as a fraction of the latter. "moved" is the same figure
for `predict` before training, which shows that the comparison can fail. Fishr needs backpack-for-pytorch 1.3.0.
"""

import contextlib
import copy
import io
import random
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import timm
import torch
from safetensors.torch import save_file

import fastdg
from fastdg.common.errors import UserError
from fastdg.config import load_config
from fastdg.engine.rehearsal import rehearse
from fastdg.engine.trainer import Trainer
from fastdg.models.classifier import Classifier
from fastdg.run.checkpoints import Checkpoint, Checkpoints
from fastdg.run.model_file import origin, serialize_model
from fastdg.runtime.checks import distance
from fastdg.runtime.device import Runtime
from fastdg.runtime.randomness import Purpose, generator, torch_seed
from tests.parity import checkout, say
from tests.support.runs import CLASSES, DOMAINS, PER_DOMAIN, make_batch
from tests.support.weights import roughen

NET, SIZE, STEPS, STOPS, CPU = "test_resnet", 32, 6, (2, 4), torch.device("cpu")
KEYS = f"""model.name={NET} model.dropout=0.1 data.image_size={SIZE} data.batch_per_domain={PER_DOMAIN} optim.lr=1e-3
    augment.flip=0 augment.jitter=0 augment.gray=0 train.eval_every=1""".split()
HPARAMS = {"resnet_dropout": 0.1, "batch_size": PER_DOMAIN, "lr": 1e-3, "lr_g": 1e-3, "resnet50_augmix": False}


def shortened(name, hparams):
    """Its warm-ups. The registry gives ERM++'s to every algorithm. With its default τ of 1, SANDMask never moves."""
    keys = [key for key in hparams if key.endswith("iters") or (key, name) == ("linear_steps", "ERMPlusPlus")]
    return dict.fromkeys(keys, 2) | ({"tau": 0.5} if name == "SANDMask" else {})


def average_early(theirs):
    if hasattr(theirs, "sma_start_iter"):
        theirs.sma_start_iter = 3


def through_fastdg(config, folder):
    def new():
        split = SimpleNamespace(classes=CLASSES, train=dict.fromkeys(DOMAINS))
        trainer = Trainer(config, split, Runtime(CPU, "fp32", False))
        rehearse(trainer)
        return trainer

    trainer = new()
    average_early(trainer.learners["label"].objective.theirs)
    for step in range(1, STEPS + 1):
        trainer.train_step(make_batch(step, SIZE, CPU))
        if step in STOPS:
            Checkpoints(folder).save(Checkpoint({"step": step}, trainer.state_dict()))
            trainer = new()
            trainer.load_state_dict(Checkpoints(folder).newest().tensors)
    training = origin(trainer.final_model, config, {"domains_seen": DOMAINS}, "fp32")
    (folder / "model.safetensors").write_bytes(serialize_model(trainer.final_model, STEPS, "plain", training))
    return trainer.learners["label"].objective.theirs, fastdg.load(folder, "cpu")


def directly(kind, networks, hparams, config):
    """As DomainBed's train.py does it. Gives the instance, and its logits before and after."""

    def featurizer(shape, hparams):
        with mock.patch("torchvision.models.resnet50", lambda **_: copy.deepcopy(start.backbone).train()):
            network = networks.ResNet(shape, hparams)
        network.n_outputs = start.head.in_features
        return network

    def normalised(step):
        return start.normalize(make_batch(step, SIZE, CPU).images).contiguous()

    @torch.no_grad()
    def logits():
        theirs.eval()
        found = theirs.predict(normalised(0))
        theirs.train()
        return found

    torch.manual_seed(torch_seed(config.seed, 0))
    start = Classifier(config.model, CLASSES, SIZE)
    with mock.patch.object(networks, "Featurizer", featurizer), mock.patch("torch.Tensor.cuda", lambda x, *_: x):
        theirs = kind((3, SIZE, SIZE), len(CLASSES), len(DOMAINS), hparams)
        average_early(theirs)
        before = logits()
        for step in range(1, STEPS + 1):
            x, y = normalised(step).split(PER_DOMAIN), make_batch(step, SIZE, CPU).labels.split(PER_DOMAIN)
            seed = int(generator(config.seed, step, Purpose.OBJECTIVE).integers(2**32))
            np.random.seed(seed), random.seed(seed), torch.manual_seed(torch_seed(config.seed, step))
            is_swads = "y" in kind.update.__code__.co_varnames[: kind.update.__code__.co_argcount]
            theirs.update(list(x), list(y)) if is_swads else theirs.update(list(zip(x, y, strict=True)))
            logits()
        return theirs, before, logits()


def compare(name, modules, weights, frozen):
    algorithms, networks, registry = modules
    hparams = registry.default_hparams(name, "PACS") | HPARAMS | {"freeze_bn": frozen}
    options = [f"objective.options.{key}={value}" for key, value in shortened(name, hparams).items()]
    keys = [*KEYS, *options, f"model.pretrained={weights}", f"model.freeze_bn={frozen}", f"method=domainbed:{name}"]
    config = load_config("pacs", keys)
    with tempfile.TemporaryDirectory() as folder:
        ours, saved = through_fastdg(config, Path(folder))
    theirs, before, after = directly(getattr(algorithms, name), networks, hparams | shortened(name, hparams), config)
    found, expected = ours.state_dict(), theirs.state_dict()
    assert found.keys() == expected.keys()
    state = max(float((found[key].double() - expected[key].double()).abs().max()) for key in expected)
    return state, distance(saved(make_batch(0, SIZE, CPU).images), after), distance(before, after)


def main(root, *names):
    torch.nn.grad._grad_input_padding = None  # that backpack imports it, for convolutions
    modules = checkout(root, "algorithms", "networks", "hparams_registry")
    sys.path.insert(0, root)
    frozen = "--live-bn" not in names
    names = [name for name in names if name != "--live-bn"] or modules[0].ALGORITHMS
    verdicts = []
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(1)
        save_file(roughen(timm.create_model(NET)).state_dict(), weights := Path(folder) / "weights.safetensors")
        for name in names:
            try:
                with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                    state, saved, moved = compare(name, modules, weights, frozen)
                verdict = "same" if state == 0 and saved < 1e-5 < moved else "DIFFERS"
                text = f"state {state:.0e}  saved {saved:.0e}  moved {moved:.0e}"
            except UserError as error:
                verdict, text = "refused", str(error)
            verdicts.append(verdict)
            say(f"{name:14}", verdict, text)
    print(", ".join(f"{verdicts.count(each)} {each}" for each in dict.fromkeys(verdicts)))
    return "DIFFERS" in verdicts


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
