"""Both loaders against Pillow, on real files."""

import shutil
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, ImageOps

from fastdg.common.errors import UserError
from fastdg.config.schema import DataConfig
from fastdg.data.frame import Frame
from fastdg.data.index.building import build_index
from fastdg.data.index.headers import Encoding, read_header
from fastdg.data.loading import loader as loading
from fastdg.data.loading.loader import Loader, choose_backend
from fastdg.data.loading.requests import Request, evaluation_requests
from fastdg.data.loading.resident import ResidentLoader
from fastdg.data.loading.sampling import random_boxes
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
    return build_index(root, DataConfig(pixels="plain"))


def cropping(index, rows, batch_size):
    rng = np.random.default_rng(0)
    parts = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
    return [Request(part, random_boxes(index.size[part], 0.5, rng)) for part in parts]


def by_pillow(index, request):
    turn = (lambda image: image) if index.plain else ImageOps.exif_transpose
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # as DomainBed does
        images = [turn(Image.open(index.path(row))).convert("RGB") for row in request.rows]
    crops = (image.crop((x, y, x + w, y + h)) for image, (x, y, w, h) in zip(images, request.boxes, strict=True))
    return as_batch([crop.resize((SIZE, SIZE), Image.BILINEAR) for crop in crops])


def open_loader(backend, index, device):
    return closing(Loader(backend, index, DataConfig(image_size=SIZE), 8, device))


def assert_like_pillow(loader, index, requests, device):
    batches = list(loader.load(requests))  # held, so a buffer that is used again would show
    assert [id(loaded.request) for loaded in batches] == list(map(id, requests))
    for request, images, failed in batches:
        assert not failed and images.dtype == torch.uint8 and images.device == device
        for row, error in zip(request.rows, mean_errors(images, by_pillow(index, request)), strict=True):
            assert error < (1 if device == CPU else 2), index.files[row]  # nvJPEG's transform is not libjpeg's


def test_every_kind_of_file_cropped_and_whole(backend, assorted, device):
    rows = np.arange(len(assorted.files))
    assert len(rows) == 19
    with open_loader(backend, assorted, device) as loader:
        assert loader.name == backend
        assert_like_pillow(loader, assorted, cropping(assorted, np.tile(rows, 3), 8), device)
        assert_like_pillow(loader, assorted, list(evaluation_requests(assorted, rows, 8)), device)


@pytest.mark.slow
def test_real_images(backend, pacs_mini, device):
    index = build_index(pacs_mini, DataConfig(pixels="plain"))
    with open_loader(backend, index, device) as loader:
        assert_like_pillow(loader, index, cropping(index, np.arange(0, len(index.files), 9), 8), device)


@pytest.mark.slow
def test_resident_images_give_pillows_crops_with_no_file_left(assorted, tmp_path, device):
    index = build_index(shutil.copytree(assorted.root, tmp_path / "copy"), DataConfig(pixels="plain"))
    rows = np.arange(1, 19)
    with open_loader("torch", index, device) as loader:
        resident = ResidentLoader(loader, rows[::-1])
    shutil.rmtree(index.root)
    assert_like_pillow(resident, assorted, cropping(index, rows, 8), device)


@pytest.mark.slow
def test_the_kernel_cuts_pillows_crops_from_resident_real_images(pacs_mini, device, use_kernels):
    index = build_index(pacs_mini, DataConfig(pixels="plain"))
    rows = np.arange(0, len(index.files), 560)  # the interpreter is slow
    with open_loader("torch", index, device) as loader:
        assert_like_pillow(ResidentLoader(loader, rows), index, cropping(index, rows, 8), device)


def test_no_task_holds_more_pixels_than_the_bound(backend, assorted, monkeypatch, device):
    requests, held = cropping(assorted, np.tile(np.arange(19), 2), 8), []
    row_of = {assorted.path(row): row for row in range(19)}

    def noting(tasks):
        for task in tasks:
            held.append(assorted.pixels(np.array([row_of[path] for path in task.paths], int)).sum())
            yield task

    for bound, most in ((2 * 150 * 110 + 1, 2 * 150 * 110), (150 * 110 - 1, 20 * 17 + 1)):  # Pillow takes a larger one
        monkeypatch.setattr(loading, "MOST_DECODED", bound)
        held.clear()
        with open_loader(backend, assorted, device) as loader:
            decode = with_fast_jpeg(loader).decoder.decode
            loader.decoder.decode = lambda tasks, decode=decode: decode(noting(tasks))
            assert_like_pillow(loader, assorted, requests, device)
        assert most - 20 * 17 - 1 <= max(held) <= bound and not loader._left_to_pillow


