"""An algorithm, which takes the step into its own hands: its networks, its optimisers and its mistakes."""

import os
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fastdg
from fastdg.cli import main
from fastdg.engine.start_up import _fullest_trial
from fastdg.runtime.ranks import Ranks
from tests.support.jobs import Job, last_state
from tests.support.runs import OWN_UPDATE, SMALL_METHODS, make_batch, make_trainer, short_run, train
from tests.support.weights import relative_error
from tests.training.test_objectives import WITH_XI, snapshot
from tests.training.test_ranks import by_part, smooth

CPU = torch.device("cpu")
PLAIN = "risk = step.risk(step.images); step.descend(risk); return risk"
COMBINED = ("erm", "cdann", "crossgrad", "eisnet", "masf", "metareg", "mldg", "sagnet")
WITH_LIVE_NORMS = ("ddaig", "mldg", "coral", "mixup", "erm++")
SMALL = f"data.image_size=16 augment.jitter=0 {SMALL_METHODS}"


@pytest.fixture
def plugin(tmp_path):
    def written(update="return super().update(step)", more=""):
        lines = "\n        ".join(update.split("; "))
        (tmp_path / "own.py").write_text(
            "import fastdg, torch\n"
            "class Own(fastdg.Algorithm):\n"
            "    def __init__(self, setup):\n"
            "        super().__init__(setup)\n"
            "        self.view = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1), torch.nn.BatchNorm2d(3))\n"
            f"    {more}\n" + (f"    def update(self, step):\n        {lines}\n" if update else "")
        )
        return f"method=erm objective.name={tmp_path}/own.py:Own"

    return written


def trained(keys, steps=4, precision="fp32", device=CPU):
    _, trainer = make_trainer(device, f"{SMALL} {keys}", precision)
    for number in range(1, steps + 1):
        trainer.train_step(make_batch(number, 16, device))
    return trainer


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        f"{WITH_XI} model.dropout=0.2 train.head_warmup=1 optim.schedule=cosine train.steps=5 teacher.final=true",
        f"{WITH_XI} model.name=test_resnet model.freeze_bn=false data.image_size=32 sfa.layer=layer2",
        f"{WITH_XI} sfa.alpha=false sfa.beta=false train.micro_batch=4 model.tune=last:2",
        "dcaug.reward=label augment.policy=trivial dcaug.lam=0.2 optim.layer_decay=0.5",
        "sam.kind=sagm miro.enabled=true sfa.enabled=true sfa.warmup=1 sfa.sigma=0 train.micro_batch=4",
    ],
)
def test_the_plain_update_is_the_usual_step(plugin, keys):
    keys += " optim.name=sgd optim.lr=0.01"
    ours, usual = (snapshot(trained(f"{method} {keys}")) for method in (plugin(PLAIN), "method=erm"))
    for part, values in by_part(usual).items():
        if any(value.any() for value in values):
            assert relative_error(by_part({name: ours[name] for name in usual})[part], values) < 1e-4, part


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", OWN_UPDATE)
def test_half_precision_moves_the_weights_as_fp32_does(name, precision, device):
    moves = []
    for each in ("fp32", precision):
        _, trainer = make_trainer(device, f"method={name} {SMALL} optim.name=sgd optim.lr=0.01", each)
        trainer.scaler = torch.amp.GradScaler(device.type, 256, enabled=each == "fp16")
        start = snapshot(trainer)
        for number in (1, 2, 3):
            trainer.train_step(make_batch(number, 16, device))
        moves.append([value - start[key] for key, value in snapshot(trainer).items() if key.startswith("label/model/")])
    assert 0 < relative_error(*moves) < 0.3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mldg", "crossgrad", "masf"])
def test_an_overflow_skips_the_step_and_leaves_the_losses_finite(name):
    _, trainer = make_trainer(CPU, f"method={name} {SMALL}", "fp16")
    trainer.scaler = torch.amp.GradScaler("cpu", 2.0**40)
    before = [parameter.clone() for parameter in trainer.final_model.parameters()]
    assert trainer.train_step(make_batch(1, 16, CPU)).values.isfinite().all()
    assert all(map(torch.equal, before, trainer.final_model.parameters())) and trainer.scaler.get_scale() == 2.0**39


@pytest.mark.slow
@pytest.mark.parametrize("name", OWN_UPDATE)
def test_sam_with_no_distance_changes_nothing(name):
    plain, with_sam = (snapshot(trained(f"method={name} sam.kind={kind} sam.rho=0", 3)) for kind in ("none", "sam"))
    torch.testing.assert_close(with_sam, plain, atol=0, rtol=0)


