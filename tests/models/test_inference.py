"""The models that score and evaluate, against the classifier itself."""

import pytest
import torch
from torch import nn

from fastdg.config.schema import ModelConfig
from fastdg.kernels import convolution
from fastdg.models import low_bits
from fastdg.models.classifier import Classifier
from fastdg.models.inference import for_inference
from fastdg.models.low_bits import in_fewer_bits
from fastdg.models.transforms.folding import fold_frozen_bn
from fastdg.runtime.checks import trial_images
from fastdg.runtime.device import Runtime
from tests.support.weights import relative_error, roughen

CPU = Runtime(torch.device("cpu"), "fp32", compiled=False)


def classifier(name, size=32, **settings):
    model = roughen(Classifier(ModelConfig(name, pretrained=False, **settings), list("abcdefgh"), size))
    fold_frozen_bn(model)
    return model.to(memory_format=torch.channels_last).eval()


@torch.no_grad()
def move(model):
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.mul_(1 + 0.1 * torch.rand_like(tensor))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [("resnet26", {}), ("resnet10t", {"freeze_bn": False}), ("digits_cnn", {}), ("regnetx_002", {}), ("alexnet", {})],
)
def test_a_fused_model_gives_the_models_logits_as_its_weights_move(name, settings, device):
    model, images = classifier(name, 64, **settings).to(device), trial_images(5, 64, seed=1).to(device)
    fused = for_inference(model, Runtime(device, "fp32", compiled=False), len(images))
    assert fused.name == "fused"
    fused.chunk = 2
    for _ in range(2):
        assert relative_error([fused(images)], [model(images)]) < 1e-4
        move(model)


@pytest.mark.slow
def test_a_resnet_leaves_no_pass_but_its_convolutions():
    fused = for_inference(classifier("resnet50"), CPU, 2)
    with torch.profiler.profile() as profile:
        fused(trial_images(2, 32))
    calls = {event.key: event.count for event in profile.key_averages()}
    assert (calls["mkldnn::_convolution_pointwise"], calls["mkldnn::_convolution_pointwise_"]) == (37, 16)
    assert not {"aten::relu", "aten::relu_", "aten::convolution", "aten::batch_norm"} & set(calls)
    assert sum(fusion.gives_bias_away for fusion in fused.fusions) == 4


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.stem, self.a, self.b = (nn.Conv2d(inputs, 8, 3, padding=1) for inputs in (3, 8, 8))
        self.relu, self.wiring = nn.ReLU(), wiring

    def forward(self, images):
        return self.wiring(self.a, self.b, self.relu, self.relu(self.stem(images))).mean(dim=(2, 3))


WIRINGS = {
    "a shortcut that is also the input": lambda a, b, relu, x: relu(a(x) + x),
    "a shortcut that is read again": lambda a, b, relu, x: relu(b(relu(a(x))) + x) * x,
    "a view of the shortcut": lambda a, b, relu, x: x.transpose(2, 3) * relu(x + b(relu(a(x)))),
    "an output that is read before its ReLU": lambda a, b, relu, x: relu(y := a(x)) + b(y),
    "a sum that broadcasts": lambda a, b, relu, x: relu(a(x) + x.mean(dim=(2, 3), keepdim=True)),
    "a constant": lambda a, b, relu, x: relu(a(x) + 1),
    "two branches": lambda a, b, relu, x: a(x) + b(x),
    "a convolution that runs twice": lambda a, b, relu, x: relu(a(relu(a(x))) + b(x)),
    "a sum with itself": lambda a, b, relu, x: relu((y := a(x)) + y),
}


def wired(wiring):
    model = classifier("digits_cnn")
    model.backbone, model.head = Wired(wiring), nn.Linear(8, 8, bias=False)
    return model.eval()


@pytest.mark.parametrize("wiring", WIRINGS)
def test_any_wiring_keeps_its_meaning(wiring):
    model, images = wired(WIRINGS[wiring]), trial_images(3, 32, seed=1)
    fused, int8 = for_inference(model, CPU, 3), in_fewer_bits(model, CPU, 3)
    assert fused.name == "fused" and relative_error([fused(images)], [model(images)]) < 1e-5
    int8(images)
    assert 0 < relative_error([int8(images)], [model(images)]) < 0.05


def test_a_model_that_cannot_be_traced_runs_as_it_is(caplog):
    model = wired(lambda a, b, relu, x: a(x) if x.sum() > 0 else b(x))
    assert for_inference(model, CPU, 2).name == "plain" and "without fused layers" in caplog.text


def test_a_wrong_fused_kernel_is_replaced_with_a_warning(monkeypatch, caplog):
    call = convolution.Convolution.__call__
    monkeypatch.setattr(convolution.Convolution, "__call__", lambda self, x, residual: call(self, x, None))
    assert for_inference(classifier("test_resnet"), CPU, 2).name == "plain" and "not the model's own" in caplog.text


@pytest.mark.slow
def test_int8_follows_the_weights_and_the_activations_as_they_grow():
    model, images = classifier("resnet10t"), trial_images(8, 32, seed=1)
    int8 = in_fewer_bits(model, CPU, len(images))
    assert relative_error([int8(images)], [model(images)]) < 1e-5  # the first call measures, in floats
    before = model(images)
    for _ in range(12):
        with torch.no_grad():
            model.backbone.conv1[0].weight.mul_(1.2)
        logits = int8(images)
    assert 0 < relative_error([logits], [model(images)]) < 0.1 < 0.5 < relative_error([logits], [before])


@pytest.mark.parametrize("name", ["test_vit", "test_efficientnet"])
def test_where_there_is_no_int8_it_says_so(name, caplog):
    assert in_fewer_bits(classifier(name), CPU, 2) is None and f"scores {name} exactly" in caplog.text


def test_fp8_changes_only_its_own_copy_of_the_linear_layers():
    model, images = classifier("test_vit"), trial_images(4, 32, seed=1)
    before, fp8 = model(images), low_bits.Fp8(model, Runtime(CPU.device, "bf16", compiled=False))
    assert 1e-2 < relative_error([fp8(images)], [before]) < 0.15 and torch.equal(model(images), before)
