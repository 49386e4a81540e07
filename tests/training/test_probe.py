"""A probe is the run's step 0: what it fits, what it keeps for other runs, and what a run may end with."""

import shutil
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression

import fastdg
from fastdg.augment.views import Views
from fastdg.cli import main
from fastdg.config.schema import DataConfig
from fastdg.data.index.building import build_index
from fastdg.data.loading.loader import Loader
from fastdg.data.loading.requests import evaluation_requests
from fastdg.data.split import split_index
from fastdg.evaluation import features
from fastdg.methods.probe import fit_probe
from fastdg.recipe.probe_views import ViewLoader
from fastdg.recipe.probing import probed_rows
from fastdg.runtime.device import Runtime
from fastdg.runtime.ranks import ALONE
from tests.support.jobs import last_state
from tests.support.runs import make_trainer, metrics, short_run, train

pytestmark = pytest.mark.usefixtures("cache")

CPU = torch.device("cpu")


@pytest.fixture
def probe(vit_weights):
    return f"method=erm model.name=test_vit model.pretrained={vit_weights} model.feature_scale=null probe.enabled=true"


def model_of(out):
    return load_file(out / "model.safetensors")


@pytest.mark.parametrize(("scale", "at_once"), [(1, 90), (50, 90), (1, 17)])
def test_the_fit_is_scikit_learns(scale, at_once, monkeypatch):
    monkeypatch.setattr("fastdg.methods.probe.MOST_VALUES", 6 * at_once)
    labels = torch.arange(90) % 3
    x = scale * (torch.randn(90, 6) + torch.eye(3, 6)[labels] + 2)
    weights = torch.rand(90).softmax(dim=0)
    weight, bias = fit_probe(x.view(2, 45, 6), labels[:45], weights.view(2, 45), classes=3, l2=0.01)

    variance = np.cov(x.T, aweights=weights, ddof=0).trace()
    theirs = LogisticRegression(C=1 / (0.01 * variance), tol=1e-10, max_iter=10_000)
    theirs.fit(x.double(), labels, sample_weight=weights)
    assert (x @ weight.T + bias).softmax(dim=1).numpy() == pytest.approx(theirs.predict_proba(x.double()), abs=2e-3)


def test_under_a_limit_every_class_of_every_source_has_its_turn(digits):
    index = build_index(digits, DataConfig())
    split = split_index(index, DataConfig(target=index.domains[0], split="stratified"), seed=0)
    rows = probed_rows(index, split, 65)
    counts = Counter(zip(index.domain[rows].tolist(), index.label[rows].tolist(), strict=True))
    assert Counter(counts.values()) == {2: 25, 3: 5} and set(rows) <= set(np.concatenate(list(split.train.values())))


@pytest.mark.slow
def test_a_probe_alone_fits_whole_training_images_and_leaves_the_backbone(digits, tmp_path, probe, vit_weights, capsys):
    result = train(digits, tmp_path, f"{probe} train.steps=0 probe.l2=0.01 data.backend=torch")
    assert (result["selected_step"], result["probe_val_accuracy"]) == (0, result["val_accuracy"])
    assert "0, the probe" in capsys.readouterr().out and [line["step"] for line in metrics(tmp_path)] == [0]
    saved, pretrained = model_of(tmp_path), load_file(vit_weights)
    assert all(torch.equal(saved[name], pretrained[name]) for name in saved if name.startswith("blocks"))

    index, model = build_index(digits, DataConfig()), fastdg.load(tmp_path)
    rows = np.concatenate(list(split_index(index, DataConfig(target=result["target"]), 0).train.values()))
    with torch.no_grad():
        pooled = model.features(torch.stack([fastdg.data.load_image(index.path(row)) for row in rows]))
        ours = model.head(pooled).softmax(dim=1).numpy()
    theirs = LogisticRegression(C=1 / (0.01 * len(rows) * pooled.var(dim=0, correction=0).sum().item()), tol=1e-8)
    assert ours == pytest.approx(
        theirs.fit(pooled.double(), index.label[rows]).predict_proba(pooled.double()), abs=0.01
    )
    assert train(digits, tmp_path, f"{probe} train.steps=0 probe.l2=0.01") == result


