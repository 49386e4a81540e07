"""Each method against its description, written slowly."""

import copy

import pytest
import torch
import torch.nn.functional as F

from fastdg.config.schema import ModelConfig
from fastdg.methods.adaptation.adabn import adabn
from fastdg.methods.adaptation.t3a import t3a
from fastdg.methods.adaptation.tent import tent
from fastdg.models.classifier import Classifier
from fastdg.runtime.checks import trial_images
from fastdg.runtime.device import Runtime


def model_of(name, pretrained=False):
    return Classifier(ModelConfig(name, pretrained, dropout=0.5), list("abc"), 32).eval()


def changed(model, earlier):
    return {name for name, value in model.state_dict().items() if not torch.equal(value, earlier.state_dict()[name])}


@torch.no_grad()
def test_adabn(weights):
    model, batches = model_of("test_resnet", str(weights)), trial_images(40, 32).split([24, 16])
    earlier = copy.deepcopy(model)
    adabn(model, lambda: batches)
    inputs = [earlier.backbone.conv1[0](earlier.normalize(images)) for images in batches]
    mean = torch.cat(inputs).mean(dim=(0, 2, 3))
    variance = sum(len(own) / 40 * own.var(dim=(0, 2, 3)) for own in inputs)
    old, new = earlier.backbone.conv1[1], model.backbone.conv1[1]  # the first, whose input does not change
    torch.testing.assert_close(new.running_mean, (16 * old.running_mean + 40 * mean) / 56)
    torch.testing.assert_close(new.running_var, (16 * old.running_var + 40 * variance) / 56)
    assert all(".running_" in name or "num_batches" in name for name in changed(model, earlier))
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize(("name", "live_bn"), [("test_resnet", True), ("test_resnet", False), ("test_vit", False)])
def test_tent(name, live_bn):
    model, batches = model_of(name), trial_images(24, 32).split(8)
    slow = copy.deepcopy(model)
    tent(model, lambda: batches, 1e-2, Runtime(torch.device("cpu"), "fp32", False), live_bn)
    assert any(".running_" in tensor for tensor in changed(model, slow)) == live_bn
    kinds = torch.nn.BatchNorm2d | torch.nn.LayerNorm
    norms = [module.train(live_bn) for module in slow.modules() if isinstance(module, kinds)]
    optimizer = torch.optim.Adam([p for norm in norms for p in (norm.weight, norm.bias)], 1e-2)
    for images in batches:
        optimizer.zero_grad()
        torch.distributions.Categorical(logits=slow(images)).entropy().mean().backward()
        optimizer.step()
    assert any(not torch.equal(norm.bias, torch.zeros_like(norm.bias)) for norm in norms)
    torch.testing.assert_close(list(model.parameters()), list(slow.parameters()), atol=2e-3, rtol=0)


@torch.no_grad()
def test_t3a():
    model, images = model_of("digits_cnn"), trial_images(60, 32)
    model.head.weight.normal_()
    model.head.bias.copy_(-F.linear(model.features(images).mean(dim=0), model.head.weight))
    earlier = copy.deepcopy(model)
    t3a(model, lambda: images.split(7), most_supports=4)
    supports = torch.cat([earlier.head.weight, earlier.features(images)])
    labels = [0, 1, 2, *earlier(images).argmax(dim=1).tolist()]
    entropies = torch.distributions.Categorical(logits=earlier.head(supports)).entropy()
    for c in range(3):
        own = sorted((row for row in range(63) if labels[row] == c), key=lambda row: float(entropies[row]))
        assert len(own) > 4
        total = sum(supports[row] / supports[row].norm() for row in own[:4])
        torch.testing.assert_close(model.head.weight[c], total / total.norm())
    assert changed(model, earlier) == {"head.weight", "head.bias"} and not model.head.bias.any()
