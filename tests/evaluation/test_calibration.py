import json
from dataclasses import asdict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import binomtest
from sklearn.metrics import f1_score

from fastdg.evaluation.calibration import Calibration, best_threshold, fit_calibration, fit_temperature
from fastdg.evaluation.novelty import Novelty, fit_novelty
from fastdg.evaluation.rejection import cut_for


@pytest.mark.parametrize("temperature", [0.4, 3.0])
def test_the_temperature_that_made_the_labels_is_found(temperature):
    honest = 2 * torch.randn(8000, 5)
    one, several = torch.multinomial(honest.softmax(dim=1), 1)[:, 0], torch.bernoulli(honest.sigmoid())
    for labels in (one, several):
        assert fit_temperature(temperature * honest, labels) == pytest.approx(temperature, rel=0.05)


def test_without_an_error_no_certainty_is_claimed():
    logits = torch.randn(30, 3)
    assert fit_temperature(logits, logits.argmax(dim=1)) == 1


def test_a_stored_threshold_keeps_the_images_that_it_says():
    logits = 3 * torch.randn(1500, 4)
    labels = torch.multinomial(logits.softmax(dim=1), 1)[:, 0]
    found = Calibration.of_json(json.loads(json.dumps(asdict(fit_calibration(logits, logits, labels, "these")))))
    confidence, guess = (logits / found.temperature).softmax(dim=1).max(dim=1)
    for wanted in (0.5, 0.8, 0.9):
        cut = cut_for(found.curve, wanted)
        is_kept = confidence >= cut.threshold
        assert (cut.kept, cut.right) == (is_kept.sum(), (guess == labels)[is_kept].sum())
        assert binomtest(cut.right, cut.kept, wanted, alternative="greater").pvalue <= 0.05
    means = torch.stack([logits[labels == label].mean(dim=0) for label in range(4)])
    torch.testing.assert_close(found.logits_by_class(), means, atol=5e-3, rtol=0)


@pytest.mark.slow
def test_a_classs_threshold_gives_its_best_f1():
    logits = torch.randn(60) - 2
    is_present = torch.bernoulli((2 * logits + 3).sigmoid())
    best = max(f1_score(is_present, logits >= least) for least in logits)
    assert f1_score(is_present, logits >= best_threshold(logits, is_present)) == best


def test_novelty_is_even_for_ordinary_images_and_high_for_a_new_class():
    centres = torch.randn(6, 64)

    def draw(classes):
        return 5 + centres[classes] + torch.randn(len(classes), 64)

    known = torch.arange(100) % 5
    novelty = Novelty(json.loads(json.dumps(fit_novelty(draw(known), F.one_hot(known, 7).float()))))
    ordinary = novelty(draw(torch.arange(2000) % 5))
    assert np.quantile(ordinary, [0.25, 0.5, 0.75]) == pytest.approx([0.25, 0.5, 0.75], abs=0.1)
    assert novelty(draw(torch.full((50,), 5))).min() > 0.95
