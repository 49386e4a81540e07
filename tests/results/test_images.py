"""A run knows its images by their whole content, and a run of the first release by what it recorded."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fastdg
from fastdg.cli import main
from fastdg.run.run_folder import RunFolder
from tests.support.checks import kinds
from tests.support.images import picture, tiff, write_tree
from tests.support.runs import short_run, train

KEYS = "method=erm data.target=y data.image_size=16 data.backend=torch train.steps=2"


@pytest.fixture
def bordered(tmp_path):
    """Uncompressed images of one size, whose last 4 KB are all black."""
    for number, path in enumerate(f"{d}/{c}/{n}.bmp" for d in "xy" for c in "ab" for n in range(10)):
        (tmp_path / "data" / path).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.pad(np.asarray(picture(number, 16, 16)), ((24, 24), (24, 24), (0, 0)))
        Image.fromarray(pixels).save(tmp_path / "data" / path)
    return tmp_path / "data"


def swap_classes(domain):
    (domain / "a").rename(domain / "c"), (domain / "b").rename(domain / "a"), (domain / "c").rename(domain / "b")


def as_in_the_first_release(run):
    """Removes what that release did not store."""
    result = json.loads((run / "result.json").read_text())
    del result["content_fingerprint"], result["caveats"]
    (run / "result.json").write_text(json.dumps(result))
    checkpoints = RunFolder(run).checkpoints
    checkpoint = checkpoints.newest()
    del checkpoint.values["contents"]
    checkpoints.save(checkpoint)
    with safe_open(run / "model.safetensors", "pt") as file:
        metadata = file.metadata()
    training = json.loads(metadata["training"])
    del training["content_fingerprint"]
    weights = {name: tensor.clone() for name, tensor in load_file(run / "model.safetensors").items()}
    save_file(weights, run / "model.safetensors", metadata | {"training": json.dumps(training)})


def resume(root, run, more=""):
    return main(["train", *short_run(root, run), *KEYS.split(), "train.steps=4", *more.split()])


def measured(run, capsys):
    capsys.readouterr()
    assert main(["evaluate", str(run), "--json"]) == 0
    out, err = capsys.readouterr()
    return list(json.loads(out)["sets"]), err


@pytest.mark.slow
def test_files_that_end_alike_are_told_apart(bordered, tmp_path, capsys):
    runs = tmp_path / "runs"
    result = train(bordered, runs / "a", KEYS)
    assert not {"target_in_source", "copies_in_validation"} & set(kinds(result))
    assert measured(runs / "a", capsys)[0] == ["source validation", "target"]
    swap_classes(bordered / "y")
    assert resume(bordered, runs / "a") == 2 and "y/a has other images" in capsys.readouterr().err
    assert measured(runs / "a", capsys)[0] == ["all images", "trained"]
    shutil.rmtree(runs / "a/checkpoints")
    assert resume(bordered, runs / "a", "train.steps=2") == 2

    train(bordered, runs / "b", f"{KEYS} train.variant=1")
    assert main(["average", str(runs / "a"), str(runs / "b"), "--out", str(tmp_path / "mean")]) == 2
    assert main(["report", str(runs)]) == 0 and "did not see the same images" in capsys.readouterr().out


def test_a_run_of_the_first_release_is_recognised_and_says_what_it_cannot_tell(bordered, tmp_path, capsys):
    runs = tmp_path / "runs"
    train(bordered, runs / "old", KEYS), train(bordered, runs / "new", f"{KEYS} seed=1")
    as_in_the_first_release(runs / "old")
    sets, said = measured(runs / "old", capsys)
    assert sets == ["source validation", "target"] and "cannot be told whether they have been swapped" in said
    assert main(["report", str(runs)]) == 0 and "same images" not in capsys.readouterr().out
    assert resume(bordered, runs / "old") == 0 and "cannot be told" in capsys.readouterr().err
    swap_classes(bordered / "x")
    assert resume(bordered, runs / "old", "train.steps=6") == 2


@pytest.mark.slow
@pytest.mark.parametrize(("target", "why"), [("null", "the images in data.root have changed"), ("y", "'y'")])
def test_resuming_a_run_whose_folders_were_misread_is_refused(tmp_path, capsys, target, why):
    files = [f"{domain}/day {n % 2}/{n}.png" for domain in "xy" for n in range(12)]
    root, run = write_tree(tmp_path / "data", files), tmp_path / "run"
    train(root, run, f"{KEYS} data.target={target}")
    as_in_the_first_release(run)
    rows = [{"file_name": file, "label": ["cat", "dog", "fox"][number % 3]} for number, file in enumerate(files)]
    (root / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))  # which that release passed over
    capsys.readouterr()
    assert resume(root, run, f"data.target={target}") == 2
    assert why in capsys.readouterr().err
    assert fastdg.load(run).classes == ["day 0", "day 1"]
    assert resume(root, run, f"data.target={target} data.layout=domainbed") == 0


def test_resuming_a_run_whose_pixels_were_misread_is_refused(bordered, tmp_path, capsys):
    (bordered / "x/a/scan.tif").write_bytes(tiff(bytes(range(8)), 4, 16, photometric=0))
    train(bordered, tmp_path / "run", KEYS)
    as_in_the_first_release(tmp_path / "run")
    assert resume(bordered, tmp_path / "run") == 2 and "such as x/a/scan.tif" in capsys.readouterr().err
    assert "reads some of its files differently" in measured(tmp_path / "run", capsys)[1]
