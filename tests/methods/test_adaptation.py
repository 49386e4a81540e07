"""Each method against its description, written slowly."""

import copy

import pytest
import torch
import torch.nn.functional as F

from fastdg.config.schema import ModelConfig
from fastdg.methods.adaptation import cautious
from fastdg.methods.adaptation.adabn import adabn
from fastdg.methods.adaptation.t3a import t3a
from fastdg.methods.adaptation.tent import tent
from fastdg.models.classifier import Classifier
from fastdg.models.task import task_for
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


@torch.no_grad()
def test_adabn_of_the_first_layers_leaves_the_others(weights):
    model, batches = model_of("test_resnet", str(weights)), trial_images(40, 32).split(20)
    earlier, whole = copy.deepcopy(model), copy.deepcopy(model)
    adabn(model, lambda: batches, 0.25)
    adabn(whole, lambda: batches)
    for number, norms in enumerate(zip(*(each.batch_norms() for each in (model, whole, earlier)), strict=True)):
        assert torch.equal(norms[0].running_mean, norms[1 if number < 4 else 2].running_mean)


def clusters(classes, shift=0):
    """A head for five classes, each one's mean logits, and features of the given ones."""
    centres, head = 4 * torch.eye(5, 16), torch.nn.Linear(16, 5).requires_grad_(False)
    head.weight.copy_(centres)
    head.bias.zero_()
    return head, head(centres), centres[classes] + shift + 0.5 * torch.randn(len(classes), 16)


@pytest.mark.parametrize("present", [2, 5])
@pytest.mark.parametrize("size", [0, 1])
def test_a_domains_shift_is_told_from_its_mix_of_classes(present, size):
    shift = size * torch.eye(16)[3]
    head, mean_logits, z = clusters(torch.arange(2000) % present, shift)
    mean_logits[4] = mean_logits[4] if present == 5 else torch.nan
    cautious.remove_shift(head, z, mean_logits, 1)
    torch.testing.assert_close(head.bias, -0.5 * head.weight @ shift, atol=0.1, rtol=0)
    assert cautious.shows_every_class(head, z, 1) == (present == 5)


def test_prototypes_find_classes_that_have_moved():
    labels = torch.arange(1000) % 5
    head, _, z = clusters(labels, 3 * torch.eye(5, 16).roll(5, 1)[labels] - 2.7 * torch.eye(5, 16)[labels])
    before = (head(z).argmax(dim=1) == labels).float().mean()
    cautious.blend_in_prototypes(head, z, 20)
    assert before < 0.92 and (head(z).argmax(dim=1) == labels).float().mean() > 0.98


@pytest.mark.parametrize("multilabel", [False, True])
def test_confidence_is_lowered_and_never_raised(multilabel):
    head, _, z = clusters(torch.arange(100) % 5)
    logits = head(z)
    cautious.limit_confidence(head, logits, 1, task_for(multilabel))
    assert torch.equal(head(z), logits)
    cautious.limit_confidence(head, logits, 0.6, task_for(multilabel))
    shares = torch.maximum(head(z).sigmoid(), 1 - head(z).sigmoid()) if multilabel else head(z).softmax(1).amax(1)
    assert shares.mean() == pytest.approx(0.6, abs=1e-4) and torch.equal(head(z).argmax(1), logits.argmax(1))
