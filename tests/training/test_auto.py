"""The config `auto`: what it chooses, that it says so, and that a run or a sweep keeps those choices."""

import json
import shutil
from dataclasses import asdict
from types import SimpleNamespace

import pytest

from fastdg.cli import main
from fastdg.config import load_config
from fastdg.config.checks import flatten
from fastdg.config.schema import ModelConfig
from fastdg.data.index.building import build_index
from fastdg.engine.trainer import Trainer
from fastdg.models.rates import suited_rate
from fastdg.recipe import auto
from fastdg.recipe.advice import advise
from fastdg.recipe.auto import for_device
from fastdg.recipe.auto.budget import Costs, Work, fit_into
from fastdg.run import Run
from fastdg.runtime.ranks import ALONE
from tests.support.jobs import Job

pytestmark = pytest.mark.usefixtures("cache")

COSTS = Costs(once=10, probed_image=0.1, step=2, evaluation=5)
NO_SEARCH = "augment.flip=0 augment.jitter=0 augment.gray=0 augment.exclude=null"  # searching takes seconds
BOTH = ("train.steps", "probe.images")
ALL = (*BOTH, "probe.views")


@pytest.mark.parametrize(
    ("seconds", "wanted", "auto_keys", "expected"),
    [
        (10_000, Work(1000, None, 500), BOTH, Work(1000, None, 500)),
        (500, Work(1000, None, 500), BOTH, Work(212, None, 500)),  # (500 − 10 − 50 − 3 × 5) / 2
        (500, Work(1000, 50, 500), BOTH, Work(205, 50, 500)),  # and 3 evaluations more
        (500, Work(1000, None, 9000), BOTH, Work(162, None, 1500)),
        (500, Work(1000, None, 3000), ["train.steps"], Work(87, None, 3000)),
        (500, Work(1000, None, 9000), ["probe.images"], Work(1000, None, 1500)),
        (500, Work(0, None, 9000), BOTH, Work(0, None, 4850)),
        (40, Work(1000, None, 9000), BOTH, Work(0, None, 250)),
        (1, Work(1000, None, 9000), BOTH, Work(0, None, 35)),
        (1, Work(1000, None, 0), BOTH, Work(10, None, 0)),
        (500, Work(0, None, 900, 4), ALL, Work(0, None, 900, 4)),
        (500, Work(0, None, 1500, 4), ALL, Work(0, None, 1500, 2)),  # views go first
        (500, Work(0, None, 9000, 4), ALL, Work(0, None, 2425, 1)),  # and then images, but not the last view
        (500, Work(0, None, 9000, 4), BOTH, Work(0, None, 970, 4)),
    ],
)
def test_the_work_that_fits(seconds, wanted, auto_keys, expected):
    assert fit_into(seconds, wanted, COSTS, auto_keys, classes=7) == expected


def test_the_probe_s_fit_counts():
    costs = COSTS._replace(fitted_image=0.1)
    assert fit_into(500, Work(0, None, 9000), costs, BOTH, classes=7) == Work(0, None, 2425)


def chosen(root, keys="", name="auto"):
    config = load_config(name, [f"data.root={root}", "data.image_size=28", "train.device=cpu", *keys.split()])
    config, *_ = auto.settle(auto.before_the_data(config, None), build_index(root, config.data), None, None, ALONE)
    assert not config.unsized
    return config


