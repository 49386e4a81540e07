"""`method=domainbed:NAME`, on the package in `checkout`. `tests.parity.adapter` runs DomainBed's own classes."""

import copy
import hashlib
import json
import random
import runpy
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from safetensors.torch import load, save

import fastdg
from fastdg.cli import main
from fastdg.common.errors import UserError
from fastdg.config import load_config
from fastdg.config.plugins import imported_afresh
from fastdg.engine.rehearsal import rehearse
from fastdg.methods.domainbed.state import CannotKeep, dump, restore
from fastdg.report.probe import Probe
from fastdg.report.runs import find_runs
from fastdg.run.model_file import origin, serialize_model
from fastdg.runtime.randomness import Purpose, generator, torch_seed
from fastdg.sweep.plan import plan_runs
from fastdg.sweep.recipes import load_recipe
from tests.support.jobs import last_state
from tests.support.runs import PER_DOMAIN, make_batch, make_trainer, metrics, train

CPU = torch.device("cpu")
SMALL = "data.image_size=16"


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    """The working folder is a copy of it."""
    shutil.copytree(Path(__file__).with_name("checkout"), tmp_path / "checkout")
    monkeypatch.chdir(tmp_path / "checkout")
    monkeypatch.setattr("sys.path", [each for each in sys.path if each])
    return tmp_path / "checkout"