@pytest.mark.slow
def test_views_take_half_of_the_weight(digits, tmp_path, probe):
    """The views are mirror images here, so that the test can make them too."""
    keys = "augment.crop=false augment.flip=1 augment.jitter=0 augment.gray=0 data.backend=torch"
    result = train(digits, tmp_path, f"{probe} train.steps=0 probe.views=3 probe.l2=0.1 {keys}")
    index, model = build_index(digits, DataConfig()), fastdg.load(tmp_path)
    rows = np.concatenate(list(split_index(index, DataConfig(target=result["target"]), 0).train.values()))
    images = torch.stack([fastdg.data.load_image(index.path(row)) for row in rows])
    with torch.no_grad():
        pooled = model.features(torch.cat([images, images.flip(3)]))
        ours = model.head(pooled).softmax(dim=1).numpy()
    theirs = LogisticRegression(C=1 / (0.03 * len(pooled) * pooled.var(dim=0, correction=0).sum().item()), tol=1e-8)
    theirs.fit(pooled.double(), np.tile(index.label[rows], 2))
    assert ours == pytest.approx(theirs.predict_proba(pooled.double()), abs=0.01)


def test_a_view_follows_from_its_file_and_its_number(digits, backend):
    config, _ = make_trainer(CPU, "method=trivial_wider")
    index, views = build_index(digits, config.data), Views(config, Runtime(CPU, "fp32", False), ALONE.shard(4))
    with closing(Loader(backend, index, config.data, 8, CPU)) as loader:

        def made(number, rows):
            (loaded,) = ViewLoader(loader, index, views, number).load(evaluation_requests(index, np.array(rows), 8))
            return loaded.images.float()

        first, shuffled, second = made(0, range(8)), made(0, [7, 200, 2]), made(1, range(8))
    assert (first[[7, 2]] - shuffled[[0, 2]]).abs().max() <= 1
    assert (first - second).abs().mean(dim=(1, 2, 3)).min() > 5


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["probe.views=2 train.steps=0", "probe.views=1 model.tune=last:2", "optim.lr=1e-3"])
def test_a_run_is_shown_beside_its_plain_probe(digits, tmp_path, probe, capsys, keys):
    alone = train(digits, tmp_path / "alone", f"{probe} train.steps=0 model.tune=head")
    figures = {"validation": alone["val_accuracy"], "target": alone["target_accuracy"]}
    result = train(digits, tmp_path / "run", f"{probe} {keys}")
    assert result["plain_probe"] == alone["plain_probe"] == figures
    assert [*figures.values()] != [result["val_accuracy"], result["target_accuracy"]]
    row = "a plain probe      {validation:.1%} on source validation, {target:.1%} on the target\n"
    assert capsys.readouterr().out.count(row.format(**figures)) == 2


@pytest.mark.slow
def test_views_are_shared_by_targets_and_not_by_seeds_or_policies(digits, tmp_path, probe, computed):
    keys = f"{probe} model.tune=head train.steps=0 probe.views=2 data.split=stratified data.copies=identical"
    train(digits, tmp_path / "all", f"{keys} data.target=null")
    assert sum(computed) == 400 + 2 * 320
    for number, (other, count) in enumerate([("", 0), ("train.variant=1", 480), ("augment.policy=trivial", 480)]):
        computed.clear()
        train(digits, tmp_path / str(number), f"{keys} {other}")
        assert sum(computed) == count, other


@pytest.fixture
def computed(monkeypatch):
    """The number of images of each batch whose features had to be computed."""
    counts, add = [], features.StoredFeatures._add
    monkeypatch.setattr(features.StoredFeatures, "_add", lambda s, new: counts.append(len(new.images)) or add(s, new))
    return counts


