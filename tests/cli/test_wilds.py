"""Real runs of the WILDS configs, with a tiny network on small folders."""

import csv
import io
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from sklearn.metrics import f1_score

import fastdg
from fastdg.cli import main
from tests.support.images import picture
from tests.support.runs import metrics
from tests.support.wilds import COUNTRIES, VERSIONS, write_wilds

pytestmark = pytest.mark.slow

TINY = "model.name=test_resnet model.pretrained=false data.image_size=16 data.backend=torch train.device=cpu"
TINY += " train.precision=fp32 train.steps=12 train.eval_every=2 optim.lr=0.01 optim.warmup=0"


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    parent = tmp_path_factory.mktemp("wilds")
    return {name: write_wilds(parent, name) for name in VERSIONS}


def arguments(name, root, out, settings=""):
    return [name, f"data.root={root}", f"out={out}", *TINY.split(), *settings.split()]


def train(name, root, out, settings=""):
    assert main(["train", *arguments(name, root, out, settings)]) == 0
    return json.loads((out / "result.json").read_text())


def printed(capsys, *command):
    capsys.readouterr()
    assert main(list(map(str, command))) == 0
    return capsys.readouterr().out


def same_weights(*runs):
    first, second = (load_file(run / "model.safetensors") for run in runs)
    return all(torch.equal(value, second[name]) for name, value in first.items())


def table_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def predicted(capsys, run, folder):
    rows = csv.DictReader(io.StringIO(printed(capsys, "predict", run, folder)))
    return {row["path"].rpartition("/")[2]: row["label"] for row in rows}


@pytest.mark.parametrize(
    ("name", "metric", "settings"),
    [
        ("camelyon17", "accuracy", "method=groupdro"),
        ("iwildcam", "present_macro_f1", "method=irm"),
        ("fmow", "worst_region", ""),
        ("rxrx1", "accuracy", "method=teach_dcaug_sfa teacher.decay=0.5 sfa.warmup=2 sfa.update_every=2"),
    ],
)
def test_a_run_selects_by_its_headline_and_every_command_agrees(roots, tmp_path, capsys, name, metric, settings):
    result = train(name, roots[name], tmp_path, settings)
    sets = result["wilds"]["sets"]
    assert f"{sets['test'][metric]:.1%}" in next(
        line for line in capsys.readouterr().out.splitlines() if line.startswith("OOD test")
    )
    curve = {line["step"]: line[f"val_{metric}"] for line in metrics(tmp_path) if "val_accuracy" in line}
    assert result["selected_step"] == max(curve, key=curve.get) and result["val_score"] == max(curve.values())
    assert (result["wilds"]["metric"], result["target"]) == (metric, "test")
    assert (result[f"val_{metric}"], result[f"target_{metric}"]) == (sets["val"][metric], sets["test"][metric])

    evaluated = json.loads(printed(capsys, "evaluate", tmp_path, "--json"))["sets"]
    assert {part: {field: own[field] for field in sets[part]} for part, own in evaluated.items()} == sets
    assert f" {sets['test'][metric]:.1%}\n" in printed(capsys, "evaluate", tmp_path).partition("OOD test (test)")[2]
    rows = list(csv.DictReader(io.StringIO(printed(capsys, "report", tmp_path, "--format", "csv"))))
    assert [float(row["mean"]) for row in rows[: len(sets)]] == [round(100 * own[metric], 1) for own in sets.values()]
    assert rows[len(sets) - 1]["target"] == "OOD test" and len(rows) == len(sets) * len({metric, "accuracy"})


def test_macro_f1_is_that_of_the_saved_models_predictions(roots, tmp_path, capsys):
    sets = train("iwildcam", roots["iwildcam"], tmp_path, "train.steps=40 train.eval_every=40")["wilds"]["sets"]
    said, rows = predicted(capsys, tmp_path, roots["iwildcam"] / "train"), table_of(roots["iwildcam"] / "metadata.csv")
    for part, own in sets.items():
        truth, guesses = np.array(
            [(row["y"], said[row["filename"]][:3]) for row in rows if row["split"] == part], int
        ).T
        expected = f1_score(truth, guesses, labels=np.unique(truth), average="macro")
        assert (own["present_macro_f1"], own["accuracy"]) == pytest.approx((expected, np.mean(truth == guesses)))
    assert len(set(said.values())) > 2


def test_the_worst_region_is_that_of_the_saved_models_predictions(roots, tmp_path, capsys):
    result = train("fmow", roots["fmow"], tmp_path)
    said, regions = predicted(capsys, tmp_path, roots["fmow"] / "images"), {code: name for _, code, name in COUNTRIES}
    right = {}
    for number, row in enumerate(table_of(roots["fmow"] / "rgb_metadata.csv")):
        if row["split"] == "test" and row["timestamp"] >= "2016" and row["country_code"] in regions:
            right.setdefault(regions[row["country_code"]], []).append(said[f"rgb_img_{number}.png"] == row["category"])
    assert result["target_worst_region"] == pytest.approx(min(map(np.mean, right.values())))


