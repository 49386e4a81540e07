"""Images with any number of classes, from their table to their predictions."""

import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics as sk

import fastdg
from fastdg.common.errors import UserError
from fastdg.config import load_config
from fastdg.config.schema import DataConfig
from fastdg.data.index.building import build_index
from fastdg.data.index.vetting import vet
from tests.support.images import write_tree
from tests.support.jobs import Job, untimed_metrics
from tests.support.runs import make_batch, make_trainer, short_run, train
from tests.support.using import evaluated, logits_of, predicted, printed, refused

LABELS = {"0.png": {"cat", "dog"}, "1.png": {"dog"}, "2.png": set()}
TABLES = {
    "semicolons": ("l.csv", "path,label\n0.png,dog; cat\n1.png,dog\n2.png,\n", {}),
    "commas": ("l.csv", 'path,label\n0.png,"cat,dog"\n1.png,dog\n2.png,\n', {}),
    "spaces": ("l.csv", "path,label\n0.png,cat  dog\n1.png,dog\n2.png,\n", {"separator": "space"}),
    "from pandas": ("l.csv", "path,label\n0.png,\"['cat', 'dog']\"\n1.png,['dog']\n2.png,[]\n", {}),
    "a row for each": ("l.csv", "path,label\n0.png,cat\n1.png,dog\n0.png,dog\n2.png,\n", {}),
    "a column for each": ("l.csv", "path,cat,dog,is_val\n0.png,1,1,0\n1.png,0,1,0\n2.png,0,0,1\n", {}),
    "renamed": ("l.csv", "path,label\n0.png,kitten|dog|cat\n1.png,dog\n2.png,\n", {"rename": {"kitten": "cat"}}),
    "json": ("l.jsonl", "".join(json.dumps({"path": p, "label": [*own]}) + "\n" for p, own in LABELS.items()), {}),
}
COLOURS = ["blue", "green", "red"]
KEYS = (
    "data.multilabel=true sfa.adaptive=false augment.jitter=0 augment.gray=0 data.backend=torch data.split=stratified"
)


def labels_in(root, **keys):
    index = build_index(root, DataConfig(multilabel=True, **keys))
    return {
        file.split("/")[-1]: set(index.classes_in(index.classes[n]))
        for file, n in zip(index.files, index.label, strict=True)
    }


@pytest.mark.parametrize("name", TABLES)
def test_each_way_to_write_the_labels(name, tmp_path):
    file, text, keys = TABLES[name]
    (write_tree(tmp_path, LABELS) / file).write_text(text)
    assert labels_in(tmp_path, **keys) == LABELS


def test_numbers_with_a_legend_and_in_parquet(tmp_path, cache):
    import pyarrow as pa
    import pyarrow.parquet as pq

    (write_tree(tmp_path, LABELS) / "l.csv").write_text("path,label\n0.png,0 1\n1.png,1.0\n2.png,\n")
    (tmp_path / "names.txt").write_text("label,name\n0,cat\n1,dog\n")
    assert labels_in(tmp_path / "l.csv", separator="space", legend="names.txt") == LABELS
    about = {"info": {"features": {"label": {"feature": {"names": ["cat", "dog"]}}}}}
    table = pa.table({"path": list(LABELS), "label": [[0, 1], [1], []]}, metadata={"huggingface": json.dumps(about)})
    pq.write_table(table, tmp_path / "l.parquet")
    assert labels_in(tmp_path / "l.parquet") == LABELS
    with pytest.raises(UserError, match=r"data\.multilabel=true"):
        build_index(tmp_path / "l.parquet")


def test_folders_name_all_their_classes(tmp_path):
    write_tree(tmp_path, ["cat,dog/0.png", "dog/1.png", "(none)/2.png"])
    assert labels_in(tmp_path) == LABELS
    (tmp_path / "dog/copy.png").write_bytes((tmp_path / "cat,dog/0.png").read_bytes())
    with pytest.raises(UserError, match="one image with different labels"):
        vet(build_index(tmp_path, DataConfig(multilabel=True)), DataConfig())


@pytest.mark.parametrize("keys", ["method=sfa_a", "method=rsc", "method=sagnet", "train.select_by=balanced_accuracy"])
def test_what_needs_one_class_refuses(keys):
    with pytest.raises(UserError, match="needs one class for each image"):
        load_config("pacs", ["data.multilabel=true", keys])
    assert load_config("custom", ["data.multilabel=true"]).train.select_by == "mean_average_precision"


def slow_loss(logits, labels):
    shares = logits.double().sigmoid()
    return -(labels * shares.log() + (1 - labels) * (1 - shares).log()).sum(dim=-1)


def test_dcaugs_reward_is_the_binary_cross_entropy(device):
    student, teacher, labels = torch.randn(2, 50, 4), torch.randn(2, 50, 4), torch.rand(50, 4).round()
    weak, wider = torch.zeros(50, 1), torch.ones(50, 1)
    _, chose_wider = fastdg.select_views(*(each.to(device) for each in (weak, wider, student, teacher, labels)), 0.3)
    rewards = 0.7 * slow_loss(student, labels) - 0.3 * slow_loss(teacher, labels)
    assert torch.equal(chose_wider.cpu(), rewards[1] >= rewards[0])


