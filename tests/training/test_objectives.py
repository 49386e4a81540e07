"""The baselines in training: split over processes and micro-batches, resumed, in half precision, and combined."""

import os
import random
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from fastdg.cli import main
from fastdg.config.declared import BASELINES
from fastdg.runtime.ranks import Ranks
from tests.support.jobs import Job, last_state, untimed_metrics
from tests.support.runs import (
    OWN_UPDATE,
    SMALL_METHODS,
    gradients_seen,
    make_batch,
    make_trainer,
    metrics,
    short_run,
    train,
)
from tests.support.weights import relative_error
from tests.training.test_ranks import assert_same_job, by_part, smooth

CPU = torch.device("cpu")
SMALL = "data.batch_per_domain=3 data.image_size=16 augment.jitter=0 irm.anneal=2 mixstyle.p=0.8 groupdro.eta=1"
SMALL += f" {SMALL_METHODS}"
WITH_XI = "sfa.enabled=true sfa.adaptive=true sfa.warmup=1 sfa.update_every=2"


def snapshot(trainer):
    return {name: value.contiguous().clone() for name, value in trainer.state_dict().items()}


def head_warmup(name):
    """The classifier's first step is the head's alone."""
    return f"train.head_warmup={3 if name == 'metareg' else 1}"


def every_baseline(folder, rank):
    """Takes the place of a job's command. One process also tries micro-batches."""
    smooth(rank)
    ranks = Ranks(rank, int(os.environ["WORLD_SIZE"]))
    dist.init_process_group("gloo")
    exact = f"{SMALL} {WITH_XI} sfa.alpha=false sfa.beta=false optim.name=sgd optim.lr=0.003"
    exact += " l2a_ot.lr=1e-6"  # its generator has Adam, which magnifies rounding. Its moments are compared too
    for name in BASELINES:
        for micro_batch in (
            ("null", 4) if name != "mixstyle" else ("null",)
        ):  # 4 splits one rank's 5, and not the other's 4
            keys = f"method={name} {exact} {head_warmup(name)} train.micro_batch={micro_batch}"
            _, trainer = make_trainer(CPU, keys, ranks=ranks)
            losses = torch.stack(
                [trainer.train_step(make_batch(number, 16, CPU, ranks)).metrics["loss"] for number in (1, 2, 3, 4)]
            )
            save_file(
                snapshot(trainer) | {"label/loss/": losses}, folder / f"{name}-{ranks.count}-{micro_batch}-{rank}"
            )
    os._exit(0)


@pytest.mark.slow
def test_a_penalty_sees_the_whole_batch_however_it_is_split(tmp_path):
    for count in (1, 2):
        Job(count, [], tmp_path, partial(every_baseline, tmp_path)).succeeds()
    for name in BASELINES:
        whole, files = by_part(load_file(tmp_path / f"{name}-1-null-0")), list(tmp_path.glob(f"{name}-*"))
        assert len(files) == (3 if name == "mixstyle" else 6)
        for file in files:
            state = by_part(load_file(file))
            assert state.keys() == whole.keys()
            for part in (part for part, values in whole.items() if any(value.any() for value in values)):
                assert relative_error(state[part], whole[part]) < (2e-3 if "optimizer" in part else 1e-4), (file, part)
        torch.testing.assert_close(*(load_file(tmp_path / f"{name}-2-null-{rank}") for rank in (0, 1)), atol=0, rtol=0)


@pytest.mark.slow
def test_a_job_with_a_discriminator_and_swad_resumes_at_another_size(digits, tmp_path):
    def arguments(out, steps):
        keys = f"method=dann swad.enabled=true swad.converge=2 optim.name=sgd optim.lr=0.01 {SMALL} train.steps={steps}"
        return short_run(digits, tmp_path / out) + keys.split()

    for count, out, steps in ((1, "whole", 8), (3, "pieces", 5), (1, "pieces", 8)):
        Job(count, arguments(out, steps), tmp_path, smooth).succeeds()
    assert_same_job(tmp_path / "pieces", tmp_path / "whole")
    assert "label/objective/discriminator.0.weight" in last_state(tmp_path / "whole")
    line = untimed_metrics(tmp_path / "whole")[0]
    assert line["loss"] == line["loss_risk"] != line["loss_discriminator"]