def test_no_set_but_train_and_ood_validation_has_a_say(roots, tmp_path, capsys):
    usual = train("iwildcam", roots["iwildcam"], tmp_path / "usual")
    root = shutil.copytree(roots["iwildcam"], tmp_path / "changed")
    rows = table_of(root / "metadata.csv")
    for number, row in enumerate(rows):
        if row["split"] not in ("train", "val"):
            picture(number).save(root / "train" / row["filename"])
            row |= {"y": str(number % 14), "location_remapped": str(number % 13)}  # new species and cameras too
    with (root / "metadata.csv").open("w", newline="") as file:
        csv.writer(file).writerows([list(rows[0]), *(row.values() for row in rows)])
    changed = train("iwildcam", root, tmp_path / "other")
    assert same_weights(tmp_path / "usual", tmp_path / "other") and changed["temperature"] == usual["temperature"]
    assert changed["wilds"]["sets"]["val"] == usual["wilds"]["sets"]["val"]
    assert changed["wilds"]["sets"]["test"] != usual["wilds"]["sets"]["test"]

    blind = train("iwildcam", roots["iwildcam"], tmp_path / "blind", "data.target=null")
    assert list(blind["wilds"]["sets"]) == ["id_val", "val"] and blind["target_accuracy"] is None
    assert "test" not in printed(capsys, "report", tmp_path / "blind").partition("\n- ")[0]
    assert list(json.loads(printed(capsys, "evaluate", tmp_path / "blind", "--json"))["sets"]) == ["id_val", "val"]
    later = json.loads(printed(capsys, "evaluate", tmp_path / "blind", "data.target=test", "--json"))
    assert later["sets"]["test"]["present_macro_f1"] == usual["target_present_macro_f1"]


@pytest.mark.parametrize("method", ["erm", "coral"])
def test_a_longer_run_goes_on_bit_for_bit(roots, tmp_path, method):
    settings = f"method={method} optim.step_size=3 optim.step_factor=0.5"
    settings += " data.domains_per_step=2" if method == "coral" else " data.batch_per_domain=10"
    whole = train("fmow", roots["fmow"], tmp_path / "whole", settings)
    train("fmow", roots["fmow"], tmp_path / "parts", f"{settings} train.steps=5")
    assert train("fmow", roots["fmow"], tmp_path / "parts", settings)["wilds"] == whole["wilds"]
    assert same_weights(tmp_path / "whole", tmp_path / "parts")
    (tmp_path / "parts/result.json").unlink()  # so that the selected step's figures come from the checkpoint
    assert train("fmow", roots["fmow"], tmp_path / "parts", settings)["wilds"] == whole["wilds"]


def test_a_standardizing_model_keeps_doing_so(roots, tmp_path, capsys):
    run = tmp_path / "run"
    train("rxrx1", roots["rxrx1"], run, "train.steps=2")
    with safe_open(run / "model.safetensors", "pt") as file:
        assert file.metadata()["fastdg_format"] == "4"  # an earlier fastdg would normalise by ImageNet's figures
    model, images = fastdg.load(run), torch.rand(2, 3, 16, 16)
    torch.testing.assert_close(model(images), model(0.3 * images + 0.5), atol=1e-4, rtol=0)
    assert main(["export", str(run), "--onnx", str(tmp_path / "model.onnx")]) == 0  # which compares the two
    assert main(["train", *arguments("fmow", roots["fmow"], tmp_path / "next", f"model.init={run}")]) == 2
    assert "set model.standardize=true" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [("train.retrain=true", "would train on WILDS's OOD validation set"), ("train.select_by=worst_region", "FMoW's")],
)
def test_what_cannot_be_done_is_refused(roots, tmp_path, capsys, settings, message):
    assert main(["train", *arguments("rxrx1", roots["rxrx1"], tmp_path / "run", settings)]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_sweep_has_one_target_and_its_report_chooses_by_ood_validation(roots, tmp_path, capsys):
    keys = "method=erm,coral seed=0,1 optim.lr=0.01,0.0001 train.steps=6"
    root, out = roots["iwildcam"], tmp_path / "sweep"
    assert main(["sweep", *arguments("iwildcam", root, out, keys), "--list"]) == 0
    assert [line.split("/")[-2] for line in capsys.readouterr().out.splitlines()] == ["test"] * 8
    assert main(["forecast", *arguments("iwildcam", root, out)]) == 2
    assert "WILDS's split is fixed" in capsys.readouterr().err
    assert main(["sweep", *arguments("iwildcam", root, out), "--select", "leave_one_out"]) == 2
    assert "selects on its own OOD validation set" in capsys.readouterr().err

    best, bound = {}, {}
    for method in ("erm", "coral"):
        runs = [
            train("iwildcam", root, out / f"{method}-{rate}", f"method={method} optim.lr={rate}")
            for rate in (0.01, 1e-5)
        ]
        assert runs[0]["val_present_macro_f1"] != runs[1]["val_present_macro_f1"]
        best[method] = 100 * max(runs, key=lambda run: run["val_present_macro_f1"])["target_present_macro_f1"]
        bound[method] = 100 * max(run["target_present_macro_f1"] for run in runs)
    text = printed(capsys, "report", out)
    header, _, erm, coral = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in text.splitlines()[2:6])
    assert text.startswith("### iwildcam_v2.0: macro F1\n") and "not the same in every cell" not in text
    assert header == ["method", "ID validation", "OOD validation", "ID test", "OOD test", "over ERM"]
    assert (erm[4], coral[4]) == (f"{best['erm']:.1f}", f"{best['coral']:.1f}")
    assert coral[5] == f"{best['coral'] - best['erm']:+z.1f}"

    by_oracle = printed(capsys, "report", out, "--select", "oracle")
    erm, coral = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in by_oracle.splitlines()[4:6])
    assert "oracle" in by_oracle.splitlines()[0]
    assert (erm[4], coral[4]) == (f"{bound['erm']:.1f}", f"{bound['coral']:.1f}")