def config_of(name, keys="", source="pacs"):
    return load_config(source, [f"method=domainbed:{name}", *keys.split()])


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("ERM", "model.name=test_resnet model.freeze_bn=false"),
        ("Restless", "model.name=test_resnet"),
        ("Twin", "objective.options.nonlinear_classifier=true"),
    ],
)
def test_it_trains_as_the_class_does_alone_and_saves_what_that_predicts(name, keys, weights, tmp_path, monkeypatch):
    keys += f" model.pretrained={weights}" * ("test_resnet" in keys)
    with imported_afresh(config_of(name)):
        config, trainer = make_trainer(CPU, f"method=domainbed:{name} {keys} model.dropout=0.2 optim.lr=1e-3")
        objective, model = trainer.learners["label"].objective, trainer.final_model
        start = copy.deepcopy(objective.theirs)
        rehearse(trainer)
        for step in range(1, 5):
            trainer.train_step(make_batch(step, 32, CPU))
        monkeypatch.setattr(sys.modules["domainbed.networks"].ResNet, "n_outputs", model.head.pooled)

    monkeypatch.setattr("torchvision.models.resnet50", lambda: copy.deepcopy(start.network[0].network))
    alone = copy.deepcopy(start)
    alone.sizes = (3, 224, 224), alone.sizes[1]
    for step in range(1, 5):
        batch = make_batch(step, 32, CPU)
        images = trainer.views.apply(batch.images, trainer.planner.plan(batch)[0].weak)
        x, y = model.normalize(images).contiguous().split(PER_DOMAIN), batch.labels.split(PER_DOMAIN)
        seed = int(generator(0, step, Purpose.OBJECTIVE).integers(2**32))
        np.random.seed(seed), random.seed(seed), torch.manual_seed(torch_seed(0, step))
        alone.update(x, y) if name == "Twin" else alone.update([*zip(x, y, strict=True)])
    torch.testing.assert_close(objective.theirs.state_dict(), alone.state_dict(), rtol=0, atol=0)

    training = origin(model, config, {"domains_seen": []}, "fp32")
    (tmp_path / "model.safetensors").write_bytes(serialize_model(model, 4, "plain", training))
    expected = alone.eval().predict(model.normalize(batch.images))
    assert "domainbed" not in sys.modules
    torch.testing.assert_close(fastdg.load(tmp_path, "cpu")(batch.images), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_a_resumed_run_is_the_uninterrupted_one_even_once_the_package_is_gone(digits, tmp_path, checkout):
    keys = f"method=domainbed:Restless {SMALL} model.dropout=0.2 objective.options.nonlinear_classifier=true"
    keys += " model.name=test_resnet"
    whole = train(digits, tmp_path / "whole", keys)
    train(digits, out := tmp_path / "parts", f"{keys} train.steps=3")
    shutil.rmtree(checkout / "domainbed")
    assert main(["train", str(out / "config.yaml"), "train.steps=6"]) == 0
    torch.testing.assert_close(
        last_state(out)["label/model/head.weight"],
        last_state(tmp_path / "whole")["label/model/head.weight"],
        rtol=0,
        atol=0,
    )
    losses = [[line["loss"] for line in metrics(each) if "loss" in line] for each in (out, tmp_path / "whole")]
    assert losses[0] == losses[1] and metrics(out)[0]["loss_domains"] == 3
    assert json.loads(
        load(last_state(out)["label/objective/_extra_state"].numpy().tobytes())["attributes"].numpy().tobytes()
    )

    shutil.rmtree(out / "plugins")
    assert fastdg.load(out, "cpu").evaluate().accuracy == whole["target_accuracy"]
    assert fastdg.open_run(out).card.hidden == ["tanh", 7, "relu"]
    assert main(["train", "demo", f"data.root={digits}", f"model.init={out}", f"out={tmp_path / 'on'}"]) == 2


@pytest.mark.slow
def test_a_head_with_hidden_layers_serves_the_reports_figures_and_an_empty_input(digits, tmp_path):
    keys = f"method=domainbed:ERM {SMALL} objective.options.nonlinear_classifier=true train.steps=2"
    train(digits, out := tmp_path / "run", f"{keys} augment.policy=trivial dcaug.reward=label")
    student = next(model for scorer, model in Probe(*find_runs(out)).dcaug.models.items() if not scorer.averaged)
    assert torch.equal(student.head.hidden[1].weight, last_state(out)["label/model/head.hidden.1.weight"])
    model = fastdg.load(out, "cpu")
    assert model.embed([]).shape == (0, student.head.pooled) and not len(model.predict([]))


@pytest.mark.slow
def test_a_class_of_ones_own_from_python_gets_a_row_of_its_own(digits, tmp_path, checkout, capsys):
    (checkout / "mine.py").write_text("from domainbed import algorithms\nclass Mine(algorithms.Restless): pass\n")
    keys = {"data.root": digits, "data.image_size": 16, "train.steps": 2, "train.device": "cpu"}
    np.random.seed(5)
    for number, method in enumerate(["domainbed:mine:Mine", "domainbed:ERM"]):
        run = fastdg.fit("demo", keys | {"method": method}, out=tmp_path / f"runs/{number}", progress=False)
        assert ("pull" in run.keys["objective.options"]) == (number == 0)
    assert np.random.rand() == np.random.RandomState(5).rand() and "cuda" not in vars(torch.Tensor)

    with (checkout / "domainbed/hparams_registry.py").open("a") as file:
        file.write("EDITED = True\n")
    with pytest.raises(UserError, match="has changed since it began"):
        fastdg.fit("demo", keys | {"method": method, "train.steps": 3}, out=run.path, progress=False)
    shutil.rmtree(checkout / "domainbed")
    assert main(["report", str(tmp_path / "runs")]) == 0
    table = capsys.readouterr().out
    assert "domainbed:mine:Mine" in table and "domainbed:ERM" in table


def test_the_registry_wins_over_a_shipped_config_and_the_user_over_both():
    def settled(config):
        return config.optim.lr, config.data.batch_per_domain, config.model.dropout, config.optim.beta1

    assert settled(config_of("ERM")) == (1e-4, 3, 0, 0.9) and settled(config_of("Twin")) == (5e-4, 2, 0, 0.5)
    assert {config_of("ERM", source=each).optim.lr for each in ("demo", "rotated_mnist", "colored_mnist")} == {2e-3}
    assert config_of("ERM", source="pacs_sfa").optim.name == "adam"
    config = config_of("Restless", "objective.options.pull=0.1")
    assert config.objective.options == {"nonlinear_classifier": "false", "pull": "0.1", "restart_at": "2"}
    assert config.out == "runs/pacs-domainbed-Restless-art_painting-seed0"

    with imported_afresh(config):
        _, erm = make_trainer(CPU, "method=domainbed:ERM optim.lr=0.25 optim.weight_decay=0.5 model.dropout=0.75")
        _, twin = make_trainer(CPU, "method=domainbed:Twin optim.lr=0.25 optim.beta1=0.125")
    erm, twin = (each.learners["label"].objective.theirs for each in (erm, twin))
    assert [erm.optimizer.defaults[key] for key in ("lr", "weight_decay")] == [0.25, 0.5]
    assert (erm.network[0].after.p, erm.hparams["batch_size"], erm.hparams["freeze_bn"]) == (0.75, PER_DOMAIN, True)
    assert [twin.optimizer.defaults[key] for key in ("lr", "betas")] == [0.25, (0.125, 0.9)]


def test_a_trial_has_the_registrys_draws_for_domainbeds_seed(digits, checkout):
    registry = runpy.run_path(str(checkout / "domainbed/hparams_registry.py"))
    grid = {"data.root": [str(digits)], "data.target": ["pen"], "seed": ["1"], "model.name": ["test_resnet"]}
    grid["method"] = ["domainbed:Restless", "domainbed:Twin"]
    runs = plan_runs(replace(load_recipe("pacs"), trials=3), grid, None)
    assert [(run.name, run.trial) for run in runs] == [(name, n) for n in range(3) for name in grid["method"]]
    for run in runs[2:]:
        seed = int(hashlib.md5(str((run.trial, 1)).encode()).hexdigest(), 16) % 2**31
        drawn = registry["random_hparams"](run.name.partition(":")[2], "PACS", seed)
        expected = {"data.batch_per_domain": drawn["batch_size"], "model.dropout": drawn["resnet_dropout"]}
        if "pull" in drawn:
            expected |= {"optim.lr": drawn["lr"], "optim.weight_decay": drawn["weight_decay"]}
            assert float(run.keys["objective.options"]["pull"]) == pytest.approx(drawn["pull"], rel=1e-7)
        else:
            expected |= {"optim.lr": 5e-4, "optim.weight_decay": 0}
        assert {key: run.keys[key] for key in expected} == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("", "", "names no class"),
        ("Restles", "", "Did you mean 'Restless'"),
        ("Homemade", "", "never calls `networks.Featurizer`"),
        ("ERM", "optim.schedule=cosine", "makes its own optimisers. Set optim.schedule=constant"),
        ("ERM", "optim.beta1=0.5", "optim.beta1=0.5 cannot take effect"),
        ("Twin", "optim.weight_decay=0.1", "optim.weight_decay=0.1 cannot take effect"),
        ("ERM", "model.tune=head", "decides what trains"),
        ("ERM", "model.feature_scale=8", "makes its own head"),
        ("ERM", "sfa.enabled=true", "its own loss"),
        ("ERM", "sam.kind=sam", "its own loss"),
        ("ERM", "train.precision=bf16", "Set train.precision=fp32"),
        ("ERM", "data.sampling=images", "needs every source"),
        ("ERM", "objective.options.lr=1", "Use optim.lr"),
        ("ERM", "objective.options.resnet18=true", "Use model.name"),
        ("ERM", "objective.options.for_another=2", "reads no hyperparameter 'for_another'"),
        ("Restless", "objective.options.pul=2", "Did you mean 'pull'"),
        ("Restless", "objective.options.pull=much", "of the kind of its default"),
    ],
)
def test_a_key_that_cannot_take_effect_is_refused(name, keys, message):
    with pytest.raises(UserError, match=message):
        config_of(name, keys)


