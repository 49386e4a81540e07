"""One range for deep images, further pages, and a fourth channel."""

import json
from functools import partial

import numpy as np
import pytest
from PIL import Image

import fastdg
from fastdg.cli import main
from fastdg.data import load_image
from fastdg.data.index.building import build_index
from fastdg.data.pixels import misreading, range_for
from tests.support.sides import MEMORISES, command, fit, save, scene, write_scenes
from tests.support.using import predicted, printed, refused

pytestmark = pytest.mark.usefixtures("cache")


def grey(seed):
    """From 0 to 1, both of which it has."""
    values = np.asarray(scene(seed, 32).convert("L"), np.float32)
    return (values - values.min()) / np.ptp(values)


def write(root, values_of, domains="ab", **options):
    for domain in domains:
        for n in range(40):
            image = Image.fromarray(values_of(grey(100 * "abc".index(domain) + n), n % 2))
            save(image, root / domain / "xy"[n % 2] / f"{n}.tif", **options)
    return root


def with_gaps(mark):
    return lambda unit, label: np.where(np.eye(32, dtype=bool), np.float32(mark), 10 + 10 * unit)


@pytest.mark.parametrize(
    ("values_of", "options", "expected"),
    [
        (lambda unit, label: 30 + 10 * unit + 20 * label, {}, [30, 60]),
        (lambda unit, label: unit / 4 - 1, {}, [-1, -0.75]),
        (lambda unit, label: 0.1 + 0.8 * unit, {}, [0, 1]),
        (lambda unit, label: (4095 * unit).astype(np.uint16), {}, [0, 4095]),
        (lambda unit, label: (900 + 60_000 * unit).astype(np.uint16), {}, None),
        (lambda unit, label: (1e6 * unit).astype(np.int32), {}, [0, 1e6]),
        (lambda unit, label: (255 * unit).astype(np.uint8), {}, None),
        (with_gaps(np.nan), {}, [10, 20]),
        (with_gaps(-9999), {}, [10, 20]),
        (with_gaps(-1), {"tiffinfo": {42113: "-1"}}, [10, 20]),
    ],
)
def test_the_range_holds_the_sources_values(tmp_path, values_of, options, expected):
    index = build_index(write(tmp_path, values_of, "a", **options))
    assert range_for(index, index.rows_of(index.domains)) == expected


@pytest.mark.slow
@pytest.mark.usefixtures("warm_starts")
def test_temperatures_keep_their_scale_in_a_sweep_and_in_the_model(tmp_path, capsys):
    root = write(tmp_path / "data", lambda unit, label: (20 + 20 * unit) * (1 + label))
    save(Image.fromarray(grey(7000) + 500), root / "b/y/fire.tif")
    sweep = "sweep", "auto", f"data.root={root}", *MEMORISES.split(), f"out={tmp_path / 'runs'}"
    printed(capsys, *sweep)
    (run,) = (tmp_path / "runs").glob("*/*/b/*")
    assert (
        fastdg.load(run).pixel_range == [20, 80]
        and json.loads((run / "result.json").read_text())["target_accuracy"] > 0.9
    )
    assert "to do" not in (plan := printed(capsys, *sweep, "--dry-run")) and "begun" not in plan
    assert "pixel_range=" not in printed(capsys, "report", tmp_path / "runs")


@pytest.mark.slow
def test_deep_files_that_a_model_has_no_range_for_are_refused(tmp_path, capsys):
    fit(
        "auto",
        write(tmp_path / "usual", lambda unit, label: (255 * unit).round().astype(np.uint8)),
        run := tmp_path / "run",
    )
    deep = write(tmp_path / "deep", lambda unit, label: (16 * (255 * unit).round()).astype(np.uint16))
    assert "--pixel-range" in refused(capsys, "predict", run, deep)
    assert "data.pixel_range" in refused(capsys, "evaluate", run, f"data.root={deep}")
    ours, usual = predicted(capsys, run, deep, "--pixel-range", "0,4080"), predicted(capsys, run, tmp_path / "usual")
    assert [row["confidence"] for row in ours] == [row["confidence"] for row in usual]
    (deep / "a").rename(tmp_path / "usual/new")
    assert "data.pixel_range" in refused(
        capsys, *command("auto", tmp_path / "usual", tmp_path / "no", f"{MEMORISES} data.target=new")
    )


