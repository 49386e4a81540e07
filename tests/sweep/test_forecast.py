import json
import shutil

import pytest

from fastdg.cli import main
from fastdg.sweep.forecast import backbone_of, final_job, plan_folds
from fastdg.sweep.recipes import Recipe, parse_grid
from tests.support.using import printed, refused

QUICK = "method=erm data.image_size=16 train.steps=40 train.eval_every=40 data.backend=torch train.device=cpu"


def folds(root, keys):
    found = plan_folds(Recipe(["demo"]), parse_grid([f"data.root={root}", *keys.split()]))
    return {name: [(run.keys["data.target"], run.keys["data.sources"]) for run in runs] for name, runs in found.items()}


def test_seeds_repeat_a_recipe_and_other_lists_make_more(digits):
    found = folds(digits, "method=erm,sfa_s sfa.gamma=1,2 seed=0,1")
    assert list(found) == ["erm", "sfa_s, sfa.gamma=1", "sfa_s, sfa.gamma=2"]
    assert found["erm"] == [(name, None) for name in sorted(path.name for path in digits.iterdir()) for _ in "01"]


def test_a_target_is_in_no_fold(digits):
    (found,) = folds(digits, "data.target=pen").values()
    assert len(found) == 3 and all(
        len({target, *sources} - {"pen"}) == 3 == len(sources) + 1 for target, sources in found
    )


def test_a_target_in_the_config_is_not_dropped_in_silence(digits, caplog):
    folds(digits, "data.target=pen")
    assert not caplog.text
    assert len(folds(digits, "method=erm")["erm"]) == 4 and "target, collage, is one more domain" in caplog.text


def test_the_final_run_has_the_backbone_of_the_forecast(digits, tmp_path, caplog):
    small, large = {"model": "resnet18"}, {"model": "resnet50"}
    assert backbone_of([small, small]) == "resnet18" and not caplog.text
    assert backbone_of([large, small, small]) == "resnet18"
    assert "is resnet18, but some of the forecast is from resnet50" in caplog.text
    (runs,) = plan_folds(Recipe(["auto"]), parse_grid([f"data.root={digits}"])).values()
    assert "model.name=resnet18" in final_job(runs[0], {}, tmp_path, "resnet18").arguments


@pytest.mark.slow
@pytest.mark.usefixtures("warm_starts")
def test_three_domains_give_a_prediction_interval(digits, tmp_path, capsys):
    keys = f"data.root={digits}", f"out={tmp_path}", "data.target=collage", *QUICK.split()
    (tmp_path / "forecast.json").write_text("mine")
    assert "--force" in refused(capsys, "forecast", "demo", *keys) and not list(tmp_path.rglob("result.json"))
    text = printed(capsys, "forecast", "demo", *keys, "--force")
    found = json.loads((tmp_path / "forecast.json").read_text())
    (low, high), figures = found["range"], found["recipes"][0]["by_domain"].values()
    assert f"expect {low:.1%} to {high:.1%} with erm" in text and low < min(figures) <= max(figures) < high


@pytest.mark.slow
def test_a_recipe_that_diverges_is_left_out(digits, tmp_path, capsys, warm_starts):
    keys = f"data.root={digits} data.sources=[pen,neon] data.image_size=16 data.backend=torch train.steps=3"
    (tmp_path / "two.yaml").write_text(
        "configs: [demo]\narms:\n- {name: calm, grid: {method: erm}}\n"
        "- {name: wild, grid: {method: erm, optim.name: sgd, optim.lr: 1e30, model.feature_scale: 'null'}}"
    )
    assert main(["forecast", str(tmp_path / "two.yaml"), *keys.split(), f"out={tmp_path}/out"]) == 0
    assert "have diverged, and are left out: wild" in capsys.readouterr().err
    assert (tmp_path / "out/final/checkpoints").exists() and not list(tmp_path.glob("out/held-out/**/checkpoints"))


def test_what_cannot_be_forecast(digits, tmp_path, capsys):
    command = "forecast", "demo", f"out={tmp_path / 'out'}"
    assert "needs two" in refused(capsys, *command, f"data.root={digits / 'pen'}")
    assert "takes one value" in refused(capsys, *command, f"data.root={digits}", "data.target=pen,neon")
    assert "unknown domain" in refused(capsys, *command, f"data.root={digits}", "data.target=pens")
    assert "Add out=DIR" in refused(capsys, "forecast", "demo")
    assert printed(capsys, *command, f"data.root={digits}", "--list").count("to do") == 4
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("warm_starts")
def test_the_best_recipe_is_trained_on_everything(digits, tmp_path, capsys):
    root, out = tmp_path / "data", tmp_path / "out"
    for domain in ("neon", "pen"):
        shutil.copytree(digits / domain, root / domain)
    command = "forecast", "demo", f"data.root={root}", f"out={out}", *QUICK.split()
    text = printed(capsys, *command, "optim.lr=1e-9,2e-3")
    results = [json.loads(path.read_text()) for path in sorted(out.glob("held-out/*/*0.002/*/*/result.json"))]
    low, high = sorted(result["target_accuracy"] for result in results)
    assert "There is no range" in text and "is erm, optim.lr=2e-3, so its own row is optimistic" in text
    found = json.loads((out / "forecast.json").read_text())
    assert found["range"] is None and found["recipes"][1]["range"] == [low, high]
    final = json.loads((out / "final/result.json").read_text())
    assert (final["sources"], final["target"]) == (["neon", "pen"], None) and "lr: 0.002" in (
        out / "final/config.yaml"
    ).read_text()

    text = printed(capsys, *command, "optim.lr=1e-9")
    assert "optimistic" not in text and "final-2" in text and len(list(out.glob("held-out/*/*/*/*/result.json"))) == 4


@pytest.mark.slow
@pytest.mark.parametrize(("stored", "other"), [("auto", "2e-3"), ("2e-3", "auto")])
def test_a_given_value_and_auto_do_not_share_a_final_run(digits, tmp_path, stored, other):
    def job(rate):
        grid = parse_grid([f"data.root={digits}", *QUICK.split(), f"optim.lr={rate}"])
        return final_job(plan_folds(Recipe(["demo"]), grid)["erm"][0], {}, tmp_path, "digits_cnn")

    assert main(["train", *job(stored).arguments, f"out={tmp_path / 'final'}"]) == 0
    assert (job(stored).name, job(other).name) == ("final", "final-2")
