"""SAM, SAGM, MIRO and layer-wise rates against their equations, written slowly on a plain copy of the network."""

import copy
import math

import pytest
import timm
import torch
import torch.nn.functional as F

from tests.support.runs import CLASSES, OWN_UPDATE, SMALL_METHODS, gradients_seen, make_batch, make_trainer
from tests.support.weights import relative_error

CPU = torch.device("cpu")
RATE = 0.05
PLAIN_SGD = f"optim.name=sgd optim.momentum=0 optim.lr={RATE} optim.weight_decay=0 optim.backbone_lr_scale=1"
PLAIN_SGD += " model.feature_scale=null model.dropout=0"


def plain_copy(trainer):
    model = trainer.learners["label"].model
    size = {"img_size": model.image_size} if "vit" in model.config.name else {}
    network = timm.create_model(model.config.name, num_classes=len(CLASSES), **size)
    network.load_state_dict(model.backbone.state_dict() | model.head.state_dict(prefix=f"{model.head_name}."))
    return network.train(not model.config.freeze_bn)


def inputs(trainer, batch):
    return trainer.learners["label"].model.normalize(trainer.views(batch)[1])


def moves(network, start):
    return [value - start[name] for name, value in network.state_dict().items() if value.is_floating_point()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "rho", "alpha"),
    [
        ("method=sam model.name=test_vit", 0.05, 0),
        ("method=sam sam.rho=0.3 model.name=test_vit train.micro_batch=4", 0.3, 0),
        ("method=sagm sam.alpha=0.02 model.name=test_vit", 0.05, 0.02),
        (
            "method=sagm model.name=test_vit objective.name=jigen jigen.weight=0 jigen.ordered=1 jigen.gray=0",
            0.05,
            1e-3,
        ),
        ("method=sam model.name=test_vit objective.name=ddaig ddaig.width=4 train.micro_batch=4", 0.05, 0),
        ("method=sagm model.name=test_efficientnet model.freeze_bn=false data.image_size=64", 0.05, 1e-3),
    ],
)
@pytest.mark.parametrize("loss_scale", [None, 256.0])
def test_sam_and_sagm(keys, rho, alpha, loss_scale):
    config, trainer = make_trainer(CPU, f"{PLAIN_SGD} {keys}")
    if loss_scale:  # as in fp16, but without its rounding
        trainer.scaler = torch.amp.GradScaler("cpu", init_scale=loss_scale)
    network, batch = plain_copy(trainer), make_batch(1, config.data.image_size, CPU)
    start, x = copy.deepcopy(network.state_dict()), inputs(trainer, batch)

    loss = F.cross_entropy(network(x), batch.labels)
    g = torch.autograd.grad(loss, list(network.parameters()))
    norm = math.sqrt(sum(part.square().sum() for part in g))
    nearby = copy.deepcopy(network)
    for parameter, part in zip(nearby.parameters(), g, strict=True):
        parameter.data += (rho / norm - alpha) * part
    g_nearby = torch.autograd.grad(F.cross_entropy(nearby(x), batch.labels), list(nearby.parameters()))
    for parameter, first, second in zip(network.parameters(), g, g_nearby, strict=True):
        parameter.data -= RATE * ((first + second) / 2 if alpha else second)

    assert trainer.train_step(batch).metrics["loss"].item() == pytest.approx(loss.item(), rel=1e-5)
    assert relative_error(g_nearby, g) > 0.01
    assert relative_error(moves(plain_copy(trainer), start), moves(network, start)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        "method=teach_dcaug_sfa",
        "method=sfa_a train.micro_batch=4",
        "method=groupdro groupdro.eta=1",
        "method=mixstyle mixstyle.p=0.7",
        *(f"method={name} {SMALL_METHODS} sfa.enabled=true sfa.adaptive=true" for name in OWN_UPDATE),
    ],
)
def test_a_second_pass_at_the_same_point_changes_nothing(keys):
    """So it has the first one's draws, and neither SFA nor the objective counts the batch twice."""
    common = f"{PLAIN_SGD} {keys} data.image_size=16 sfa.warmup=0 sfa.update_every=2 sfa.alpha=false sfa.beta=false"
    states = []
    for more in ("", "sam.kind=sam sam.rho=0"):
        _, trainer = make_trainer(CPU, f"{common} {more}")
        for number in (1, 2, 3):
            trainer.train_step(make_batch(number, 16, CPU))
        states.append(trainer.state_dict())
    torch.testing.assert_close(*states)


