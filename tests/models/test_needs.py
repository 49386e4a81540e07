"""Weights get the mean, the activation and a size that they need."""

import json

import pytest
import torch
from safetensors.torch import save_file

import fastdg
from fastdg.common.errors import UserError
from fastdg.config.schema import ModelConfig
from fastdg.models.needs import suited_name, suited_size
from tests.support.sides import fit, write_scenes

HALVES = {"mean": [0.5] * 3, "std": [0.5] * 3}
RA4 = "efficientnet_b0.ra4_e3600_r224_in1k"


@pytest.mark.parametrize(
    ("name", "pretrained", "expected"),
    [
        ("vit_base_patch32_clip_224.openai", True, "vit_base_patch32_clip_quickgelu_224.openai"),
        ("vit_base_patch32_clip_224.openai", False, None),
        ("vit_base_patch32_clip_224.laion2b", True, None),
        ("vit_base_patch32_clip_quickgelu_224.openai", True, None),
        ("resnet18", True, None),
    ],
)
def test_the_activation(name, pretrained, expected):
    assert suited_name(ModelConfig(name, pretrained)) == (expected or name)


def test_timm_s_record_beside_a_file_gives_the_mean(tmp_path):
    save_file({"a": torch.zeros(1)}, file := tmp_path / "model.safetensors")

    def name_with(card, architecture="efficientnet_b0"):
        (tmp_path / "config.json").write_text(json.dumps({"architecture": architecture, "pretrained_cfg": card}))
        return suited_name(ModelConfig("efficientnet_b0", str(file)))

    assert name_with(HALVES | {"tag": RA4.partition(".")[2]}) == name_with(HALVES | {"tag": "mine"}) == RA4
    assert name_with(HALVES, "resnet18") == name_with({}) == "efficientnet_b0"
    with pytest.raises(UserError, match=r"the mean \[0.2"):
        name_with({"mean": [0.2] * 3, "std": [0.1] * 3})


def test_whole_patches_cover_the_image():
    name = "vit_small_patch14_dinov2.lvd142m"
    assert [suited_size(name, size) for size in (224, 64, 60, 8, [64, 112])] == [224, 70, 56, 14, [70, 112]]
    assert suited_size("resnet18", 65) == 65


@pytest.mark.slow
def test_a_run_takes_them_and_the_same_command_finds_it_finished(tmp_path, cache, caplog):
    root = write_scenes(tmp_path / "data", "a", 20)
    fit("auto", root, tmp_path / "first", f"model.name={RA4}")
    keys = f"model.name=efficientnet_b0 model.pretrained={tmp_path / 'first/model.safetensors'}"
    assert fit("auto", root, tmp_path / "second", keys) == fit("auto", root, tmp_path / "second", keys)
    assert fastdg.load(tmp_path / "second").normalize.mean.flatten().tolist() == [0.5] * 3
    keys = "model.name=vit_tiny_patch16_224 data.image_size=44"
    assert fit("auto", root, tmp_path / "vit", keys) == fit("auto", root, tmp_path / "vit", keys)
    assert fastdg.load(tmp_path / "vit").image_size == 48 and "data.image_size=48, in place of 44" in caplog.text
