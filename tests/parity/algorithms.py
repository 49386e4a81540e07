"""fastdg's trainer against DomainBed's classes, with one line for each algorithm.

SWAD and MIRO are compared if `swad` and `miro` checkouts stand beside DomainBed's. Both sides get one tiny ResNet, its
weights, the batches and each side's default hyperparameters, but for the rate. Nothing is downloaded.

"weights" is |our move - their move| / |their move| over backbone and head. "ERM" is the same figure for fastdg's ERM
against that algorithm, which shows that the comparison can fail.
"""

import contextlib
import copy
import io
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

from fastdg.config import load_config
from fastdg.data.loading.batches import Batch
from fastdg.engine.trainer import Trainer
from fastdg.methods.addons.swad import SWAD
from fastdg.runtime.device import Runtime
from fastdg.runtime.randomness import Purpose, generator
from fastdg.runtime.ranks import ALONE
from tests.parity import checkout, say

# In fp32, Adam magnifies rounding to 2-10% of the move within six steps. So both sides run in fp64.
torch.set_default_dtype(torch.float64)
torch.Tensor.float = torch.Tensor.double
NET, SIZE, CLASSES, DOMAINS, EACH, LR, STEPS, ROUNDING = "test_resnet", 32, 4, 3, 8, 1e-4, 6, 1e-4
KEYS = f"""model.name={NET} model.pretrained=false model.dropout=0 data.image_size={SIZE} data.batch_per_domain={EACH}
    augment.flip=0 augment.jitter=0 augment.gray=0 optim.lr={LR} optim.weight_decay=0""".split()


def batch_of(step):
    """Each class has a pattern, and each domain a tint. Every class is in every batch."""
    fixed, fresh = torch.Generator().manual_seed(0), torch.Generator().manual_seed(step)
    patterns, tints = torch.rand(CLASSES, 3, 6, 6, generator=fixed), torch.rand(DOMAINS, 3, 1, 1, generator=fixed)
    labels = torch.randint(CLASSES, (DOMAINS * EACH,), generator=fresh)
    labels[:CLASSES] = torch.arange(CLASSES)
    domains = torch.arange(DOMAINS).repeat_interleave(EACH)
    coarse = 0.3 * patterns[labels] + 0.3 * tints[domains] + 0.4 * torch.rand(len(labels), 3, 6, 6, generator=fresh)
    images = (255 * F.interpolate(coarse, SIZE, mode="bilinear")).to(torch.uint8)
    return Batch(step, images, labels, domains, ALONE.shard(len(labels)))


def normalised(images):
    mean, std = (torch.tensor(each).view(3, 1, 1) for each in (CARD["mean"], CARD["std"]))
    return (images / 255 - mean) / std


def minibatches(batch):
    return list(zip(normalised(batch.images).split(EACH), batch.labels.split(EACH), strict=False))


def start():
    """No zero scales, and batch norm's statistics are the data's."""
    torch.manual_seed(0)
    net = timm.create_model(NET, pretrained=False, num_classes=0, zero_init_last=False)
    return net, net.pretrained_cfg, nn.Linear(net.num_features, CLASSES)


BACKBONE, CARD, HEAD = start()
with torch.no_grad():
    for number in range(30):
        BACKBONE(normalised(batch_of(10_000 + number).images))


def flat(*modules):
    return torch.cat([p.detach().flatten() for module in modules for p in module.parameters()])


