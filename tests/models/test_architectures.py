"""Backbones of each kind train with everything on, and what they save is timm's own model."""

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from timm.data import create_transform, resolve_model_data_config
from torchvision.transforms import Normalize

import fastdg
from fastdg.models.transforms.folding import FoldedConv
from fastdg.models.transforms.narrow_groups import reorder_narrow_groups
from fastdg.run.model_file import serialize_model
from tests.support.runs import gradients_seen, make_batch, make_trainer
from tests.support.weights import relative_error, roughen

CPU = torch.device("cpu")
KEYS = "method=teach_dcaug_sfa objective.name=mixstyle mixstyle.p=1 sfa.warmup=0 sfa.update_every=1 augment.jitter=0"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size", "layers", "folds"),
    [
        ("resnet10t", 32, ["layer1", "layer2", "layer3"], True),
        ("mobileone_s1", 32, ["stages.0", "stages.1", "stages.2"], True),  # some of its norms follow no convolution
        ("convnext_atto", 32, ["stages.0", "stages.1", "stages.2"], False),
        ("test_vit", 32, ["blocks.0", "blocks.2", "blocks.3"], False),
        ("vit_xsmall_patch16_clip_224.tinyclip_yfcc15m", 32, ["blocks.1", "blocks.4", "blocks.6"], False),
        ("vit_small_patch14_dinov2.lvd142m", 28, ["blocks.2", "blocks.5", "blocks.8"], False),
    ],
)
def test_a_backbone(name, size, layers, folds, tmp_path):
    options = {"img_size": size} if "vit" in name else {}
    theirs = roughen(timm.create_model(name, num_classes=4, **options)).eval()
    save_file(theirs.state_dict(), tmp_path / "start")
    keys = f"model.name={name} model.pretrained={tmp_path}/start data.image_size={size} model.feature_scale=null"
    _, trainer = make_trainer(CPU, f"{KEYS} {keys} optim.lr=1e-4")
    learner, batch = trainer.learners["label"], make_batch(1, size, CPU)
    assert sorted(learner.passes.layers) == layers
    convolutions = [module for module in learner.model.modules() if isinstance(module, torch.nn.Conv2d)]
    assert {isinstance(module, FoldedConv) for module in convolutions} == {folds}

    normalize = next(
        t for t in create_transform(**resolve_model_data_config(theirs)).transforms if type(t) is Normalize
    )
    inputs = normalize(batch.images / 255)
    expected = theirs.forward_head(theirs.forward_features(inputs), pre_logits=True)
    assert relative_error([trainer.final_model.features(batch.images)], [expected]) < 1e-4

    gradients = gradients_seen(learner)
    assert trainer.train_step(batch).metrics["loss"].isfinite()
    assert gradients and all(gradient is not None for gradient in gradients)
    (tmp_path / "model").write_bytes(serialize_model(trainer.final_model, 1, "viewer", {}))
    theirs.load_state_dict(load_file(tmp_path / "model"))
    for logits in (theirs(inputs), fastdg.load(tmp_path / "model")(batch.images)):
        assert relative_error([logits], [trainer.final_model(batch.images)]) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_norm_with_narrow_groups_gives_the_same_in_the_other_order(dtype):
    torch.manual_seed(0)
    norm, values = torch.nn.GroupNorm(8, 64), torch.randn(3, 64, 5, 5).to(dtype, memory_format=torch.channels_last)
    torch.nn.init.normal_(norm.weight)
    expected = torch.nn.functional.group_norm(values.double(), 8, norm.weight.double(), norm.bias.double())
    reorder_narrow_groups(norm)
    found = norm(values)
    assert found.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(found, expected.to(dtype))
