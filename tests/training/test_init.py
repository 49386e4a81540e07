"""`model.init`: going on from a trained model."""

import json
import shutil

import pytest
import torch

import fastdg
from fastdg.cli import main
from fastdg.methods.probe import fit_probe
from tests.support.jobs import Job
from tests.support.runs import make_trainer, metrics, short_run, train
from tests.support.sides import contents_by_side
from tests.support.using import printed, refused

pytestmark = pytest.mark.slow

KEYS = "method=erm data.image_size=16"


@pytest.fixture(scope="module")
def earlier(digits, tmp_path_factory):
    out = tmp_path_factory.mktemp("earlier")
    result = train(digits, out, f"{KEYS} train.steps=100 train.eval_every=100 data.batch_per_domain=16")
    assert result["val_accuracy"] > 0.4
    return out, result


def kinds(result):
    return {caveat["kind"] for caveat in result["caveats"] if caveat["kind"].startswith("init")}


def test_a_run_begins_where_the_earlier_one_ended_and_never_ends_below(digits, earlier, tmp_path, capsys):
    run, before = earlier
    result = train(digits, tmp_path, f"{KEYS} model.init={run} optim.lr=1")
    assert metrics(tmp_path)[0]["val_by_domain"] == before["val_by_domain"]
    assert (result["selected_step"], result["target_accuracy"], kinds(result)) == (0, before["target_accuracy"], set())
    assert "the model that it began from" in capsys.readouterr().out


def test_classes_match_by_name(tmp_path, caplog):
    from fastdg.run.model_file import serialize_model

    _, trainer = make_trainer(torch.device("cpu"), "method=erm seed=5")
    old = trainer.final_model
    old.classes = ["D", "gone", "a", "b"]
    (tmp_path / "m.safetensors").write_bytes(serialize_model(old, 1, "viewer", {}))
    _, trainer = make_trainer(torch.device("cpu"), f"model.init={tmp_path / 'm.safetensors'}")  # a, b, c and d
    for ours, theirs in zip(trainer.final_model.head.parameters(), old.head.parameters(), strict=True):
        assert torch.equal(ours, torch.stack([theirs[2], theirs[3], theirs.mean(dim=0), theirs[0]]))
    assert "will not know gone" in caplog.text


def test_a_probe_corrects_the_head_and_does_not_replace_it():
    start, features, labels = torch.nn.Linear(20, 3), torch.randn(6, 20), torch.arange(6) % 3
    weight, bias = fit_probe(features[None], labels, torch.full((1, 6), 1 / 6), 3, 1e-3, start)
    assert torch.equal((features @ weight.T + bias).argmax(dim=1), labels)
    unseen = torch.linalg.svd(features).Vh[6:]  # the directions of which these images say nothing
    torch.testing.assert_close(weight @ unseen.T, start.weight @ unseen.T, atol=1e-4, rtol=0)


def test_auto_takes_the_backbone_and_learns_a_new_class(digits, earlier, tmp_path, cache):
    root = shutil.copytree(digits, tmp_path / "data")
    for domain in root.iterdir():
        (domain / "9").rename(domain / "nine")
    keys = f"data.root={root} model.init={earlier[0]} model.feature_scale=8 data.image_size=16 train.steps=0"
    assert main(["train", "auto", *keys.split(), "train.minutes=null", f"out={tmp_path / 'run'}"]) == 0
    model, old = fastdg.load(tmp_path / "run"), fastdg.load(earlier[0])
    torch.testing.assert_close(model.backbone.state_dict(), old.backbone.state_dict())
    nines = torch.stack([fastdg.data.load_image(path) for path in (root / "pen/nine").iterdir()]) / 255
    guesses = model(torch.nn.functional.interpolate(nines, 16, mode="bilinear", antialias=True)).argmax(dim=1)
    assert model.classes[guesses.mode().values] == "nine"