@pytest.mark.parametrize(
    "method",
    ["erm", "groupdro groupdro.eta=0 groupdro.follows=wilds", "irm", "mixup mixup.alpha=1e-6", "sfa_s sfa.sigma=0"],
)
def test_the_loss_is_the_binary_cross_entropy(method):
    keys = f"method={method} data.multilabel=true sfa.warmup=0 augment.flip=0 augment.jitter=0 augment.gray=0"
    _, trainer = make_trainer(torch.device("cpu"), keys)
    batch = make_batch(1, 32, torch.device("cpu"))
    batch = type(batch)(**vars(batch) | {"labels": torch.rand(9, 4).round()})
    scale = torch.ones(9, 1, requires_grad=True)
    losses = slow_loss(scale * trainer.final_model(batch.images).detach(), batch.labels)
    expected = losses.mean() * (2 if method.startswith("sfa") else 1)
    if method == "irm":
        slopes = torch.autograd.grad(losses.sum(), scale)[0].view(3, 3)
        expected = expected + (slopes[:, 0::2].mean(dim=1) * slopes[:, 1]).mean()
    loss = trainer.train_step(batch).metrics["loss"]
    assert float(loss) == pytest.approx(expected.item(), rel=0.2 if method.startswith("mixup") else 1e-4)


@pytest.fixture(scope="module")
def spots(tmp_path_factory):
    """Each image has a spot of each colour among its labels. Some spots are too faint to see."""
    root, rng = tmp_path_factory.mktemp("spots"), np.random.default_rng(0)
    with (root / "labels.csv").open("w") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "domain"])
        for number in range(300):
            pixels, has = rng.integers(0, 90, (32, 32, 3), np.uint8), rng.random(3) < [0.5, 0.4, 0.15]
            for n in np.flatnonzero(has):
                pixels[10 * n : 10 * n + 10, 8:24, 2 - n] += rng.integers(0, 160, dtype=np.uint8)
            Image.fromarray(pixels).save(root / f"{number:03}.png")
            writer.writerow([f"{number:03}.png", ";".join(np.array(COLOURS)[has]), ["collage", "x", "y"][number % 3]])
    return root


@pytest.mark.slow
def test_a_run_and_all_that_uses_its_model(spots, tmp_path, capsys):
    import onnxruntime

    run = tmp_path / "run"
    result = train(
        spots, run, f"{KEYS} method=erm train.steps=60 train.eval_every=20 train.select_by=mean_average_precision"
    )
    rows = [
        row for row in csv.DictReader((spots / "labels.csv").read_text().splitlines()) if row["domain"] == "collage"
    ]
    files, truth = [spots / row["path"] for row in rows], [[name in row["label"] for name in COLOURS] for row in rows]
    logits, model = logits_of(run, files), fastdg.load(run)
    present = (logits >= torch.tensor(model.thresholds)).numpy()
    assert model.classes == COLOURS and 0.8 < result["target_mean_average_precision"] < 1
    assert result["target_mean_average_precision"] == pytest.approx(sk.average_precision_score(truth, logits))
    assert result["target_macro_f1"] == pytest.approx(sk.f1_score(truth, present, average="macro"))
    assert result["target_accuracy"] == sk.accuracy_score(truth, present)

    found = evaluated(capsys, run, "--html", tmp_path / "page.html")
    assert [found[name]["accuracy"] for name in found] == [result["val_accuracy"], result["target_accuracy"]]
    assert found["target"]["counts"] == dict(zip(COLOURS, np.sum(truth, axis=0), strict=True))
    answers = [set(row["label"].split(";")) - {""} for row in predicted(capsys, run, *files)]
    assert answers == [set(np.array(COLOURS)[own]) for own in present]
    assert "needs one class" in refused(capsys, "predict", run, files[0], "--top", 2)
    assert "cannot be adapted" in refused(capsys, "adapt", run, spots, "--out", tmp_path / "new")
    printed(capsys, "export", run, "--onnx", tmp_path / "m.onnx")
    images = np.float32([np.asarray(Image.open(file)).transpose(2, 0, 1) / 255 for file in files])
    assert (onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["present"], {"images": images})[0] == present).all()
    assert "mean average precision" in printed(capsys, "report", run)
    assert "300 images of 3 classes" in printed(capsys, "data", "check", spots, "data.multilabel=true")


@pytest.mark.slow
def test_two_processes_train_alike_with_dcaug_sfa_and_a_probe(spots, tmp_path, cache):
    keys = f"{KEYS} probe.enabled=true probe.l2=0.1 data.balance=classes sfa.sigma=0 optim.name=sgd dcaug.lam=0.2"
    for count in (1, 2):
        Job(count, [*short_run(spots, tmp_path / str(count)), *keys.split()], tmp_path).succeeds()
    one, two = ([line.get("loss", line.get("val_loss")) for line in untimed_metrics(tmp_path / n)] for n in "12")
    assert one == pytest.approx(two, rel=1e-3)


@pytest.mark.slow
def test_an_adapted_model_is_compared_without_thresholds(spots, tmp_path, capsys, caplog):
    run, new = tmp_path / "run", tmp_path / "new"
    keys = "method=erm model.name=test_resnet model.freeze_bn=false optim.lr=5e-3 train.steps=60 train.eval_every=60"
    result = train(spots, run, f"{KEYS} {keys}")
    assert "mean average precision on collage" in printed(capsys, "adapt", run, spots, "--out", new)
    own = json.loads((new / "adaptation.json").read_text())["on_target"]
    assert own["before"] == result["target_mean_average_precision"]
    assert own["after"] == evaluated(capsys, new)["target"]["mean_average_precision"]
    assert predicted(capsys, new, next(spots.rglob("*.png"))) and "has no thresholds" in caplog.text
