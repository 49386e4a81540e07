import random
from statistics import fmean

import pytest
import torch

from fastdg.config.declared import ADDONS
from fastdg.config.schema import ModelConfig
from fastdg.methods.addons.swad import SWAD
from fastdg.models.classifier import Classifier

SWADConfig = ADDONS["swad"].Keys
EVERY = 3  # steps between evaluations


@pytest.fixture(scope="module")
def model():
    return Classifier(ModelConfig("digits_cnn", pretrained=False), ["a", "b"], 16)


def follow(model, losses, config):
    """Each step's weights are the square of its number. The state is saved and restored after every step."""
    swad = SWAD(model, config)
    for step in range(1, EVERY * len(losses) + 1):
        model.head.bias.data.fill_(step**2)
        swad.after_step(step)
        if step % EVERY == 0:
            swad.after_evaluation(losses[step // EVERY - 1])
        state, swad = swad.state_dict(), SWAD(model, config)
        swad.load_state_dict(state)
        if swad.ended:
            break
    first, last = swad.final({}, None).steps
    assert model.head.bias[0].item() == pytest.approx(fmean(n**2 for n in range(first, last + 1)))
    return (first - 1) // EVERY, last // EVERY - 1, step // EVERY - 1


def algorithm_1(losses, converge, patience, ratio):
    """The evaluations that begin and end the valley, and the one that stops training."""
    start = level = None
    for i in range(len(losses)):
        if start is None:
            window = losses[max(0, i - converge + 1) : i + 1]
            if len(window) == converge and window[0] == min(window):
                start, level = i - converge + 1, ratio * fmean(window)
        elif i >= patience and level < min(losses[i - patience + 1 : i + 1]):
            return start, i - patience, i
    return (i, i, i) if start is None else (start, max(n for n, loss in enumerate(losses) if loss <= level), i)


@pytest.mark.parametrize(
    ("losses", "ratio_to", "expected"),
    [
        ([3, 2, 1, 1.1, 1.2, 1.5, 1.4, 2, 2, 2, 2, 2, 2, 0.1], "mean", (2, 6, 12)),  # the level is 1.43
        ([3, 2, 1, 1.1, 1.2, 1.5, 1.4, 2, 2, 2, 2, 2, 2, 0.1], "best", (2, 4, 10)),  # and here 1.3
        ([1, 1, 1, 2, 2, 2, 2, 2, 1, 2], "mean", (0, 8, 9)),
        ([4, 3, 2, 1], "mean", (3, 3, 3)),
    ],
)
def test_by_hand(model, losses, ratio_to, expected):
    assert follow(model, losses, SWADConfig(ratio_to=ratio_to)) == expected


def test_against_the_papers_algorithm(model):
    rng, stopped = random.Random(0), 0
    for _ in range(25):
        losses = [abs(n - 4) * 0.15 + 1 + rng.random() for n in range(14)]
        converge, patience = rng.randint(1, 3), rng.randint(3, 6)
        expected = algorithm_1(losses, converge, patience, 1.3)
        assert follow(model, losses, SWADConfig(True, converge, patience, 1.3)) == expected
        stopped += expected[2] < 13
    assert 3 < stopped < 22


def test_statistics_are_averaged_when_they_move():
    model = Classifier(ModelConfig("test_resnet", pretrained=False, freeze_bn=False), ["a", "b"], 32)
    swad, variance = SWAD(model, SWADConfig()), model.batch_norms()[0].running_var
    for step in (1, 2):
        variance.fill_(step)
        swad.after_step(step)
    swad.after_evaluation(1.0)
    swad.final({}, None)
    torch.testing.assert_close(variance, torch.full_like(variance, 1.5))
