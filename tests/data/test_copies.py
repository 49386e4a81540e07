"""Near-copies are found and look-alikes are not, and neither copies nor groups cross the split."""

import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from fastdg.common.errors import UserError
from fastdg.config.schema import DataConfig
from fastdg.data import copies
from fastdg.data.copies import copy_sets, has_copy_among
from fastdg.data.copies.memory import Memory
from fastdg.data.copies.search import near_pairs
from fastdg.data.copies.signatures import SIDE, signatures_for
from fastdg.data.index.building import build_index
from fastdg.data.split import split_index
from tests.support.checks import check
from tests.support.sides import files_by_side, save, scene, write_scenes

pytestmark = pytest.mark.usefixtures("cache")


def sets_in(root):
    index = build_index(root, DataConfig(min_overlap=0))
    return dict(zip(index.files, copy_sets(index, np.arange(len(index.files)), "near").tolist(), strict=True))


def sides(root, seed=0, **keys):
    config = DataConfig(**{"split": "stratified", "copies": "near"} | keys)
    index = build_index(root, config)
    return files_by_side(index, split_index(index, config, seed))


CHANGES = {
    "saved again": lambda image: image,
    "resized": lambda image: image.resize((image.width // 2, image.height // 3)),
    "cropped": lambda image: image.crop((6, 2, image.width - 2, image.height - 5)),
    "darker": lambda image: image.point(lambda level: 0.9 * level),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_real_photo_is_joined_to_its_copy_and_to_no_other(pacs_mini, tmp_path, change):
    photos = sorted(pacs_mini.glob("photo/*/*"))[::3]
    for number, file in enumerate(photos):
        save(image := Image.open(file).convert("RGB"), tmp_path / file.parent.name / f"{number}.png", compress_level=0)
        save(CHANGES[change](image), tmp_path / file.parent.name / f"{number}.jpg", quality=70)
    found = sets_in(tmp_path)
    joined = sum(number == found[path.replace("jpg", "png")] for path, number in found.items() if "jpg" in path)
    assert joined >= 0.95 * len(photos) and max(Counter(found.values()).values()) == 2


@pytest.mark.slow
def test_sketches_and_digits_only_look_alike(pacs_mini, digits):
    sketches, drawn = (list(sets_in(root).values()) for root in (pacs_mini / "sketch", digits))
    assert len(set(sketches)) >= 0.99 * len(sketches) and len(set(drawn)) >= 0.98 * len(drawn)


@pytest.mark.parametrize("scenes", [8, 16])
def test_more_frames_of_a_long_scene_are_known_in_a_target_and_to_a_model(tmp_path, scenes):
    write_videos(tmp_path / "a", range(scenes), 25)
    write_videos(tmp_path / "b", range(4, 8), 12, seed=1)
    write_videos(tmp_path / "b", range(90, 94), 12)
    assert len(set(sets_in(tmp_path / "a").values())) == scenes
    index = build_index(tmp_path)
    copied = index.rows_of("a")[has_copy_among(index, index.rows_of("a"), index.rows_of("b"), "near")]
    assert scenes_of(index.files[row] for row in copied) == set("4567")
    memory, new = Memory.of(index, index.rows_of("a"), index.rows_of(""), True), index.rows_of("b")
    known = new[Memory.of_json(memory.as_json()).has_trained_on(index, new, "near")]
    assert len(known) == 48 and scenes_of(index.files[row] for row in known) == set("4567")


def write_videos(root, scenes, frames, seed=0):
    rng = np.random.default_rng(seed)
    for number in scenes:
        for frame in range(frames):
            pixels = np.asarray(scene(number)) + rng.normal(0, 4, (64, 64, 3))
            save(
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)),
                root / "wxyz"[number % 4] / f"{number}_{frame}.png",
            )


def test_a_long_still_scene_is_one_set_and_a_fixed_camera_is_not(tmp_path):
    rng = np.random.default_rng(0)
    for n in range(240):
        noise = rng.normal(0, 4, (64, 64, 3))
        frame = (np.asarray(scene(n % 6)) + noise).clip(0, 255).astype(np.uint8)
        save(Image.fromarray(frame), tmp_path / "videos" / "xy"[n % 2] / f"{n}.png")
        save(Image.fromarray(frame), tmp_path / "cameras" / "xy"[n // 6 % 2] / f"{n}.png")
    assert sorted(Counter(sets_in(tmp_path / "videos").values()).values()) == [40] * 6
    assert len(set(sets_in(tmp_path / "cameras").values())) == 240


def test_the_trees_find_the_pairs_among_many():
    rng = np.random.default_rng(0)
    pictures = np.array([scene(n, SIDE) for n in range(3000)])
    known, again = signatures_for(pictures), signatures_for(rng.normal(pictures[::10], 5))
    assert near_pairs(known, np.arange(3000) % 2, again).tolist() == [[10 * n, n] for n in range(300)]
    assert near_pairs(np.concatenate([known, again]), np.arange(3300) % 2).tolist() == [
        [10 * n, 3000 + n] for n in range(300)
    ]


def test_flat_and_deep_images(tmp_path):
    for n in range(40):
        save(Image.new("RGB", (20, 20), (n, 5 * n, 0)), tmp_path / f"flat/{n}.png")
        values = np.asarray(scene(n // 2).convert("L"), np.float32)
        save(Image.fromarray(values / 1000 - 3 + 1e-4 * (n % 2)), tmp_path / f"deep/{n}.tif")
    found = sets_in(tmp_path)
    assert len(set(found.values())) == 60 and all(
        found[f"deep/{n}.tif"] == found[f"deep/{n ^ 1}.tif"] for n in range(40)
    )


def test_a_later_start_decodes_only_what_is_new(tmp_path, monkeypatch):
    first, opened, open_rgb = sets_in(write_scenes(tmp_path, [""], 300)), [], copies.open_rgb
    monkeypatch.setattr(copies, "open_rgb", lambda path, *more: opened.append(path) or open_rgb(path, *more))
    assert sets_in(tmp_path) == first and not opened
    save(scene(0), tmp_path / "x/new.jpg")
    assert (found := sets_in(tmp_path))["x/new.jpg"] == found["x/000.png"] and opened == [str(tmp_path / "x/new.jpg")]


def write_frames(root, folder_of):
    for n in range(60):
        for frame in range(3):
            image = scene(n, 68).crop((frame, 2 - frame, 64 + frame, 66 - frame))
            save(image, root / folder_of(n, frame) / "xy"[n % 2] / f"{n}_{frame}.jpg")


def scenes_of(files):
    return {file.rpartition("/")[2].partition("_")[0] for file in files}


@pytest.mark.parametrize("split", ["stratified", "official", "domainbed"])
def test_copies_stay_on_one_side_across_domains(tmp_path, split):
    write_frames(tmp_path, lambda n, frame: "ab"[frame % 2])
    train, validation, _ = sides(tmp_path, split=split)
    assert not scenes_of(train) & scenes_of(validation) and len(train | validation) == 180 and len(validation) == 36
    train, validation, _ = sides(tmp_path, split=split, copies="identical")
    assert scenes_of(train) & scenes_of(validation)


def test_the_data_s_own_validation_loses_only_its_copies_unless_most_are(tmp_path):
    write_frames(tmp_path / "few", lambda n, frame: "val" if n >= 50 or (n, frame) == (0, 0) else "train")
    train, validation, _ = sides(tmp_path / "few", split="official")
    assert scenes_of(validation) == set(map(str, range(50, 60))) and "val/x/0_0.jpg" in train
    write_frames(tmp_path / "all", lambda n, frame: "train" if frame else "val")
    train, validation, _ = sides(tmp_path / "all", split="official")
    assert not scenes_of(train) & scenes_of(validation) and len(validation) == 36


def test_groups_cross_neither_the_data_s_own_split_nor_into_the_target(tmp_path):
    write_scenes(tmp_path, ["a/train", "a/val", "b/train"], 20)
    for folder, shift in (("a/val", 18), ("b/train", 36)):  # two numbers of each are in the folder before
        for file in list(tmp_path.glob(f"{folder}/*/*")):
            file.rename(file.with_stem(str(int(file.stem) + shift + 1000)))
    keys = {"split": "official", "target": "b", "group_pattern": r"(\d\d)\.png"}
    train, validation, target = ({int(file[-6:-4]) for file in files} for files in sides(tmp_path, **keys))
    assert (train, validation, target) == (set(range(20)), set(range(20, 38)), set(range(38, 56)))


def test_copies_of_the_target_are_dropped_and_nothing_else_changes(tmp_path):
    write_scenes(tmp_path, "abc")
    clean = sides(tmp_path, target="c")
    for file in sorted(tmp_path.glob("c/*/*"))[::3]:
        save(Image.open(file).resize((50, 40)), tmp_path / "a" / file.parent.name / f"copy{file.stem}.jpg")
    assert sides(tmp_path, target="c") == clean
    for file in tmp_path.glob("[ab]/*/0*"):
        file.unlink()
    with pytest.raises(UserError, match=r"20 of the 20 source images are copies of the target's.*data\.copies"):
        sides(tmp_path, target="c")


@pytest.mark.parametrize("split", ["stratified", "official"])
def test_an_added_image_moves_at_most_one_other(tmp_path, split):
    _, before, _ = sides(write_scenes(tmp_path, "ab"), split=split)
    assert len(before) == 24 and len(before & sides(tmp_path, seed=1, split=split)[1]) < 12
    for n in range(8):
        save(scene(9000 + n), tmp_path / f"a/x/{n:03}_new.png")
        _, after, _ = sides(tmp_path, split=split)
        assert len({file for file in before ^ after if not file.endswith(f"{n:03}_new.png")}) <= 1
        before = after


def test_data_that_is_all_copies_is_refused_with_the_key(tmp_path):
    for n in range(20):
        save(scene(n % 2), tmp_path / "xy"[n % 2] / f"{n}.png")
    with pytest.raises(UserError, match=r"only 2 groups.*data\.copies=ignore"):
        sides(tmp_path)
    assert len(sides(tmp_path, copies="ignore")[1]) == 4


def test_check_lists_near_copies_apart_from_identical_files(tmp_path, capsys):
    write_scenes(tmp_path, "ab", 20)
    save(scene(0), tmp_path / "b/x/again.jpg")
    shutil.copy(tmp_path / "a/y/001.png", tmp_path / "a/y/same.png")
    found = check(tmp_path, capsys)
    assert [each["paths"] for each in found.near_copies] == [["a/x/000.png", "b/x/again.jpg"]]
    assert [each["paths"] for each in found.duplicates] == [["a/y/001.png", "a/y/same.png"]]
