"""Each baseline against a case worked out by hand, and against its paper's equations written slowly."""

import math
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastdg.config import load_config
from fastdg.config.declared import BASELINES
from fastdg.methods.lookup import build_objective
from fastdg.methods.objective import Samples, Setup, as_tensor
from fastdg.runtime.ranks import ALONE


def case(name, features, labels, per_domain, keys="", step=1, classes=2):
    """The objective, a head, features with a gradient, and the batch."""
    features = torch.as_tensor(features, dtype=torch.float32).clone().requires_grad_()
    count, width = features.shape[:2]
    setup = Setup(width, classes, count // per_domain, per_domain)
    objective = build_objective(load_config("demo", [f"method={name}", *keys.split()]), setup)
    domains = torch.arange(count) // per_domain
    batch = Samples(step, torch.as_tensor(labels), domains, per_domain, np.random.default_rng(7), ALONE.shard(count))
    return objective, nn.Linear(width, classes), features, planned(objective, batch)


def planned(objective, batch):
    drawn = {name: as_tensor(each) for name, each in objective.draw_step(batch.rng).items()}
    return replace(batch, drawn=drawn, phase=objective.phase_of(batch.step))


def random_case(name, keys="", step=1, scale=1.0):
    return case(name, scale * (torch.randn(12, 6) + 2), torch.randint(3, (12,)), 4, keys, step, classes=3)


def as_logits(head):
    head.weight.data, head.bias.data = torch.eye(2), torch.zeros(2)
    return head


def assert_same(ours, theirs, *inputs):
    """In value and in gradient."""
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-4)
    gradients = (
        torch.autograd.grad(each, inputs, retain_graph=True, materialize_grads=True) for each in (ours, theirs)
    )
    for a, b in zip(*gradients, strict=True):
        assert (a - b).norm() <= 1e-3 * b.norm()


def test_the_defaults_are_domainbeds():
    c = load_config("pacs", ["method=dann"])
    assert (c.coral.gamma, c.mmd.gamma, c.irm.lam, c.irm.anneal, c.groupdro.eta) == (1, 1, 100, 500, 0.01)
    assert (c.dann.lam, c.dann.width, c.dann.depth, c.optim.beta1, c.optim.beta2) == (1, 256, 3, 0.5, 0.9)
    assert (c.vrex.lam, c.vrex.anneal, c.dann.discriminator_steps, c.dann.dropout) == (10, 500, 1, 0)
    assert (c.mixup.alpha, c.rsc.feature_drop, c.rsc.batch_drop, c.sagnet.lam) == (0.2, 1 / 3, 1 / 3, 0.1)
    assert (c.mixstyle.p, c.mixstyle.alpha, c.swad.converge, c.swad.patience, c.swad.ratio) == (0.5, 0.1, 3, 6, 1.3)
    assert [BASELINES[name].load().__name__.lower() for name in BASELINES] == [
        name.replace("_", "") for name in BASELINES
    ]


def test_coral_by_hand():
    # Means (1, 0) and (1, 2); covariances diag(2, 0) and diag(0, 8).
    coral, head, z, batch = case("coral", [[0, 0], [2, 0], [1, 0], [1, 4]], [0, 1, 0, 1], 2, "coral.gamma=3")
    assert coral.loss(z, head, batch)["penalty"].item() == pytest.approx(3 * (4 / 2 + (4 + 64) / 4))


def test_coral_with_dense_covariances():
    coral, head, z, batch = random_case("coral")
    pairs = combinations(z.double().chunk(3), 2)
    literal = sum((a.mean(0) - b.mean(0)).square().mean() + (a.T.cov() - b.T.cov()).square().mean() for a, b in pairs)
    assert_same(sum(coral.loss(z, head, batch).values()), F.cross_entropy(head(z), batch.labels) + literal / 3, z)


def test_mmd_by_hand():
    mmd, head, z, batch = case("mmd", [[5, 5], [5, 6]], [0, 1], 1, "mmd.gamma=0.5")
    across = 0.9990005 + 0.9900498 + 0.9048374 + 0.3678794 + 0.0000454  # e^−γ, for the five γ that leave anything
    assert mmd.loss(z, head, batch)["penalty"].item() == pytest.approx(0.5 * (7 + 7 - 2 * across))


