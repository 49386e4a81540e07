import base64
import re
import shutil
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import fastdg
from fastdg.augment import views
from fastdg.cli import main
from fastdg.data.split import hold_out
from fastdg.engine import step
from fastdg.report.affinity import measure
from fastdg.report.runs import find_runs
from tests.support.images import as_batch, picture
from tests.support.reports import DOMAINS
from tests.support.runs import metrics, train


def figures(page):
    """Each one's title, and the text inside it."""
    found = re.findall(r'<img alt="(.*?)" src="data:image/svg\+xml;base64,(.*?)">', page)
    return {title: " ".join(ElementTree.fromstring(base64.b64decode(svg)).itertext()) for title, svg in found}


@pytest.mark.slow
def test_the_page_holds_every_figure_and_says_why_one_is_missing(digits, tmp_path):
    root = shutil.copytree(digits, tmp_path / "data")
    for method in ("erm", "teach_dcaug", "sfa_a"):
        train(root, tmp_path / "runs" / method, f"method={method} data.image_size=16 data.holdout=0.1")
    out = tmp_path / "page.html"
    assert main(["report", str(tmp_path / "runs"), "--out", str(out), "--figures", str(tmp_path / "figures")]) == 0
    drawn = figures(out.read_text())
    assert len(drawn) == 9 and not re.search(r"(src|href)=\"(?!data:)|<script|url\(", out.read_text())
    assert (
        "Solarize (0 to 255)" in drawn["Wider views by operation: teach_dcaug"]
        and "R = " in drawn["Kept and rejected views: teach_dcaug"]
    )
    assert re.search("in domain.*out of domain", drawn["Affinity against diversity"], re.DOTALL)
    assert "sfa_a: sources, with noise" in drawn["Features with and without SFA&#39;s noise: sfa_a"]
    assert [file.read_bytes()[:5] for file in (tmp_path / "figures").glob("*.pdf")] == [b"%PDF-"] * 9

    shutil.rmtree(root)
    assert main(["report", str(tmp_path / "runs"), "--out", str(out)]) == 0
    assert len(figures(out.read_text())) == 6 and out.read_text().count("Not drawn: no data") == 3


@pytest.mark.slow
def test_affinity_is_erms_loss_of_accuracy_on_the_sources_and_on_the_target(digits, tmp_path):
    """ERM learns upright digits. The other run's view is the mirror image, which Pillow can make too."""
    keys = "data.target=pen data.image_size=32 augment.jitter=0 augment.gray=0 data.holdout=0.2"
    erm = train(
        digits,
        tmp_path / "erm",
        f"method=erm {keys} train.steps=120 train.eval_every=120 optim.lr=3e-3 data.batch_per_domain=10",
    )
    train(digits, tmp_path / "mirror", f"method=erm {keys} augment.flip=1")
    train(digits, tmp_path / "reward", f"method=dcaug_domain {keys}")
    runs = {run.folder.name: run for run in find_runs(tmp_path)}
    with torch.no_grad():
        by_part = measure(runs, runs["erm"], 400)
    model = fastdg.load(tmp_path / "erm")

    def right(files, change):
        predicted = model(as_batch([change(Image.open(file).convert("RGB")) for file in files])).argmax(dim=1)
        return 100 * np.mean([model.classes[i] == file.parent.name for i, file in zip(predicted, files, strict=True)])

    for part, domains, side in (("validation", (0, 1, 3), 0), ("target", (2,), 1)):
        every = {number: sorted(digits.glob(f"{DOMAINS[number]}/*/*")) for number in domains}
        files = [own[i] for number, own in every.items() for i in hold_out(len(own), 0, number, 0.2)[side]]
        upright, mirror, _ = by_part[part]
        expected = right(files, ImageOps.mirror) - right(files, Image.Image.copy)
        assert expected < -5 and (upright.affinity, mirror.affinity) == pytest.approx((0, expected))
        assert upright.accuracy == 100 * erm["target_accuracy" if side else "val_accuracy"]


@pytest.mark.slow
def test_the_counts_of_wider_views_are_the_steps_own(digits, tmp_path, monkeypatch):
    stages, choices, draw, choose = [], [], views.draw_policy, step.select_views
    monkeypatch.setattr(views, "draw_policy", lambda *given: stages.append(draw(*given)) or stages[-1])
    monkeypatch.setattr(
        step, "select_views", lambda *given, **more: choices.append(choose(*given, **more)) or choices[-1]
    )
    result = train(digits, tmp_path, "method=dcaug_label dcaug.lam=0.3 train.steps=20 data.image_size=16")
    kept = np.array([chosen.numpy() for _, chosen in choices])
    assert metrics(tmp_path)[-2]["wider_by_domain"] == pytest.approx(
        {"neon": kept[-2:, :4].mean(), "pen": kept[-2:, 4:8].mean(), "poster": kept[-2:, 8:].mean()}
    )
    draws = [
        (op, m, k)
        for (stage,), row in zip(stages, kept, strict=True)
        for op, m, k in zip(stage.ops, stage.magnitudes, row, strict=True)
    ]
    counts = result["wider_by_operation"]
    assert {op: sum(each["kept"]) for op, each in counts.items()} == Counter(op for op, _, k in draws if k)
    assert (
        counts["Rotate"]["drawn"]
        == np.histogram([m for op, m, _ in draws if op == "Rotate"], 6, (-135, 135))[0].tolist()
    )


@pytest.mark.slow
def test_tensorboard_gets_each_point_once_across_a_resume(digits, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for steps in (3, 6):
        train(digits, tmp_path, f"train.tensorboard=true train.steps={steps}")
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    expected = [(line["step"], pytest.approx(line["loss"])) for line in metrics(tmp_path) if "loss" in line]
    assert [(event.step, event.value) for event in events.Scalars("loss")] == expected and len(
        events.Scalars("val_by_domain/pen")
    ) == 3


def test_preview(tmp_path, capsys):
    image = picture(0, 112, 112)
    image.save(tmp_path / "a.png")
    assert main(["preview", str(tmp_path), "--out", str(tmp_path / "out/p.png"), "--size", "112"]) == 0
    sheet = np.asarray(Image.open(tmp_path / "out/p.png"))

    def cell(line, column):
        return sheet[4 + line * 134 :, 110 + column * 116 :][:112, :112]

    assert len(sheet) == 14 * 134 + 4 and np.array_equal(cell(3, 0), image)
    assert np.array_equal(cell(10, 5), ImageOps.solarize(image, 128)) and np.array_equal(
        cell(9, 3), ImageOps.posterize(image, 2)
    )
    assert main(["preview", str(tmp_path / "gone")]) == 2 and "there is no" in capsys.readouterr().err
