"""No figure rests on an image that the model has seen. The labels are random, so only a leak beats chance."""

import json
import shutil

import pytest
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from fastdg.data import sides
from tests.support.sides import MEMORISES, command, files_by_side, fit, save, scene, split_of, write_scenes
from tests.support.using import evaluated, printed, refused

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cache")]


@pytest.fixture
def root(tmp_path):
    return write_scenes(tmp_path / "data", "ab", 100)


def forget(run):
    """Makes it a model as the releases without data.copies saved it."""
    path = run / "model.safetensors"
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    origin = {
        name: value for name, value in json.loads(metadata["training"]).items() if name not in ("memory", "split")
    }
    save_file(load_file(path), path, metadata | {"training": json.dumps(origin)})


@pytest.mark.parametrize("name", ["auto", "custom"])
def test_copies_do_not_lift_validation_or_the_target(root, tmp_path, name, capsys):
    for file in sorted(root.glob("*/*/*")):
        save(Image.open(file).resize((60, 56)), root / "a" / file.parent.name / f"{file.parts[-3]}{file.stem}.jpg")
    result = fit(name, root, tmp_path / "run", "data.target=b")
    assert max(result["val_accuracy"], result["target_accuracy"]) < 0.75
    assert result["left_out"] == {"copies_of_target": 100} and "100 images" in capsys.readouterr().out
    leaking = fit(name, root, tmp_path / "leaking", "data.target=b data.copies=ignore")
    assert leaking["target_accuracy"] > 0.85


@pytest.mark.parametrize("key", ["model.init", "model.pretrained"])
def test_a_start_s_images_are_known_under_other_names_and_saved_again(root, tmp_path, key, capsys):
    fit("auto", root, tmp_path / "first")
    trained, validated, _ = files_by_side(*split_of(tmp_path / "first"))
    for file in list(root.glob("*/*/*")):
        save(Image.open(file), tmp_path / "other" / f"new_{file.relative_to(root).with_suffix('.jpg')}")
    start = f"{key}={tmp_path / 'first/model.safetensors'} seed=3"
    result = fit("auto", tmp_path / "other", tmp_path / "second", f"{start} data.target=new_b")
    _, validation, target = (
        {f"{file[4:-3]}png" for file in own} for own in files_by_side(*split_of(tmp_path / "second"))
    )
    assert validation and validation <= validated and target == {file for file in validated if file[0] == "b"}
    assert result["left_out"] == {"target_trained_on": 80}

    fit("auto", tmp_path / "other", tmp_path / "third", f"{key}={tmp_path / 'second/model.safetensors'}")
    assert not {f"{file[4:-3]}png" for file in files_by_side(*split_of(tmp_path / "third"))[1]} & trained
    for file in validated:
        (root / file).unlink()
    assert "trained on 160 of the 160" in refused(
        capsys, *command("auto", root, tmp_path / "no", f"{MEMORISES} {start}")
    )


@pytest.mark.parametrize("keys", ["", "data.copies=null"])
def test_evaluate_and_calibrate_set_the_training_images_apart(root, tmp_path, keys, capsys):
    run, page = tmp_path / "run", tmp_path / "page.html"
    result = fit("auto", root, run, keys)
    assert evaluated(capsys, run)["source validation"]["accuracy"] == result["val_accuracy"]
    save(scene(5000), root / "a/x/new.png")
    sets = evaluated(capsys, run)
    assert {name: own["images"] for name, own in sets.items()} == {"all images": 41, "trained": 160}
    assert sets["all images"]["accuracy"] < 0.75 < sets["trained"]["accuracy"]
    assert "trained: " in printed(capsys, "evaluate", run, "--html", page) and "trained: " in page.read_text()
    assert "(41)" in printed(capsys, "calibrate", run, "--out", tmp_path / "again")
    assert evaluated(capsys, tmp_path / "again")["trained"]["images"] == 160


def test_a_trained_group_is_known_in_any_part_of_the_data(root, tmp_path, capsys):
    for file in sorted(root.glob("b/*/*"), reverse=True):
        file.rename(file.with_stem(f"{int(file.stem) + 80:03}"))  # twenty of its numbers are in `a` too
    fit("auto", root, run := tmp_path / "run", r"data.target=b data.group_pattern=(\d+)\.png")
    trained = {file[-7:-4] for file in files_by_side(*split_of(run))[0]}
    assert evaluated(capsys, run, "data.target=b")["trained"]["images"] == sum(int(each) >= 80 for each in trained) > 0


def test_an_older_model_s_split_is_made_again(root, tmp_path, capsys):
    fit("auto", root, run := tmp_path / "run", "data.copies=null")
    trained, validated, _ = files_by_side(*split_of(run))
    forget(run)
    shutil.copytree(root / "a", tmp_path / "part")
    assert evaluated(capsys, run, f"data.root={tmp_path / 'part'}")["trained"]["images"] == 80
    shutil.copytree(write_scenes(tmp_path / "more", "abc", 20) / "c", root / "added")
    fit("auto", root, tmp_path / "second", f"model.init={run}")
    validation = files_by_side(*split_of(tmp_path / "second"))[1]
    assert len(validation - validated) == 4 and validated < validation and not validation & trained
    save(scene(5000), root / "a/x/new.png")  # now it cannot be made again, so any image of a and b may have been seen
    assert evaluated(capsys, run)["all images"]["images"] == 20


def test_a_run_keeps_its_split_however_copies_are_found_later(root, tmp_path, monkeypatch, capsys):
    keys = "train.steps=2 optim.schedule=constant train.eval_every=2 teacher.decay=0 sfa.warmup=0"
    fit("custom", root, tmp_path / "run", keys)
    before = files_by_side(*split_of(tmp_path / "run"))
    monkeypatch.setattr(sides, "copy_sets", None)
    result = fit("custom", root, tmp_path / "run", f"{keys} train.steps=4")
    assert files_by_side(*split_of(tmp_path / "run")) == before
    assert evaluated(capsys, tmp_path / "run")["source validation"]["accuracy"] == result["val_accuracy"]
