import pytest
import torch
from PIL import Image
from timm.layers import LayerNorm2d

import fastdg
from fastdg.config.schema import ModelConfig
from fastdg.model.explain import _default_layer, _with_constant_divisor, explain
from fastdg.models.classifier import Classifier
from fastdg.run.model_file import serialize_model
from tests.support.images import picture
from tests.support.using import printed, refused, squashed

pytestmark = pytest.mark.slow


def loaded(model, folder):
    (file := folder / "model.safetensors").write_bytes(serialize_model(model, 1, "viewer", {}))
    return fastdg.load(file)


def test_a_pooled_networks_map_is_its_class_activation_map(weights, tmp_path):
    model = Classifier(ModelConfig("test_resnet", str(weights)), list("abc"), [96, 160]).eval()
    picture(0, 160, 96).save(file := tmp_path / "a.png")
    with torch.no_grad():
        maps = model.backbone.forward_features(model.normalize(squashed([file], (160, 96))))[0]
        evidence = torch.einsum("kc,chw->khw", model.head.weight - model.head.weight.mean(dim=0), maps)
    number = int(evidence.amax(dim=(1, 2)).argmax())
    (found,) = explain(loaded(model, tmp_path), [str(file)], "abc"[number], None)
    torch.testing.assert_close(found.heat, evidence[number].relu() / evidence[number].max(), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_vits_map_finds_the_patch_that_decides_the_class(tmp_path):
    """With a class that has no patch, and attention in the last block alone, the model can decide in no other way."""
    model = loaded(Classifier(ModelConfig("test_vit", False), ["red", "blue", "neither"], [48, 80]), tmp_path).train()
    for block in model.backbone.blocks[:-1]:
        block.attn.register_forward_hook(lambda module, inputs, output: 0 * output)

    def draw(count, classes=3):
        images = 0.3 * torch.rand(count, 3, 48, 80)
        labels, places = torch.randint(classes, (count,)), torch.randint(15, (count,))
        for image, label, (row, column) in zip(images, labels, (divmod(int(n), 5) for n in places), strict=True):
            if label < 2:
                image[2 * label, 16 * row : 16 * row + 16, 16 * column : 16 * column + 16] = 1
        return images, labels, places

    optimizer = torch.optim.Adam(model.parameters(), 5e-4)
    for _ in range(140):
        images, labels, _ = draw(16)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    images, _, places = draw(16, classes=2)
    for number, image in enumerate(images):
        Image.fromarray((255 * image).byte().permute(1, 2, 0).numpy()).save(tmp_path / f"{number:02}.png")
    found = list(explain(model.eval(), sorted(map(str, tmp_path.glob("*.png"))), None, None))
    assert found[0].heat.shape == (3, 5)
    assert sum(each.heat.argmax() == place for each, place in zip(found, places, strict=True)) >= 14


def test_the_command(trained, tmp_path, capsys):
    root, run, _ = trained
    printed(capsys, "explain", run, root / "pen/-1", "--out", tmp_path / "maps.png", "--class", "=1+1")
    assert Image.open(tmp_path / "maps.png").width > 1000
    image = root / "pen/-1/0.png"
    assert "--force" in refused(capsys, "explain", run, image.parent, "--out", image)
    assert "no class 'x'" in refused(capsys, "explain", run, image, "--out", tmp_path / "a.png", "--class", "x")
    assert "unknown --layer" in refused(capsys, "explain", run, image, "--out", tmp_path / "a.png", "--layer", "x")
    assert "ends in" in refused(capsys, "explain", run, image, "--out", tmp_path / "a.csv")


@pytest.mark.parametrize("norm", [torch.nn.LayerNorm(4), torch.nn.LayerNorm(4, bias=False), LayerNorm2d(4)])
def test_a_constant_divisor_changes_no_value_and_credits_the_input_with_the_output(norm):
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    x = torch.randn(2, 4, 4, 4, requires_grad=True)
    output = _with_constant_divisor(norm, (x,), norm(x))
    torch.testing.assert_close(output, norm(x))
    (gradient,) = torch.autograd.grad(output.sum(), x)
    torch.testing.assert_close((gradient * x).sum(), (norm(x) - norm(0 * x)).sum(), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_a_vit_that_pools_its_patches_is_explained_after_its_last_block():
    """As SigLIP, which has no class token. Before that block, its maps point no better than chance."""
    model = Classifier(ModelConfig("vit_base_patch16_siglip_224", False), ["a", "b"], 48).eval()
    assert _default_layer(model).name == "blocks.11"
