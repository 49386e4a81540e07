"""RotatedMNIST, ColoredMNIST and Spawrious, against DomainBed's definitions."""

import gzip
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.transforms.functional import InterpolationMode, rotate

from fastdg.common.errors import UserError
from fastdg.config.schema import DataConfig, ModelConfig
from fastdg.data.index.building import build_index
from fastdg.data.layouts import list_images
from fastdg.models.classifier import Classifier
from tests.support.reports import lines
from tests.support.using import printed

pytestmark = pytest.mark.usefixtures("cache")


def write_mnist(root, count, ending="-ubyte"):
    rng = np.random.default_rng(0)
    images, digits = rng.integers(1, 256, (count, 28, 28), np.uint8), rng.integers(10, size=count, dtype=np.uint8)
    root.mkdir(parents=True, exist_ok=True)
    for part, rows in (("train", slice(-10)), ("t10k", slice(-10, None))):
        for kind, values in (("images", images[rows]), ("labels", digits[rows])):
            content = np.array([0x800 + values.ndim, *values.shape], ">u4").tobytes() + values.tobytes()
            packed = gzip.compress(content) if ending.endswith(".gz") else content
            (root / f"{part}-{kind}-idx{values.ndim}{ending}").write_bytes(packed)
    return images, digits


def samples(root, layout):
    """Each image's number in MNIST, its domain, its class and its pixels."""
    index = build_index(root, DataConfig(layout=layout))
    for row in range(len(index.files)):
        path, domain, label = Path(index.path(row)), index.domains[index.domain[row]], index.classes[index.label[row]]
        yield int(path.stem), domain, int(label), np.asarray(Image.open(path))


@pytest.mark.parametrize(("folder", "ending"), [(".", "-ubyte"), ("MNIST/raw", "-ubyte.gz")])
def test_every_digit_is_in_one_domain_and_rotated_by_its_angle(tmp_path, folder, ending):
    images, digits = write_mnist(tmp_path / folder, 64, ending)
    found = sorted(samples(tmp_path, "rotated_mnist"), key=lambda each: each[0])
    assert [(number, label) for number, _, label, _ in found] == list(enumerate(digits))
    assert Counter(each[1] for each in found) == {"0": 11, "15": 11, "30": 11, "45": 11, "60": 10, "75": 10}
    assert {domain for number, domain, *_ in found if number % 6 == 0} != {"0"}  # they are shuffled first
    for number, domain, _, pixels in found:
        expected = rotate(Image.fromarray(images[number]), int(domain), InterpolationMode.BICUBIC, fill=0)
        assert np.array_equal(pixels, expected)


def test_labels_and_colours_are_flipped_as_often_as_defined(tmp_path):
    images, digits = write_mnist(tmp_path, 3000)
    label_flips, colour_flips = [], {}
    for number, domain, label, pixels in samples(tmp_path, "colored_mnist"):
        (channel,) = np.flatnonzero(pixels.any(axis=(0, 1)))
        assert channel < 2 and np.array_equal(pixels[..., channel], images[number])
        label_flips.append(label != (digits[number] < 5))
        colour_flips.setdefault(domain, []).append(channel != label)
    assert np.mean(label_flips) == pytest.approx(0.25, abs=0.025)
    shares = {domain: np.mean(flips) for domain, flips in colour_flips.items()}
    assert shares == pytest.approx({"+90%": 0.1, "+80%": 0.2, "-90%": 0.9}, abs=0.04)


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (Path.unlink, "has no t10k-labels-idx1-ubyte"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "header does not describe"),
        (lambda file: file.write_bytes(b""), "cannot be read"),
        (lambda file: file.write_bytes(gzip.compress(file.read_bytes())[:-9]), "cannot be read"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1] + b"\x0a"), "a digit's label"),
    ],
)
def test_damaged_files_are_refused(tmp_path, spoil, said):
    write_mnist(tmp_path, 30)
    spoil(tmp_path / "t10k-labels-idx1-ubyte")
    with pytest.raises(UserError, match=said):
        build_index(tmp_path, DataConfig(layout="rotated_mnist"))


@pytest.mark.parametrize(
    ("name", "channels", "weights"), [("mnist_cnn", 1, 370_560), ("mnist_cnn_red_green", 2, 371_136)]
)
def test_the_network_is_domainbeds(name, channels, weights):
    model = Classifier(ModelConfig(name, pretrained=False), ["a", "b"], 28)
    assert sum(each.numel() for each in model.backbone.parameters()) == weights
    x = torch.rand(2, channels, 28, 28)
    images = x.expand(-1, 3, -1, -1) if channels == 1 else F.pad(x, (0, 0, 0, 0, 0, 1))
    for (convolution, _, norm), stride in zip(model.backbone.blocks, (1, 2, 1, 1), strict=True):
        x = F.group_norm(F.conv2d(x, *convolution.parameters(), stride, padding=1).relu(), 8, *norm.parameters())
    torch.testing.assert_close(model.features(images), x.mean(dim=(2, 3)))


@pytest.mark.slow
def test_the_two_sets_of_one_folder_have_a_table_each(tmp_path, capsys):
    write_mnist(tmp_path / "MNIST", 600)
    keys = [f"data.root={tmp_path / 'MNIST'}", "train.steps=2", "data.batch_per_domain=2", "data.backend=torch"]
    for name in ("rotated_mnist", "colored_mnist"):
        printed(capsys, "train", name, *keys, f"out={tmp_path / 'runs' / name}")
    said = printed(capsys, "report", tmp_path / "runs")
    assert "RotatedMNIST" in said and "ColoredMNIST" in said
    assert lines(printed(capsys, "report", tmp_path / "runs/colored_mnist"))["method"] == ["+90%"]


@pytest.fixture
def spawrious(tmp_path, monkeypatch):
    """A hundred images stand for the 3,168."""
    monkeypatch.setattr("fastdg.data.layouts.spawrious.PER_BREED", 100)
    for half in "01":
        for background in ("beach", "desert", "dirt", "jungle", "mountain", "snow"):
            for breed in ("bulldog", "corgi", "dachshund", "labrador"):
                (folder := tmp_path / half / background / breed).mkdir(parents=True)
                for number in range(101):
                    (folder / f"{number}.png").touch()
    return tmp_path


def test_spawrious_deals_the_backgrounds_as_domainbed_does(spawrious):
    def corgis(layout):
        paths = list_images(spawrious, DataConfig(layout=layout)).paths
        every = [path for own in paths.values() for path in own]
        assert len(every) == len(set(every))
        own = ((domain, path) for (domain, breed, _), some in paths.items() if breed == "corgi" for path in some)
        return Counter(f"{domain} {path.partition('/corgi')[0]}" for domain, path in own)

    assert corgis("spawrious_o2o_medium") == {
        "SC_group_1 0/jungle": 97,
        "SC_group_1 0/desert": 3,
        "SC_group_2 1/jungle": 87,
        "SC_group_2 1/desert": 13,
        "Test 0/snow": 101,
        "Test 1/snow": 101,
    }
    expected = {"SC_group_1 0/beach": 100, "SC_group_2 0/snow": 100, "Test 0/jungle": 101, "Test 0/dirt": 101}
    assert corgis("spawrious_m2m_hard") == expected
    for file in sorted((spawrious / "0/snow/corgi").iterdir())[:2]:
        file.unlink()
    with pytest.raises(UserError, match="has 99 images, and needs 100"):
        corgis("spawrious_m2m_hard")