def tapped(network, x, names):
    outputs = {}
    hooks = [
        network.get_submodule(name).register_forward_hook(lambda _m, _x, z, name=name: outputs.update({name: z}))
        for name in names
    ]
    logits = network(x)
    for hook in hooks:
        hook.remove()
    return logits, [outputs[name] for name in names]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "taps"),
    [
        ("model.name=test_vit", ["patch_embed", "blocks.0", "blocks.2", "blocks.3", "blocks.5"]),
        ("model.name=test_vit model.tune=last:3 train.micro_batch=4", ["blocks.3", "blocks.5"]),
        ("model.name=test_vit model.tune=last:3 objective.name=coral coral.gamma=0", ["blocks.3", "blocks.5"]),
        ("model.name=test_vit model.tune=last:3 objective.name=ddaig ddaig.width=4", ["blocks.3", "blocks.5"]),
        ("model.name=test_resnet model.pretrained={weights}", ["maxpool", "layer1", "layer2", "layer3", "layer4"]),
    ],
)
def test_miro(keys, taps, weights):
    _, trainer = make_trainer(CPU, f"method=miro miro.lam=0.3 {PLAIN_SGD} {keys.format(weights=weights)}")
    learner, network = trainer.learners["label"], plain_copy(trainer)
    pretrained, start = copy.deepcopy(network), copy.deepcopy(network.state_dict())
    trained = [p for name, p in network.named_parameters() if f"backbone.{name}" not in learner.model.frozen_tensors]
    first_b = math.log(math.exp(0.1 - 1e-5) - 1)
    b = [torch.full((len(ours),), first_b, requires_grad=True) for ours in learner.addons["miro"].b]

    for number in (1, 2, 3):
        batch = make_batch(number, 32, CPU)
        x = inputs(trainer, batch)
        (logits, features), (_, before) = tapped(network, x, taps), tapped(pretrained, x, taps)
        term = 0
        for z, z_0, own in zip(features, before, b, strict=True):
            v = (F.softplus(own) + 1e-5).view([-1, 1, 1] if "resnet" in keys else [-1])
            term += 0.3 * ((z - z_0.detach()) ** 2 / v + v.log()).mean() / 2
        loss = F.cross_entropy(logits, batch.labels) + term
        rates = [RATE] * len(trained) + [10 * RATE] * len(b)
        for value, gradient, rate in zip(trained + b, torch.autograd.grad(loss, trained + b), rates, strict=True):
            value.data -= rate * gradient

        logged = trainer.train_step(batch).metrics
        assert [logged["loss"], logged["loss_miro"]] == pytest.approx([loss.item(), term.item()], rel=1e-3)
    assert relative_error(moves(plain_copy(trainer), start), moves(network, start)) < 1e-2
    assert relative_error([own - first_b for own in learner.addons["miro"].b], [own - first_b for own in b]) < 1e-2


def test_each_stage_has_a_share_of_the_rate_above_it():
    keys = "method=erm model.name=test_vit optim.layer_decay=0.5 optim.backbone_lr_scale=0.8"
    _, trainer = make_trainer(CPU, f"{PLAIN_SGD} {keys}")
    model = trainer.learners["label"].model
    before, seen = copy.deepcopy(model.state_dict()), gradients_seen(trainer.learners["label"])
    trainer.train_step(make_batch(1, 32, CPU))
    shares = {"head.weight": 1, "backbone.norm.bias": 0.8, "backbone.blocks.5.mlp.fc2.bias": 0.4}
    shares |= {"backbone.blocks.4.mlp.fc2.bias": 0.2, "backbone.blocks.0.mlp.fc2.bias": 0.8 / 64}
    for name, share in (shares | {"backbone.cls_token": 0.8 / 64}).items():
        parameter = model.get_parameter(name)
        gradient = dict(zip(model.parameters(), seen, strict=True))[parameter]
        assert relative_error([before[name] - parameter], [RATE * share * gradient]) < 1e-3, name
