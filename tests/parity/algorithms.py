"""fastdg's trainer against DomainBed's classes, with one line for each algorithm.

The baselines are those of its commit 7df6f06, and ERM++ needs a later one, such as b93c22a. SWAD and MIRO are compared
if `swad` and `miro` checkouts stand beside DomainBed's. Nothing is downloaded. `--keep` stores DomainBed's values for
the quick tests.

Each figure is |our move - their move| / |their move|, over backbone and head, or over batch norm's statistics. "ERM" is
the figure for fastdg's ERM against that algorithm, which shows that the comparison can fail.
"""

import contextlib
import io
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from fastdg.config import load_config
from fastdg.methods.addons.swad import SWAD
from fastdg.runtime.randomness import Purpose, generator, torch_seed
from tests.parity import checkout, say
from tests.support import parity
from tests.support.parity import CASES, CLASSES, DECAY, DOMAINS, EACH, LR, SIZE, batch_of, moves, set_start, state_of

ROUNDING = 1e-6
# With one pass and one seed, both sides draw the same masks.
WITH_DROPOUT = {"ERM": "", "RSC": "", "SagNet": "", "DANN": "dann.dropout=0.5", "CDANN": "cdann.dropout=0.5"}


def tiny(*_, **__):
    net = timm.create_model(parity.NET, pretrained=False, num_classes=0)
    set_start(backbone=net)
    return net


def minibatches(batch):
    card = timm.get_pretrained_cfg(parity.NET)
    mean, std = (torch.tensor(each).view(3, 1, 1) for each in (card.mean, card.std))
    return list(zip(((batch.images / 255 - mean) / std).split(EACH), batch.labels.split(EACH), strict=True))


def error(ours, theirs):
    return ((ours - theirs).norm() / (theirs.norm() or 1)).item()


def their_algorithm(name, is_live, changes):
    """DomainBed's own ResNet wrapper around the tiny network, with its own defaults but for the rate and the decay."""
    hparams = registry.default_hparams(name, "PACS") | {"resnet50_augmix": False, "freeze_bn": not is_live}
    hparams |= {"lr": LR, "lr_g": LR, "weight_decay": DECAY, "weight_decay_g": DECAY} | changes

    class Live(networks.ResNet):
        def freeze_bn(self):
            """At 7df6f06, only DomainBed's network for 32 pixels has live batch norm."""

    def featurizer(shape, hparams):
        with mock.patch("torchvision.models.resnet50", tiny):
            net = (Live if is_live else networks.ResNet)(shape, hparams)
        net.n_outputs = net.network.num_features
        return net

    with mock.patch.object(networks, "Featurizer", featurizer):
        algorithm = getattr(algorithms, name)((3, SIZE, SIZE), CLASSES, DOMAINS, hparams)
    parts = dict(algorithm.named_children())
    ours = {"classifier": "head", "network_c": "head", "network_s": "style_head", "class_embeddings": "embedding"}
    ours["discriminator"] = "discriminator"
    set_start(**{ours[part]: module for part, module in parts.items() if part in ours})
    if name == "ERMPlusPlus":
        algorithm.sma_start_iter = 4
        algorithm.network_sma.load_state_dict(algorithm.network.state_dict())
        return algorithm, algorithm.network_sma
    return algorithm, [parts[part] for part in ("featurizer", "classifier", "network_f", "network_c") if part in parts]


def with_our_draws(name, step):
    """Hands fastdg's draws to DomainBed, and keeps it on the CPU."""
    rng, full, patches = generator(0, step, Purpose.OBJECTIVE), torch.full, {}
    if name in ("Mixup", "MLDG"):
        ring = rng.permutation(DOMAINS)
        patches["torch.randperm"] = [torch.tensor(ring)]
    if name == "Mixup":
        patches["numpy.random.beta"] = rng.beta(0.2, 0.2, DOMAINS)[ring].tolist()
    if name == "SagNet":
        patches["torch.randperm"] = [torch.tensor(rng.permutation(DOMAINS * EACH)) for _ in range(3)]
        patches["torch.rand"] = [torch.tensor(rng.random((DOMAINS * EACH, 1)))] * 3
    stack = contextlib.ExitStack()
    for function, values in patches.items():
        stack.enter_context(mock.patch(function, side_effect=values))
    if name == "Mixup":  # fastdg pairs an image with the one before its place, which is as random a partner
        pairs = algorithms.random_pairs_of_minibatches
        rolled = lambda batches: [(a, [each.roll(1, 0) for each in b]) for a, b in pairs(batches)]  # noqa: E731
        stack.enter_context(mock.patch.object(algorithms, "random_pairs_of_minibatches", rolled))
    stack.enter_context(mock.patch("torch.full", lambda *given, device=None, **more: full(*given, **more)))
    stack.enter_context(mock.patch.object(torch.Tensor, "cuda", lambda tensor: tensor))
    torch.manual_seed(torch_seed(0, step))
    return stack


def their_moves(name, is_live, **changes):
    case = CASES[name]
    algorithm, parts = their_algorithm(name, is_live, case.hparams | changes)
    start, held_out = state_of(*parts), [[each] for each in minibatches(parity.validation_batch())]
    for step in range(1, case.steps + 1):
        with with_our_draws(name, step):
            algorithm.update(minibatches(batch_of(step)))
        if name == "ERMPlusPlus" and (algorithm.set_lr(held_out, device="cpu") or [None])[-1] == [0.0]:
            break  # as its train_autolr.py does
    return moves(start, state_of(*parts)), step