def error(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


def cosine(a, b):
    return F.cosine_similarity(a, b, dim=0).item()


class Ours:
    def __init__(self, keys):
        self.config = load_config("pacs", [*KEYS, *keys.split()])
        split = SimpleNamespace(classes=list("abcd"), train=dict.fromkeys("xyz"))
        self.trainer = Trainer(self.config, split, Runtime(torch.device("cpu"), "fp32", False))
        self.learner = self.trainer.learners["label"]
        self.learner.model.backbone.load_state_dict(BACKBONE.state_dict())
        self.learner.model.head.load_state_dict(HEAD.state_dict())
        self.parts = self.learner.model.backbone, self.learner.model.head

    def step(self, number):
        self.trainer.train_step(batch_of(number))
        return self.trainer.metrics.add_log_line(number)

    def rng(self, number):
        return generator(self.config.training_seed, number, Purpose.OBJECTIVE)


def tiny(*_, **__):
    return copy.deepcopy(BACKBONE)


def theirs(name, **changes):
    """DomainBed's own ResNet wrapper, around the tiny network."""
    hparams = registry.default_hparams(name, "PACS") | dict.fromkeys(["lr", "lr_g", "lr_d", "linear_lr"], LR)
    hparams |= {"resnet50_augmix": False, "freeze_bn": True} | changes

    def featurizer(shape, hparams):
        with mock.patch("torchvision.models.resnet50", tiny):
            net = networks.ResNet(shape, hparams)
        net.n_outputs = BACKBONE.num_features
        return net

    with mock.patch.object(networks, "Featurizer", featurizer):
        algorithm = getattr(algorithms, name)((3, SIZE, SIZE), CLASSES, DOMAINS, hparams)
    parts = (
        (algorithm.network_f, algorithm.network_c) if name == "SagNet" else (algorithm.featurizer, algorithm.classifier)
    )
    parts[1].load_state_dict(HEAD.state_dict())
    return algorithm, parts


def ring_pairs(batches, ring, roll=0):
    return [
        (batches[i], tuple(t.roll(roll, 0) for t in batches[j])) for i, j in zip(ring, np.roll(ring, -1), strict=False)
    ]


def share_extras(name, ours, algorithm):
    own, pairs = ours.learner.objective, []
    if "DANN" in name:
        pairs = list(zip(algorithm.discriminator.parameters(), own.discriminator.parameters(), strict=True))
        pairs += [(algorithm.class_embeddings.weight, own.class_embedding)] if name == "CDANN" else []
    if name == "SagNet":
        pairs = zip(algorithm.network_s.parameters(), own.style_head.parameters(), strict=False)
    for to, source in pairs:
        to.data.copy_(source)


def same_draws(name, rng):
    """Hands fastdg's draws to DomainBed."""
    stack = contextlib.ExitStack()
    if name == "Mixup":
        ring, lams = rng.permutation(DOMAINS), rng.beta(0.2, 0.2, DOMAINS)
        stack.enter_context(
            mock.patch.object(algorithms, "random_pairs_of_minibatches", lambda b: ring_pairs(b, ring, 1))
        )
        stack.enter_context(mock.patch("numpy.random.beta", side_effect=lams[ring].tolist()))
    if name == "MLDG ring":
        ring = rng.permutation(DOMAINS)
        stack.enter_context(mock.patch.object(algorithms, "split_meta_train_test", lambda b, _: ring_pairs(b, ring)))
    if name == "SagNet":
        other, alpha = (
            torch.tensor(rng.permutation(DOMAINS * EACH)),
            torch.tensor(rng.random((DOMAINS * EACH, 1))).float(),
        )
        stack.enter_context(mock.patch("torch.randperm", return_value=other))
        stack.enter_context(mock.patch("torch.rand", return_value=alpha))
    return stack


def losses(name, line, said):
    if name in ("CORAL", "MMD"):
        return line["loss"], said["loss"] + said["penalty"]
    if "DANN" in name:
        if "disc_loss" in said:
            return line["loss_discriminator"], said["disc_loss"]
        return line["loss_risk"] - line["loss_discriminator"], said["gen_loss"]
    if name.startswith("MLDG"):
        return line["loss_risk"] + line["loss_meta_test"], said["loss"]
    return (line["loss_risk"], said["loss_c"]) if name == "SagNet" else (line["loss"], said["loss"])


def race(name, keys="", steps=STEPS, method=None, **changes):
    kind = name.split()[0]
    ours, (algorithm, parts) = Ours(f"method={method or kind.lower()} {keys}"), theirs(kind, **changes)
    share_extras(kind, ours, algorithm)
    gaps = []
    for number in range(1, steps + 1):
        line, batches = ours.step(number), minibatches(batch_of(number))
        with same_draws(name, ours.rng(number)):
            gaps.append(abs(np.subtract(*losses(name, line, algorithm.update(batches)))))
    a, b, cut = flat(*ours.parts) - ORIGIN, flat(*parts) - ORIGIN, -len(flat(HEAD))
    backbone, head = ((a[part].norm() / b[part].norm()).item() for part in (slice(cut), slice(cut, None)))
    found = {
        "loss": max(gaps),
        "first": gaps[0],
        "weights": error(a, b),
        "cos": cosine(a, b),
        "backbone": backbone,
        "head": head,
    }
    return SimpleNamespace(**found, move=b, our_move=a, ours=ours, algorithm=algorithm)


def exact(name, keys="", live=False, **changes):
    r = race(name, keys, **changes)
    text = f"loss {r.loss:.0e}, weights {r.weights:.0e} (ERM {error(ERM_MOVE, r.move):.2f})"
    if live:
        bn = race(name, f"{keys} model.freeze_bn=false", freeze_bn=False, **changes)
        text += f"; live batch norm: first loss {bn.first:.0e}, weights {bn.weights:.1e}"
    return "same" if r.weights < ROUNDING else "DIFFERS", text


def drift(r, steps):
    return f"after {steps} steps we have moved {r.backbone:.2f}x as far (head {r.head:.2f}x), cosine {r.cos:.2f}"


def dann():
    r = race("DANN", steps=60)
    updates = int(next(iter(r.algorithm.gen_opt.state.values()))["step"])
    one = race("DANN", steps=1)
    return "differs", (
        f"first step: loss {one.first:.0e}, weights {one.weights:.0e}; {drift(r, 60)}; "
        f"60 classifier updates against {updates}"
    )


def mldg():
    ring, r = race("MLDG ring"), race("MLDG", steps=30)
    a = race("MLDG", steps=1)
    size = [
        torch.cat([s["exp_avg"].flatten() for s in o.state.values()]).norm()
        for o in (a.ours.learner.optimizer, a.algorithm.optimizer)
    ]
    return (
        "differs",
        f"with ring pairs: loss {ring.loss:.0e}, weights {ring.weights:.0e}; "
        f"as shipped: gradient {size[0] / size[1]:.1f}x; {drift(r, 30)}",
    )


def sagnet():
    r = race("SagNet", steps=60)
    return "differs", f"first loss {r.first:.0e}; {drift(r, 60)}"


def erm_plus_plus():
    """The docs' keys, with the warm-up, the start of the average and the EMA all 50 times shorter."""
    keys = "train.head_warmup=10 model.freeze_bn=false optim.schedule=cosine teacher.final=true"
    keys += " train.steps=100 teacher.decay=0.95"
    ours, (algorithm, parts) = Ours(f"method=erm {keys}"), theirs("ERMPlusPlus", linear_steps=10, freeze_bn=False)
    algorithm.sma_start_iter = 12
    for number in range(1, 101):
        ours.step(number), algorithm.update(minibatches(batch_of(number)))
        if number == 1:
            first = error(flat(*ours.parts) - ORIGIN, flat(*parts) - ORIGIN)
    teacher = ours.learner.teacher.model
    a, b = flat(teacher.backbone, teacher.head) - ORIGIN, flat(algorithm.network_sma) - ORIGIN
    return (
        "differs",
        f"first step: weights {first:.0e}; "
        f"saved average at 1/50 of the schedule: weights {error(a, b):.2f}, "
        f"cosine {cosine(a, b):.2f}, moved {a.norm() / b.norm():.2f}x",
    )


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

    hparams = Hparams(model="resnet18", pretrained=False, feat_layers="stem_block", ld=0.1, lr_mult=10.0, lr=LR)
    hparams.update(optimizer="adam", weight_decay=0.0, resnet_dropout=0.0)
    with mock.patch.object(features, "get_backbone", lambda *_: (tiny(), BACKBONE.num_features)):
        algorithm = module.MIRO((3, 224, 224), CLASSES, DOMAINS, hparams)
    algorithm.classifier.load_state_dict(HEAD.state_dict())
    with tempfile.NamedTemporaryFile(suffix=".safetensors") as file:
        save_file(BACKBONE.state_dict(), file.name)
        ours = Ours(f"method=miro model.pretrained={file.name}")
    b0, gaps = flat(algorithm.var_encoders), []
    for number in range(1, STEPS + 1):
        gaps.append(
            abs(
                ours.step(number)["loss"] - algorithm.update(*zip(*minibatches(batch_of(number)), strict=False))["loss"]
            )
        )
    move = flat(algorithm.featurizer, algorithm.classifier) - ORIGIN
    weights, variances = (
        error(flat(*ours.parts) - ORIGIN, move),
        error(flat(ours.learner.addons["miro"].weights) - b0, flat(algorithm.var_encoders) - b0),
    )
    text = f"loss {max(gaps):.0e}, weights {weights:.0e} (ERM {error(ERM_MOVE, move):.2f}), variances {variances:.0e}"
    return "same" if weights < ROUNDING else "DIFFERS", text


if __name__ == "__main__":
    root = Path(sys.argv[1]).resolve()
    only = sys.argv[2:]
    algorithms, networks, registry = checkout(root, "algorithms", "networks", "hparams_registry")
    ORIGIN = flat(BACKBONE, HEAD)
    ERM_MOVE = race("ERM").our_move
    checks = {
        "ERM": lambda: exact("ERM", "optim.weight_decay=0.01", True, weight_decay=0.01),
        "CORAL": lambda: exact("CORAL", live=True),
        "MMD": lambda: exact("MMD", live=True),
        "IRM": lambda: exact("IRM", "irm.anneal=3", True, irm_penalty_anneal_iters=3),
        "GroupDRO": lambda: exact("GroupDRO", "groupdro.eta=0.1", True, groupdro_eta=0.1),
        "DANN": dann,
        "CDANN": lambda: exact("CDANN", "cdann.penalty=0.1", True, grad_penalty=0.1),
        "Mixup": lambda: exact("Mixup", live=True),
        "MLDG": mldg,
        "RSC": lambda: exact("RSC", live=True),
        "SagNet": sagnet,
        "ERM++": erm_plus_plus,
        "SWAD": lambda: swad(root.parent / "swad") if (root.parent / "swad").is_dir() else ("skipped", "no checkout"),
        "MIRO": lambda: miro(root.parent / "miro") if (root.parent / "miro").is_dir() else ("skipped", "no checkout"),
    }
    for name, check in checks.items():
        if name in only or not only:
            say(name, *check())