@pytest.mark.parametrize("scale", [0.02, 1, 30])
def test_mmd_a_pair_at_a_time(scale):
    def mean_kernel(xs, ys):
        return (
            sum(torch.exp(-(10.0**power) * (x - y).square().sum()) for x in xs for y in ys for power in range(-3, 4))
            / 16
        )

    mmd, head, z, batch = random_case("mmd", scale=scale)
    pairs = combinations(z.double().chunk(3), 2)
    literal = sum(mean_kernel(a, a) + mean_kernel(b, b) - 2 * mean_kernel(a, b) for a, b in pairs) / 3
    assert_same(mmd.loss(z, head, batch)["penalty"], literal, z)


def test_irm_by_hand():
    # p = (3/4, 1/4), so the slopes are −ln 3 / 4 for the first label and 3 ln 3 / 4 for the second.
    irm, head, z, batch = case("irm", [[math.log(3), 0]] * 2, [0, 1], 2)
    assert irm.loss(z, as_logits(head), batch)["penalty"].item() == pytest.approx(-3 / 16 * math.log(3) ** 2)


@pytest.mark.parametrize(("step", "weight", "restarts"), [(500, 1, False), (501, 100, True), (502, 100, False)])
def test_irm_with_a_dummy_classifier(step, weight, restarts):
    irm, head, z, batch = random_case("irm", step=step)
    w, literal = torch.ones((), requires_grad=True), 0
    for logits, y in zip(head(z).chunk(3), batch.labels.chunk(3), strict=True):
        a, b = (
            torch.autograd.grad(F.cross_entropy(w * logits[i::2], y[i::2]), w, create_graph=True)[0] for i in (0, 1)
        )
        literal = literal + a * b / 3
    assert_same(irm.loss(z, head, batch)["penalty"], weight * literal, z, head.weight)
    assert irm.restarts_optimizer(step) == restarts


@pytest.mark.parametrize(("follows", "divisor"), [("domainbed", 2), ("wilds", 1)])
def test_groupdro_by_hand(follows, divisor):
    # The risks are ln 2 and ln 4, so at η = 1 the weights go from 1:1 to 1:2 and then to 1:4.
    dro, head, z, batch = case(
        "groupdro", [[0, 0], [0, math.log(3)]], [0, 0], 1, f"groupdro.eta=1 groupdro.follows={follows}"
    )
    risks = F.cross_entropy(z, batch.labels, reduction="none")
    assert risks.tolist() == pytest.approx([math.log(2), math.log(4)])
    for q in (1 / 3, 1 / 5):
        assert_same(dro.loss(z, as_logits(head), batch), (q * risks[0] + (1 - q) * risks[1]) / divisor, z)


def test_dann_by_hand():
    dann, _, z, batch = case("dann", [[math.log(3), 0], [0, 0]], [0, 0], 1, "dann.depth=1")
    as_logits(dann.discriminator[0])
    assert dann.discriminator_loss(z, batch).item() == pytest.approx((math.log(4 / 3) + math.log(2)) / 2)


def test_vrex_by_hand():
    # The risks are ln 2 and ln 4.
    vrex, head, z, batch = case("vrex", [[0, 0], [0, math.log(3)]], [0, 0], 1, step=501)
    assert vrex.loss(z, as_logits(head), batch)["penalty"].item() == pytest.approx(10 * (math.log(2) / 2) ** 2)


def test_danns_discriminator_is_domainbeds():
    layers = random_case("dann")[0].discriminator
    assert [getattr(layer, "out_features", "relu") for layer in layers] == [256, "relu", 256, "relu", 3]


