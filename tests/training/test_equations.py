"""The fast step against the papers' equations: the same choices, losses, gradients and weights, step after step."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastdg.config.schema import OptimConfig
from fastdg.engine import capture
from fastdg.kernels import noise
from fastdg.methods import dcaug, sfa
from fastdg.models.backbones import create_backbone
from tests.support import papers
from tests.support.graphs import RunningAgain
from tests.support.runs import CLASSES, gradients_seen, make_batch, make_trainer
from tests.support.weights import relative_error

ROUNDING = 1e-3  # relative

COMMON = "dcaug.lam=0.3 teacher.decay=0.6 sfa.warmup=1 sfa.update_every=2 optim.lr=3e-4 optim.weight_decay=1e-2"
SGD = "optim.name=sgd optim.lr=3e-3 optim.backbone_lr_scale=2 dcaug.domain_lr=1e-3"
RESNET = "model.name=test_resnet model.pretrained={weights} dcaug.domain_model=test_resnet model.feature_scale=null"
LIVE_BN = f"{RESNET} model.freeze_bn=false data.image_size=48"
VIT = "model.name=test_vit"

# name: the settings, and the layer that SFA must use
VARIANTS = {
    "erm": ("method=erm", None),
    "erm with adamw": (f"method=erm optim.name=adamw optim.weight_decay=1 {RESNET}", None),
    "no choice of view": (f"method=trivial_wider {SGD}", None),
    "dcaug_label": (f"method=dcaug_label {RESNET}", None),
    "dcaug_label at one half": ("method=dcaug_label dcaug.lam=0.5", None),
    "teach_dcaug": (f"method=teach_dcaug dcaug.lam=0.8 {LIVE_BN}", None),
    "dcaug_domain": (f"method=dcaug_domain dcaug.lam=0.55 {RESNET} dcaug.domain_pretrained={{weights}}", None),
    "mixed reward": (f"method=dcaug_domain dcaug.reward=mixed {SGD}", None),
    "mixed reward of averages": ("method=dcaug_domain dcaug.reward=mixed_ema", None),
    "one choice a batch": ("method=dcaug_label dcaug.per_sample=false", None),
    "sfa_s": (f"method=sfa_s sfa.gamma=3 {SGD}", "blocks.2"),
    "sfa_a": (f"method=sfa_a sfa.gamma=3 {SGD}", "blocks.2"),
    "alpha alone": ("method=sfa_s sfa.beta=false sfa.sigma=0.25 sfa.layer=blocks.0", "blocks.0"),
    "beta alone, laplace": ("method=sfa_s sfa.alpha=false sfa.distribution=laplace sfa.layer=blocks.3", "blocks.3"),
    "xi alone": ("method=sfa_a sfa.alpha=false sfa.beta=false sfa.discount=0.6", "blocks.2"),
    "alpha and xi, uniform": ("method=sfa_a sfa.beta=false sfa.distribution=uniform", "blocks.2"),
    "two deviations": ("method=sfa_s sfa.sigma_is=deviation sfa.sigma=0.5 sfa.sigma_beta=2", "blocks.2"),
    "covariance of the noisy feature": ("method=sfa_a sfa.covariance_of=noisy", "blocks.2"),
    "live bn": (f"method=sfa_a {LIVE_BN} {SGD}", "layer3"),
    "live bn, updated by both": (f"method=sfa_s sfa.noisy_updates_bn=true {LIVE_BN} {SGD}", "layer3"),
    "between a conv and its bn": (f"method=sfa_a {RESNET} sfa.layer=layer2.0.conv1", "layer2.0.conv1"),
    "vit": (f"method=sfa_a {VIT} sfa.layer=blocks.3", "blocks.3"),
    "inside a vit block": (f"method=sfa_a {VIT} sfa.layer=blocks.2.mlp.fc1", "blocks.2.mlp.fc1"),
    "alexnet": (f"method=sfa_a model.name=alexnet data.image_size=64 sfa.update_every=1 {SGD}", "features.8"),
    "teach_dcaug_sfa": (f"method=teach_dcaug_sfa {RESNET}", "layer3"),
    "sfa on the domain reward": ("method=dcaug_domain sfa.enabled=true", "blocks.2"),
    "both, inside a vit block": (f"method=teach_dcaug_sfa {VIT} sfa.layer=blocks.2.mlp.fc1", "blocks.2.mlp.fc1"),
}
QUICK = ("erm", "sfa_a", "teach_dcaug_sfa")


@pytest.fixture
def seen(monkeypatch):
    """Lets the step draw its noise and choose its views, and keeps what it drew and chose."""
    seen = {"draws": [], "xi": [], "selected": []}

    def keep(owner, name, key):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: seen[key].append(function(*args)) or seen[key][-1])

    keep(sfa, "unit_noise", "draws")
    keep(sfa.ClassCovariance, "sample", "xi")
    keep(dcaug, "choose", "selected")
    keep(dcaug, "fused_select", "selected")
    return seen


@pytest.fixture(autouse=True)
def smooth(monkeypatch):
    """Rounding can flip a ReLU or a max-pool, and move a gradient by 1%. Without kinks, the bound can be tight."""

    def soft_max_pool(pool, x):
        return F.avg_pool2d((2 * x).exp(), pool.kernel_size, pool.stride, pool.padding).log() / 2

    monkeypatch.setattr(nn.ReLU, "forward", lambda relu, x: F.silu(x, relu.inplace))
    monkeypatch.setattr(nn.MaxPool2d, "forward", soft_max_pool)


def keep_kernel_draws(seen, monkeypatch):
    """The kernel stores no noise, but the same seed draws it again."""
    from fastdg.kernels import noise_triton

    kernel = noise_triton.add_noise_triton

    def keeping(z, xi, wanted, dim, seed):
        ones = torch.ones_like(z)
        if wanted.alpha_deviation:
            seen["draws"].append(kernel(ones, None, noise.Noise(1, 0, wanted.distribution), dim, seed) - 1)
        if wanted.beta_deviation:
            seen["draws"].append(kernel(0 * ones, None, noise.Noise(0, 1, wanted.distribution), dim, seed))
        return kernel(z, xi, wanted, dim, seed)

    monkeypatch.setattr(noise_triton, "add_noise_triton", keeping)


def literal_copy(model, optim, config):
    plain = create_backbone(model.config.name, False, model.image_size)
    head = nn.Linear(model.head.in_features, model.head.out_features)
    network = papers.Network(
        plain.network, head, plain.mean, plain.std, model.config.feature_scale, config.model.freeze_bn
    )
    network.load_state_dict(model.state_dict())
    for module in (*network.modules(), *model.modules()):
        if isinstance(module, nn.Dropout):
            module.p = 0  # AlexNet's own
    return papers.Trained(network.to(model.head.weight.device), optim, config.teacher.decay)


def assert_same_state(ours, theirs, start):
    """Compares how far the weights have moved, which is a far stricter test than where they are."""
    ours, theirs = ours.state_dict(), theirs.state_dict()
    for is_statistic in (False, True):
        names = [n for n in start if start[n].is_floating_point() and ("running_" in n) == is_statistic]
        moved = [[state[name] - start[name] for name in names] for state in (ours, theirs)]
        if any(change.abs().max() > 1e-6 for change in moved[1]):
            assert relative_error(*moved) < ROUNDING
        else:
            assert not any(change.any() for change in moved[0])


def compare(config, trainer, layer, seen, device):
    domain_adam = OptimConfig("adam", config.dcaug.domain_lr or config.optim.lr, 1, config.optim.weight_decay)
    optims = {"label": config.optim, "domain": domain_adam}
    slow = {task: literal_copy(learner.model, optims[task], config) for task, learner in trainer.learners.items()}
    start = {task: copy.deepcopy(trained.student.state_dict()) for task, trained in slow.items()}
    f, h = slow["label"], slow.get("domain")
    covariance = papers.DenseCovariance(len(CLASSES), config.sfa.update_every, config.sfa.discount)
    decided = []

    gradients = {task: gradients_seen(learner) for task, learner in trainer.learners.items()}
    for number in range(1, 3 if config.model.name == "alexnet" else 6):
        batch = make_batch(number, config.data.image_size, device)
        for record in seen.values():
            record.clear()
        totals = trainer.train_step(batch)
        logged, chose_wider = totals.metrics, totals.chose_wider

        weak, images = trainer.views(batch)
        batch = replace(batch, labels=batch.labels.to(device), domains=batch.domains.to(device))
        if config.dcaug.reward != "none":
            ((_, _, rewards),) = seen["selected"]
            samples = list(zip(weak, images, batch.labels, batch.domains, strict=True))
            literal = [
                [papers.reward(config.dcaug.reward, config.dcaug.lam, f, h, x, y, d) for x in (x1, x2)]
                for x1, x2, y, d in samples
            ]
            deciding = literal if config.dcaug.per_sample else literal[:1]
            torch.testing.assert_close(rewards.T.cpu(), torch.tensor(deciding), atol=1e-4, rtol=0)
            chosen = []
            for i, (x1, x2, _, _) in enumerate(samples):
                r1, r2 = literal[i if config.dcaug.per_sample else 0]
                if abs(r2 - r1) > 1e-4:  # nearer than that, rounding decides
                    assert bool(chose_wider[i]) == (r2 >= r1)
                    decided.append(r2 >= r1)
                chosen.append(x2 if chose_wider[i] else x1)
            images = torch.stack(chosen)
            assert logged["wider_fraction"].item() == pytest.approx(chose_wider.sum().item() / len(samples))

        if layer and number > config.sfa.warmup:
            xi = seen["xi"][0] if config.sfa.adaptive else None
            loss = papers.sfa_loss(f.student, layer, config.sfa, covariance, images, batch.labels, seen["draws"], xi)
        else:
            loss = papers.mean_loss(f.student(images, training=True), batch.labels)
        losses = {"label": loss}
        if h:
            losses["domain"] = papers.mean_loss(h.student(images, training=True), batch.domains)

        for task, learner in trainer.learners.items():
            name = "loss" if task == "label" else "domain_loss"
            assert logged[name].item() == pytest.approx(losses[task].item(), rel=1e-4)
            ours, theirs = gradients[task], slow[task].gradients(losses[task])
            assert relative_error(ours, theirs) < ROUNDING
            # Adam turns the rounding in a gradient near zero into a whole step, so it gets the one just checked.
            slow[task].learn(theirs if optims[task].name == "sgd" else ours)
            assert_same_state(learner.model, slow[task].student, start[task])
            if learner.teacher:
                assert_same_state(learner.teacher.model, slow[task].teacher, start[task])

    assert_same_state(trainer.final_model, f.teacher if config.teacher.final else f.student, start["label"])
    if config.dcaug.reward != "none":
        assert len(decided) >= 15 and set(decided) == {False, True}
    if config.sfa.adaptive:
        factors = trainer.learners["label"].sfa.covariance
        updated = [c for c, sigma in enumerate(covariance.sigma) if torch.is_tensor(sigma)]
        assert relative_error([factors.matrix(c) for c in updated], [covariance.sigma[c] for c in updated]) < ROUNDING
        assert seen["xi"][0].any()


@pytest.mark.parametrize(
    "variant", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in VARIANTS]
)
def test_step_follows_the_papers(variant, weights, seen):
    settings, layer = VARIANTS[variant]
    config, trainer = make_trainer(torch.device("cpu"), f"{COMMON} {settings.format(weights=weights)}")
    compare(config, trainer, layer, seen, torch.device("cpu"))


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_step_follows_the_papers_from_a_graphs_static_buffers(variant, weights, seen, monkeypatch):
    """After the check at start-up, which must leave no trace."""
    settings, layer = VARIANTS[variant]
    config, trainer = make_trainer(
        torch.device("cpu"), f"{COMMON} {settings.format(weights=weights)}", cuda_graphs=True
    )
    monkeypatch.setattr(capture, "Recorder", RunningAgain)
    capture.capture(trainer, range(1, 6))
    assert trainer.graphs
    compare(config, trainer, layer, seen, torch.device("cpu"))


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["teach_dcaug_sfa", "mixed reward", "one choice a batch", "vit", "live bn"])
def test_step_follows_the_papers_through_the_kernels(variant, weights, seen, device, use_kernels, monkeypatch):
    settings, layer = VARIANTS[variant]
    config, trainer = make_trainer(
        device, f"{COMMON} {settings.format(weights=weights)}", compiled=device.type == "cuda"
    )
    assert set(trainer.kernels.values()) == {"triton"}
    keep_kernel_draws(seen, monkeypatch)
    compare(config, trainer, layer, seen, device)