@pytest.mark.parametrize(("keys", "phase"), [("cdann cdann.discriminator_steps=5", True), ("l2a_ot", "generating")])
def test_the_checks_at_start_up_take_the_step_that_does_the_most(keys, phase):
    trainer = trained(f"method={keys}", 0)
    assert _fullest_trial(trainer, range(1, 20), {}).phase.of_method == phase


def test_own_optimisers_follow_the_schedule_and_the_backbones_share():
    trainer = trained("method=crossgrad optim.lr=0.1 optim.backbone_lr_scale=0.5 optim.warmup=10", steps=2)
    groups = trainer.learners["label"].own_optimizers["domain"].param_groups
    assert [(len(group["params"]), group["lr"]) for group in groups] == [
        (8, pytest.approx(0.01)),
        (2, pytest.approx(0.02)),
    ]


@pytest.mark.slow
def test_while_only_the_head_trains_a_generator_still_learns_through_the_backbone():
    start, held, free = (
        snapshot(trained(f"method=ddaig train.head_warmup={warmup}", steps))
        for warmup, steps in ((1, 0), (1, 1), (0, 1))
    )
    backbone, generator = "label/model/backbone.blocks.0.0.weight", "label/objective/generator.local.0.weight"
    assert torch.equal(held[backbone], start[backbone]) and not torch.equal(free[backbone], start[backbone])
    assert torch.equal(held[generator], free[generator]) and not torch.equal(held[generator], start[generator])


@pytest.mark.slow
def test_an_inner_step_leaves_no_trace_in_batch_norm(caplog):
    trainer = trained("method=mldg mldg.updates_bn=true model.name=test_resnet model.freeze_bn=false", steps=1)
    assert trainer.final_model.backbone.bn1.num_batches_tracked == 3  # of its six passes
    assert "mldg runs the network on some sources at a time" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", OWN_UPDATE)
def test_each_stays_finite_at_its_own_sizes_under_the_sfa_papers_sgd(name):
    keys = "optim.name=sgd optim.lr=0.01 data.image_size=16 ddaig.warmup=1 l2a_ot.warmup=2 epi_fcr.warmup=1"
    _, trainer = make_trainer(CPU, f"method={name} {keys}")
    for number in range(1, 13):
        logged = trainer.train_step(make_batch(number, 16, CPU)).metrics
        assert all(value.abs().max() < 100 for key, value in logged.items() if key.startswith("loss")), number


@pytest.mark.slow
@pytest.mark.parametrize("name", ["metareg", "cdann", "mldg"])
def test_sfa_counts_one_batch_in_every_step(name):
    trainer = trained(f"method={name} {WITH_XI} sfa.warmup=0 sfa.update_every=3", steps=3)
    sfa = trainer.learners["label"].sfa
    assert torch.equal(sfa.window_labels, torch.cat([make_batch(number, 16, CPU).labels for number in (1, 2, 3)]))
    assert sfa.window.any(dim=1).all() and sfa.covariance.matrix(1).any()


def with_live_batch_norm(folder, rank):
    smooth(rank)
    ranks = Ranks(rank, int(os.environ["WORLD_SIZE"]))
    dist.init_process_group("gloo")
    for name in WITH_LIVE_NORMS:
        keys = f"method={name} {SMALL} model.name=test_resnet model.freeze_bn=false data.image_size=32"
        _, trainer = make_trainer(CPU, f"{keys} optim.name=sgd optim.lr=1e-3 mldg.updates_bn=true", ranks=ranks)
        for number in (1, 2):
            trainer.train_step(make_batch(number, 32, CPU, ranks))
        save_file(snapshot(trainer), folder / f"{name}-{ranks.count}-{rank}")
    os._exit(0)


@pytest.mark.slow
def test_two_processes_share_the_batch_norm_of_every_network(tmp_path):
    for count in (1, 2):
        Job(count, [], tmp_path, partial(with_live_batch_norm, tmp_path)).succeeds()
    for name in WITH_LIVE_NORMS:
        one, two = (by_part(load_file(tmp_path / f"{name}-{count}-0")) for count in (1, 2))
        for part in one:
            assert relative_error(two[part], one[part]) < (5e-3 if "optimizer" in part else 1e-4), (name, part)


def consistency(weak, wider, labels, student, teacher):
    return (student(wider) - teacher(weak)).square().mean()