def test_micro_batches_replay_their_noise_and_hold_one_part_at_a_time(monkeypatch):
    keys = f"method=coral {SMALL} {WITH_XI} sfa.warmup=0 model.dropout=0.3 train.micro_batch=3"
    _, trainer = make_trainer(CPU, keys)
    events = []

    def note(_module, _inputs, z):
        events.append("forward")
        z.register_hook(lambda _: events.append("backward"))

    trainer.learners["label"].model.backbone.blocks[0].register_forward_hook(note)
    replayed = gradients_seen(trainer.learners["label"])
    trainer.train_step(make_batch(1, 16, CPU))
    assert events == ["forward"] * 3 + ["forward", "backward"] * 3

    monkeypatch.setattr("fastdg.methods.step.checkpoint", lambda run, *part, **_: run(*part))
    _, stored = make_trainer(CPU, keys)
    kept = gradients_seen(stored.learners["label"])
    stored.train_step(make_batch(1, 16, CPU))
    assert relative_error(replayed, kept) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("name", BASELINES)
def test_resuming_is_exact(name):
    keys = f"method={name} {SMALL} model.dropout=0.2 {head_warmup(name)} optim.schedule=cosine train.steps=4"
    (_, whole), (_, resumed) = make_trainer(CPU, keys), make_trainer(CPU, keys)
    for number in (1, 2):
        whole.train_step(make_batch(number, 16, CPU))
    resumed.load_state_dict(snapshot(whole))
    for trainer in (whole, resumed):
        for number in (3, 4):
            trainer.train_step(make_batch(number, 16, CPU))
    torch.testing.assert_close(snapshot(resumed), snapshot(whole), atol=0, rtol=0)
    # Two restart Adam, two take turns, MetaReg waits for its warm-up, and MMD-AAE computes its head.
    steps = {"irm": 2, "vrex": 2, "dann": 2, "cdann": 2, "metareg": 2, "mmd_aae": 0}.get(name, 4)
    assert snapshot(whole)["label/optimizer/head.bias/step"] == steps


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", [name for name in BASELINES if name not in OWN_UPDATE])
def test_a_penalty_is_in_fp32_under_half_precision(name, precision, device):
    (_, full), (_, half) = (make_trainer(device, f"method={name} {SMALL}", each) for each in ("fp32", precision))
    objective, seen = half.learners["label"].objective, []
    loss = objective.loss
    objective.loss = lambda z, *rest: seen.append((z.dtype, torch.is_autocast_enabled(device.type))) or loss(z, *rest)
    batch = make_batch(1, 16, device)
    assert half.train_step(batch).metrics["loss"].item() == pytest.approx(
        full.train_step(batch).metrics["loss"].item(), rel=3e-2
    )
    assert seen == [(torch.float32, False)]


