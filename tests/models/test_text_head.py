"""A head from the classes' names gives open_clip's own zero-shot answers."""

import shutil
from itertools import product

import pytest
import torch
from huggingface_hub import snapshot_download
from PIL import Image
from safetensors.torch import load_file, save_file

import fastdg
from fastdg.cli import main
from fastdg.config.schema import ModelConfig
from fastdg.models import text_head
from fastdg.models.backbones import OPEN_CLIP_FILES, SIGLIP
from fastdg.models.classifier import Classifier
from fastdg.recipe import probing
from fastdg.run import Run
from tests.support.images import picture

pytestmark = pytest.mark.usefixtures("cache")


@pytest.mark.slow
def test_clip_s_projection_is_folded_into_the_head(tmp_path):
    import open_clip

    vision = {"image_size": 32, "patch_size": 16, "width": 256, "layers": 10, "head_width": 64}
    clip = open_clip.CLIP(24, vision, {"width": 32, "heads": 2, "layers": 1}).eval()
    backbone = Classifier(ModelConfig("vit_xsmall_patch16_clip_224", pretrained=False), ["a"], 32).backbone
    from timm.models.vision_transformer import checkpoint_filter_fn

    save_file({k: v.contiguous() for k, v in checkpoint_filter_fn(clip.state_dict(), backbone).items()}, tmp_path / "w")
    config = ModelConfig("vit_xsmall_patch16_clip_224", str(tmp_path / "w"), prompt="CLASS or {x}")
    model = Classifier(config, ["red_fox", "owl", "{0}"], 32).eval()
    model.head.weight.data, model.head.bias.data = text_head.head_by(clip, open_clip.tokenize, model)

    images = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8)
    with torch.no_grad():
        texts = clip.encode_text(open_clip.tokenize(["red fox or {x}", "owl or {x}", "{0} or {x}"]), normalize=True)
        theirs = clip.logit_scale.exp() * clip.encode_image(model.normalize(images), normalize=True) @ texts.T
        ratios = model(images) / theirs
    assert ratios == pytest.approx(ratios[:, :1].expand(-1, 3), rel=0.01) and ratios == pytest.approx(1, abs=0.3)


@pytest.mark.slow
def test_a_zero_shot_run_of_siglip_and_wise_ft_from_it(pacs_mini, tmp_path, capsys, monkeypatch):
    try:
        snapshot_download(OPEN_CLIP_FILES[SIGLIP], allow_patterns=text_head.FILES)
    except OSError as error:
        pytest.skip(f"needs SigLIP's weights: {error}")
    clip, tokenizer = loaded = text_head._download(OPEN_CLIP_FILES[SIGLIP])
    monkeypatch.setattr(text_head, "_download", lambda _: loaded)
    for folder in (pacs_mini / domain / name for domain in ("cartoon", "photo") for name in ("dog", "guitar")):
        (own := tmp_path / "data" / folder.relative_to(pacs_mini)).mkdir(parents=True)
        for file in sorted(folder.iterdir())[:2]:
            shutil.copy(file, own)
    keys = f"auto data.root={tmp_path}/data data.target=cartoon model.head=text probe.enabled=false train.minutes=null"
    keys = f"{keys} train.device=cpu data.backend=torch data.batch_per_domain=2".split()
    assert main(["train", *keys, "train.steps=0", f"out={tmp_path}/zero"]) == 0
    assert "0, zero-shot" in capsys.readouterr().out and Run(tmp_path / "zero").result["target_accuracy"] == 1

    model, image = fastdg.load(tmp_path / "zero"), fastdg.data.load_image(next(own.iterdir()))[None, :, :224, :224]
    with torch.no_grad():
        texts = clip.encode_text(tokenizer(["a photo of a dog.", "a photo of a guitar."]), normalize=True)
        theirs = clip.logit_scale.exp() * clip.encode_image(image / 127.5 - 1, normalize=True) @ texts.T
        ratios = (model(image) - clip.logit_bias) / theirs
    dog, guitar = ratios[0].tolist()
    assert dog == pytest.approx(guitar, rel=0.02) and dog == pytest.approx(1, abs=0.3)

    wise = ["model.tune=head", "train.steps=1", "optim.lr=0.1", "wise.enabled=true", "wise.alpha=0"]
    assert main(["train", *keys, *wise, f"out={tmp_path}/wise"]) == 0
    heads = [load_file(tmp_path / name / "model.safetensors")["head.weight"] for name in ("zero", "wise")]
    assert torch.equal(*heads)


@pytest.mark.slow
def test_auto_starts_from_the_names_only_if_they_are_right(vit_weights, tmp_path, capsys, monkeypatch):
    """A head that was fitted to all the images stands in for good names, and with its classes swapped for bad ones."""
    for number, (domain, name) in enumerate(product(("rain", "snow", "sun"), ("blue", "red"))):
        (folder := tmp_path / "data" / domain / name).mkdir(parents=True)
        for n in range(10):
            Image.blend(picture(10 * number + n), Image.new("RGB", (48, 40), name), 0.7).save(folder / f"{n}.png")
    keys = f"auto data.root={tmp_path}/data model.name=test_vit model.pretrained={vit_weights} data.image_size=16"
    keys = f"{keys} train.minutes=null data.copies=identical train.device=cpu data.backend=torch".split()
    assert main(["train", *keys, "model.tune=head", f"out={tmp_path}/all"]) == 0
    weight, bias = (each.detach() for each in fastdg.load(tmp_path / "all").head.parameters())
    monkeypatch.setattr(probing, "text_encoder_of", lambda _: "known")

    def trained(out, names):
        monkeypatch.setattr(probing, "head_from_names", names)
        assert main(["train", *keys, "data.target=sun", f"out={tmp_path / out}"]) == 0
        return Run(tmp_path / out), fastdg.load(tmp_path / out).head.weight

    def missing(_):
        raise fastdg.UserError("needs open_clip")

    good, from_names = trained("good", lambda _: (weight + 1, bias))  # no fit moves what all classes share
    bad, from_zero = trained("bad", lambda _: (weight.flip(0), bias.flip(0)))
    without, usual = trained("without", missing)
    assert "the classes' names are not tried" in capsys.readouterr().err
    assert [run.chosen["model.head"] for run in (good, bad, without)] == ["text", "linear", "linear"]
    assert torch.equal(from_zero, usual) and torch.allclose((from_names - usual).mean(dim=0), torch.ones(1), atol=0.01)
    assert good.result["plain_probe"] == bad.result["plain_probe"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("model.pretrained=false", "fits only the backbone as it was published"),
        ("model.pretrained=true model.prompt=animal", "needs the word CLASS where the class's name goes"),
        ("model.pretrained=true", "knows none for digits_cnn"),
    ],
)
def test_a_mistake_is_named(keys, message, digits, tmp_path, capsys):
    assert main(["train", "demo", f"data.root={digits}", "model.head=text", *keys.split(), f"out={tmp_path}"]) == 2
    assert message in capsys.readouterr().err