def with_everything_added(folder, rank):
    smooth(rank)
    ranks = Ranks(rank, int(os.environ["WORLD_SIZE"]))
    dist.init_process_group("gloo")
    keys = f"{SMALL} {WITH_XI} sfa.alpha=false sfa.beta=false optim.name=sgd optim.lr=0.003 augment.policy=trivial"
    keys += f" sam.kind=sagm miro.enabled=true hooks.loss={__name__}:consistency"
    keys += " train.micro_batch=4" * (ranks.count > 1)  # it splits one rank's 5, and not the other's 4
    for name in COMBINED:
        _, trainer = make_trainer(CPU, f"method={name} {keys}", ranks=ranks)
        logged = [trainer.train_step(make_batch(number, 16, CPU, ranks)).values for number in (1, 2, 3)]
        save_file(snapshot(trainer) | {"label/logged/": torch.cat(logged)}, folder / f"{name}-{ranks.count}-{rank}")
    os._exit(0)


@pytest.mark.slow
def test_sam_miro_and_a_loss_on_both_views_act_alike_however_the_batch_is_split(tmp_path):
    for count in (1, 2):
        Job(count, [], tmp_path, partial(with_everything_added, tmp_path)).succeeds()
    for name in COMBINED:
        one, two = (by_part(load_file(tmp_path / f"{name}-{count}-0")) for count in (1, 2))
        for part in (part for part, values in one.items() if any(value.any() for value in values)):
            assert relative_error(two[part], one[part]) < (2e-3 if "optimizer" in part else 1e-4), (name, part)
        torch.testing.assert_close(*(load_file(tmp_path / f"{name}-2-{rank}") for rank in (0, 1)), atol=0, rtol=0)


@pytest.mark.slow
def test_too_few_images_for_the_processes_are_refused(digits, tmp_path):
    job = Job(2, [*short_run(digits, tmp_path / "run"), "method=mldg", "data.batch_per_domain=1"], tmp_path)
    assert set(job.wait()) == {2} and "too few for 2 processes" in job.stderr()


@pytest.mark.slow
def test_a_run_with_tuned_extra_networks_resumes_and_stores_only_what_trains(digits, tmp_path):
    keys = f"method=epi_fcr {SMALL} model.tune=last:1 data.backend=torch"
    for out, steps in (("whole", 6), ("pieces", 3), ("pieces", 6)):
        train(digits, tmp_path / out, f"{keys} train.steps={steps}")
    whole = last_state(tmp_path / "whole")
    torch.testing.assert_close(last_state(tmp_path / "pieces"), whole, atol=0, rtol=0)
    assert "label/optimizers/specialists/objective.specialists.2.head.bias/exp_avg" in whole
    assert any("specialists.0.backbone.blocks.3" in name for name in whole)
    assert not any("blocks.2" in name for name in whole)


