"""The figures of `evaluate`, and calibrated answers from `predict` and from ONNX."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.stats import binomtest
from sklearn import metrics as sk

import fastdg
from fastdg.cli import main
from fastdg.config import load_config
from fastdg.data.index.building import build_index
from fastdg.data.split import split_index
from fastdg.run import Run
from tests.results import format_1
from tests.support.images import picture
from tests.support.runs import train
from tests.support.using import (
    NAMES,
    as_new_files,
    by_hand,
    evaluated,
    logits_of,
    predicted,
    printed,
    refused,
    squashed,
)


def validation_files(root, out):
    data = load_config(out / "config.yaml").data
    index = build_index(root, data)
    rows = np.concatenate(list(split_index(index, data, 0).validation.values()))
    return [index.path(row) for row in rows], torch.tensor(index.label[rows]).long()


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_evaluate_agrees_with_scikit_learn(trained, tmp_path, capsys):
    root, out, _ = trained
    data = as_new_files(root, tmp_path / "data")
    (data / "pen/-1").rename(data / "pen/new")
    files = sorted(data.rglob("*.png"))
    found = json.loads(printed(capsys, "evaluate", out, f"data.root={data}", "--json"))
    own, classes = found["sets"]["all images"], found["classes"]
    truth, (guesses, confidences) = [file.parent.name for file in files], by_hand(out, files)
    assert classes == [*fastdg.load(out).classes, "new"] and own["images"] == len(files)
    assert own["confusion"] == sk.confusion_matrix(truth, guesses, labels=classes).tolist()
    assert own["balanced_accuracy"] == pytest.approx(sk.balanced_accuracy_score(truth, guesses))
    assert own["macro_f1"] == pytest.approx(sk.f1_score(truth, guesses, average="macro"))
    table = sk.classification_report(truth, guesses, output_dict=True, zero_division=0)
    for name, figures in own["per_class"].items():
        ours = [figures["precision"] or 0, figures["recall"], figures["f1"], own["counts"][name]]
        assert ours == pytest.approx(list(table[name].values()))
    assert all(low <= own[name] <= high for name, (low, high) in own["intervals"].items())

    right, confidences = np.equal(truth, guesses), np.array(confidences)
    bins = [(confidences > n / 15) & (confidences <= (n + 1) / 15) for n in range(15)]
    assert own["ece"] == pytest.approx(sum(abs((right - confidences)[b].sum()) for b in bins) / len(files), abs=1e-5)
    calibrated = (logits_of(out, files) / fastdg.load(out).temperature).softmax(dim=1).amax(dim=1).numpy()
    worst = sorted(calibrated[~right], reverse=True)[:24]
    assert [mistake["confidence"] for mistake in own["mistakes"]] == pytest.approx(worst, abs=1e-4)
    assert all(
        mistake["class"] in mistake["path"] and mistake["class"] != mistake["predicted"] for mistake in own["mistakes"]
    )


def test_the_result_has_the_same_figures(trained, capsys):
    _, out, result = trained
    found = evaluated(capsys, out)
    for name in ("balanced_accuracy", "macro_f1"):
        assert (found["target"][name], found["source validation"][name]) == (
            result[f"target_{name}"],
            result[f"val_{name}"],
        )


def test_the_temperature_is_the_best_one_on_source_validation(trained):
    root, out, result = trained
    files, labels = validation_files(root, out)
    logits, temperature = logits_of(out, files), fastdg.load(out).temperature
    below, at, above = (F.cross_entropy(logits / (temperature * factor), labels) for factor in (0.98, 1, 1.02))
    assert below > at < above and result["temperature"] == temperature


def test_predicts_options(trained, capsys):
    root, out, _ = trained
    files, model = sorted((root / "collage").rglob("*.png")), fastdg.load(out)
    shares, order = (logits_of(out, files) / model.temperature).softmax(dim=1).sort(descending=True)
    threshold = float(shares[:, 0].median()) + 1e-4
    assert list(predicted(capsys, out, files[0])[0]) == ["path", "label", "confidence"]
    rows = predicted(capsys, out, *files, "--calibrated", "--top", 2, "--reject-below", threshold, "--novelty")
    assert list(rows[0])[3:] == ["label_2", "confidence_2", "rejected_label", "novelty"]
    for row, own, (first, second, _) in zip(rows, shares.tolist(), order.tolist(), strict=True):
        assert [float(row["confidence"]), float(row["confidence_2"])] == pytest.approx(own[:2], abs=1e-4)
        answer = [row[column].lstrip("'") for column in ("label", "rejected_label", "label_2")]
        names = ["", model.classes[first]] if own[0] < threshold else [model.classes[first], ""]
        assert answer == [*names, model.classes[second]]
    for flags in (["--top", 4], ["--top", 0], ["--reject-below", 90], ["--wanted-precision", "nan"]):
        assert flags[0] in refused(capsys, "predict", out, files[0], *flags)


def test_a_wanted_precision_is_shown_on_labelled_images_or_refused(trained, tmp_path, capsys):
    root, out, _ = trained
    refusal = refused(capsys, "predict", out, root, "--wanted-precision", 0.99)
    lacking = evaluated(capsys, out)["target"]["unsupported"][-1]["labels_lacking"]
    assert lacking > 300 and f"about {lacking:,} more labels" in refusal
    assert f"about {lacking:,} more labels" in printed(capsys, "evaluate", out)
    assert predicted(capsys, out, root, *re.search(r"--wanted-precision [\d.]+", refusal)[0].split())

    other = unseen_pictures(tmp_path / "other")
    printed(capsys, "calibrate", out, f"data.root={other}", "--out", new := tmp_path / "new")
    rows = predicted(capsys, new, other, "--wanted-precision", 0.9)
    kept = [row["label"].lstrip("'") == row["path"].split("/")[-2] for row in rows if row["label"]]
    assert len(kept) < len(rows) and binomtest(sum(kept), len(kept), 0.9, alternative="greater").pvalue <= 0.05
    promised = evaluated(capsys, new, f"data.root={other}")["all images"]["rejection"][0]
    assert (promised["coverage"], promised["precision"]) == pytest.approx((len(kept) / len(rows), np.mean(kept)))


def unseen_pictures(root):
    for number, (colour, name) in enumerate(NAMES.items(), 1):
        (root / name).mkdir(parents=True)
        for n in range(80):
            tinted = Image.blend(picture(1000 * number + n), Image.new("RGB", (48, 40), colour), n % 5 / 10)
            tinted.save(root / name / f"{n}.png")
    return root


@pytest.mark.slow
def test_onnx_gives_predicts_answers(trained, tmp_path, capsys):
    import onnxruntime

    root, original, result = trained
    printed(
        capsys,
        "calibrate",
        original,
        f"data.root={unseen_pictures(tmp_path / 'other')}",
        "--out",
        out := tmp_path / "new",
    )
    files, flags = sorted((root / "collage").rglob("*.png")), ["--top", 2, "--wanted-precision", 0.9, "--novelty"]
    printed(capsys, "export", out, "--onnx", tmp_path / "m.onnx", *flags)
    session, rows = onnxruntime.InferenceSession(tmp_path / "m.onnx"), predicted(capsys, out, *files, *flags)
    logits, labels, confidences, rejected, novelty = session.run(
        None, {"images": squashed(files).numpy() / np.float32(255)}
    )
    np.testing.assert_allclose(logits, logits_of(out, files), atol=1e-4)
    assert [result["classes"][n] for n in labels[:, 1]] == [row["label_2"].lstrip("'") for row in rows]
    assert confidences[:, 0] == pytest.approx([float(row["confidence"]) for row in rows], abs=1e-3)
    assert novelty == pytest.approx([float(row["novelty"]) for row in rows], abs=0.02)
    assert rejected.tolist() == [not row["label"] for row in rows] and 0 < rejected.sum() < len(rows)


def test_a_model_in_format_1_is_calibrated_into_a_new_folder(tmp_path, capsys):
    format_1.build(tmp_path / "data", tmp_path / "run")
    image, before = next((tmp_path / "data").rglob("*.*")), (tmp_path / "run/model.safetensors").read_bytes()
    assert "fastdg calibrate" in refused(capsys, "predict", tmp_path / "run", image, "--calibrated")
    old = evaluated(capsys, tmp_path / "run")["target"]
    printed(capsys, "calibrate", tmp_path / "run", "--out", tmp_path / "new")
    new = evaluated(capsys, tmp_path / "new")["target"]
    assert (old["confusion"], old["calibrated_ece"]) == (new["confusion"], None) and new["calibrated_ece"] >= 0
    assert predicted(capsys, tmp_path / "new", image, "--calibrated")
    assert "overwritten" in refused(capsys, "calibrate", tmp_path / "new", "--out", tmp_path / "run")
    assert (tmp_path / "run/model.safetensors").read_bytes() == before


def test_calibrating_on_a_new_domain_is_a_caveat(trained, tmp_path, capsys):
    root, out, _ = trained
    printed(capsys, "calibrate", out, f"data.root={root / 'collage'}", "--out", tmp_path / "new")
    assert fastdg.load(tmp_path / "new").temperature != fastdg.load(out).temperature
    assert "caveat: The model was calibrated on the images of" in printed(capsys, "evaluate", tmp_path / "new")


def test_calibrating_on_other_classes_than_the_models(trained, tmp_path, capsys):
    root, out, _ = trained
    data, new = as_new_files(root / "pen", tmp_path / "data"), tmp_path / "new"
    (data / "-1").rename(data / "unknown")
    assert main(["calibrate", str(out), f"data.root={data}", "--out", str(new)]) == 0
    assert "no image of -1" in capsys.readouterr().err
    _, kept, right = Run(new).card.calibration.curve[-1]
    assert right / kept == pytest.approx(evaluated(capsys, new, f"data.root={data}")["all images"]["accuracy"])
    assert right < kept == len(list(data.rglob("*.png")))
    assert Run(new).card.calibration.novelty == Run(out).card.calibration.novelty

    for file in [file for folder in data.iterdir() for file in sorted(folder.iterdir())[4:]]:
        file.unlink()
    assert "and has 8" in refused(capsys, "calibrate", out, f"data.root={data}", "--out", tmp_path / "few")


@pytest.mark.slow
def test_the_target_has_no_say_in_the_calibration(digits, tmp_path):
    other = shutil.copytree(digits, tmp_path / "data")
    for file in (other / "collage").rglob("*.*"):
        Image.open(file).rotate(90).save(file)
    first, second = (train(root, tmp_path / str(n), "method=erm") for n, root in enumerate((digits, other)))
    retrained = train(digits, tmp_path / "again", "method=erm train.retrain=true")
    assert first["temperature"] == second["temperature"] == retrained["temperature"] != 1