def compare(name, values):
    if not hasattr(algorithms, name):
        return "skipped", "it is not in this checkout"
    errors, case = {}, CASES[name]
    for label, is_live in (("frozen", False), ("live", True)):
        (ours, our_steps), (theirs, steps) = parity.our_moves(case, is_live), their_moves(name, is_live)
        if our_steps != steps:
            return "DIFFERS", f"we stop after step {our_steps}, and they after {steps}"
        values[f"{name} {label}"] = {"steps": steps} | {part: parity.digest(move) for part, move in theirs.items()}
        errors[label] = error(ours["weights"], theirs["weights"])
    errors["statistics"] = error(ours["statistics"], theirs["statistics"])
    erm = error(parity.our_moves(CASES["ERM"]._replace(steps=steps), True)[0]["weights"], theirs["weights"])
    if name in WITH_DROPOUT:
        ours, _ = parity.our_moves(case, False, f"model.dropout=0.3 {WITH_DROPOUT[name]}")
        theirs, _ = their_moves(name, False, resnet_dropout=0.3, mlp_dropout=0.5)
        errors["dropout"] = error(ours["weights"], theirs["weights"])
    text = ", ".join(f"{label} {value:.0e}" for label, value in errors.items())
    return "same" if max(errors.values()) < ROUNDING else "DIFFERS", f"{steps} steps: {text} (ERM {erm:.2f})"


def tally(values):
    return dict(sorted(Counter(values).items()))


def swad(root):
    """Both get one curve of loss. Segment k's weights are the k-th unit vector, so the average shows its shares."""
    module, utils = checkout(root, "swad", "lib.swa_utils")
    config, rng, count = load_config("pacs", ["method=swad"]).swad, np.random.default_rng(0), 50
    moved, early, same_stop, same_end = [], [], [], []
    for _ in range(100):
        t = np.arange(count)
        curve = (0.15 + 0.4 * np.exp(-t / rng.uniform(1, 6)) + rng.uniform(0, 0.004) * t) * rng.lognormal(
            0, 0.12, count
        )
        net = nn.Linear(count, 1, bias=False)
        net.config, net.frozen_tensors = SimpleNamespace(freeze_bn=True), ()
        ours, valley, stops = SWAD(net, config), module.LossValley(mock.Mock(), 3, 6, 0.3), [count, count]
        with contextlib.redirect_stdout(io.StringIO()), mock.patch.object(nn.Module, "cuda", lambda self: self):
            for k, loss in enumerate(curve):
                net.weight.data.copy_(torch.eye(count)[k])
                if stops[0] == count:
                    ours.after_step(k + 1)
                    ours.after_evaluation(loss)
                    stops[0] = k if ours.ended else count
                if stops[1] == count:
                    segment = utils.AveragedModel(net)
                    segment.update_parameters(net, step=k + 1)
                    valley.update_and_evaluate(segment, 0, loss, None)
                    stops[1] = k if valley.dead_valley else count
            b = valley.get_final_model().module.weight.detach()[0]
        ours.final({}, None)
        a = net.weight.detach()[0]
        moved.append((a - b).abs().sum().item() / 2), same_stop.append(stops[0] == stops[1])
        early.append(int(a.nonzero()[0] - b.nonzero()[0])), same_end.append(int(a.nonzero()[-1] - b.nonzero()[-1]))
    return "differs", (
        f"100 curves: same stop {sum(same_stop)}, their start earlier by {tally(early)}, "
        f"their end earlier by {tally(same_end)}; "
        f"share of the average that differs: median {np.median(moved):.2f}, most {max(moved):.2f}"
    )


def miro(root):
    module, features = checkout(root, "algorithms.miro", "networks.ur_networks", stubs=["clip"])

    class Hparams(dict):
        __getattr__ = dict.__getitem__

    hparams = Hparams(model="resnet18", pretrained=False, feat_layers="stem_block", ld=0.01, lr_mult=10.0, lr=LR)
    hparams.update(optimizer="adam", weight_decay=DECAY, resnet_dropout=0.0)
    with mock.patch.object(features, "get_backbone", lambda *_: (tiny(), tiny().num_features)):
        algorithm = module.MIRO((3, 224, 224), CLASSES, DOMAINS, hparams)
    set_start(head=algorithm.classifier)
    start, case = state_of(algorithm.featurizer, algorithm.classifier), parity.Case("method=miro")
    for step in range(1, case.steps + 1):
        algorithm.update(*zip(*minibatches(batch_of(step)), strict=True))
    theirs = moves(start, state_of(algorithm.featurizer, algorithm.classifier))["weights"]
    with tempfile.NamedTemporaryFile(suffix=".safetensors") as file:
        save_file(tiny().state_dict(), file.name)
        ours = error(parity.our_moves(case, False, f"model.pretrained={file.name}")[0]["weights"], theirs)
    erm = error(parity.our_moves(CASES["ERM"], False)[0]["weights"], theirs)
    return "same" if ours < ROUNDING else "DIFFERS", f"{case.steps} steps: frozen {ours:.0e} (ERM {erm:.2f})"


if __name__ == "__main__":
    root, *only = (word for word in sys.argv[1:] if word != "--keep")
    root, values = Path(root).resolve(), json.loads(parity.VALUES.read_text())
    algorithms, networks, registry = checkout(root, "algorithms", "networks", "hparams_registry")
    with parity.in_fp64():
        for name in CASES:
            if name in only or not only:
                say(name, *compare(name, values))
        for name, check in {"SWAD": swad, "MIRO": miro}.items():
            if name in only or not only:
                beside = root.parent / name.lower()
                say(name, *(check(beside) if beside.is_dir() else ("skipped", "no checkout")))
    if "--keep" in sys.argv:
        lines = (f"  {json.dumps(name)}: {json.dumps(each)}" for name, each in values.items())
        parity.VALUES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