@pytest.mark.slow
def test_features_are_computed_once_for_all_targets_and_seeds(digits, tmp_path, probe, computed, cache, caplog):
    root, keys = shutil.copytree(digits, tmp_path / "data"), f"{probe} model.tune=head train.steps=0"
    first = train(root, tmp_path / "first", f"{keys} data.target=null")
    assert sum(computed) == 400
    computed.clear()
    train(root, tmp_path / "second", f"{keys} seed=1 probe.l2=0.1")
    train(root, tmp_path / "tuned", f"{keys} model.tune=lora:2 train.steps=2")
    assert not computed

    changed = sorted(root.glob("*/3/*.png"))[0]
    changed.write_bytes(changed.read_bytes() + b"\0")
    train(root, tmp_path / "changed", f"{keys} data.target=null")
    assert computed == [1]
    for number, other in enumerate(["data.image_size=16", "model.pretrained=false", "data.pixels=plain"]):
        computed.clear()
        train(root, tmp_path / str(number), f"{keys} data.target=null {other}")
        assert sum(computed) == 400, other

    for number, file in enumerate(cache.glob("features/*/*")):
        content = file.read_bytes()
        file.write_bytes(content[:100] if number % 2 else content[: len(content) // 2].ljust(len(content), b"\0"))
    for name, expected in (("again", 400), ("mended", 0)):
        computed.clear()
        caplog.clear()
        assert train(root, tmp_path / name, f"{keys} data.target=null")["val_accuracy"] == first["val_accuracy"]
        assert sum(computed) == expected and ("does not match its checksum" in caplog.text) == bool(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", ["train.select_by=loss", "train.select_by=macro_f1", "train.full_weight_at=50 train.retrain=true"]
)
def test_the_summary_has_the_figure_that_selected(digits, tmp_path, capsys, keys):
    root = shutil.copytree(digits, tmp_path / "data")
    for file in root.glob("pen/*/00[3-9].jpg"):
        file.unlink()
    keys += " data.image_size=16 optim.lr=3e-3 train.steps=300 train.eval_every=150 augment.jitter=0 augment.gray=0"
    train(root, tmp_path / "run", f"method=erm probe.enabled=true probe.l2=1 {keys}")
    lines = metrics(tmp_path / ("run/before-retraining" if "retrain" in keys else "run"))
    scores = [line["val_score"] for line in lines if "val_score" in line]
    best, probe = (f"{-score:.4f}" if "loss" in keys else f"{score:.1%}" for score in (max(scores), scores[0]))
    summary = capsys.readouterr().out
    assert best != probe and f"selected by        {best} (" in summary and f"the probe's        {probe}\n" in summary


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["", "swad.enabled=true", "wise.enabled=true model.tune=last:2", "train.retrain=true"])
def test_a_run_that_tuning_spoils_ends_as_its_probe(digits, tmp_path, keys):
    probe = "method=erm probe.enabled=true"
    result = train(digits, tmp_path / "spoilt", f"{probe} optim.lr=0.3 {keys}")
    tuned = [line["val_accuracy"] for line in metrics(tmp_path / "spoilt") if line["step"] and "val_accuracy" in line]
    assert result["selected_step"] == 0 and all(accuracy < result["val_accuracy"] for accuracy in tuned)
    alone = train(digits, tmp_path / "alone", f"{probe} train.steps=0 {keys}")
    assert (result["val_accuracy"], result["target_accuracy"]) == (alone["val_accuracy"], alone["target_accuracy"])
    torch.testing.assert_close(model_of(tmp_path / "spoilt"), model_of(tmp_path / "alone"), atol=0, rtol=0)


@pytest.mark.slow
def test_swad_gives_way_to_a_better_probe_only(digits, tmp_path, probe):
    result = train(digits, tmp_path, f"{probe} optim.lr=1e-9 swad.enabled=true")
    assert result["val_accuracy"] == result["probe_val_accuracy"] and result["averaged_steps"]


@pytest.mark.slow
@pytest.mark.parametrize("tune", ["all", "lora:2"])
@pytest.mark.parametrize("start", ["probe.enabled=true optim.lr=1e-5", "train.head_warmup=2 optim.lr=1e-3"])
def test_wise_blends_the_selected_model_with_the_one_before_the_backbone_trained(digits, tmp_path, probe, tune, start):
    keys = f"{probe} probe.enabled=false {start} model.tune={tune} train.eval_every=6 probe.l2=100"
    train(digits, tmp_path / "initial", f"{keys} train.steps={0 if 'probe' in start else 2}")
    assert train(digits, tmp_path / "trained", keys)["selected_step"] == 6
    result = train(digits, tmp_path / "blend", f"{keys} wise.enabled=true wise.alpha=0.3")
    initial, trained, blend = (model_of(tmp_path / name) for name in ("initial", "trained", "blend"))
    assert not torch.equal(*(model["blocks.5.attn.qkv.weight"] for model in (initial, trained)))
    expected = {name: (0.7 * initial[name].double() + 0.3 * trained[name].double()).float() for name in trained}
    torch.testing.assert_close(blend, expected, atol=1e-9, rtol=1e-6)
    assert result["val_accuracy"] >= (result["probe_val_accuracy"] or 0)


@pytest.mark.slow
def test_a_checkpoint_holds_what_trains_and_needs_the_same_pretrained_weights(
    digits, tmp_path, probe, vit_weights, capsys
):
    own = shutil.copy(vit_weights, tmp_path / "own.safetensors")
    keys = f"{probe} method=teach_dcaug model.pretrained={own} model.tune=lora:2"
    train(digits, tmp_path / "run", keys)
    assert not [name for name in last_state(tmp_path / "run") if "blocks.0" in name or name.endswith("base")]
    sizes = [path.stat().st_size for path in (*tmp_path.glob("run/checkpoints/*"), tmp_path / "run/model.safetensors")]
    assert sizes[0] < sizes[-1] / 10

    content = bytearray(own.read_bytes())
    content[len(content) // 2 // 4 * 4] ^= 1
    own.write_bytes(content)
    assert main(["train", *short_run(digits, tmp_path / "run"), *keys.split(), "train.steps=8"]) == 2
    assert "not those that this run began with" in capsys.readouterr().err and (tmp_path / "run/result.json").exists()
