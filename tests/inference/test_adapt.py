import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fastdg
from fastdg.cli import main
from fastdg.data.loading.stream import Stream
from fastdg.data.synthetic import draw_digits
from tests.support.runs import train
from tests.support.using import evaluated, predicted, printed, refused

RESNET = "method=erm model.name=test_resnet optim.lr=5e-3 train.steps=200 train.eval_every=200 train.log_every=200"


@pytest.fixture(scope="module")
def with_live_bn(digits, tmp_path_factory):
    train(digits, out := tmp_path_factory.mktemp("live"), f"{RESNET} model.freeze_bn=false")
    return out


def test_an_adapted_model_is_a_new_run_that_reports_keep_apart(trained, tmp_path, capsys):
    root, original, result = trained
    run, new = shutil.copytree(original, tmp_path / "run"), tmp_path / "new"
    before = printed(capsys, "report", tmp_path)
    assert "with auto" in printed(capsys, "adapt", run, root / "collage", "--out", new)
    assert (run / "model.safetensors").read_bytes() == (original / "model.safetensors").read_bytes()
    on_target = json.loads((new / "adaptation.json").read_text())["on_target"]
    assert on_target["before"] == result["target_accuracy"]
    assert on_target["after"] == evaluated(capsys, new)["target"]["accuracy"]
    assert (
        "caveat: The model has learnt from images of a new domain" in printed(capsys, "evaluate", new)
        and fastdg.load(new).temperature is None
    )

    after = printed(capsys, "report", tmp_path)
    assert after.startswith(before) and "not generalization" in after.removeprefix(before)
    assert f"{100 * on_target['after']:.1f}" in printed(capsys, "report", new, "--format", "csv")
    assert "adapted" in refused(capsys, "average", run, new, "--out", tmp_path / "mean")
    assert "overwritten" in refused(capsys, "adapt", new, root / "collage", "--out", new)


@pytest.mark.slow
def test_batch_norm_gets_mixed_batches_and_the_same_model_each_time(
    with_live_bn, digits, tmp_path, capsys, monkeypatch
):
    shutil.copytree(with_live_bn, tmp_path / "run")
    batches, read = [], Stream.readable

    def noting(*arguments):
        for paths, images in read(*arguments):
            batches.append({path.split("/")[-2] for path in paths})
            yield paths, images

    monkeypatch.setattr(Stream, "readable", noting)
    for name in "ab":
        printed(capsys, "adapt", tmp_path / "run", digits / "collage", "--out", tmp_path / name)
    assert min(map(len, batches)) > 6
    old, first, second = (fastdg.load(tmp_path / name).backbone.bn1.running_mean for name in ("run", "a", "b"))
    assert torch.equal(first, second) and not torch.equal(first, old)

    file = tmp_path / "run/model.safetensors"
    with safe_open(file, "pt") as stored:
        older = stored.metadata() | {"training": stored.metadata()["training"].replace(', "live_bn": true', "")}
    save_file(load_file(file), file, older)
    assert "live_bn" not in older["training"]
    printed(capsys, "adapt", tmp_path / "run", digits / "collage", "--out", tmp_path / "older")
    assert torch.equal(fastdg.load(tmp_path / "older").backbone.bn1.running_mean, first)


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["model.freeze_bn=true", "model.freeze_bn=false model.tune=last:1"])
def test_frozen_batch_norm_keeps_its_statistics_unless_the_user_insists(with_live_bn, digits, tmp_path, capsys, keys):
    run, images = tmp_path / "run", digits / "collage"
    train(digits, run, f"method=erm model.name=test_resnet model.init={with_live_bn} {keys}")
    printed(capsys, "adapt", run, images, "--out", tmp_path / "auto")
    torch.testing.assert_close(*(fastdg.load(each).backbone.state_dict() for each in (run, tmp_path / "auto")))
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
    assert "more classes" in refused(capsys, "adapt", run, same, *out)
    assert "collapsed" in refused(capsys, "adapt", run, same, *out, "--method", "t3a", status=1)
    assert "at least 16" in refused(capsys, "adapt", run, root / "pen/-1", *out)
    assert "no batch norm" in refused(capsys, "adapt", run, root, *out, "--method", "bn")
    assert "has none" in refused(capsys, "adapt", run, root, *out, "--method", "tent")
    assert "--lr belongs to" in refused(capsys, "adapt", run, root, *out, "--lr", 0.1)
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "bn", "tent", "t3a"])
def test_adapting_in_half_precision_changes_the_weights_as_fp32_does(with_live_bn, digits, tmp_path, capsys, method):
    shutil.copytree(with_live_bn, tmp_path / "run")

    def weights(name):
        return torch.cat([value.flatten() for value in fastdg.load(tmp_path / name).state_dict().values()])

    for precision in ("fp32", "bf16"):
        flags = "--method", method, "--precision", precision, "--out", tmp_path / precision
        printed(capsys, "adapt", tmp_path / "run", digits / "collage", *flags)
    assert 0 < (weights("bf16") - weights("fp32")).norm() < 0.2 * (weights("run") - weights("fp32")).norm()


