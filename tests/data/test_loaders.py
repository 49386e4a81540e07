"""Both loaders against Pillow, on real files."""

import shutil
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

from fastdg.config.schema import DataConfig
from fastdg.data import load_image
from fastdg.data.images import Encoding
from fastdg.data.index import build_index
from fastdg.data.loader import choose_backend, make_loader
from fastdg.data.plan import Request, evaluation_requests, random_boxes
from fastdg.errors import UserError
from tests.support.images import as_batch, mean_errors, picture

CPU = torch.device("cpu")
SIZE = 40


@pytest.fixture(scope="module")
def assorted(tmp_path_factory):
    root = tmp_path_factory.mktemp("assorted")
    folder = root / "domain" / "class"
    folder.mkdir(parents=True)
    image = picture(0, 150, 110)
    turned = Image.Exif()
    turned[0x0112] = 6
    image.save(folder / "plain.jpg", quality=90)
    image.save(folder / "é, (copy).jpg", progressive=True)
    image.save(folder / "turned.jpg", exif=turned)
    image.save(folder / "png inside.jpg", format="PNG")
    for extension in ("png", "bmp", "tiff", "webp", "ppm"):
        image.save(folder / f"plain.{extension}")
    for mode, extension in [("L", "jpg"), ("CMYK", "jpg"), ("L", "png"), ("P", "png"), ("RGBA", "png"), ("1", "png")]:
        image.convert(mode).save(folder / f"{mode}.{extension}")
    Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 2).save(folder / "16 bits.png")
    picture(1, 20, 17).save(folder / "small.png")
    picture(2, 1, 1).save(folder / "one pixel.png")
    (folder / "truncated.jpg").write_bytes((folder / "plain.jpg").read_bytes()[:-1500])
    return build_index(root)


def cropping(index, rows, batch_size):
    rng = np.random.default_rng(0)
    parts = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
    return [Request(part, random_boxes(index.size[part], 0.5, rng)) for part in parts]


def by_pillow(index, request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # as DomainBed does
        images = [Image.open(index.path(row)).convert("RGB") for row in request.rows]
    crops = (image.crop((x, y, x + w, y + h)) for image, (x, y, w, h) in zip(images, request.boxes, strict=True))
    return as_batch([crop.resize((SIZE, SIZE), Image.BILINEAR) for crop in crops])


def open_loader(backend, index, device):
    return closing(make_loader(backend, index, DataConfig(image_size=SIZE), 8, device))


def assert_like_pillow(loader, index, requests, device):
    batches = list(loader.load(requests))  # held, so a buffer that is used again would show
    assert [id(request) for request, _ in batches] == list(map(id, requests))
    for request, images in batches:
        assert images.dtype == torch.uint8 and images.device == device
        for row, error in zip(request.rows, mean_errors(images, by_pillow(index, request)), strict=True):
            assert error < (1 if device == CPU else 2), index.files[row]  # nvJPEG's transform is not libjpeg's


def test_every_kind_of_file_cropped_and_whole(backend, assorted, device):
    rows = np.arange(len(assorted.files))
    assert len(rows) == 19
    with open_loader(backend, assorted, device) as loader:
        assert loader.name == backend
        assert_like_pillow(loader, assorted, cropping(assorted, np.tile(rows, 3), 8), device)
        assert_like_pillow(loader, assorted, list(evaluation_requests(assorted, rows, 8)), device)


def test_real_images(backend, pacs_mini, device):
    index = build_index(pacs_mini)
    with open_loader(backend, index, device) as loader:
        assert_like_pillow(loader, index, cropping(index, np.arange(0, len(index.files), 9), 8), device)


def test_a_loader_that_was_left_midway_starts_clean(backend, assorted):
    requests = cropping(assorted, np.arange(len(assorted.files)), 2)
    with open_loader(backend, assorted, CPU) as loader:
        next(loader.load(requests))
        assert_like_pillow(loader, assorted, requests[::-1], CPU)


def test_a_file_that_vanishes_is_named(backend, assorted, tmp_path):
    index = build_index(shutil.copytree(assorted.root, tmp_path / "copy"))
    (index.root / "domain/class/plain.jpg").unlink()
    with open_loader(backend, index, CPU) as loader, pytest.raises(UserError, match=r"cannot read .*plain\.jpg"):
        loader.jpeg_on_device = True
        list(loader.load(evaluation_requests(index, np.arange(len(index.files)), 8)))


def test_the_torch_loaders_gpu_path_runs_on_the_cpu_too(assorted):
    with open_loader("torch", assorted, CPU) as loader:
        loader.jpeg_on_device = True
        assert_like_pillow(loader, assorted, cropping(assorted, np.arange(len(assorted.files)), 8), CPU)
        assert loader.jpeg_on_device and (assorted.encoding == Encoding.JPEG).sum() == 4


def test_the_torch_loader_says_when_it_gives_up_gpu_decoding(assorted, monkeypatch, caplog):
    monkeypatch.delattr("torchvision.io.decode_jpeg")
    with open_loader("torch", assorted, CPU) as loader:
        loader.jpeg_on_device = True
        assert_like_pillow(loader, assorted, cropping(assorted, np.arange(len(assorted.files)), 8), CPU)
    assert caplog.text.count("Using Pillow from here on") == 1


def test_dali_accepts_the_gpu_graph():
    dali = pytest.importorskip("nvidia.dali")
    from fastdg.data.dali_loader import define_graph

    pipeline = dali.Pipeline(8, 1, device_id=None)
    define_graph(pipeline, lambda: None, SIZE, "mixed")
    assert b"mixed" in pipeline.serialize() and pipeline._graph_outputs[0].device == "gpu"


def test_without_dali_auto_warns_and_dali_is_refused(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    assert choose_backend("auto") == "torch" and "pip install nvidia-dali-cuda1" in caplog.text
    with pytest.raises(UserError, match=r"data\.backend=torch"):
        choose_backend("dali")


def test_load_image_is_pillows_rgb(assorted):
    path = assorted.root / "domain/class/CMYK.jpg"
    assert torch.equal(load_image(path), as_batch([Image.open(path).convert("RGB")])[0])
