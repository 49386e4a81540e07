"""From a new camera's folder to a corrected model: `audit`, and `adapt --labels`."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import binom, binomtest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

import fastdg
from fastdg.data.label_table import read_labels
from fastdg.evaluation import drift
from fastdg.model import audit, teach, wrong_labels
from fastdg.model.calibrate import known_images
from fastdg.model.teach import compared, corrected
from fastdg.model.to_label import choose_to_label, most_telling
from tests.support.images import picture
from tests.support.using import NAMES, by_hand, evaluated, printed, refused

pytestmark = pytest.mark.usefixtures("cache")


def shoot(root, first, count, cast=0.0):
    """`cast` is how much magenta the camera adds."""
    for number, (colour, name) in enumerate(NAMES.items()):
        (root / name).mkdir(parents=True)
        for n in range(count):
            image = Image.blend(picture(first + 100 * number + n), Image.new("RGB", (48, 40), colour), 0.4)
            Image.blend(image, Image.new("RGB", (48, 40), "magenta"), cast).save(root / name / f"{n}.png")
    return root


@pytest.fixture(scope="module")
def world(tmp_path_factory, vit_weights):
    """A probe on two cameras, further images like theirs, and a third camera that is its target."""
    folder = tmp_path_factory.mktemp("world")
    for number, name in enumerate(("a", "b", "new")):
        shoot(folder / "data" / name, 1000 * number, 40, cast=0.4 * (name == "new"))
    keys = {"model.name": "test_vit", "model.pretrained": vit_weights, "model.tune": "head", "data.image_size": 32}
    keys |= {"train.minutes": None, "data.copies": "identical", "data.target": "new", "data.backend": "torch"}
    run = fastdg.fit(
        "auto",
        keys | {"train.device": "cpu", "train.precision": "fp32"},
        data=folder / "data",
        out=folder / "run",
        progress=False,
    )
    assert run.result.val_accuracy > 0.9 > 0.7 > run.result.target_accuracy
    return run.path, folder / "data/new", shoot(folder / "same", 5000, 30)


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def filled_in(table, encoding="utf-8", label=lambda row: Path(row["path"]).parent.name, **style):
    rows = rows_of(table)
    with table.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **style).writerows([rows[0], *([row["path"], label(row), row["purpose"]] for row in rows)])
    return table


def test_drift_and_its_exit_status(world, tmp_path, capsys):
    run, new, same = world
    alone = shutil.copy(run / "model.safetensors", tmp_path)
    assert "No drift is found" in printed(capsys, "audit", alone, same, "--out", tmp_path / "a", "--fail-on-drift")
    assert "have drifted" in printed(capsys, "audit", alone, new, "--out", tmp_path / "a")
    refused(capsys, "audit", alone, new, "--out", tmp_path / "a", "--fail-on-drift", status=3)
    assert "so few images" in refused(
        capsys, "audit", run, new / "-1/0.png", "--out", tmp_path / "b", "--fail-on-drift"
    )

    found, files = json.loads((tmp_path / "a/audit.json").read_text()), sorted(new.glob("*/*"))
    labels, novelty = by_hand(run, files)[0], fastdg.load(run).predict(files, novelty=True).novelty
    assert {name: own["new"] for name, own in found["classes"].items()} == {
        name: pytest.approx(labels.count(name) / 120) for name in NAMES.values()
    }
    assert found["images"] == 120 and found["unusual"] == pytest.approx((novelty > 0.95).mean())
    assert novelty[files.index(Path(found["strangest"][0]["path"]))] == pytest.approx(novelty.max())
    assert "accuracy" not in json.dumps(found) + (tmp_path / "a/audit.html").read_text()


def test_the_table_goes_back_in(world, tmp_path, capsys):
    run, new, same = world
    printed(capsys, "audit", run, new, "--label", 50, "--measure", 30, "--out", tmp_path)
    rows = rows_of(table := tmp_path / "to_label.csv")
    assert [row["purpose"] for row in rows] == ["teach"] * 20 + ["measure"] * 30 and len(
        {r["path"] for r in rows}
    ) == 50
    assert "Fill in the column" in refused(capsys, "adapt", run, "--labels", table, "--out", tmp_path / "taught")
    said = printed(capsys, "adapt", run, "--labels", filled_in(table), "--out", tmp_path / "taught")
    assert "The new model is better" in said
    assert "has been changed" in refused(capsys, "audit", run, new, "--out", tmp_path)

    record, measured = json.loads((tmp_path / "taught/adaptation.json").read_text()), [r["path"] for r in rows[20:]]
    for name, model in (("before", run), ("after", tmp_path / "taught")):
        right = sum(
            label == Path(path).parent.name for label, path in zip(by_hand(model, measured)[0], measured, strict=True)
        )
        assert record["measured"][name]["accuracy"] == right / 30
        assert record["measured"][name]["interval"] == pytest.approx(binomtest(right, 30).proportion_ci())
    for keys in ([], [f"data.root={new}"]):
        sets = evaluated(capsys, tmp_path / "taught", *keys)
        others = sets.get("target") or sets["all images"]
        assert (others["images"], sets["trained"]["images"]) == (100, 20) and others["accuracy"] > 0.85
    rest = sorted({*map(str, new.glob("*/*"))} - {row["path"] for row in rows[:20]})
    before = np.mean(np.array(by_hand(run, rest)[0]) == [Path(path).parent.name for path in rest])
    assert (record["on_target"]["before"], record["on_target"]["after"]) == (before, others["accuracy"])
    assert evaluated(capsys, tmp_path / "taught", f"data.root={same}")["all images"]["accuracy"] > 0.85
    assert fastdg.audit(tmp_path / "taught", new, out=tmp_path / "again").drift is False

    wrong = filled_in(table, label=lambda row: "-1" if row["purpose"] == "measure" else row["label"])
    fastdg.adapt(run, wrong, out=tmp_path / "other")
    assert torch.equal(*(fastdg.load(tmp_path / name).head.weight for name in ("taught", "other")))


def test_a_copy_of_what_it_learns_from_measures_nothing(world, tmp_path):
    run, new, _ = world
    shutil.copy(new / "-1/0.png", tmp_path / "copy.png")
    lines = [
        f"{new}/-1/0.png,-1,teach",
        "copy.png,-1,measure",
        f"{new}/-1/1.png,-1,measure",
        f"{new}/-1/2.png,,measure",
    ]
    (table := tmp_path / "labels.csv").write_text("\n".join(["path,label,purpose", *lines]))
    assert fastdg.adapt(fastdg.open_run(run), table, out=tmp_path / "new")["measured"]["images"] == 1


def test_an_older_model_is_audited_from_its_data(world, tmp_path):
    run, new, _ = world
    model, found = fastdg.load(run), fastdg.audit(run, new, out=tmp_path / "a")
    object.__setattr__(model.card.calibration, "reference", None)
    assert fastdg.audit(model, new, out=tmp_path / "b").separation == pytest.approx(found.separation, abs=0.02)
    model.card.keys["data.root"] = str(tmp_path / "gone")
    with pytest.raises(fastdg.UserError, match="fastdg calibrate"):
        fastdg.audit(model, new, out=tmp_path / "c")


def test_every_image_of_a_large_folder_is_as_likely_to_measure(monkeypatch):
    monkeypatch.setattr(audit, "SAMPLED", 10)
    rng, counts = np.random.default_rng(0), np.zeros(4)
    for _ in range(300):
        sample = audit._Sample(1, rng)
        for number in range(40):
            sample.add(number, number)
        assert sample.features[:, 0].tolist() == sample.seen
        counts += np.bincount(np.array(sample.seen)[choose_to_label(sample.features, 0, 4, rng)[1]] // 10, minlength=4)
    assert counts == pytest.approx([300] * 4, abs=50)


@pytest.mark.parametrize("choose", [most_telling, lambda *given: audit.central(*given, seed=0)])
def test_one_image_of_each_cluster_teaches_and_is_typical(choose):
    rng = np.random.default_rng(0)
    cluster = np.repeat([0, 1, 2], [5, 60, 20])
    assert cluster[choose(np.eye(3)[cluster] + rng.normal(0, 0.02, (85, 3)), 3)].tolist() == [1, 2, 0]
    assert len(choose(np.ones((9, 3)), 3)) == 1


def test_each_image_to_teach_leaves_the_least_variance():
    features, chosen = np.random.default_rng(0).normal(size=(20, 5)).astype(np.float32), []
    units, process = normalize(features - features.mean(axis=0)), ConstantKernel(0.3) + RBF(1)

    def variance_after(row):
        fitted = GaussianProcessRegressor(process, alpha=0.05, optimizer=None)
        return fitted.fit(units[[*chosen, row]], np.zeros(len(chosen) + 1)).predict(units, return_cov=True)[1].trace()

    for _ in range(6):
        chosen.append(min({*range(20)} - {*chosen}, key=variance_after))
    assert most_telling(features, 6).tolist() == chosen


def test_a_doubt_is_that_of_a_fit_without_the_image(monkeypatch):
    monkeypatch.setattr(wrong_labels, "MOST_VALUES", 50)
    labels = np.repeat([0, 1, 3], [20, 8, 1])
    features, weights = np.random.default_rng(0).normal(3, 1, (29, 6)), 29 / 3 / np.bincount(labels)[labels]
    units = normalize(features - np.average(features, axis=0, weights=weights))
    doubt, suggested = wrong_labels.doubts(torch.from_numpy(features).float(), torch.from_numpy(labels), 4)
    for row, label in enumerate(labels):
        others = np.arange(29) != row
        ridge = Ridge(0.5, fit_intercept=False).fit(units[others], np.eye(4)[labels[others]], weights[others])
        scores = ridge.predict(units[[row]])[0]
        assert suggested[row] == max({0, 1, 2, 3} - {label}, key=scores.__getitem__)
        assert float(doubt[row]) == pytest.approx(scores[suggested[row]] - scores[label], abs=1e-5)


@pytest.mark.parametrize(
    ("gained", "lost", "verdict"), [(6, 0, "better"), (5, 0, "unclear"), (1, 9, "worse"), (0, 0, "unclear")]
)
def test_mcnemar(gained, lost, verdict):
    before = torch.tensor([False] * gained + [True] * lost + [True, False] * 5)
    found = compared(before, torch.cat([~before[:-10], before[-10:]]))
    assert found["verdict"] == verdict
    assert found["p_value"] == pytest.approx(min(1, 2 * binom.cdf(min(gained, lost), gained + lost, 0.5)))


def test_a_class_without_an_image_is_not_forgotten():
    head, features = torch.nn.Linear(3, 3).requires_grad_(False), torch.eye(3)
    head.weight.copy_(8 * features)
    weight, bias = corrected(head, features[:2], features[:1], torch.arange(1))
    assert (features @ weight.T + bias).softmax(dim=1).diag().min() > 0.9


@pytest.mark.parametrize(
    ("encoding", "style"),
    [("utf-8-sig", {"delimiter": ";"}), ("utf-16", {"delimiter": "\t"}), ("cp1252", {"quoting": 1})],
)
def test_the_table_as_a_spreadsheet_saves_it(encoding, style, tmp_path):
    classes, rows = ["3", "Red Fox", "=1+1"], [["Purpose", "Notes", "Label", "Path"]]
    for number, (label, purpose) in enumerate([("3.0", "teach"), (" red_fox", "Teach"), ("'=1+1", "measure")]):
        (tmp_path / f"{number}.png").touch()
        rows.append([purpose, "très flou", label, f"{number}.png"])
    with (table := tmp_path / "t.csv").open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **style).writerows([*rows, [""] * 4])
    files = [str(tmp_path / f"{number}.png") for number in range(3)]
    assert read_labels(table, classes) == ({files[0]: 0, files[1]: 1}, {files[2]: 2})


def test_a_path_as_macos_or_windows_spells_it(tmp_path):
    (tmp_path / "new").mkdir()
    (file := tmp_path / "new/cafe\u0301.png").touch()
    (tmp_path / "t.csv").write_text("path,label,purpose\nnew\\caf\u00e9.png,cat,teach", encoding="utf-8")
    assert read_labels(tmp_path / "t.csv", ["cat"]) == ({str(file): 0}, {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\na.png,cat", "one column called 'purpose'"),
        ("path,label,purpose\na.png,cta,teach", "line 2: the model has no class 'cta'. Did you mean 'cat'"),
        ("path,label,purpose\na.png,cat,train", "line 2: the purpose is 'train'"),
        ("path,label,purpose\nb.png,cat,teach", "line 2: there is no file 'b.png'"),
        (f"path,label,purpose\n{'b' * 300},cat,teach", "line 2: there is no file 'bbb"),
        ("path,label,purpose\na.png,cat,teach\na.png,cat,measure", "line 3: a.png has an earlier row"),
        ("path,label,purpose\n" + "a.png,,teach\n" * 2001, "more than the limit of 2,000 rows"),
        ("", "one column called 'path'"),
    ],
    ids=lambda text: text[-20:],
)
def test_a_mistake_in_the_table_is_named(text, message, tmp_path):
    (tmp_path / "a.png").touch()
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(fastdg.UserError, match=message):
        read_labels(tmp_path / "t.csv", ["cat", "dog"])


def test_planted_labels_are_found(world, tmp_path, capsys):
    run, new, same = world
    root = shutil.copytree(same, tmp_path / "data")
    planted = {str((root / f"-1/{n}.png").rename(root / f"=1+1/moved{n}.png")) for n in range(4)}
    printed(capsys, "audit", run, f"data.root={root}", "--out", tmp_path)
    rows = rows_of(tmp_path / "wrong_labels.csv")
    assert len(rows) == 9 and {row["path"] for row in rows[:4]} == planted
    assert {(row["label"], row["suggested"]) for row in rows[:4]} == {("'=1+1", "-1")}

    own = fastdg.audit(run, new.parent, out=tmp_path)
    assert own.images == 240 and not any(new in Path(each.path).parents for each in own.suspects)


def test_black_frames_are_drift_although_no_known_image_is_like_them(world, tmp_path, monkeypatch):
    monkeypatch.setattr(drift, "TOLERATED", 0.99)  # as if too few known images had their class
    for number in range(20):
        Image.new("RGB", (48, 40), (number, 0, number)).save(tmp_path / f"{number}.png")
    found = fastdg.audit(world[0], tmp_path, out=tmp_path / "out", label=0)
    assert (found.drift, found.separation) == (True, None) and not (tmp_path / "out/to_label.csv").exists()
    assert fastdg.audit(world[0], world[2], out=tmp_path / "out", label=0).drift is None


def test_a_second_round_does_not_learn_from_what_measures(world, tmp_path, monkeypatch):
    run, new, _ = world
    fastdg.audit(run, new, out=tmp_path, label=12, measure=4)
    fastdg.adapt(run, table := filled_in(tmp_path / "to_label.csv"), out=tmp_path / "first")
    fitted, fit = [], teach.fit_probe
    monkeypatch.setattr(teach, "fit_probe", lambda *given, **more: fitted.append(given[0][0]) or fit(*given, **more))
    assert fastdg.adapt(tmp_path / "first", table, out=tmp_path / "second")["measured"]["images"] == 4
    features = torch.from_numpy(fastdg.load(run).embed([row["path"] for row in rows_of(table)]))
    nearest = (features[:, None] - fitted[0]).norm(dim=2).amin(dim=1)
    assert nearest[:8].max() < 1e-4 and nearest[8:].min() > 0.01


def test_the_target_stays_out_when_the_data_has_changed(world, tmp_path):
    root, model = shutil.copytree(world[1].parent, tmp_path / "data"), fastdg.load(world[0])
    (root / "a/-1/0.png").unlink()
    model.card.keys["data.root"] = str(root)
    object.__setattr__(model.card.calibration, "reference", None)
    assert fastdg.audit(model, out=tmp_path).images == 239
    assert len(known_images(model)[1].labels) <= 48
