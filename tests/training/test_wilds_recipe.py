"""The WILDS configs against WILDS's examples/configs, typed here a second time, and the keys that they brought."""

import math

import numpy as np
import pytest
import torch
from PIL import Image

from fastdg.augment.policies import draw_weak
from fastdg.augment.stages import run_dense, run_grouped
from fastdg.common.errors import UserError
from fastdg.config import load_config
from fastdg.config.presets import PRESETS
from fastdg.engine.optimizers import rate_factor
from fastdg.models.classifier import Normalize
from tests.support.images import as_batch, picture

# network, pretrained, side, optimiser, rate, weight decay, batch, epochs, groups in a batch, CORAL's weight
THEIRS = {
    "camelyon17": ("densenet121", False, 96, "sgd", 1e-3, 0.01, 32, 10, 2, 0.1),
    "iwildcam": ("resnet50", True, 448, "adam", 3e-5, 0, 16, 12, 2, 10),
    "fmow": ("densenet121", True, 224, "adam", 1e-4, 0, 32, 60, 8, 0.1),
    "rxrx1": ("resnet50", True, 256, "adam", 1e-3, 1e-5, 72, 90, 9, 0.1),
}
TRAINING_IMAGES = {"camelyon17": 302436, "iwildcam": 129809, "fmow": 76863, "rxrx1": 40612}


@pytest.mark.parametrize("name", THEIRS)
def test_the_settings_are_wilds(name):
    network, *recipe, batch, epochs, groups, weight = THEIRS[name]
    erm, coral, irm = (load_config(name, keys) for keys in ([], ["method=coral"], ["method=irm"]))
    epoch = math.ceil(TRAINING_IMAGES[name] / batch)
    for config in (erm, coral, irm):
        model, optim, augment = config.model, config.optim, config.augment
        assert (model.name, model.freeze_bn, model.standardize) == (f"{network}.tv_in1k", False, name == "rxrx1")
        assert [model.pretrained, config.data.image_size, optim.name, optim.lr, optim.weight_decay] == recipe
        assert (config.train.steps, config.train.eval_every) == (epochs * epoch, epoch)
        assert not (augment.crop or augment.jitter or augment.gray) and augment.policy == "none"
        assert (augment.flip, augment.quarter_turns) == ((0.5, True) if name == "rxrx1" else (0, False))
    assert (erm.method, erm.data.sampling, erm.data.batch_per_domain) == ("erm", "images", batch)
    for config in (coral, irm):
        assert (config.data.domains_per_step, config.data.batch_per_domain) == (groups, batch / groups)
    assert (coral.coral.gamma, irm.irm.lam, irm.irm.anneal) == (weight, 1, 500)
    schedules = {"fmow": ("step", 0), "rxrx1": ("cosine", 5415)}
    assert (erm.optim.schedule, erm.optim.warmup) == schedules.get(name, ("constant", 0))


@pytest.mark.slow
@pytest.mark.parametrize("name", THEIRS)
def test_every_method_gets_a_sampling_that_it_can_use(name):
    sampled = {method: load_config(name, [f"method={method}"]).data for method in PRESETS}
    assert all(sampled[method].takes_every_source for method in ("groupdro", "dann", "dcaug_domain"))
    assert all(sampled[method].sampling == "images" for method in ("teach_dcaug_sfa", "swad", "mixup"))


def test_fmows_rate_is_torchs_step_schedule_by_epoch():
    config = load_config("fmow")
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.96)
    for epoch in range(60):
        for step in (2402 * epoch + 1, 2402 * (epoch + 1)):
            assert rate_factor(config.optim, step, config.train.steps) == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    assert config.tied_to_length is None


@pytest.mark.parametrize("side", [15, 256])
def test_rxrx1s_views_are_the_eight_symmetries_of_a_square(side):
    image = picture(0, side, side)
    turns = [image.rotate(angle) for angle in (0, 90, 180, 270)]
    symmetries = as_batch([*turns, *(each.transpose(Image.FLIP_LEFT_RIGHT) for each in turns)])
    count = 400 if side < 100 else 8
    grouped = dense = as_batch([image] * count)
    for stage in draw_weak(load_config("rxrx1").augment, count, np.random.default_rng(0)):
        grouped, dense = run_grouped(grouped, stage), run_dense(dense, stage.dense())
    matches = torch.stack([(grouped == each).flatten(1).all(dim=1) for each in symmetries], dim=1)
    assert (matches.sum(dim=1) == 1).all() and torch.equal(grouped, dense)
    if side < 100:
        assert matches.sum(dim=0).tolist() == pytest.approx([50] * 8, abs=20)


def test_quarter_turns_need_a_square():
    with pytest.raises(UserError, match="needs a square"):
        load_config("rxrx1", ["data.image_size=[32,48]"])


def test_each_channel_of_each_image_is_standardized():
    images = as_batch([picture(seed) for seed in range(3)])
    images[1, 2] = 77
    pixels = images.double().numpy() / 255
    deviations = pixels.std(axis=(2, 3), ddof=1, keepdims=True)
    deviations[1, 2] = 1
    expected = torch.from_numpy((pixels - pixels.mean(axis=(2, 3), keepdims=True)) / deviations).float()
    normalize, floats = Normalize((0.4,) * 3, (0.2,) * 3, per_image=True), (images / 255).requires_grad_()
    for given in (images, floats):
        torch.testing.assert_close(normalize(given), expected, atol=1e-4, rtol=0)
    normalize(floats).square().sum().backward()
    assert floats.grad.isfinite().all()
