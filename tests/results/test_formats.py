"""What a release stored opens in every later one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import fastdg
from fastdg.cli import main
from fastdg.config import load_config
from fastdg.engine.trainer import Trainer
from fastdg.run import Run
from fastdg.sweep.plan import plan_runs
from fastdg.sweep.prepared import prepare
from fastdg.sweep.recipes import Recipe, parse_grid
from tests.results import format_1, models_2_and_3, second_release
from tests.results.beside_format_1 import ADAPTATION, FORECAST
from tests.support.reports import lines
from tests.support.runs import metrics
from tests.support.sides import SMALL, command, write_scenes
from tests.support.using import evaluated, printed, refused


@pytest.fixture
def run(tmp_path):
    format_1.build(tmp_path / "data", tmp_path / "run")
    return tmp_path / "run"


def test_format_1_gives_its_model_and_its_result(run, capsys):
    model = fastdg.load(run)
    assert model.classes == format_1.CLASSES and model(torch.rand(3, 3, 16, 16)).shape == (3, 2)
    stored = model.backbone.state_dict() | model.head.state_dict(prefix="fc.")
    torch.testing.assert_close(stored, format_1.selected_weights(), atol=0, rtol=0)
    assert main(["train", str(run / "config.yaml")]) == 0 and "62.5% (fog)" in capsys.readouterr().out


@pytest.fixture
def restored(monkeypatch):
    """Gets the trainer's state as it is once a checkpoint has been read."""
    begin, restored = Trainer.resume, {}

    def beginning(self, checkpoint):
        begin(self, checkpoint)
        restored.update({name: value.clone() for name, value in self.state_dict().items()})

    monkeypatch.setattr(Trainer, "resume", beginning)
    return restored


def test_format_1_trains_on_from_its_whole_checkpoint(run, restored):
    assert main(["train", str(run / "config.yaml"), "train.steps=6"]) == 0
    torch.testing.assert_close(restored, format_1.training_state(), atol=0, rtol=0)
    assert metrics(run)[:4] == format_1.METRICS and [line["step"] for line in metrics(run)[4:]] == [6, 6]
    assert json.loads((run / "result.json").read_text())["selected_step"] == format_1.SELECTED
    torch.testing.assert_close(load_file(run / "model.safetensors"), format_1.selected_weights(), atol=0, rtol=0)


def test_format_1_resumes_without_a_file_that_it_lost(run):
    format_1.lose_a_file(run.parent / "data", run)
    assert main(["train", str(run / "config.yaml"), "train.steps=6"]) == 0


def test_a_sweep_in_format_1_is_reported_and_taken_up(run, capsys):
    format_1.make_it_a_sweep(run.parent / "data", run)
    assert main(["report", str(run.parent), "--format", "csv"]) == 0
    assert "data,out of domain,mine,fog,,,1,1," in capsys.readouterr().out
    assert (
        main(["sweep", str(run / "config.yaml"), "data.target=fog", "seed=0,1", f"out={run.parent}", "--dry-run"]) == 0
    )
    assert capsys.readouterr().out == "done   run\nto do  other\n"
    alone = ["sweep", str(run / "config.yaml"), "data.target=fog", f"out={run.parent}"]
    assert main([*alone, "--forget"]) == main(["report", str(run.parent)]) == 0 and "62.5" in capsys.readouterr().out
    (run.parent / "data/day/dark/0.ppm").unlink()
    assert main([*alone, "--list"]) == 2 and "have changed since" in capsys.readouterr().err


