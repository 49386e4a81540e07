"""`model.tune` trains what it names and nothing else, and its adapters leave no trace in a saved model."""

import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import load
from torch import nn

from fastdg.common.errors import UserError
from fastdg.config import load_config
from fastdg.config.schema import LoRAConfig, ModelConfig
from fastdg.models.classifier import Classifier
from fastdg.models.transforms.lora import IN_THIRDS, LoRALinear, adaptable_layers
from fastdg.models.transforms.tuning import tune
from fastdg.run.model_file import restore_weights, serialize_model

slow = pytest.mark.slow


def tuned(name, how, size=32, **options):
    model = Classifier(ModelConfig(name, pretrained=False, tune=how, **options), ["a", "b"], size)
    tune(model, LoRAConfig())
    return model


def trained(model):
    return {name for name, parameter in model.backbone.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize(
    ("name", "how", "prefixes", "frozen_through"),
    [
        ("test_vit", "head", [], ""),
        ("test_vit", "last:2", ["blocks.4.", "blocks.5.", "norm."], "blocks.3"),
        ("test_vit", "last:6", [""], None),
        ("test_vit", "attention:1", ["blocks.5.attn."], "blocks.4"),
        ("test_vit", "attention", ["pos_embed", *(f"blocks.{number}.attn." for number in range(6))], None),
        ("test_vit", "lora:1", ["blocks.5.attn.qkv.down", "blocks.5.attn.qkv.up"], "blocks.4"),
        ("test_resnet", "last:2", ["layer3.", "layer4."], "layer2"),
        ("test_convnext", "last:1", ["stages.3.", "head.norm."], "stages.2"),
        ("digits_cnn", "last:1", ["blocks.3."], "blocks.2"),
        pytest.param("alexnet", "last:2", ["classifier."], "features.12", marks=slow),
    ],
)
def test_what_trains(name, how, prefixes, frozen_through):
    model = tuned(name, how, 64)
    names = [name for name, _ in model.backbone.named_parameters()]
    assert trained(model) == {name for name in names if name.startswith(tuple(prefixes))}
    assert model.frozen_through == frozen_through and model.head.weight.requires_grad
    assert {name for name in model.moving_state() if name.startswith("backbone.")} == {
        f"backbone.{name}" for name in trained(model)
    }


def test_only_the_batch_norms_that_train_follow_the_batch():
    model = tuned("test_resnet", "last:1", 64, freeze_bn=False).eval().train()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    model(torch.rand(4, 3, 64, 64))
    moved = {name for name, value in model.state_dict().items() if not torch.equal(value, before[name])}
    assert moved == {name for name, _ in model.named_buffers() if name.startswith("backbone.layer4.")}
    assert moved <= model.moving_state().keys()


def test_lora_is_its_equation_on_queries_and_values():
    plain, x = nn.Linear(5, 12), torch.randn(7, 5)
    layer = LoRALinear(plain, (True, False, True), LoRAConfig(rank=2, alpha=6))
    torch.testing.assert_close(layer(x), plain(x), atol=0, rtol=0)
    nn.init.normal_(layer.up)
    w_q, w_k, w_v = plain.weight.chunk(3)
    (a_q, a_v), (b_q, b_v) = layer.down.chunk(2), layer.up
    merged = torch.cat([w_q + 6 / 2 * b_q @ a_q, w_k, w_v + 6 / 2 * b_v @ a_v])
    torch.testing.assert_close(layer.weight, merged)
    torch.testing.assert_close(layer(x), F.linear(x, merged, plain.bias))


TRANSFORMERS = {
    "test_vit": 32,
    "beit_base_patch16_224": 32,
    "eva02_tiny_patch14_224": 28,
    "swin_tiny_patch4_window7_224": 64,
    "swinv2_tiny_window8_256": 64,
}


@slow
def test_the_last_third_is_the_values_in_every_class_that_is_listed():
    met = set()
    for name, size in TRANSFORMERS.items():
        shallow = {"depth": 1} if name.startswith("beit") else {}
        network = timm.create_model(name, img_size=size, **shallow).eval()
        attention = network.get_submodule(next(iter(adaptable_layers(network))).removesuffix(".qkv"))
        met.add(f"{type(attention).__module__}.{type(attention).__name__}")
        outputs = []
        attention.register_forward_hook(lambda _m, _inputs, output, outputs=outputs: outputs.append(output))
        with torch.no_grad():
            attention.qkv.weight.chunk(3)[2].zero_()
            network(torch.randn(1, 3, size, size))
        assert not outputs[0].any(), name  # every bias begins as zero
    assert met == IN_THIRDS


@slow
@pytest.mark.parametrize("name", [name for name in TRANSFORMERS if not name.startswith("beit")])
def test_merged_adapters_load_in_plain_timm(name):
    size = TRANSFORMERS[name]
    model, images = tuned(name, "lora", size).eval(), torch.rand(2, 3, size, size)
    for layer in model.modules():
        if isinstance(layer, nn.LayerNorm):
            nn.init.ones_(layer.weight)  # Swin V2's begin as zero, which hides its attention
    untrained = model(images)
    for layer in model.modules():
        if isinstance(layer, LoRALinear):
            nn.init.normal_(layer.up, std=0.3)
    logits = model(images)
    assert not torch.allclose(logits, untrained, atol=1e-3)
    logits.sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters() if parameter.requires_grad)

    file = serialize_model(model, 1, "viewer", {})
    plain = timm.create_model(name, num_classes=2, img_size=size).eval()
    plain.load_state_dict(load(file))
    torch.testing.assert_close(plain(model.normalize(images)), logits, atol=1e-4, rtol=0)
    restore_weights(model, file)
    torch.testing.assert_close(model(images), logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "how", "message"),
    [
        ("test_resnet", "lora", "needs attention whose queries and values .* Use model.tune=last:N"),
        ("test_resnet", "attention", "needs attention, and test_resnet has none"),
        ("test_vit", "last:7", "test_vit has 6 blocks or stages"),
        pytest.param("levit_128s", "lora", "needs attention whose", marks=slow),
    ],
)
def test_what_a_backbone_lacks_is_refused(name, how, message):
    with pytest.raises(UserError, match=message):
        tuned(name, how, 224 if "levit" in name else 32)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        *((f"model.tune={how}", "unknown model.tune") for how in ("last", "last:0", "last:-1", "head:2", "Lora", "4")),
        ("model.tune=head method=miro", "miro needs a backbone that trains"),
        ("wise.enabled=true", "its first head is random"),
        ("train.steps=0", "trains nothing"),
        ("model.name=auto model.pretrained=false", "needs a model.name"),
        ("optim.lr=auto optim.name=sgd", "only Adam's rates"),
    ],
)
def test_keys_that_cannot_work_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        load_config("pacs", keys.split())