@pytest.mark.slow
@pytest.mark.parametrize("name", BASELINES)
def test_each_learns_a_small_problem(name):
    """The class is the quadrant that is bright, and the domain is the colour."""

    def batch(number):
        made = make_batch(number, 16, CPU)
        images = made.images // 3
        for image, label, domain in zip(images, made.labels.tolist(), made.domains.tolist(), strict=True):
            image[:, label // 2 * 8 :, label % 2 * 8 :][:, :8, :8] += 120
            image[domain] += 40
        return replace(made, images=images)

    # With three images a domain, MMD's estimate is mostly its bias, which is least when all features are equal.
    _, trainer = make_trainer(
        CPU, f"method={name} {SMALL} augment.flip=0 groupdro.eta=0.01 irm.anneal=45 vrex.anneal=45 mmd.gamma=0.1"
    )
    for number in range(1, 100 if "dann" in name else 51):  # its classifier trains in every other step
        trainer.train_step(batch(number))
    unseen = [batch(number) for number in range(100, 105)]
    assert torch.cat([trainer.final_model(b.images).argmax(dim=1) == b.labels for b in unseen]).float().mean() >= 0.9


def test_sfa_adds_its_term_to_any_objective():
    batch, keys = make_batch(1, 16, CPU), f"method=mmd {SMALL} sfa.enabled=true sfa.warmup=0 sfa.sigma=0 sfa.gamma=3"
    logged = make_trainer(CPU, keys)[1].train_step(batch).metrics
    assert logged["loss"].item() == pytest.approx((4 * logged["loss_risk"] + logged["loss_penalty"]).item())


def test_mixstyle_in_the_network_is_mixstyle_after_three_stages():
    _, trainer = make_trainer(CPU, f"method=mixstyle {SMALL} mixstyle.p=1 model.name=test_resnet data.image_size=32")
    _, plain = make_trainer(CPU, f"method=erm {SMALL} model.name=test_resnet data.image_size=32")
    batch, model, mixstyle = make_batch(1, 32, CPU), plain.learners["label"].model, trainer.learners["label"].objective
    samples = trainer.planner.plan(batch)[0].samples()
    for stage in (model.backbone.layer1, model.backbone.layer2, model.backbone.layer3):
        stage.register_forward_hook(lambda _m, _i, z: mixstyle.at_layer(z.flatten(2), samples).view(z.shape))
    expected = F.cross_entropy(model(trainer.views(batch)[0]), batch.labels)
    assert trainer.train_step(batch).metrics["loss"].item() == pytest.approx(expected.item(), rel=1e-6)


VIEWS = ["erm", "randaugment", "autoaugment", "trivial_wider", "dcaug_label", "dcaug_domain"]
NOISES = ["sfa.enabled=false", "sfa.enabled=true", WITH_XI]
AVERAGES = ["swad.enabled=false", "teacher.final=true", "swad.enabled=true"]
RECIPES = ["train.head_warmup=1", "optim.schedule=cosine", "model.name=test_resnet model.freeze_bn=false", "seed=1"]


@pytest.mark.slow
@pytest.mark.parametrize(("number", "objective"), list(enumerate(["erm", *BASELINES])))
def test_a_sample_of_combinations_trains(digits, tmp_path, number, objective):
    """Each list is shuffled once and dealt out, so that every value is met."""
    lists = (
        random.Random(seed).sample(each, len(each)) for seed, each in enumerate([VIEWS, NOISES, AVERAGES, RECIPES])
    )
    view, *keys = (each[(number + number // len(each) * place) % len(each)] for place, each in enumerate(lists))
    short = (
        "train.steps=4 data.backend=torch data.holdout=0.1 data.target=null data.image_size=32 data.sources=pen,neon"
    )
    if objective == "mdsdi":
        short += " model.backbones=2"
    if objective == "metareg":
        keys = [key.replace(AVERAGES[2], AVERAGES[1]) for key in keys]  # it refuses SWAD
    result = train(digits, tmp_path, f"method={view} objective.name={objective} {' '.join(keys)} {SMALL} {short}")
    losses = [line["loss"] for line in metrics(tmp_path) if "loss" in line]
    assert (
        result["objective"] == objective
        and len(losses) == 2
        and bool(result["averaged_steps"]) == (AVERAGES[2] in keys)
    )


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        *(
            (f"method={name} data.sources=pen", "compares source domains")
            for name in (
                "coral",
                "mmd",
                "vrex",
                "groupdro",
                "ccsa",
                *sorted({*OWN_UPDATE} - {"jigen", "eisnet", "sagnet"}),
            )
        ),
        *((f"method={name} data.batch_per_domain=1", "needs 2 images of each") for name in ("coral", "irm")),
        ("method=mixstyle train.micro_batch=2", "would change the result"),
        ("method=mixstyle mixstyle.layers=blocks.3 data.image_size=16", "gives a single pixel"),
        ("method=mixstyle mixstyle.layers=block.1", "unknown mixstyle.layers 'block.1'"),
        ("objective.name=mixstyle sfa.layer=blocks.2.0", "is inside 'blocks.2'"),
        ("objective.name=mdsdi", "needs model.backbones=2"),
        ("model.backbones=2 model.tune=last:1", "needs the stages of one backbone"),
        ("method=mmd_aae probe.enabled=true", "makes its own head"),
        ("method=metareg train.head_warmup=500", "beyond its own warm-up"),
        ("method=mldg model.name=test_resnet model.freeze_bn=false data.batch_per_domain=1", "on one image"),
        ("method=coral model.name=test_resnet model.freeze_bn=false train.micro_batch=4", "would change the result"),
        ("method=erm++ dcaug.reward=label augment.policy=trivial", "DCAug needs the usual teacher"),
        ("method=erm++ data.domains_per_step=2", "Set data.replacement=true"),
        ("method=metareg swad.enabled=true", "would take its warm-up for the valley"),
        *((f"method={name} data.multilabel=true", "needs one class") for name in ("eisnet", "cdann", "masf", "ccsa")),
        ("swad.enabled=true", "each name the model to keep"),
        ("method=swad train.retrain=true", "leaves no images"),
        ("objective.name=corral", "Did you mean 'coral'"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_with_its_reason(digits, tmp_path, capsys, keys, reason):
    assert main(["train", *short_run(digits, tmp_path / "run"), *keys.split()]) == 2
    assert reason in capsys.readouterr().err and not (tmp_path / "run").exists()