def test_what_the_earlier_model_saw_is_a_caveat_for_its_descendants_too(digits, earlier, tmp_path, capsys):
    child = train(digits, tmp_path / "child", f"{KEYS} model.init={earlier[0]} data.sources=neon seed=1")
    grandchild = train(digits, tmp_path / "grand", f"{KEYS} model.init={tmp_path / 'child'} data.target=pen")
    assert kinds(child) == {"init_saw_validation"} and "init_saw_target" in kinds(grandchild)
    assert kinds(json.loads(printed(capsys, "evaluate", tmp_path / "grand", "--json"))) == kinds(grandchild)


def test_auto_never_validates_on_what_its_ancestors_trained_on(digits, tmp_path, cache):
    root, trained_on, init = tmp_path / "data", set(), []
    keys = f"data.root={root} model.name=digits_cnn data.image_size=16 train.steps=0 train.minutes=null"
    keys += " data.copies=identical"  # a few of these digits are near-copies, which would blur the count
    for run, pattern in (("first", "p*/[1-9]"), ("second", "neon/[1-9]"), ("third", "[np]*/0"), ("copied", "")):
        for folder in digits.glob(pattern) if pattern else []:
            shutil.copytree(folder, root / folder.relative_to(digits))
        if not pattern:  # a domain whose every image is a copy of an old one
            shutil.copytree(root / "pen", root / "again")
        assert main(["train", "auto", *keys.split(), *init, f"out={tmp_path / run}"]) == 0
        training, validation = contents_by_side(tmp_path / run)
        trained_on |= training
        assert not validation & trained_on and len(validation) == len(training) // 4
        assert not kinds(json.loads((tmp_path / run / "result.json").read_text()))
        init = [f"model.init={tmp_path / run}"]

    next((root / "poster/1").iterdir()).unlink()
    (root / "neon").rename(root / "glow")
    assert main(["train", "auto", *keys.split(), *init, "seed=1", f"out={tmp_path / 'less'}"]) == 0
    assert len(again := contents_by_side(tmp_path / "less")[1]) >= len(validation) - 1 and not again & trained_on


def test_auto_sees_images_as_the_earlier_model_did_unless_it_is_told_how(digits, tmp_path, cache):
    keys = f"auto data.root={digits} train.steps=0 train.minutes=null"
    assert (
        main(["train", *f"{keys} model.name=digits_cnn data.image_size=16 data.fit=pad out={tmp_path}/a".split()]) == 0
    )
    for out, more in (("b", ""), ("b", ""), ("c", "data.fit=squash")):
        assert main(["train", *f"{keys} model.init={tmp_path}/a out={tmp_path / out} {more}".split()]) == 0
    models = [fastdg.load(tmp_path / out) for out in "bc"]
    assert [(model.image_size, model.fit) for model in models] == [(16, "pad"), (16, "squash")]


def test_a_rectangular_vit_needs_its_own_size(digits, tmp_path, capsys):
    keys = ["method=erm", "model.name=test_vit"]
    train(digits, tmp_path / "wide", f"{' '.join(keys)} data.image_size=[32,64]")
    command = "train", *short_run(digits, tmp_path / "tall"), *keys, "data.image_size=[64,32]"
    for key in ("model.init", "model.pretrained"):
        assert "data.image_size=[32,64]" in refused(capsys, *command, f"{key}={tmp_path / 'wide/model.safetensors'}")


def test_two_processes_start_from_it_too(digits, earlier, tmp_path):
    Job(2, [*short_run(digits, tmp_path / "run"), *KEYS.split(), f"model.init={earlier[0]}"], tmp_path).succeeds()
    assert metrics(tmp_path / "run")[0]["val_by_domain"] == earlier[1]["val_by_domain"]


def test_mistakes_are_named(digits, earlier, tmp_path, capsys):
    run, command = earlier[0], ["train", *short_run(digits, tmp_path / "run"), *KEYS.split()]
    assert "set model.name=digits_cnn" in refused(capsys, *command, f"model.init={run}", "model.name=test_vit")
    assert "data.image_size=16" in refused(capsys, *command, f"model.init={run}", "data.image_size=32")
    assert "cannot read the model" in refused(capsys, *command, f"model.init={tmp_path / 'none'}")
    assert main([*command, f"model.pretrained={run / 'model.safetensors'}"]) == 0
    assert "drops the trained head. model.init=" in capsys.readouterr().err