@pytest.mark.slow
def test_a_model_of_two_backbones_is_saved_used_and_trained_on(digits, tmp_path, capsys):
    onnxruntime = pytest.importorskip("onnxruntime")
    keys = "method=mdsdi model.name=test_resnet train.steps=2 data.backend=torch"
    result = train(digits, run := tmp_path / "run", keys)
    with safe_open(run / "model.safetensors", "pt") as file:
        assert file.metadata()["fastdg_format"] == "4"
        assert not torch.equal(*(file.get_tensor(f"{part}.conv1.0.weight") for part in ("first", "second")))
    model, images = fastdg.load(run), torch.rand(2, 3, 32, 32)
    assert main(["export", str(run), "--onnx", str(tmp_path / "m.onnx")]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (logits,) = session.run(None, {session.get_inputs()[0].name: images.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), model(images), atol=1e-4, rtol=1e-4)

    explain = ["explain", str(run), str(next((digits / "pen").glob("*/*"))), "--out", str(tmp_path / "map.png")]
    assert main(explain) == 2 and "two backbones" in (said := capsys.readouterr().err)
    assert main([*explain, "--layer", said.rpartition("such as ")[2].strip().rstrip(".")]) == 0

    train(digits, tmp_path / "more", f"{keys} model.init={run} train.steps=1")
    first_line = (tmp_path / "more/metrics.jsonl").read_text().splitlines()[0]
    assert f'"val_accuracy": {result["val_accuracy"]}' in first_line
    assert main(["train", *short_run(digits, tmp_path / "one"), "model.name=test_resnet", f"model.init={run}"]) == 2
    assert "set model.backbones=2" in capsys.readouterr().err


def test_an_algorithm_trains_on_what_its_mix_gives(plugin):
    darker = "def mix(self, images, batch): return images / 510, batch.labels"
    own, default, usual = (
        snapshot(trained(each(), 2))
        for each in (partial(plugin, PLAIN, darker), partial(plugin, "", darker), partial(plugin, ""))
    )
    name = "label/model/head.weight"
    assert torch.equal(own[name], default[name]) and not torch.equal(own[name], usual[name])


def test_the_gradient_of_a_learned_view_leaves_its_graph_whole(plugin):
    update = "x = step.run(self.view, step.images); loss = step.risk(x); slope = step.gradient(loss, x)[x]"
    update += "; step.descend((x * slope).sum(), 'view'); return loss"
    direct = "loss = step.risk(step.run(self.view, step.images)); step.descend(loss, 'view'); return loss"
    ours, expected = (snapshot(trained(plugin(each, VIEW % ""), 1)) for each in (update, direct))
    name = "label/optimizers/view/objective.view.0.weight/exp_avg"
    assert relative_error([ours[name]], [expected[name]]) < 1e-5


def test_an_objective_may_still_have_helpers_of_these_names(tmp_path):
    (tmp_path / "old.py").write_text(
        "import fastdg\nclass Old(fastdg.Objective):\n    optimizers = 3\n    def update(self): raise ValueError\n"
    )
    ours, usual = (
        snapshot(trained(f"method=erm objective.name={name}", 1)) for name in (f"{tmp_path}/old.py:Old", "erm")
    )
    torch.testing.assert_close(ours, usual)


def test_what_an_objectives_loss_leaves_out_steps_with_a_gradient_of_zero(digits, tmp_path):
    (tmp_path / "apart.py").write_text(
        "import fastdg, torch\n"
        "class Apart(fastdg.Objective):\n"
        "    def __init__(self, setup):\n"
        "        super().__init__(setup)\n"
        "        self.head = torch.nn.Linear(setup.features, setup.classes)\n"
        "    def loss(self, features, head, batch):\n"
        "        return self.risk(features.detach(), self.head, batch)\n"
    )
    keys = f"method=erm objective.name={tmp_path}/apart.py:Apart optim.name=sgd optim.lr=0.1 optim.weight_decay=1"
    before, after = (snapshot(trained(keys, steps)) for steps in (0, 1))
    for name in ("label/model/head.weight", "label/model/backbone.blocks.0.0.weight"):
        torch.testing.assert_close(after[name], 0.9 * before[name])
    train(digits, tmp_path / "run", f"{keys} train.steps=1 data.backend=torch")  # its trial step has a spare objective


def test_draws_reach_the_device_in_any_order_of_memory():
    batch = trained("method=erm", 0).planner.plan(make_batch(1, 16, CPU))[0].samples()
    assert batch.tensor(np.arange(3.0)[::-1]).tolist() == [2, 1, 0]


VIEW = "def optimizers(self): return {'view': self.optimizer_for(self.view%s)}"


@pytest.mark.parametrize(
    ("update", "more", "keys", "reason"),
    [
        ("", VIEW % "", "", "they would never step"),
        ("return super().update(step)", VIEW % ", rate=1", "", "has no key 'rate'"),
        ("return super().update(step)", VIEW % ", lr=-1", "", "optim.lr=-1 is out of range"),
        ("return super().update(step)", "def optimizers(self): return {'view': None}", "", "from `optimizer_for`"),
        ("loss = step.domain_risk(0); step.descend(loss); return loss", "", "miro.enabled=true", "or MIRO's term"),
        ("step.descend(step.risk(step.images), 'veiw')", VIEW % "", "", "Did you mean 'view'"),
        ("step.descend(step.risk(step.images), 'view')", VIEW % "", "", "for none of its parameters"),
        ("super().update(step); super().update(step)", "", "", "steps twice"),
        ("step.descend_again(step.risk(step.images))", "", "", "after the classifier's first step"),
        ("super().update(step)", "", "", "must give a scalar tensor"),
        ("loss = step.domain_risk(0); step.descend(loss); return loss", "", "sfa.enabled=true", "without SFA's noise"),
        ("step.run(self.view, step.images)", "", "train.micro_batch=2", "would see only a part of the batch"),
        ("step.risk(torch.cat([step.images] * 2))", "", "", "step's 12 images, not 24"),
        ("step.run(self.veiw, step.images)", "", "", "own.py, line 8"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(digits, tmp_path, capsys, plugin, update, more, keys, reason):
    assert main(["train", *short_run(digits, tmp_path / "run"), *plugin(update, more).split(), *keys.split()]) == 2
    assert reason in capsys.readouterr().err and not (tmp_path / "run").exists()