@pytest.mark.parametrize(
    ("options", "change", "encoding"),
    [
        *(({"subsampling": each}, None, Encoding.JPEG) for each in ("4:4:4", "4:2:2", "4:2:0")),
        ({"progressive": True, "comment": b"\xff\xc9"}, None, Encoding.JPEG),
        ({"keep_rgb": True}, None, Encoding.OTHER),
        ({}, (b"\xff\xc0", b"\xff\xc9"), Encoding.OTHER),  # arithmetic coding
        ({}, (b"\x03\x01\x22", b"\x03\x01\x31"), Encoding.OTHER),  # a third of the colour, across
    ],
)
def test_only_a_jpeg_that_nvjpeg_decodes_counts_as_one(tmp_path, options, change, encoding):
    picture(0).save(file := tmp_path / "a.jpg", **options)
    if change:
        file.write_bytes(file.read_bytes().replace(*change, 1))
    assert read_header(file, plain=False).encoding == encoding


def test_a_loader_that_was_left_midway_starts_clean(backend, assorted):
    requests = cropping(assorted, np.arange(len(assorted.files)), 2)
    with open_loader(backend, assorted, CPU) as loader:
        next(loader.load(requests))
        assert_like_pillow(loader, assorted, requests[::-1], CPU)


def with_fast_jpeg(loader):
    """The torch loader's GPU path runs on the CPU too."""
    if loader.name == "torch":
        loader.decoder.takes = (Encoding.JPEG,)
    return loader


def test_the_torch_loaders_gpu_path(assorted, caplog):
    with open_loader("torch", assorted, CPU) as loader:
        assert_like_pillow(with_fast_jpeg(loader), assorted, cropping(assorted, np.arange(19), 8), CPU)
    assert not caplog.text and (assorted.headers["encoding"] == Encoding.JPEG).sum() == 4


@pytest.mark.slow
def test_every_exif_orientation_stays_with_the_fast_decoder(backend, tmp_path, device):
    (tmp_path / "class").mkdir()
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        for extension in ("jpg", "png", "webp", "tiff"):
            picture(orientation, 150, 110).save(tmp_path / f"class/{orientation}.{extension}", exif=exif)
    index = build_index(tmp_path)
    assert index.size.tolist() == [[150, 110]] * 16 + [[110, 150]] * 16
    assert (index.headers["encoding"] != Encoding.OTHER).sum() == 16
    with open_loader(backend, index, device) as loader:
        assert_like_pillow(with_fast_jpeg(loader), index, cropping(index, np.tile(np.arange(32), 2), 8), device)


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["gone", "emptied", "a page", "shrunk", "garbled"])
def test_a_file_that_goes_bad_fails_alone(backend, digits, tmp_path, caplog, damage, device):
    index = build_index(shutil.copytree(digits / "pen", tmp_path / "copy"))
    requests, file = cropping(index, np.tile(np.arange(40), 2), 8), index.root / index.files[19]
    with open_loader(backend, index, device) as loader:
        before = torch.cat([loaded.images for loaded in with_fast_jpeg(loader).load(requests)])
        contents = {"emptied": b"", "a page": b"<html>", "garbled": file.read_bytes()[:20] + bytes(900)}
        if damage == "shrunk":
            picture(0, 5, 5).save(file)
        else:
            file.write_bytes(contents[damage]) if damage in contents else file.unlink()
        after = list(loader.load(requests))
    assert [loaded.failed for loaded in after] == [[], [], [3], [], []] * 2 and list(loader.bad.reasons) == [19]
    before[[19, 59]] = 0
    assert torch.equal(torch.cat([loaded.images for loaded in after]), before)
    assert len(caplog.records) == 1 and f"skipped {file}" in caplog.text


