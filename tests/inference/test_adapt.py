import json
import shutil

import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fastdg
from fastdg.cli import main
from fastdg.inference import adapt
from tests.support.runs import train
from tests.support.using import evaluated, printed, refused

RESNET = "method=erm model.name=test_resnet optim.lr=5e-3 train.steps=200 train.eval_every=200 train.log_every=200"


def test_an_adapted_model_is_a_new_run_that_reports_keep_apart(trained, tmp_path, capsys):
    root, original, result = trained
    run, new = shutil.copytree(original, tmp_path / "run"), tmp_path / "new"
    before = printed(capsys, "report", tmp_path)
    assert "with t3a" in printed(capsys, "adapt", run, root / "collage", "--out", new)
    assert (run / "model.safetensors").read_bytes() == (original / "model.safetensors").read_bytes()
    on_target = json.loads((new / "adaptation.json").read_text())["on_target"]
    assert on_target["before"] == result["target_accuracy"]
    assert on_target["after"] == evaluated(capsys, new)["target"]["accuracy"]
    assert "caveat: The model was adapted" in printed(capsys, "evaluate", new) and fastdg.load(new).temperature is None

    after = printed(capsys, "report", tmp_path)
    assert after.startswith(before) and "not generalization" in after.removeprefix(before)
    assert f"{100 * on_target['after']:.1f}" in printed(capsys, "report", new, "--format", "csv")
    assert "adapted" in refused(capsys, "average", run, new, "--out", tmp_path / "mean")
    assert "overwritten" in refused(capsys, "adapt", run, root / "collage", "--out", new)


@pytest.mark.slow
def test_batch_norm_gets_mixed_batches_and_the_same_model_each_time(digits, tmp_path, capsys, monkeypatch):
    train(digits, tmp_path / "run", f"{RESNET} model.freeze_bn=false")
    batches, read = [], adapt.image_batches

    def noting(*arguments):
        for paths, images in read(*arguments):
            batches.append({path.split("/")[-2] for path in paths})
            yield paths, images

    monkeypatch.setattr(adapt, "image_batches", noting)
    for name in "ab":
        assert "with bn" in printed(capsys, "adapt", tmp_path / "run", digits / "collage", "--out", tmp_path / name)
    assert min(map(len, batches)) > 6
    old, first, second = (fastdg.load(tmp_path / name).backbone.bn1.running_mean for name in ("run", "a", "b"))
    assert torch.equal(first, second) and not torch.equal(first, old)

    file = tmp_path / "run/model.safetensors"
    with safe_open(file, "pt") as stored:
        older = stored.metadata() | {"training": stored.metadata()["training"].replace(', "live_bn": true', "")}
    save_file(load_file(file), file, older)
    assert "live_bn" not in older["training"]
    assert "with bn" in printed(capsys, "adapt", tmp_path / "run", digits / "collage", "--out", tmp_path / "older")


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["model.freeze_bn=true", "model.freeze_bn=false model.tune=last:1"])
def test_frozen_batch_norm_keeps_its_statistics_unless_the_user_insists(digits, tmp_path, capsys, keys):
    run, images = tmp_path / "run", digits / "collage"
    train(digits, tmp_path / "start", f"{RESNET} model.freeze_bn=false")
    train(digits, run, f"method=erm model.name=test_resnet model.init={tmp_path}/start {keys}")
    assert "with t3a" in printed(capsys, "adapt", run, images, "--out", tmp_path / "auto")
    assert main(["adapt", str(run), str(images), "--method", "bn", "--out", str(tmp_path / "bn")]) == 0
    assert "frozen batch norm" in capsys.readouterr().err
    # With fixed statistics, nothing brings the features back. With live ones, rounding decides whether it collapses.
    flags = "--method", "tent", "--lr", 100, "--out", tmp_path / "wrecked"
    assert "collapsed" in refused(capsys, "adapt", run, images, *flags, status=1)
    assert not (tmp_path / "wrecked").exists()


def test_what_cannot_be_adapted_is_refused(trained, tmp_path, capsys):
    root, run, _ = trained
    (same := tmp_path / "same").mkdir()
    for number in range(20):
        Image.new("RGB", (9, 9), (255, number, 0)).save(same / f"{number}.png")
    out = "--out", tmp_path / "new"
    assert "collapsed" in refused(capsys, "adapt", run, same, *out, status=1)
    assert "at least 16" in refused(capsys, "adapt", run, root / "pen/-1", *out)
    assert "no batch norm" in refused(capsys, "adapt", run, root, *out, "--method", "bn")
    assert "has none" in refused(capsys, "adapt", run, root, *out, "--method", "tent")
    assert "--lr belongs to" in refused(capsys, "adapt", run, root, *out, "--lr", 0.1)
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["bn", "tent", "t3a"])
def test_adapting_in_half_precision_changes_the_weights_as_fp32_does(digits, tmp_path, capsys, method):
    train(digits, tmp_path / "run", f"{RESNET} model.freeze_bn=false")

    def weights(name):
        return torch.cat([value.flatten() for value in fastdg.load(tmp_path / name).state_dict().values()])

    for precision in ("fp32", "bf16"):
        flags = "--method", method, "--precision", precision, "--out", tmp_path / precision
        printed(capsys, "adapt", tmp_path / "run", digits / "collage", *flags)
    assert 0 < (weights("bf16") - weights("fp32")).norm() < 0.2 * (weights("run") - weights("fp32")).norm()
