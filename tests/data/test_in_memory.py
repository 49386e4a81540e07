"""What a program holds must give the index and the pixels that the same images give as files."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from fastdg.common.errors import UserError
from fastdg.config.checks import build
from fastdg.data.images import open_rgb
from fastdg.data.in_memory import data_keys
from fastdg.data.in_memory.images import as_files
from fastdg.data.in_memory.unpacking import each_image
from fastdg.data.index.building import build_index

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 9, 7, 3), np.uint8)
PIXELS[5] //= 200  # so dark that by itself it would pass for floats from 0 to 1
NAMES = ["cat", "dog"] * 6
SITES = ["north"] * 6 + ["south"] * 6


def read(images, folder, pixels="viewer", pixel_range=None):
    return np.stack([open_rgb(path, pixels, pixel_range) for path in as_files(each_image(images), folder)])


def index_of(data, folder, given=None):
    config = build(data_keys(data, folder, given)).data
    return build_index(config.root, config)


def rows_of(index):
    return sorted(
        (index.domains[index.domain[row]], index.classes[index.label[row]], index.picture(row).tobytes())
        for row in range(len(index.files))
    )


def expected(names=NAMES, sites=SITES):
    return sorted(zip(sites, map(str, names), (each.tobytes() for each in PIXELS), strict=True))


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / "photos" / name / f"{row}.png" for row, name in enumerate(NAMES)]
    for path, pixels in zip(paths, PIXELS, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return paths


TENSOR = torch.from_numpy(PIXELS).permute(0, 3, 1, 2)
FORMS = {
    "uint8": PIXELS,
    "channels first": PIXELS.transpose(0, 3, 1, 2),
    "int64": PIXELS.astype(np.int64),
    "floats to 1": PIXELS / 255,
    "floats to 255": PIXELS.astype(np.float32),
    "half": (PIXELS / 255).astype(np.float16),
    "uint16": PIXELS.astype(np.uint16) * 257,
    "opaque RGBA": np.concatenate([PIXELS, np.full((12, 9, 7, 1), 255, np.uint8)], axis=3),
    "tensor": TENSOR,
    "tensor with a gradient": (TENSOR / 255).requires_grad_(),
    "bfloat16": TENSOR.bfloat16(),
    "PIL": [Image.fromarray(each) for each in PIXELS],
    "generator": (each for each in PIXELS),
    "mixed": [Image.fromarray(PIXELS[0]), TENSOR[1] / 255, *PIXELS[2:]],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pixels(form, tmp_path):
    assert np.array_equal(read(FORMS[form], tmp_path), PIXELS)


@pytest.mark.parametrize("shape", [(9, 7), (9, 7, 1), (1, 9, 7), (1, 1, 9, 7)])
def test_one_grey_image(shape, tmp_path):
    assert np.array_equal(read(PIXELS[0, :, :, 0].reshape(shape), tmp_path), PIXELS[:1, :, :, :1].repeat(3, axis=3))


def test_a_stack_of_grey_images_is_many(tmp_path):
    assert np.array_equal(read(PIXELS[..., 0], tmp_path)[..., 2], PIXELS[..., 0])


def test_deep_colour_keeps_its_low_bits(tmp_path):
    assert np.array_equal(read(PIXELS.astype(np.uint16) * 16, tmp_path, pixel_range=[0, 255 * 16]), PIXELS)


@pytest.mark.parametrize("pixels", ["viewer", "plain"])
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK", "I;16", "turned"])
def test_an_opened_file_and_its_bytes_are_read_as_the_file_is(mode, pixels, tmp_path):
    image, exif = Image.fromarray(PIXELS[0]), Image.Exif()
    if mode == "turned":
        exif[0x0112] = 6
    elif mode == "I;16":
        image = Image.fromarray(PIXELS[0, :, :, 0].astype(np.uint16) * 200)
    else:
        image = image.convert(mode)
    if "A" in mode:
        image.putalpha(Image.fromarray(PIXELS[1, :, :, 0]))
    path = tmp_path / ("file.jpg" if mode in ("CMYK", "turned") else "file.png")
    image.save(path, exif=exif)
    found = read([Image.open(io.BytesIO(path.read_bytes())), path.read_bytes(), path], tmp_path, pixels)
    assert np.array_equal(found[0], found[2]) and np.array_equal(found[1], found[2])


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ((PIXELS / 255 - 0.45) / 0.225, "normalised"),
        (PIXELS / 127.5 - 1, "from -1 to 1"),
        (PIXELS / 16, "what is black"),
        (PIXELS * 16.0, "uint16"),
        (PIXELS.astype(int) - 128, "from -128"),
        (np.where(PIXELS > 250, np.nan, PIXELS), "NaN"),
        ([*PIXELS[:6] / 1, *PIXELS[6:] / 255], "one scale"),
        (np.zeros((2, 9, 7, 5)), r"image 0 has the shape \[9, 7, 5\]"),
        ([PIXELS[0], None], "image 1 is None"),
        ([b"no image"], "image 0 cannot be read"),
        (7, "image 0 is 7, and must be a path"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(images, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(images, tmp_path)


def test_a_frame_a_mapping_and_a_dataset_give_the_same_index(tmp_path, files):
    frame = pd.DataFrame({"File Name": files, "label": pd.Categorical(NAMES), "site": SITES, "seen": pd.NaT})
    for data in (
        frame.set_index(pd.Index([5] * 12)).iloc[::-1],
        pd.DataFrame({"filename": "x.png", "image": list(PIXELS), "class": NAMES, "domain": SITES}),
        {"images": PIXELS, "labels": np.array(NAMES), "domains": SITES},
        (TENSOR / 255, NAMES, SITES),
        list(zip(FORMS["PIL"], NAMES, SITES, strict=True)),
        [
            {"pixels": image, "label": name, "site": site}
            for image, name, site in zip(PIXELS, NAMES, SITES, strict=True)
        ],
    ):
        assert rows_of(index_of(data, tmp_path / "stored")) == expected()
    assert len([path for path in (tmp_path / "stored").iterdir() if path.is_dir()]) == 2  # of uint8, and of floats


def test_an_image_folder_gives_its_files_and_its_names(tmp_path, files, caplog):
    folder = ImageFolder(tmp_path / "photos", v2.Compose([v2.RandomCrop(4), v2.ToImage()]))
    data = ConcatDataset([Subset(folder, torch.arange(5)), Subset(Subset(folder, range(11, -1, -1)), range(7))])
    index = index_of(data, tmp_path / "stored")
    assert rows_of(index) == expected(sites=["all"] * 12) and set(index.files) == set(map(str, files))
    assert caplog.text.count("transform is not used") == 1


def test_relative_paths_count_from_the_working_folder_or_from_the_root(tmp_path, files, monkeypatch):
    data = {"path": [path.relative_to(tmp_path / "photos") for path in files], "label": NAMES, "site": SITES}
    with pytest.raises(UserError, match=r"set data\.root"):
        data_keys(data, tmp_path / "stored")
    assert rows_of(index_of(data, tmp_path / "stored", {"data.root": str(tmp_path / "photos")})) == expected()
    monkeypatch.chdir(tmp_path / "photos")
    assert rows_of(index_of(data, tmp_path / "stored")) == expected()


@pytest.mark.parametrize("form", [lambda y: y, lambda y: y.float(), lambda y: y[:, None], lambda y: torch.eye(12)[y]])
def test_integer_labels_stand_in_numerical_order(form, tmp_path):
    index = index_of(TensorDataset(TENSOR, form(torch.arange(12))), tmp_path)
    assert index.classes_of() == list(map(str, range(12))) and not index.multilabel
    assert rows_of(index) == expected(range(12), ["all"] * 12)


def test_several_labels(tmp_path):
    lists = index_of({"images": PIXELS, "labels": [["b", "a"], [], {"a"}] * 4}, tmp_path)
    flags = index_of({"images": PIXELS, "labels": np.array([[1, 1], [0, 0], [1, 0]] * 4)}, tmp_path)
    given = {"data.columns": {"label": "null"}}
    columns = index_of({"images": PIXELS, "a": [True, False] * 6, "b": [False, True] * 6}, tmp_path, given)
    assert lists.counts() == {"all": {"a": 8, "b": 4}} and flags.counts() == {"all": {"0": 8, "1": 4}}
    assert len(lists.files) == len(flags.files) == 12 and columns.counts() == {"all": {"a": 6, "b": 6}}


def test_splits_groups_and_chosen_columns(tmp_path):
    data = {"image": PIXELS, "kind": NAMES, "label": SITES, "split": ["train"] * 8 + ["val"] * 4}
    index = index_of(data | {"group": np.arange(12) // 4}, tmp_path, {"data.columns": {"label": "kind"}})
    assert index.classes == ["cat", "dog"] and np.bincount(index.part).tolist() == [0, 8, 4]
    assert len(set(index.group)) == 3 and len(set(index.group[index.part == 2])) == 1


def test_the_same_data_is_stored_once_and_again_if_a_file_is_lost(tmp_path):
    data = {"images": PIXELS, "labels": NAMES, "domains": SITES}
    keys = data_keys(data, tmp_path)
    times = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert data_keys(data, tmp_path) == keys and times == {path: path.stat().st_mtime_ns for path in times}
    next(tmp_path.glob("*/*.png")).unlink()
    assert rows_of(index_of(data, tmp_path)) == expected()
    assert data_keys(data | {"images": PIXELS[::-1]}, tmp_path) != keys


class Noisy(TensorDataset):
    def __getitem__(self, row):
        return torch.rand(3, 8, 8), row % 2


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"images": PIXELS, "labels": NAMES[1:]}, "'images' has 12, 'labels' has 11"),
        ({"images": PIXELS, "labels": [1.0, np.nan] * 6}, "label is missing for 6 images, in the rows 1, 3"),
        ({"images": PIXELS, "labels": NAMES, "site": pd.array([*SITES[1:], None])}, "domain is missing for 1 image"),
        ({"images": PIXELS, "labels": np.full((12, 2), 0.5)}, "label in row 0"),
        ({"images": PIXELS, "labels": "cat"}, "one value for each image"),
        ({"images": PIXELS, "kind": NAMES}, r"data\.columns\.label"),
        ({"labels": NAMES}, r"data\.columns\.path"),
        ({"images": [], "labels": []}, "no images"),
        (pd.DataFrame([[1, 2]], columns=["label", "label"]), "two columns"),
        (PIXELS, "no image with its label"),
        (DataLoader(TensorDataset(TENSOR)), "Give its `dataset`"),
        (Noisy(TENSOR), "random transforms"),
    ],
)
def test_a_mistake_is_named(data, message, tmp_path):
    with pytest.raises(UserError, match=message):
        data_keys(data, tmp_path)