def test_what_is_written_today_has_a_recipe(run):
    """If this fails, a format has changed: raise its number, and add a recipe beside the old one."""

    def layout(step):
        with safe_open(run / f"checkpoints/step-{step}.safetensors", "pt") as file:
            values = json.loads(file.metadata()["checkpoint"])
            return values["format"], {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118

    before = layout(4), json.loads((run / "result.json").read_text())
    assert main(["train", str(run / "config.yaml"), "train.steps=6"]) == 0
    assert layout(6) == before[0]
    assert before[1].keys() - json.loads((run / "result.json").read_text()).keys() == {"reused_scoring"}
    assert "# format: 2\n" in (run / "config.yaml").read_text()


@pytest.mark.parametrize(("file", "version"), [("config.yaml", "# format: "), ("result.json", '"format": ')])
def test_a_later_format_is_refused_and_left_alone(run, capsys, file, version):
    later = (run / file).read_text().replace(f"{version}1", f"{version}9")
    (run / file).write_text(later)
    assert main(["train", str(run / "config.yaml"), "train.steps=6"]) == 2
    assert "has format 9, which needs a newer fastdg" in capsys.readouterr().err and (run / file).read_text() == later


def test_an_adaptation_in_format_1_is_reported(tmp_path, capsys):
    (tmp_path / "adaptation.json").write_text(json.dumps(ADAPTATION, indent=2))
    rows = lines(printed(capsys, "report", tmp_path))
    assert rows == {"method": ["neon"], "erm, as trained": ["62.5"], "erm, with t3a": ["75.0"]}


@pytest.mark.slow
@pytest.mark.usefixtures("warm_starts")
def test_a_forecast_in_format_1_is_taken_up_unless_it_was_edited(digits, tmp_path, capsys):
    keys = "method=erm data.image_size=16 data.sources=[neon,pen] data.target=null data.backend=torch train.steps=1"
    command, file = (
        ["forecast", "demo", f"data.root={digits}", f"out={tmp_path}", *keys.split()],
        tmp_path / "forecast.json",
    )
    printed(capsys, *command)
    for path in tmp_path.glob("held-out/**/result.json"):
        result = json.loads(path.read_text())
        caveats = [
            {"kind": own["kind"], "text": own["text"]}
            for own in FORECAST["caveats"]
            if own["left_out"] == result["target"]
        ]
        figures = {"target_accuracy": FORECAST["recipes"][0]["by_domain"][result["target"]], "val_accuracy": 0.875}
        path.write_text(json.dumps(result | figures | {"caveats": caveats}))
    file.write_text(json.dumps(FORECAST | {"note": "mine"}, indent=2))
    assert "--force" in refused(capsys, *command) and "mine" in file.read_text()
    file.write_text(json.dumps(FORECAST, indent=2))
    printed(capsys, *command)
    found = json.loads(file.read_text())
    assert (found["format"], found["range"], found["recipes"]) == (2, None, FORECAST["recipes"])


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        (models_2_and_3.format_2, ([16, 24], "pad", [0, 4095], False)),
        (models_2_and_3.format_3, (16, "squash", None, True)),
    ],
)
def test_models_in_formats_2_and_3_open_whole_and_are_measured(run, recipe, expected, capsys):
    weights = recipe(path := run.parent / "model.safetensors")
    model = fastdg.load(path)
    assert (model.image_size, model.fit, model.pixel_range, model.normalize.per_image) == expected
    torch.testing.assert_close(
        model.backbone.state_dict() | model.head.state_dict(prefix="fc."), weights, atol=0, rtol=0
    )
    sets = evaluated(capsys, path, f"data.root={run.parent / 'data'}", "data.backend=torch")
    assert list(sets) == ["all images"] and sets["all images"]["images"] == len(list(run.parent.glob("data/*/*/*")))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["auto", "custom"])
def test_the_command_that_began_a_run_before_data_copies_resumes_it(tmp_path, name, cache, capsys):
    root, keys = write_scenes(tmp_path / "data", "ab", 20), f"{SMALL} train.minutes=null train.steps=2"
    as_then = "data.copies=null augment.flip=0.5 augment.jitter=0.3 augment.gray=0.1 augment.exclude=null"
    as_then += " optim.backbone_lr_scale=0.1" * (name == "custom")
    printed(capsys, *command(name, root, run := tmp_path / "run", f"{keys} {as_then}"))
    before = json.loads((run / "result.json").read_text())
    (run / "result.json").unlink()
    printed(capsys, *command(name, root, run, keys))
    assert json.loads((run / "result.json").read_text())["val_by_class"] == before["val_by_class"]
    assert Run(run).keys["data.copies"] is None


@pytest.fixture(scope="module")
def written_by_the_second_release(tmp_path_factory):
    second_release.write(tmp_path_factory.mktemp("code"), folder := tmp_path_factory.mktemp("released"))
    return folder


