"""evaluate, predict, load and export, on one trained run."""

import csv
import io
import json
import shutil
from statistics import fmean

import numpy as np
import pytest
import torch

import fastdg
from fastdg.cli import main
from tests.results import format_1
from tests.support.runs import train
from tests.support.using import NAMES, as_new_files, by_hand, evaluated


@pytest.mark.slow
def test_the_model_file_alone_gives_the_reported_accuracy_again(trained, tmp_path, capsys, device):
    root, out, result = trained
    alone, moved = (
        shutil.copy(out / "model.safetensors", tmp_path / "m.safetensors"),
        shutil.copytree(root, tmp_path / "moved"),
    )
    for arguments in ([out], [alone], [alone, f"data.root={moved}"]):
        found = evaluated(capsys, *arguments, f"train.device={device.type}", "train.precision=fp32")
        assert (
            found["target"]["accuracy"] == result["target_accuracy"]
            and found["target"]["by_class"] == result["target_by_class"]
        )
        assert found["source validation"]["by_domain"] == result["val_by_domain"]
    assert main(["evaluate", str(out)]) == 0 and f"target: {result['target_accuracy']:.1%}" in capsys.readouterr().out


def test_other_data_is_matched_by_name_and_measured_whole(trained, tmp_path, capsys):
    root, out, _ = trained
    for old, new in (("a,b <é>", "A,B <É>"), ("-1", "minus"), ("=1+1", "unknown")):
        as_new_files(root / "pen" / old, tmp_path / new)
    expected = {
        name: fmean(label == name for label in by_hand(out, (root / "pen" / name).iterdir())[0])
        for name in NAMES.values()
    }
    found = evaluated(capsys, out, f"data.root={tmp_path}", "data.rename.minus=-1")
    assert found["all images"]["by_class"] == {
        "all": {"-1": expected["-1"], "A,B <É>": expected["a,b <é>"], "unknown": 0}
    }
    whole = as_new_files(root, tmp_path.parent / f"{tmp_path.name} whole")
    assert evaluated(capsys, out, f"data.root={whole}", "data.target=pen")["all images"]["by_class"] == {
        "pen": expected
    }
    assert main(["evaluate", str(out), f"data.root={tmp_path}/minus/.."]) == 0
    assert main(["evaluate", str(out), "data.image_size=64"]) == 2 and "fixed by the model" in capsys.readouterr().err


def test_a_model_in_format_1_is_evaluated_with_its_folders_keys(tmp_path, capsys):
    format_1.build(tmp_path / "data", tmp_path / "run")
    assert list(evaluated(capsys, tmp_path / "run")["target"]["by_domain"]) == ["fog"]


def test_predict(trained, tmp_path, capsys, monkeypatch):
    root, out, _ = trained
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(root / "neon", tmp_path / "in")
    files = sorted(folder.rglob("*.png"))
    (folder / "-1/bad.jpg").write_text("<html>")
    shutil.copy(files[0], "=cmd.png")
    assert (
        main(["predict", str(out), str(folder), "=cmd.png", "--out", "p.csv", "--batch", "7", "--device", "cpu"]) == 0
    )
    assert "skipped" in capsys.readouterr().err
    rows, (labels, confidences) = (
        list(csv.DictReader(io.StringIO((tmp_path / "p.csv").read_text()))),
        by_hand(out, [*files, files[0]]),
    )
    assert [row["path"] for row in rows] == [*map(str, files), "./=cmd.png"]
    assert [row["label"] for row in rows] == [label.replace("=", "'=") for label in labels] and len(set(labels)) == 3
    assert [float(row["confidence"]) for row in rows] == pytest.approx(confidences, abs=1e-4)

    assert main(["predict", str(out), "=cmd.png"]) == 0 and capsys.readouterr().out.startswith(
        "path,label,confidence\n./="
    )
    before = (tmp_path / "p.csv").read_bytes()
    for arguments in (["gone"], [str(folder / "-1/bad.jpg"), "--out", "p.csv"], [str(folder), "--out", "=cmd.png"]):
        assert main(["predict", str(out), *arguments]) == 2
    assert (tmp_path / "p.csv").read_bytes() == before and not list(tmp_path.glob(".*"))


def test_predict_reads_only_a_little_ahead(trained, device):
    root, out, _ = trained
    endless = (str(root / "pen/-1/0.png") for _ in iter(int, 1))
    assert next(fastdg.load(out, device).predict_batches(endless, batch_size=4)).labels[0] in NAMES.values()


@pytest.mark.slow
def test_onnx(digits, tmp_path):
    import onnxruntime  # not above: the tests marked gpu need no ONNX

    train(digits, tmp_path, "method=erm model.name=test_vit train.steps=2")
    assert main(["export", str(tmp_path), "--onnx", str(tmp_path / "m.onnx")]) == 0
    session, images = onnxruntime.InferenceSession(tmp_path / "m.onnx"), torch.rand(5, 3, 32, 32)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list("0123456789")
    assert json.loads(session.get_modelmeta().custom_metadata_map["input_range"]) == [0, 1]
    np.testing.assert_allclose(
        session.run(None, {"images": images.numpy()})[0], fastdg.load(tmp_path)(images).detach(), atol=1e-4
    )


@pytest.mark.slow
def test_an_export_that_disagrees_is_not_written(trained, tmp_path, monkeypatch, capsys):
    from fastdg.model import export

    compare = export._compare
    monkeypatch.setattr(
        export, "_compare", lambda own, content: compare(setattr(own.model.head, "feature_scale", 9) or own, content)
    )
    assert main(["export", str(trained[1]), "--onnx", str(tmp_path / "m.onnx")]) == 1
    assert "differ from the model's" in capsys.readouterr().err and not any(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("keys", [[], ["data.target=pen"]])
def test_other_data_of_one_class_is_measured_by_domain(digits, tmp_path, capsys, keys):
    train(digits, tmp_path / "run", "method=erm train.steps=1 data.image_size=16")
    for domain in ("neon", "pen"):
        shutil.copytree(digits / domain / "3", tmp_path / "new" / domain / "3")
    capsys.readouterr()
    assert main(["evaluate", str(tmp_path / "run"), f"data.root={tmp_path / 'new'}", *keys, "--json"]) == 0
    by_class = json.loads(capsys.readouterr().out)["sets"]["all images"]["by_class"]
    assert list(by_class["pen"]) == ["3"] and len(by_class) == 2 - len(keys)