def test_a_missing_package_is_explained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="add the clone's folder to PYTHONPATH"):
        config_of("ERM")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ERM coral.gamma=3", "coral.gamma is for fastdg's own coral"),
        ("Stubborn model.name=test_resnet model.freeze_bn=false", "Set model.freeze_bn=true"),
        ("Noisy", "draws random numbers"),
        ("Doubled", "not one backbone followed by linear layers"),
        ("Wider", "reads 4 channels"),
        ("Cycling", "self.turns is a cycle, which a checkpoint cannot hold"),
        ("Switching", "self.activation was set to relu after __init__"),
    ],
)
def test_what_could_not_be_saved_or_resumed_is_refused_before_the_first_step(name, message):
    with pytest.raises(UserError, match=message), imported_afresh(config_of("ERM")):
        rehearse(make_trainer(CPU, f"method=domainbed:{name} {SMALL}")[1])


def test_restored_tensors_share_what_they_shared():
    first, second = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    first.row, first.same, first.coarse = first.weight.data[1], [first.bias], torch.ones(2).bfloat16()
    first.weight.grad = torch.rand(2, 3)
    restore(second, dump(first, CPU, "mark"), CPU, [], None)
    assert second.same[0] is second.bias and torch.equal(second.weight.grad, first.weight.grad)
    second.row.zero_()
    assert torch.equal(second.weight[0], first.weight[0]) and not second.weight[1].any() and first.weight[1].any()


@pytest.mark.parametrize(
    "kind", ["pathlib:Path", "torch.fx.graph_module:GraphModule", "lazy:itself.Late", "builtins:module"]
)
def test_a_file_can_name_no_other_class_and_reach_into_no_module(kind, monkeypatch):
    lazy, asked, holder = ModuleType("lazy"), [], torch.nn.Identity()
    lazy.itself, lazy.__getattr__ = lazy, lambda name: asked.append(name) if name == "Late" else getattr(object, name)
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    holder.kept = lazy
    tensors = load(dump(holder, CPU, "mark").numpy().tobytes())
    stored = json.loads(tensors["attributes"].numpy().tobytes())
    stored["root"]["vars"]["kept"] = {"is": "object", "id": -1, "class": kind, "vars": {}}
    altered = save(tensors | {"attributes": as_tensor(json.dumps(stored).encode())})
    with pytest.raises(CannotKeep, match=r"self\.kept is a .* that was made after __init__"):
        restore(holder, as_tensor(altered), CPU, [], None)
    assert not asked and lazy.itself is lazy


def as_tensor(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