@pytest.mark.parametrize("domains", [1, 2, 4])
def test_mixup_blends_each_domain_with_one_other(domains):
    count = 3 * domains
    mixup, _, _, batch = case("mixup", torch.zeros(count, 1), range(count), 3, "mixup.alpha=5", classes=count)
    images = torch.randint(256, (count, 3, 2, 2), dtype=torch.uint8)
    blends, weights = mixup.mix(images, batch)  # each image has a class of its own, so its label names its parts
    torch.testing.assert_close(blends.flatten(1), weights @ images.flatten(1).float() / 255)
    torch.testing.assert_close(weights.sum(dim=1), torch.ones(count))
    lam, partner = weights.diagonal().view(-1, 3), (weights - weights.diagonal().diag()).argmax(dim=1)
    assert ((weights > 0).sum(dim=1) == 2).all() and sorted(partner.tolist()) == list(range(count))
    assert (lam == lam[:, :1]).all() and len(lam.unique()) == domains
    assert domains == 1 or (partner // 3 != batch.domains).all()


def test_mixups_lambda_has_the_beta_distribution():
    mixup, _, _, batch = case("mixup", torch.zeros(2, 1), [0, 1], 1)
    images = torch.zeros(2, 3, 1, 1, dtype=torch.uint8)
    lam = torch.stack([mixup.mix(images, planned(mixup, batch))[1].diagonal() for _ in range(500)])
    assert (lam.mean().item(), lam.var().item()) == pytest.approx((0.5, 1 / (4 * (2 * 0.2 + 1))), rel=0.08)


def test_mixstyle_a_channel_at_a_time():
    mixstyle, _, z, batch = case("mixstyle", torch.randn(4, 3, 5) * 3 + 1, [0] * 4, 2, "mixstyle.p=1 mixstyle.alpha=2")
    rng = np.random.default_rng(7)
    _, other, lam = rng.random(), rng.permutation(4), rng.beta(2, 2, 4)
    rows = []
    for i, k in np.ndindex(4, 3):
        (mu, sigma), (mu2, sigma2) = (
            (v.mean(), math.sqrt(v.var() + 1e-6)) for v in z.detach().numpy()[[i, other[i]], k]
        )
        gamma, beta = lam[i] * sigma + (1 - lam[i]) * sigma2, lam[i] * mu + (1 - lam[i]) * mu2
        rows.append(gamma * (z[i, k] - mu) / sigma + beta)
    probe = torch.randn(4, 3, 5)
    assert_same((mixstyle.at_layer(z, batch) * probe).sum(), (torch.stack(rows).view_as(z) * probe).sum(), z)
    assert (other != np.arange(4)).any()


@pytest.mark.parametrize(
    ("keys", "eps"), [("", 1e-6), ("augment.policy=trivial", 1e-2), ("augment.policy=trivial mixstyle.eps=1e-4", 1e-4)]
)
def test_mixstyle_bounds_a_flat_views_gradient_under_a_policy(keys, eps):
    """The flat first sample takes the second's style, of variance 1, with λ near a half."""
    maps = [[[3.0, 3.0]], [[-1.0, 1.0]], [[-1.0, 1.0]], [[-1.0, 1.0]]]
    mixstyle, _, z, batch = case("mixstyle", maps, [0] * 4, 2, f"mixstyle.p=1 mixstyle.alpha=1e6 {keys}")
    mixstyle.at_layer(z, batch).sum().backward()
    assert z.grad[0, 0, 0].item() == pytest.approx((1 + math.sqrt((1 + eps) / eps)) / 2, rel=0.01)


def test_mixstyle_acts_with_probability_p():
    mixstyle, _, z, batch = case("mixstyle", torch.randn(2, 1, 2), [0, 0], 1, "mixstyle.p=0.2")
    assert sum(mixstyle.at_layer(z, batch) is not z for _ in range(400)) == pytest.approx(80, abs=20)


def test_rsc_by_hand():
    # The true class leans most on the last feature, and muting it costs the second sample most.
    rsc, head, z, batch = case("rsc", [[1, 1, 0], [0, 0, 1], [9, 9, 1]], [0, 0, 0], 3)
    head.weight.data, head.bias.data = torch.tensor([[1.0, -0.5, 2], [0, 0, 0]]), torch.zeros(2)
    expected = sum(math.log(1 + math.exp(-logit)) for logit in (0.5, 0, 6.5)) / 3
    assert rsc.loss(z, head, batch).item() == pytest.approx(expected)


def test_rsc_with_autograd_and_percentiles():
    rsc, head, z, batch = random_case("rsc")
    muted, drops = [], []
    for row, y in zip(z, batch.labels, strict=True):
        (g,) = torch.autograd.grad(head(row)[y], row)
        muted.append(row * (g < np.percentile(g, 100 * 2 / 3)))
        drops.append((head(row).softmax(0)[y] - head(muted[-1]).softmax(0)[y]).item())
    rows = [muted[i] if drops[i] >= np.percentile(drops, 100 * 2 / 3) else z[i] for i in range(12)]
    assert_same(rsc.loss(z, head, batch), F.cross_entropy(head(torch.stack(rows)), batch.labels), z, head.weight)
