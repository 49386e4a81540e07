"""Training runs the functions that users import and read, so an edit to one of them changes training."""

import pytest
import torch

import fastdg
from fastdg.engine import step
from fastdg.methods import dcaug, sfa
from tests.support.runs import make_batch, make_trainer

CPU = torch.device("cpu")
KEYS = "method=teach_dcaug_sfa data.image_size=16 augment.jitter=0 sfa.warmup=0 sfa.update_every=1 dcaug.lam=0.2"


def losses(keys):
    _, trainer = make_trainer(CPU, f"{KEYS} {keys}")
    return [trainer.train_step(make_batch(number, 16, CPU)).metrics["loss"].item() for number in (1, 2)]


def negated(function):
    return lambda *arguments, **options: -function(*arguments, **options)


def with_the_views_swapped(function):
    return lambda weak, wider, *arguments, **options: function(wider, weak, *arguments, **options)


def with_features_doubled(method):
    return lambda self, features, *arguments: method(self, 2 * features, *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["", "train.micro_batch=4"])
@pytest.mark.parametrize(
    ("owner", "name", "edit"),
    [
        (fastdg.Objective, "risk", lambda function: staticmethod(negated(function))),
        (fastdg.Objective, "loss", negated),
        (dcaug, "reward", negated),
        (dcaug, "choose", with_the_views_swapped),
        (step, "select_views", with_the_views_swapped),
        (fastdg.SFA, "forward", negated),
        (fastdg.SFA, "observe", with_features_doubled),
        (sfa, "add_noise", negated),
        (sfa, "unit_noise", negated),
        (sfa.ClassCovariance, "update", with_features_doubled),
        (sfa.ClassCovariance, "sample", negated),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_edit_changes_the_loss(owner, name, edit, keys, monkeypatch):
    before = losses(keys)
    assert losses(keys) == before
    monkeypatch.setattr(owner, name, edit(getattr(owner, name)))
    assert losses(keys) != before


def test_the_step_calls_the_public_names():
    _, trainer = make_trainer(CPU, KEYS)
    learner = trainer.learners["label"]
    assert (step.select_views, type(learner.sfa), type(learner.objective)) == (
        fastdg.select_views,
        fastdg.SFA,
        fastdg.Objective,
    )


@pytest.mark.slow
def test_a_penalty_added_to_erm_in_place_is_refused_on_a_part_of_the_batch(monkeypatch):
    monkeypatch.setattr(fastdg.Objective, "loss", lambda _, features, head, batch: batch.by_domain(features).mean())
    with pytest.raises(ValueError, match="_mean_over_samples = False"):
        losses("train.micro_batch=3")
    monkeypatch.setattr(fastdg.Objective, "_mean_over_samples", False)
    no_noise = "sfa.enabled=false"
    assert losses(f"{no_noise} train.micro_batch=3")[0] == pytest.approx(losses(no_noise)[0], rel=1e-4)