@pytest.mark.slow
def test_a_model_of_16_bits_takes_any_full_depth_and_refuses_12_bits(tmp_path, capsys):
    def values(unit, label, white):
        return white * (0.45 * unit + 0.55 * label)

    write(
        write(tmp_path / "data", lambda *both: values(*both, 65535).astype(np.uint16), "a"),
        partial(values, white=1),
        "b",
    )
    assert fit("auto", tmp_path / "data", run := tmp_path / "run", "data.target=b")["target_accuracy"] == 1
    dark = write(tmp_path / "dark", lambda *both: values(*both, 4095).astype(np.uint16), "c")
    assert "--pixel-range" in refused(capsys, "predict", run, dark)
    assert "data.pixel_range" in refused(capsys, "evaluate", run, f"data.root={dark}")
    assert len(predicted(capsys, run, tmp_path / "data")) == 80


def test_sources_in_two_units_are_refused(tmp_path, capsys):
    write(write(tmp_path, lambda unit, label: unit, "a"), lambda unit, label: 4095 * unit, "b")
    assert "images of 'a' are in another unit" in refused(capsys, "data", "check", tmp_path)


def test_pages_are_channels_and_a_thumbnail_is_no_page(tmp_path):
    first, second = (Image.fromarray(np.full((8, 8), value, np.uint16)) for value in (13107, 65535))
    save(first, tmp_path / "paged/x/a.tif", save_all=True, append_images=[second])
    save(first, tmp_path / "pyramid/x/a.tif", save_all=True, append_images=[second.resize((4, 4))])
    assert load_image(tmp_path / "paged/x/a.tif", channels=True)[:, 0, 0].tolist() == [51, 255, 0]
    assert "data.pixels=channels" in misreading(build_index(tmp_path / "paged"), False)
    assert build_index(tmp_path / "pyramid").headers["pages"].tolist() == [1]


@pytest.mark.parametrize(
    ("alpha", "is_a_channel"),
    [
        (lambda unit: 0 * unit + 5, True),
        (lambda unit: 255 * unit, True),
        (lambda unit: 0 * unit + 255, False),
        (lambda unit: 255 * (8 * unit - 4).clip(0, 1), False),
    ],
)
def test_a_fourth_channel_is_told_from_transparency(tmp_path, alpha, is_a_channel):
    write(tmp_path, lambda unit, label: np.dstack([200 * unit] * 3 + [alpha(unit)]).astype(np.uint8), "a")
    assert ("data.pixels=channels" in misreading(build_index(tmp_path), False)) == is_a_channel
    assert load_image(tmp_path / "a/x/0.tif", channels=True)[0].tolist() == (200 * grey(0)).astype(int).tolist()


@pytest.mark.slow
def test_a_model_of_channels_reads_them_wherever_it_is_used(tmp_path, capsys):
    for n in range(80):
        pages = [Image.fromarray((each * 20_000).astype(np.uint16)) for each in (grey(n), grey(-n % 999) + 2 * (n % 2))]
        save(pages[0], tmp_path / "data" / "xy"[n % 2] / f"{n}.tif", save_all=True, append_images=pages[1:])
    assert "further pages" in refused(capsys, *command("auto", tmp_path / "data", tmp_path / "run", MEMORISES))
    assert fit("auto", tmp_path / "data", tmp_path / "run", "data.pixels=channels")["val_accuracy"] == 1
    assert {row["label"] for row in predicted(capsys, tmp_path / "run", tmp_path / "data/y")} == {"y"}
    fit("auto", write_scenes(tmp_path / "usual", "a"), tmp_path / "other")
    assert (
        main(["predict", str(tmp_path / "other"), str(tmp_path / "data")]) == 2 and "pages" in capsys.readouterr().err
    )
