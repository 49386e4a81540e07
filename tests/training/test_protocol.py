"""Whole runs: what is selected, what is reported, and that the target has no say in either."""

import json
import shutil
from collections import Counter
from statistics import fmean

import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

import fastdg
from fastdg.cli import main
from fastdg.data.loading.loader import choose_backend
from fastdg.data.split import hold_out
from tests.support.images import as_batch, picture, write_tree
from tests.support.runs import metrics, train

pytestmark = pytest.mark.slow


def assert_same_training(first, second):
    ours, theirs = (load_file(out / "model.safetensors") for out in (first, second))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    lines = [[line | {"images_per_second": 0} for line in metrics(out)] for out in (first, second)]
    assert lines[0] == lines[1]


def test_the_target_changes_neither_weights_nor_the_selected_step(digits, tmp_path, backend):
    changed = shutil.copytree(digits, tmp_path / "changed")
    shutil.rmtree(changed / "neon")
    write_tree(changed, [f"neon/{kind}/{n}.jpg" for kind in ("!new", "3", "7") for n in range(6)])
    settings = f"data.target=neon data.backend={backend} dcaug.reward=mixed_ema augment.crop=true model.dropout=0.1"
    first, second = train(digits, tmp_path / "first", settings), train(changed, tmp_path / "second", settings)
    assert_same_training(tmp_path / "first", tmp_path / "second")
    assert first["selected_step"] == second["selected_step"] and first["classes"] == second["classes"]
    assert first["target_accuracy"] != second["target_accuracy"]


def test_recording_the_target_changes_nothing_else_and_survives_a_resume(digits, tmp_path):
    settings = "data.target=neon,pen data.image_size=16 model.dropout=0.1"
    plain = train(digits, tmp_path / "plain", settings)
    for steps in (3, 6):
        train(digits, tmp_path / "recorded", f"{settings} train.record_target=true train.steps={steps}")
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "model.safetensors") for name in ("plain", "recorded")), atol=0, rtol=0
    )
    lines = [line for line in metrics(tmp_path / "recorded") if "val_accuracy" in line]
    curve = {line["step"]: line.pop("target_by_domain") for line in lines}
    assert lines == [line for line in metrics(tmp_path / "plain") if "val_accuracy" in line]
    assert list(curve) == [2, 4, 6] and curve[plain["selected_step"]] == plain["target_by_domain"]


def test_the_sources_do_change_the_weights(digits, tmp_path):
    changed = shutil.copytree(digits, tmp_path / "changed")
    for file in changed.glob("pen/*/00[0-4].jpg"):
        picture(0, 32, 32).save(file)
    train(digits, tmp_path / "first"), train(changed, tmp_path / "second")
    with pytest.raises(AssertionError):
        assert_same_training(tmp_path / "first", tmp_path / "second")


def test_config_yaml_repeats_the_run(digits, tmp_path):
    train(digits, tmp_path / "first", "seed=3 augment.crop=true")
    assert main(["train", str(tmp_path / "first/config.yaml"), f"out={tmp_path / 'second'}"]) == 0
    assert_same_training(tmp_path / "first", tmp_path / "second")


def test_evaluating_more_often_does_not_change_training(digits, tmp_path):
    settings = "model.name=test_resnet model.freeze_bn=false model.dropout=0.2 method=sfa_a"
    for every in (1, 6):
        train(digits, tmp_path / str(every), f"{settings} train.eval_every={every}")
    assert metrics(tmp_path / "1")[-1] == metrics(tmp_path / "6")[-1]


