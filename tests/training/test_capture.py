"""A captured step gives the step's own values, and its check at start-up notices one that does not."""

import logging
from dataclasses import replace

import pytest
import torch

from fastdg.config.declared import BASELINES
from fastdg.engine import capture, plan
from fastdg.engine import trainer as trainer_module
from fastdg.runtime import graphs
from tests.support.graphs import Taping
from tests.support.runs import SMALL_METHODS, make_batch, make_trainer

SMALL = "data.image_size=16 augment.jitter=0 sfa.warmup=2 sfa.update_every=2 dcaug.lam=0.3 teacher.decay=0.7"
SCHEDULED = "optim.schedule=cosine optim.warmup=2 train.steps=7 train.head_warmup=1 model.dropout=0.2"


@pytest.fixture(autouse=True)
def recorder(monkeypatch, request):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(capture, "Recorder", Taping)


def snapshot(trainer):
    return {name: value.clone() for name, value in trainer.state_dict().items()}


def train(trainer, numbers):
    results = [trainer.train_step(make_batch(number, 16, trainer.runtime.device)) for number in numbers]
    return [(result.metrics, result.chose_wider) for result in results]


def references(device, keys, precision="fp32"):
    return [make_trainer(device, f"{SMALL} {keys}", precision, cuda_graphs=True)[1] for _ in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "precision", "phases"),
    [
        ("method=erm optim.name=sgd", "fp32", 2),
        ("method=teach_dcaug_sfa augment.jitter=0.3", "fp32", 4),
        ("method=teach_dcaug_sfa dcaug.reward=mixed_ema dcaug.per_sample=false train.micro_batch=4", "fp32", 4),
        ("method=sfa_a sfa.update_every=1 sfa.warmup=0 objective.name=groupdro swad.enabled=true", "fp32", 2),
        ("method=sfa_s objective.name=dann model.name=test_resnet model.freeze_bn=false", "fp32", 4),
        ("method=sfa_a objective.name=mixup model.name=test_resnet model.freeze_bn=false", "fp32", 4),
        ("method=sagnet", "fp16", 2),
        ("method=teach_dcaug", "fp16", 2),
        ("method=teach_dcaug_sfa model.name=test_vit model.tune=lora:2 optim.layer_decay=0.5", "fp32", 4),
        ("method=sagm miro.enabled=true objective.name=groupdro model.tune=last:2", "fp16", 2),
        (f"method=cdann sam.kind=sam miro.enabled=true sfa.enabled=true {SMALL_METHODS}", "fp16", 4),
        ("method=mixup train.micro_batch=4", "fp32", 2),
        ("method=sam sfa.enabled=true model.name=test_resnet model.freeze_bn=false model.tune=last:3", "fp32", 3),
    ],
)
def test_replays_train_as_the_step_does_through_warm_ups_and_a_schedule(keys, precision, phases, device):
    captured, plain = references(device, f"{SCHEDULED} {keys}", precision)
    capture.capture(captured, range(1, 8))
    assert len(captured.graphs) == phases
    exactly = {"atol": 0, "rtol": 0} if device.type == "cpu" else {"atol": 2e-2, "rtol": 2e-2}
    torch.testing.assert_close(snapshot(captured), snapshot(plain), atol=0, rtol=0)
    ours, theirs = (train(trainer, range(1, 8)) for trainer in (captured, plain))
    torch.testing.assert_close(
        ours if device.type == "cpu" else ours[:2], theirs if device.type == "cpu" else theirs[:2], **exactly
    )
    if device.type == "cpu":
        torch.testing.assert_close(snapshot(captured), snapshot(plain), **exactly)


@pytest.mark.slow
def test_a_run_resumes_into_the_graphs_that_it_still_needs():
    resumed, whole = references(torch.device("cpu"), f"{SCHEDULED} method=teach_dcaug_sfa")
    train(whole, range(1, 4))
    resumed.load_state_dict(snapshot(whole))
    capture.capture(resumed, range(4, 8))
    assert {(phase.head_only, phase.noisy) for phase in resumed.graphs} == {(False, True)}
    torch.testing.assert_close(*(train(trainer, range(4, 8)) for trainer in (resumed, whole)), atol=0, rtol=0)
    torch.testing.assert_close(snapshot(resumed), snapshot(whole), atol=0, rtol=0)


