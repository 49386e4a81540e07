"""Rectangles, padding and cropping, from the key to the saved model."""

import json
from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from safetensors import safe_open

import fastdg
from fastdg.augment.spaces import search_space
from fastdg.common.errors import UserError
from fastdg.config import load_config
from fastdg.config.schema import DataConfig, ModelConfig
from fastdg.data.frame import Frame
from fastdg.data.index.building import build_index
from fastdg.data.index.headers import Encoding
from fastdg.data.loading.loader import Loader
from fastdg.data.loading.requests import evaluation_requests
from fastdg.data.loading.sampling import random_boxes
from fastdg.models.classifier import Classifier
from fastdg.models.transforms.cutting import find_layer
from tests.support.images import as_batch, mean_errors, picture
from tests.support.runs import train
from tests.support.using import evaluated, predicted, printed


def by_pillow(path, size, fit):
    """`size` has the width first."""
    image = ImageOps.exif_transpose(Image.open(path))
    if fit == "crop":
        scale = min(image.width / size[0], image.height / size[1])
        width, height = round(scale * size[0]), round(scale * size[1])
        left, top = (image.width - width) // 2, (image.height - height) // 2
        image = image.crop((left, top, left + width, top + height))
    if fit != "pad":
        return image.resize(size, Image.BILINEAR)
    small, canvas = ImageOps.contain(image, size, Image.BILINEAR), Image.new("RGB", size)
    canvas.paste(small, ((size[0] - small.width) // 2, (size[1] - small.height) // 2))
    return canvas


@pytest.fixture(scope="module")
def turned(tmp_path_factory):
    root = tmp_path_factory.mktemp("turned")
    (root / "d/c").mkdir(parents=True)
    for number, orientation in enumerate([1, 1, 1, 1, 2, 3, 4, 1, 5, 6, 7, 8]):
        exif = Image.Exif()
        exif[0x0112] = orientation
        picture(number, *[(150, 61), (47, 90), (70, 70)][number % 3]).save(
            root / f"d/c/{number:02}.jpg", exif=exif, quality=95
        )
    picture(0, 90, 31).save(root / "d/c/by-pillow.bmp")
    return build_index(root)


@pytest.mark.parametrize(("size", "fit"), [([24, 41], "squash"), ([41, 24], "pad"), ([24, 41], "crop"), (32, "pad")])
def test_both_loaders_agree_with_pillow_however_an_image_is_turned(backend, device, turned, size, fit, caplog):
    rows, frame = np.arange(13), Frame.of(size, fit)
    with closing(Loader(backend, turned, DataConfig(image_size=size, fit=fit), 4, device)) as loader:
        if backend == "torch":
            loader.decoder.takes = (Encoding.JPEG,)  # its GPU path runs on the CPU too
        ours = torch.cat([images for _, images, _ in loader.load(evaluation_requests(turned, rows, 4))])
    theirs = as_batch([by_pillow(turned.path(row), (frame.width, frame.height), fit) for row in rows])
    assert mean_errors(ours, theirs).max() < (1 if device.type == "cpu" else 2) and not caplog.text


@pytest.mark.parametrize(("fit", "aspect", "area"), [("squash", 2, 4e4), ("pad", 4, 4e4), ("crop", 2, 2e4)])
def test_training_crops_look_like_what_evaluation_sees(fit, aspect, area):
    boxes = random_boxes(np.tile([400, 100], (2000, 1)), 0.5, np.random.default_rng(0), Frame(32, 64, fit))
    assert (boxes >= 0).all() and (boxes[:, :2] + boxes[:, 2:] <= [400, 100]).all()
    assert np.abs(np.log(boxes[:, 2] / boxes[:, 3] / aspect)).max() < np.log(1.02 if fit == "crop" else 1.36)
    assert 0.49 * area < boxes[:, 2:].prod(axis=1).min() and boxes[:, 2:].prod(axis=1).max() <= area
    assert boxes[:, 0].min() == 0 and (boxes[:, 0] + boxes[:, 2]).max() == 400


def test_the_key(tmp_path):
    (tmp_path / "c.yaml").write_text("data: {image_size: [24, 40]}")
    assert load_config(tmp_path / "c.yaml").data.image_size == [24, 40]
    assert [load_config("demo", [f"data.image_size={size}"]).data.image_size for size in ("[8, 9]", "[9,9]")] == [
        [8, 9],
        9,
    ]
    for size in ("[32]", "[32,4]", "[a,b]", "[[8,8],8]", "32x64", "[8,8,8]", "[8.5,8]"):
        with pytest.raises(UserError, match=r"data\.image_size"):
            load_config("demo", [f"data.image_size={size}"])
    space = search_space("wider", [24, 40])
    assert (space["TranslateX"].stop, space["TranslateY"].stop) == (40, 24)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dim"), [("test_resnet", 1), ("swin_tiny_patch4_window7_224", 3)])
def test_a_layers_channels_are_found_in_a_rectangle(name, dim):
    layer = find_layer(Classifier(ModelConfig(name, False), list("ab"), [64, 128]), "auto")
    assert (layer.channel_dim, layer.pixels) == (dim, 4 * 8)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "fit"), [("test_vit", "pad"), ("test_resnet", "crop")])
def test_a_run_and_all_that_uses_its_model(digits, tmp_path, capsys, model, fit):
    import onnxruntime

    result = train(digits, tmp_path, f"model.name={model} data.image_size=[32,48] data.fit={fit} augment.crop=true")
    assert evaluated(capsys, tmp_path)["target"]["by_class"] == result["target_by_class"]
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert file.metadata()["fastdg_format"] == "4"  # an earlier fastdg would squash its images
    path = digits / "pen/3/000.jpg"
    images = as_batch([by_pillow(path, (48, 32), fit)])
    logits = fastdg.load(tmp_path)(images).detach()
    confidence = float(predicted(capsys, tmp_path, path)[0]["confidence"])
    assert confidence == pytest.approx(float(logits.softmax(1).max()), abs=1e-4)
    assert "[N, 3, 32, 48]" in printed(capsys, "export", tmp_path, "--onnx", tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["fit"]) == fit
    np.testing.assert_allclose(session.run(None, {"images": (images / 255).numpy()})[0], logits, atol=1e-4)