@pytest.mark.parametrize("method", ["erm", "teach_dcaug"])
def test_reported_accuracies_are_the_saved_models(tmp_path, backend, method):
    uneven = tmp_path / "uneven"  # so that a mean over images would differ from the mean over domains
    for number, (domain, count) in enumerate({"collage": 12, "neon": 30, "pen": 9, "poster": 20}.items()):
        for colour in ("red", "lime", "blue"):
            (uneven / domain / colour).mkdir(parents=True)
            for n in range(count):
                tinted = Image.blend(picture(100 * number + n, 32, 32), Image.new("RGB", (32, 32), colour), n % 5 / 12)
                tinted.save(uneven / domain / colour / f"{n}.png")
    settings = "train.steps=31 train.eval_every=3 augment.jitter=0 augment.gray=0"
    out = tmp_path / "run"
    result = train(uneven, out, f"method={method} data.backend={backend} {settings}")
    model = fastdg.load(out)

    def accuracy(number, domain, part):
        files = sorted(uneven.glob(f"{domain}/*/*"))
        files = [files[i] for i in hold_out(len(files), 0, number, 0.2)[part]]
        predicted = model(as_batch([Image.open(file) for file in files])).argmax(dim=1)
        return fmean(model.classes[i] == file.parent.name for i, file in zip(predicted, files, strict=True))

    sources = [accuracy(number, domain, 0) for number, domain in enumerate(["neon", "pen", "poster"], 1)]
    assert result["val_accuracy"] == pytest.approx(fmean(sources)) and result["val_accuracy"] > 0.5
    assert result["target_accuracy"] == pytest.approx(accuracy(0, "collage", 1))

    curve = {line["step"]: line["val_accuracy"] for line in metrics(out) if "val_accuracy" in line}
    assert list(curve) == [*range(3, 31, 3), 31]
    assert result["selected_step"] == max(curve, key=curve.get)
    with safe_open(out / "model.safetensors", "pt") as file:
        assert file.metadata()["step"] == str(result["selected_step"])


def test_log_lines_are_means_since_the_last_line(digits, tmp_path):
    for every in (1, 3):
        train(digits, tmp_path / str(every), f"train.log_every={every} train.eval_every=6")
    each, thirds = ([line for line in metrics(tmp_path / name) if "loss" in line] for name in "13")
    for key in ("loss", "wider_fraction"):
        assert thirds[1][key] == pytest.approx(fmean(line[key] for line in each[3:]))


def test_the_validation_cache_and_the_profiler_change_nothing(digits, tmp_path):
    train(digits, tmp_path / "first", "data.cache_gb=0")
    train(digits, tmp_path / "second", "data.cache_gb=0.0001 train.profile=true")
    assert_same_training(tmp_path / "first", tmp_path / "second")
    events = Counter(event["name"] for event in json.loads((tmp_path / "second/trace.json").read_text())["traceEvents"])
    once_a_step = "waiting for data, weak view, wider view, scoring, selection, SFA noise, covariance, backward, EMA"
    assert {events[stage] for stage in [*once_a_step.split(", "), "optimiser"]} == {5}
    assert events["evaluation"] == 3 and not (tmp_path / "first/trace.json").exists()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "variant",
    [
        "train.precision=bf16",
        "train.precision=fp16",
        "data.backend=torch",
        "train.cuda_graphs=false",
        "train.micro_batch=16",
        "train.profile=true",
    ],
)
def test_a_run_on_cuda_takes_the_fast_path_and_learns(digits, tmp_path, variant):
    torch.compiler.reset()
    settings = f"train.device=cuda train.compile=auto train.precision=auto {variant}"
    sizes = "data.batch_per_domain=14 train.steps=300 train.eval_every=100 sfa.warmup=150 teacher.decay=0.9"
    result = train(digits, tmp_path, f"{settings} {sizes}")
    assert (result["device"], result["compiled"]) == ("cuda", True)
    assert result["backend"] == ("torch" if "backend" in variant else choose_backend("auto"))
    assert result["cuda_graphs"] == ("graphs" not in variant and "profile" not in variant)
    assert result["scoring"] == ["fused", "fused"]
    assert {"select", "noise"} <= set(result["kernels"]) and set(result["kernels"].values()) == {"triton"}
    assert result["val_accuracy"] > 0.6