@pytest.mark.slow
def test_the_strong_backbone_gets_a_sample_before_a_weak_one_gets_everything(digits, monkeypatch):
    def on_a_device_where_an_image_takes(seconds):
        def costs(config, *_):
            return Costs(0, seconds if config.model.name == for_device.STRONG else seconds / 3, 1e3, 0)

        monkeypatch.setattr(for_device, "measure_costs", costs)
        config = chosen(digits, NO_SEARCH)
        return config.model.name, config.data.image_size, config.probe.images, config.probe.views

    monkeypatch.setattr(for_device, "time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr(auto, "time", for_device.time)
    assert on_a_device_where_an_image_takes(0.01) == (for_device.STRONG, 32, None, 4)
    assert on_a_device_where_an_image_takes(2) == (for_device.STRONG, 32, 144, 1)  # in 576 seconds
    assert on_a_device_where_an_image_takes(6) == (for_device.SMALL, 28, 144, 1)


def test_a_probe_s_features_are_bounded_without_a_budget_too(digits, monkeypatch):
    monkeypatch.setattr(for_device, "MOST_FEATURES", 400)
    keys = f"{NO_SEARCH} train.minutes=null model.name=test_vit"
    probes = [chosen(digits, f"{keys} {more}").probe for more in ("", "model.tune=head")]
    assert [(probe.images, probe.views) for probe in probes] == [(200, 1), (None, 0)]


@pytest.mark.slow
def test_a_method_is_timed_after_its_warm_up(digits, tmp_path, monkeypatch):
    timed, train_step = set(), Trainer.train_step
    monkeypatch.setattr(Trainer, "train_step", lambda self, batch: timed.add(batch.step) or train_step(self, batch))
    chosen(digits, f"{NO_SEARCH} model.name=test_vit data.image_size=32 method=l2a_ot l2a_ot.width=4 l2a_ot.warmup=70")
    assert timed == {71}


@pytest.mark.slow
def test_the_target_has_no_say(digits, tmp_path):
    root = shutil.copytree(digits, tmp_path / "data")
    target = sorted(root.iterdir())[0]
    keys = f"data.target={target.name} train.minutes=null model.name=test_vit"
    before = chosen(root, keys)
    for image in list(target.glob("*/*")):
        for copy in range(30):
            image.with_stem(f"{image.stem}-{copy}").symlink_to(image)
    assert chosen(root, keys) == before and before.data.holdout == 0.2
    assert chosen(root, f"{keys} data.target=null").data.holdout == 0.088  # 300 of 3,400


@pytest.mark.parametrize(("keys", "every"), [("", 150), ("method=swad", 15), ("train.minutes=null", 15)])
def test_evaluations_are_few_only_to_save_time(digits, tmp_path, monkeypatch, keys, every):
    monkeypatch.setattr(for_device, "measure_costs", lambda *_: Costs(0, 1e-3, 1e-3, 0))
    assert chosen(digits, f"{NO_SEARCH} model.name=test_vit train.steps=300 {keys}").train.eval_every == every


def test_the_rate_is_the_backbone_s_unless_only_the_head_trains(digits, tmp_path):
    keys = f"{NO_SEARCH} train.minutes=null model.name=test_resnet optim.backbone_lr_scale=0.1"
    rates = [chosen(digits, f"{keys} model.tune={tune}").optim.lr for tune in ("all", "head")]
    assert rates == pytest.approx([5e-4, 1e-3])


def test_the_data_s_own_parts_are_used(digits, tmp_path):
    for domain in digits.iterdir():
        for part in ("train", "val"):
            shutil.copytree(domain, tmp_path / "data" / domain.name / part)
    keys = f"{NO_SEARCH} train.minutes=null model.name=test_vit"
    assert [chosen(root, keys).data.split for root in (digits, tmp_path / "data")] == [
        "stratified",
        "official",
    ]


@pytest.mark.parametrize(
    ("name", "tune", "rate"),
    [
        ("vit_small_patch14_dinov2.lvd142m", "all", 1e-5),
        ("vit_base_patch16_clip_224.openai", "all", 1e-5),
        ("deit_small_patch16_224.fb_in1k", "all", 3e-5),
        ("resnet50.tv_in1k", "all", 5e-5),
        ("resnet50.a1_in1k", "all", 2e-4),
        ("resnet50", "all", 2e-4),  # which downloads the a1 weights
        ("resnet50.tv_in1k", "last:2", 1.5e-4),
    ],
)
def test_the_rate_follows_the_family(name, tune, rate):
    assert suited_rate(ModelConfig(name, tune=tune)) == rate


DINO = "model.name=vit_small_patch14_dinov2.lvd142m"


@pytest.mark.parametrize(
    ("keys", "rate"),
    [
        ("", 2e-4),
        ("optim.lr=4e-3", 4e-4),
        (DINO, 1e-5),
        (f"{DINO} optim.lr=1e-4", 1e-5),
        (f"{DINO} optim.lr=auto", 1e-5),
        (f"{DINO} model.tune=last:2", 3e-5),
        (f"{DINO} model.pretrained=false", 2e-4),
        (f"{DINO} optim.backbone_lr_scale=0.1", 2e-4),
    ],
)
def test_custom_gives_a_backbone_its_own_rate_and_warns_only_of_one_that_is_asked_for(digits, keys, rate, caplog):
    config = chosen(digits, f"{NO_SEARCH} data.copies=identical train.steps=1000 {keys}", "custom")
    assert config.optim.lr * config.optim.backbone_lr_scale == pytest.approx(rate)
    advise(config)
    assert ("learning rate is 0.0002, which is likely to destroy" in caplog.text) == ("scale" in keys)


@pytest.fixture
def small(digits, vit_weights):
    keys = f"model.name=test_vit model.pretrained={vit_weights} data.image_size=16 train.device=cpu data.backend=torch"
    return ["auto", f"data.root={digits}", "train.minutes=0.2", *keys.split()]


@pytest.mark.slow
def test_a_run_says_what_it_chose_writes_it_down_and_keeps_it(small, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(auto, "PLANNED_SHARE", 0.5)
    command = ["train", *small, f"out={tmp_path}/run"]
    assert main(command) == 0
    told, keys = capsys.readouterr().err, Run(tmp_path / "run").keys
    assert " model.tune=last:2 model.head=linear optim.lr=" in told and f"train.steps={keys['train.steps']} " in told
    assert "this should take about" in told
    repeated = load_config(tmp_path / "run/config.yaml")
    assert not repeated.unsized and flatten(asdict(repeated)) == keys
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert result["val_accuracy"] >= result["probe_val_accuracy"]

    monkeypatch.setattr(for_device, "measure_costs", None)
    (tmp_path / "run/result.json").unlink()
    assert main(["train", str(tmp_path / "run/config.yaml")]) == 0 and "resuming" in capsys.readouterr().err
    assert main(command) == 0 and "already holds this run, finished" in capsys.readouterr().err
    assert main([*command, "train.minutes=5"]) == 2 and "train.minutes=0.2 there, 5.0 here" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_that_is_stopped_before_it_retrains_keeps_its_choices(small, tmp_path, monkeypatch):
    command = ["train", *small, "train.retrain=true", "train.minutes=20", f"out={tmp_path}"]
    monkeypatch.setattr(for_device, "measure_costs", lambda *_: Costs(0, 1e-4, 50, 0))
    assert main(command) == 0
    first = json.loads((tmp_path / "result.json").read_text())
    shutil.rmtree(tmp_path / "checkpoints", ignore_errors=True)
    for file in tmp_path.glob("*.*"):
        file.unlink()
    monkeypatch.setattr(for_device, "measure_costs", lambda *_: Costs(0, 1e-4, 10, 0))
    assert main(command) == 0
    again = json.loads((tmp_path / "result.json").read_text())
    assert again["steps"] == first["steps"] > 0 and again["probe_val_accuracy"] is not None


@pytest.mark.slow
def test_all_processes_make_one_choice(small, tmp_path):
    job = Job(2, [*small, f"out={tmp_path}/run"], tmp_path).succeeds()
    assert job.stderr().count("auto chose") == 1 and (tmp_path / "run/result.json").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("warm_starts")
def test_a_sweep_and_its_report_take_runs_of_unequal_length_as_one_row(small, digits, tmp_path, capsys):
    target = sorted(digits.iterdir())[0].name
    command = ["sweep", *small, f"data.target={target}", "seed=0,1", "train.minutes=0.1", f"out={tmp_path}"]
    assert main(command) == 0 and main(command) == 0
    assert "2 runs, of which 2 are done" in capsys.readouterr().err
    config = next(tmp_path.glob("*/*/*/seed1/config.yaml"))
    config.write_text(config.read_text().replace("  eval_every: ", "  eval_every: 7"))
    assert main(["report", str(tmp_path)]) == 0
    report = capsys.readouterr().out
    assert "over 2 seeds" in report and "auto chose model.tune=last:2, train.steps=" in report
    probes = sum(json.loads(path.read_text())["selected_step"] == 0 for path in tmp_path.rglob("result.json"))
    assert (f"in {probes} of 2 runs the model is the probe" in report) == bool(probes)
    assert "have not finished" not in report and "is chosen by source validation" not in report