@pytest.mark.slow
def test_no_damage_to_a_file_takes_dali_down(digits, tmp_path, device):
    """DALI's decoder can crash the whole process on a header that it refuses, if it has several threads."""
    pytest.importorskip("nvidia.dali")
    index, rng = build_index(shutil.copytree(digits, tmp_path / "copy")), np.random.default_rng(0)
    damaged = rng.choice(400, 30, replace=False)
    for file in (index.root / index.files[row] for row in damaged):
        whole, at = file.read_bytes(), rng.integers(200)
        file.write_bytes([b"<html>", whole[:at], whole[:at] + rng.bytes(40) + whole[at + 40 :]][at % 3])
    sound = np.setdiff1d(np.arange(400), damaged)
    with closing(Loader("dali", index, DataConfig(image_size=8, threads=4, bad_limit=1), 40, device)) as loader:
        for row in damaged:
            (loaded,) = loader.load(cropping(index, rng.permutation([row, *rng.choice(sound, 39)]), 40))
            assert set(loaded.request.rows[loaded.failed]) <= {row}
    assert len(loader.bad.reasons) > 20 and loader.name == "dali"


def test_pillow_takes_over_from_a_decoder_that_keeps_failing(digits, monkeypatch, caplog):
    monkeypatch.delattr("torchvision.io.decode_jpeg")
    index = build_index(digits)
    with open_loader("torch", index, CPU) as loader:
        assert_like_pillow(with_fast_jpeg(loader), index, cropping(index, np.arange(200, 400), 8), CPU)
    assert len(caplog.records) == 5 and "Pillow reads every file from here on" in caplog.records[-1].message


@pytest.mark.parametrize("frame", [Frame(SIZE, SIZE), Frame(24, 40, "pad")])
def test_dali_accepts_the_gpu_graph(frame):
    dali = pytest.importorskip("nvidia.dali")
    from fastdg.data.loading.dali_decoder import define_graph

    pipeline = dali.Pipeline(8, 1, device_id=None)
    define_graph(pipeline, lambda: None, frame, "mixed")
    assert b"mixed" in pipeline.serialize() and pipeline._graph_outputs[0].device == "gpu"
    operators = {type(op._op).__name__: op for op in pipeline._ops}
    assert len(operators["Image"].inputs) == 1 and "ImageSlice" not in operators  # the decoder gets no region
    assert operators["Slice"].inputs[0].device == "gpu"


def test_without_dali_auto_warns_and_dali_is_refused(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    assert choose_backend("auto") == "torch" and "pip install nvidia-dali-cuda1" in caplog.text
    with pytest.raises(UserError, match=r"data\.backend=torch"):
        choose_backend("dali")


@pytest.mark.parametrize("fails", ["at once", "when it is built again"])
def test_a_dali_pipeline_that_cannot_be_built_gives_way_to_the_torch_loader(assorted, monkeypatch, caplog, fails):
    dali = pytest.importorskip("nvidia.dali")
    requests = cropping(assorted, np.arange(19), 2)

    def break_dali():
        monkeypatch.setattr(dali.Pipeline, "build", lambda _: dali.fn.decoders.image(device="nowhere"))

    if fails == "at once":
        break_dali()
    with open_loader("dali", assorted, CPU) as loader:
        next(loader.load(requests))  # a pipeline that is left midway is not used again
        break_dali()
        assert_like_pillow(loader, assorted, requests, CPU)
    assert loader.name == "torch" and caplog.text.count("DALI cannot build its pipeline") == 1
    with pytest.raises(UserError, match=r"DALI cannot build its pipeline .* data\.backend=torch"):
        Loader("dali", assorted, DataConfig(backend="dali"), 8, CPU)


def test_a_batch_from_dali_is_a_copy_of_its_own(assorted, device):
    """torch cannot resize a storage that DLPack has lent it."""
    pytest.importorskip("nvidia.dali")
    fast = np.flatnonzero(assorted.headers["encoding"] == Encoding.PNG)[:1]
    with open_loader("dali", assorted, device) as loader:
        (loaded,) = loader.load(cropping(assorted, fast, 1))
    assert loaded.images.untyped_storage().resizable()


@pytest.mark.slow
def test_a_4000_px_photo_shrinks_to_32(backend, tmp_path, device):
    (tmp_path / "class").mkdir()
    picture(0, 400, 300).resize((4000, 3000)).save(tmp_path / "class/large.jpg")
    index = build_index(tmp_path)
    with closing(Loader(backend, index, DataConfig(image_size=32), 1, device)) as loader:
        (loaded,) = with_fast_jpeg(loader).load(evaluation_requests(index, np.arange(1), 1))
        assert not loader._left_to_pillow
    assert mean_errors(loaded.images, as_batch([Image.open(index.path(0)).resize((32, 32), Image.BILINEAR)])) < 1
