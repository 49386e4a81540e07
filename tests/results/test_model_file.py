import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import fastdg
from fastdg.common.atomic import write_atomically
from fastdg.common.errors import TrainingError, UserError
from fastdg.config.schema import ModelConfig
from fastdg.models.classifier import Classifier
from fastdg.models.transforms.folding import fold_frozen_bn
from fastdg.run.model_file import serialize_model
from tests.support.weights import roughen

CLASSES = ["007", "été", "a,b"]


def saved(tmp_path, name, size, **settings):
    model = roughen(Classifier(ModelConfig(name, pretrained=False, **settings), CLASSES, size))
    fold_frozen_bn(model)
    (tmp_path / "model.safetensors").write_bytes(
        serialize_model(model.to(memory_format=torch.channels_last), 1, "viewer", {})
    )
    return model.eval()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "digits_cnn", "alexnet"])
def test_load_gives_the_saved_model(name, tmp_path):
    model, images = saved(tmp_path, name, 64, feature_scale=8), torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8)
    loaded = fastdg.load(tmp_path)
    assert (loaded.classes, loaded.image_size, loaded.training) == (CLASSES, 64, False)
    torch.testing.assert_close(loaded(images / 255), model(images), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_plain_timm_reads_the_file(name, tmp_path):
    model, images = saved(tmp_path, name, 160), torch.rand(2, 3, 160, 160)
    plain = timm.create_model(name, num_classes=3).eval()
    plain.load_state_dict(load_file(tmp_path / "model.safetensors"))
    mean, std = (torch.tensor(plain.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    torch.testing.assert_close(plain((images - mean) / std), model(images), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("metadata", "message"), [({}, "saved by fastdg"), ({"fastdg_format": "99"}, "newer")])
def test_a_foreign_or_future_file_is_refused(tmp_path, metadata, message):
    with pytest.raises(UserError, match="cannot read the model"):
        fastdg.load(tmp_path)
    save_file({"weight": torch.zeros(1)}, tmp_path / "model.safetensors", metadata)
    with pytest.raises(UserError, match=message):
        fastdg.load(tmp_path)


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    monkeypatch.setattr("secrets.token_hex", lambda _: "x")
    path = tmp_path / "model.safetensors"
    path.write_bytes(b"old")
    (tmp_path / ".model.safetensors.x.partial").symlink_to("/dev/full")
    with pytest.raises(TrainingError, match="cannot write"):
        write_atomically(path, b"new")
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"