@pytest.fixture(scope="module")
def styles(tmp_path_factory):
    draw_digits(root := tmp_path_factory.mktemp("styles"), per_class=30)
    return root


def measured(capsys, model, *folders):
    """The accuracy and the mean confidence."""
    rows = predicted(capsys, model, *folders)
    return np.mean([(row["label"] == row["path"].split("/")[-2], float(row["confidence"])) for row in rows], axis=0)


@pytest.mark.slow
def test_the_default_spares_the_classes_that_a_folder_lacks(styles, tmp_path, capsys):
    keys = "method=erm data.sources=[pen] data.target=null data.backend=torch model.tune=head probe.enabled=true"
    train(styles, run := tmp_path / "run", f"{keys} train.steps=0")
    draw_digits(other := tmp_path / "other", per_class=31)  # the same strokes, drawn anew
    some = [other / "pen" / digit for digit in "258"]
    for method in ("auto", "t3a"):
        printed(capsys, "adapt", run, *some, "--method", method, "--out", tmp_path / method)
    before, cautious, plain = (measured(capsys, tmp_path / name, other / "pen")[0] for name in ("run", "auto", "t3a"))
    assert cautious > before - 0.03 and plain < before - 0.1, (before, cautious, plain)
    assert measured(capsys, tmp_path / "auto", *some)[1] <= measured(capsys, run, *some)[1] + 1e-3


@pytest.mark.slow
def test_the_default_does_not_normalise_a_folders_classes_away(styles, tmp_path, capsys):
    keys = "model.freeze_bn=false data.target=pen data.batch_per_domain=12 train.steps=400 data.backend=torch"
    train(styles, run := tmp_path / "run", f"{RESNET} {keys} train.eval_every=400")
    some = [styles / "pen" / digit for digit in "38"]
    for method in ("auto", "bn"):
        printed(capsys, "adapt", run, *some, "--method", method, "--out", tmp_path / method)
    assert measured(capsys, tmp_path / "auto", styles / "pen")[0] >= measured(capsys, run, styles / "pen")[0] - 0.01
    before, cautious, plain = (measured(capsys, tmp_path / name, *some) for name in ("run", "auto", "bn"))
    assert plain[0] < min(before[0], cautious[0]) - 0.15 and cautious[1] <= before[1] + 1e-3


def test_a_model_without_mean_logits_gets_them_from_its_sources(trained, tmp_path, capsys):
    root, run, _ = trained
    some = root / "pen/-1", root / "pen/=1+1"
    with safe_open(run / "model.safetensors", "pt") as stored:
        older = stored.metadata() | {"calibration": stored.metadata()["calibration"].replace("mean_logits", "other")}
    save_file(load_file(run / "model.safetensors"), file := tmp_path / "older.safetensors", older)
    printed(capsys, "adapt", run, *some, "--out", tmp_path / "a")
    printed(capsys, "adapt", file, *some, "--out", tmp_path / "b")
    old, first, second = (fastdg.load(each).head.bias for each in (run, tmp_path / "a", tmp_path / "b"))
    assert torch.allclose(first, second, atol=1e-2) and not torch.allclose(first, old, atol=1e-2)

    older["training"] = older["training"].replace(str(root), str(tmp_path / "gone"))
    save_file(load_file(file), file, older)
    assert "fastdg calibrate" in refused(capsys, "adapt", file, *some, "--out", tmp_path / "c")
    assert "data.root=" in refused(capsys, "calibrate", tmp_path / "a", "--out", tmp_path / "c")