@pytest.fixture
def released(written_by_the_second_release, tmp_path, monkeypatch):
    shutil.copytree(written_by_the_second_release, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", second_release.RUNS)
def test_a_stopped_run_of_the_second_release_ends_as_it_did_there(released, name, restored, capsys):
    whole, stopped = Run(f"whole/{name}"), Run(f"stopped/{name}")
    stored = load_file(stopped.path / "checkpoints/step-4.safetensors")
    printed(capsys, "train", *second_release.RUNS[name].split(), f"out={stopped.path}")
    trained = {name: value for name, value in stored.items() if name.startswith("label/")}
    torch.testing.assert_close(restored, trained, atol=0, rtol=0)
    for field in ("loss", "val_loss"):
        then, now = ([line[field] for line in run.metrics if field in line] for run in (whole, stopped))
        assert now == pytest.approx(then, abs=1e-3) and len(then) > 3
    for field in ("selected_step", "averaged_steps", "start_score", "val_by_class", "target_by_class"):
        assert stopped.result[field] == whole.result[field]
    assert stopped.chosen.items() >= whole.chosen.items() and bool(whole.chosen) == (name == "auto")
    assert stopped.keys | {"out": None} == whole.keys | {"out": None}


@pytest.mark.slow
def test_finished_runs_of_the_second_release_are_measured_reported_and_kept(released, capsys):
    for name, words in second_release.RUNS.items():
        run = Run(f"whole/{name}")
        stored, accuracy = (run.path / "result.json").read_bytes(), run.result.target_accuracy
        assert f"{accuracy:.1%} (fog)" in printed(capsys, "train", *words.split(), f"out={run.path}")
        assert (run.path / "result.json").read_bytes() == stored
        assert evaluated(capsys, run.path, "data.root=data")["target"]["accuracy"] == accuracy
        assert list(lines(printed(capsys, "report", run.path)).values())[1] == [f"{100 * accuracy:.1f}"]
    states = printed(capsys, "sweep", *second_release.SWEEP.split(), "out=sweep", "--dry-run")
    assert states == "done   data/erm/fog/seed0\ndone   data/coral/fog/seed0\n"
    assert list(lines(printed(capsys, "report", "sweep"))) == ["method", "erm", "coral"]


@pytest.mark.slow
@pytest.mark.parametrize("name", second_release.CORRECTED)
def test_a_run_of_a_corrected_method_has_its_own_row_and_is_not_continued(released, name, capsys):
    words, whole = second_release.CORRECTED[name].split(), Run(f"whole/corrected/{name}")
    stored = {path: path.read_bytes() for path in Path().glob(f"*/corrected/{name}/**/*.*")}
    for more in ([f"out=stopped/corrected/{name}"], [f"out={whole.path}", "train.steps=9"]):
        assert "commit 5aa434d can finish it" in refused(capsys, "train", *words, *more)
    assert "5aa434d" in refused(capsys, "train", f"stopped/corrected/{name}/config.yaml")
    assert f"{whole.result.target_accuracy:.1%} (fog)" in printed(capsys, "train", *words, f"out={whole.path}")
    assert stored == {path: path.read_bytes() for path in stored} and whole.model.classes == ["dark", "light"]

    shutil.copytree(whole.path, "both/then")
    printed(capsys, "train", *words, "out=both/now")
    assert set(lines(printed(capsys, "report", "both"))) == {"method", name, f"{name}, as of 5aa434d"}


@pytest.mark.slow
def test_a_sweep_trains_a_corrected_method_anew_and_keeps_the_defaults_that_it_began_with(released, capsys):
    states = printed(capsys, "sweep", *second_release.CHANGED_SWEEP.split(), "out=changed", "--list")
    assert states == "to do  data/dann-2/fog/seed0\ndone   data/miro/fog/seed0\n"
    shutil.copytree("changed", "early")  # as a run with train.retrain=true is, until it has selected its step
    run = Path("early/data/dann/fog/seed0")
    shutil.rmtree(run)
    shutil.copytree("changed/data/dann/fog/seed0", run / "before-retraining")
    assert printed(capsys, "sweep", *second_release.CHANGED_SWEEP.split(), "out=early", "--list") == states
    grid = parse_grid([*second_release.CHANGED_SWEEP.split()[1:], "seed=1,0"])
    for out, lam in (("changed", 0.1), ("new", 0.01)):
        jobs = prepare(plan_runs(Recipe(["pacs"]), grid, None), Path(out)).jobs
        configs = [load_config(job.arguments[0], job.arguments[1:]) for job in jobs]
        assert [config.miro.lam for config in configs if config.miro.enabled] == [lam, lam]