def test_the_check_may_look_past_the_end_of_a_schedule():
    keys = f"{SMALL} method=erm optim.schedule=cosine optim.warmup=1 train.steps=1"
    _, trainer = make_trainer(torch.device("cpu"), keys, cuda_graphs=True)
    capture.capture(trainer, range(1, 2))
    assert trainer.graphs


def stale_images(monkeypatch, trainer):
    call = graphs.Graph.__call__
    monkeypatch.setattr(graphs.Graph, "__call__", lambda graph, _, plan: call(graph, graph._images, plan))


def stale_plan(monkeypatch, trainer):
    call, first = graphs.Graph.__call__, {}
    monkeypatch.setattr(graphs.Graph, "__call__", lambda graph, x, plan: call(graph, x, first.setdefault(graph, plan)))


def rates_on_the_host(monkeypatch, trainer):
    set_rates = trainer_module.set_rates
    monkeypatch.setattr(trainer_module, "set_rates", lambda groups, rates: set_rates(groups, rates.tolist()))


def a_moved_teacher(monkeypatch, trainer):
    teacher = trainer.learners["label"].teacher
    record = Taping.record

    def recording(recorder, function):
        with monkeypatch.context() as patch:
            patch.setattr(teacher, "_own", [tensor.clone() for tensor in teacher._own])
            return record(recorder, function)

    monkeypatch.setattr(Taping, "record", recording)


def frozen_noise(monkeypatch, trainer):
    call = graphs.Graph.__call__
    monkeypatch.setattr(graphs.Graph, "__call__", lambda *given: torch.manual_seed(0) and call(*given))


def a_capture_that_fails(monkeypatch, trainer):
    def failing(recorder, function):
        with monkeypatch.context() as patch:
            patch.setattr(trainer.scaler, "update", lambda: 1 / 0)
            function()

    monkeypatch.setattr(Taping, "record", failing)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", [stale_images, stale_plan, rates_on_the_host, a_moved_teacher, frozen_noise, a_capture_that_fails]
)
def test_a_faulty_graph_is_noticed_and_leaves_no_trace(fault, monkeypatch, caplog):
    precision = "fp16" if fault is a_capture_that_fails else "fp32"
    tried, plain = references(torch.device("cpu"), "method=teach_dcaug_sfa", precision)
    with monkeypatch.context() as patch:
        fault(patch, tried)
        capture.capture(tried, range(1, 5))
    assert not tried.graphs
    assert [record.levelname for record in caplog.records if "without a CUDA graph" in record.message] == ["WARNING"]
    torch.testing.assert_close(*(train(trainer, range(1, 5)) for trainer in (tried, plain)), atol=0, rtol=0)
    torch.testing.assert_close(snapshot(tried), snapshot(plain), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(BASELINES.keys() - {"mixstyle", "epi_fcr"}))
def test_each_baselines_replays_train_as_its_step_does_and_read_nothing_from_the_host(name, monkeypatch):
    keys = f"method={name} {SMALL_METHODS} irm.anneal=2 optim.schedule=cosine train.steps=4 augment.flip=0"
    captured, plain = references(torch.device("cpu"), keys)
    samples = plan.Plan.samples
    monkeypatch.setattr(plan.Plan, "samples", lambda *given: replace(samples(*given), step=None, rng=None))
    capture.capture(captured, range(1, 5))
    phases = dict.fromkeys(["irm", "vrex", "dann", "cdann", "ddaig", "metareg"], 2) | {"l2a_ot": 3}
    assert len(captured.graphs) == phases.get(name, 1)
    torch.testing.assert_close(*(train(trainer, range(1, 5)) for trainer in (captured, plain)), atol=0, rtol=0)
    torch.testing.assert_close(snapshot(captured), snapshot(plain), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        *((f"method={name}", f"the draws of {name} decide") for name in ("mixstyle", "epi_fcr")),
        ("method=coral train.micro_batch=4", "with train.micro_batch"),
        ("method=erm train.profile=true", "train.profile=true names the stages"),
    ],
)
def test_what_cannot_be_captured_says_why(keys, reason, caplog):
    _, trainer = make_trainer(torch.device("cpu"), f"{SMALL} {keys}", cuda_graphs=True)
    with caplog.at_level(logging.INFO, "fastdg"):
        capture.capture(trainer, range(1, 3))
    assert not trainer.graphs and reason in caplog.text
