"""What `export` adds to a plain ONNX file: 8 bits, the features and the model card."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub import ModelCard

import fastdg
from tests.support.runs import train
from tests.support.using import NAMES, predicted, printed, refused, squashed

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cache")]


def session_of(path):
    import onnxruntime  # not above: the tests marked gpu need no ONNX

    return onnxruntime.InferenceSession(path)


def test_int8_keeps_the_interface_and_the_accuracy(trained, tmp_path, capsys):
    root, run, _ = trained
    plain = fastdg.export(run, tmp_path / "plain.onnx", calibrated=True, embed=True)
    small = fastdg.export(run, tmp_path / "small.onnx", int8=True, calibrated=True, embed=True)
    sessions = [session_of(each.path) for each in (plain, small)]
    described = [[(own.name, own.shape, own.type) for own in (*s.get_inputs(), *s.get_outputs())] for s in sessions]
    assert described[0] == described[1] and described[0][-1][0] == "features"
    about = [{k: json.loads(v) for k, v in s.get_modelmeta().custom_metadata_map.items()} for s in sessions]
    assert about[0] | {"checksum": 0} == about[1] | {"checksum": 0}
    assert small.path.stat().st_size < 0.4 * plain.path.stat().st_size
    assert all(exact - ours <= 0.01 for exact, ours in small.int8.accuracy.values())
    assert small.int8.accuracy["views"][0] < small.int8.accuracy["images"][0]

    files = sorted(root.glob("pen/*/*"))
    exact, ours = (
        each.run(["labels", "features"], {"images": squashed(files).numpy() / np.float32(255)}) for each in sessions
    )
    assert (exact[0] == ours[0]).mean() > 0.9 and not np.array_equal(exact[1], ours[1])
    rows = predicted(
        capsys, run, *files[:3], run / "config.yaml", *files[3:], "--embed", tmp_path / "f.npy", "--batch", 4
    )
    assert [row["path"] for row in rows] == list(map(str, files))
    np.testing.assert_allclose(np.load(tmp_path / "f.npy"), exact[1], atol=0.02 * np.abs(exact[1]).max())


def test_layers_stay_in_floats_until_it_is_good(digits, tmp_path, capsys, monkeypatch):
    from fastdg.model import int8, quantize
    from fastdg.model.decision import Options
    from fastdg.model.export import to_onnx

    train(digits, tmp_path / "run", "method=erm model.name=test_vit train.steps=2")
    content = to_onnx(fastdg.load(tmp_path / "run"), Options(), False)[0]
    images = squashed(sorted(digits.glob("pen/*/000.jpg"))).numpy()

    def error(trial):
        ours, exact = (session_of(each).run(None, quantize.as_input(images))[0] for each in (trial, content))
        return np.abs(ours - exact).max()

    loose = quantize.quantize(content, images, lambda trial: True)
    strict = quantize.quantize(content, images, lambda trial: error(trial) < error(loose.content) / 4)
    assert 0 < error(strict.content) < error(loose.content) / 4 < 0.1
    assert loose.layers["stored_in_int8"] == loose.layers["float"] == 0 and strict.layers["int8"] < loose.layers["int8"]
    assert sum(strict.layers.values()) == loose.layers["int8"]

    monkeypatch.setattr(int8, "MOST_LOST", -1)
    said = printed(capsys, "export", tmp_path / "run", "--onnx", tmp_path / "m.onnx", "--int8")
    assert "has 100% of fp32's size" in said and "it loses over a point" in said and "latency" in said


def test_the_card(trained, tmp_path, capsys):
    root, run, result = trained
    printed(capsys, "export", run, "--onnx", tmp_path / "m.onnx")
    card = ModelCard.load(tmp_path / "m.card.md")
    assert [each.metric_value for each in card.data.eval_results] == [result["val_accuracy"], result["target_accuracy"]]
    assert card.data.license == "unknown" and "[N, 3, 32, 32]" in card.text and str(root.parent) not in card.content
    assert "a,b &lt;é>" in card.text and NAMES["lime"] not in card.text

    model = fastdg.load(shutil.copy(run / "model.safetensors", tmp_path))
    object.__setattr__(model.card, "published", ["mobilenetv3_large_100.ra_in1k"])
    card = ModelCard.load(fastdg.export(model, tmp_path / "m.onnx").card)
    assert card.data.license == "apache-2.0" and "No accuracy is stored" in card.text

    (tmp_path / "own.card.md").write_text("mine")
    assert "does not know it as its own" in refused(capsys, "export", run, "--onnx", tmp_path / "own.onnx")
    assert not (tmp_path / "own.onnx").exists()


def test_a_model_with_several_labels_is_audited_distilled_and_quantised(digits, tmp_path):
    files = sorted(digits.glob("[np][eo]*/[0-3]/*"))
    labels = [[file.parent.name, *["odd"] * (int(file.parent.name) % 2)] for file in files]
    data = {"images": files, "labels": labels, "domains": [file.parent.parent.name for file in files]}
    keys = {"model.name": "test_resnet", "model.pretrained": False, "train.steps": 3, "train.minutes": None}
    keys |= {"data.image_size": 32, "data.multilabel": True, "data.backend": "torch", "probe.enabled": False}
    teacher = fastdg.fit("auto", keys, data=data, out=tmp_path / "teacher")
    found = fastdg.audit(teacher, digits / "collage", out=tmp_path / "audit")
    assert found.images == 100 and list(found.classes) == ["0", "1", "2", "3", "odd"] and not found.teach
    student = fastdg.distill(teacher, digits / "collage/0", keys, out=tmp_path / "student")
    exported = fastdg.export(student, tmp_path / "m.onnx", int8=True)
    assert list(exported.outputs) == ["logits", "present", "confidences"]
    assert all(exact - ours <= 0.01 for exact, ours in exported.int8.accuracy.values())
