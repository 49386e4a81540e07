"""Files of more than 8 bits, written byte by byte, against values that are worked out by hand."""

import json
import struct
import sys
import zlib
from contextlib import closing

import numpy as np
import onnx
import pytest
from PIL import Image

import fastdg
from fastdg.cli import main
from fastdg.config.schema import DataConfig
from fastdg.data import images, load_image
from fastdg.data.index.building import build_index
from fastdg.data.loading.loader import Loader
from fastdg.data.loading.requests import evaluation_requests
from tests.support.checks import check, kinds, text_of
from tests.support.images import as_batch, mean_errors, picture, tiff, write_tree
from tests.support.runs import train


def png(values):
    """16-bit colour, which Pillow cannot write."""
    height, width, channels = values.shape
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", width, height, 16, {3: 2, 4: 6}[channels], 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("white_is_zero", [False, True])
@pytest.mark.parametrize("bits", [8, 12, 16])
def test_grey_tiffs(tmp_path, order, white_is_zero, bits):
    row = {8: bytes([0, 51, 255, 255]), 12: bytes.fromhex("000333FFFFFF")}.get(bits)
    row = row or struct.pack(f"{order}4H", 0, 13107, 65535, 65535)
    (tmp_path / "a.tif").write_bytes(tiff(row, 4, bits, photometric=int(not white_is_zero), order=order))
    assert load_image(tmp_path / "a.tif")[0, 0].tolist() == ([255, 204, 0, 0] if white_is_zero else [0, 51, 255, 255])


def test_a_range_applies_to_every_deep_file_in_both_loaders(tmp_path, backend, device):
    (folder := tmp_path / "class").mkdir()
    levels = np.asarray(picture(0, 16, 16)).astype(np.uint16)
    values = 1000 + 3 * levels  # fewer than four high bytes, so the low ones matter
    Image.fromarray(values[..., 0]).save(folder / "grey.png")
    Image.fromarray(values[..., 0].astype(np.float32)).save(folder / "grey.tif")
    (folder / "colour.png").write_bytes(png(values))
    (folder / "colour with alpha.png").write_bytes(png(np.dstack([values, np.full((16, 16), 65535)])))
    for name, order in (("colour little.tif", "<"), ("colour big.tif", ">")):
        (folder / name).write_bytes(tiff(values.astype(f"{order}u2").tobytes(), 16, 16, 2, order, height=16))
    picture(0, 16, 16).save(folder / "colour in 8 bits.png")

    config = DataConfig(layout="single", image_size=16, pixel_range=[1000, 1765])
    index = build_index(tmp_path, config)
    with closing(Loader(backend, index, config, 7, device)) as loader:
        (loaded,) = loader.load(evaluation_requests(index, np.arange(7), 7))
    for row, name in enumerate(index.files):
        expected = (levels if "colour" in name else levels[..., [0, 0, 0]]).transpose(2, 0, 1).tolist()
        assert load_image(tmp_path / name, pixel_range=[1000, 1765]).tolist() == expected, name
        assert loaded.images[row].tolist() == expected, name
    clipped = load_image(folder / "grey.png", pixel_range=[1300, 1301])
    assert clipped[0].tolist() == (255 * (levels[..., 0] > 100)).tolist()


@pytest.mark.slow
def test_a_narrow_range_is_said_and_the_model_keeps_the_key(digits, tmp_path, capsys):
    for file in digits.glob("[np][e]*/[0-3]/*"):
        grey = np.asarray(Image.open(file).convert("L"))
        for name, values in (("deep", grey.astype(np.uint16) * 16), ("usual", grey)):
            path = (tmp_path / name / file.relative_to(digits)).with_suffix(".png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(path)
    assert "16-bit" in check(tmp_path / "deep", capsys, "data.pixel_range=65535").warnings
    settings = "method=erm data.target=pen data.image_size=16 data.backend=torch"
    text = text_of(train(tmp_path / "deep", tmp_path / "dark", f"{settings} data.pixel_range=65535"), "narrow_range")
    assert "neon (from" in text and "pen" in text and "pen (from" not in text

    assert "narrow_range" not in kinds(train(tmp_path / "deep", tmp_path / "a", f"{settings} data.pixel_range=0,4080"))
    train(tmp_path / "usual", tmp_path / "b", settings)
    assert fastdg.load(tmp_path / "a").pixel_range == [0, 4080] and fastdg.load(tmp_path / "b").pixel_range is None
    capsys.readouterr()
    outputs = []
    for run, data in (("a", "deep"), ("b", "usual")):
        assert main(["predict", str(tmp_path / run / "model.safetensors"), str(tmp_path / data / "pen")]) == 0
        outputs.append(capsys.readouterr().out.replace(str(tmp_path / data), ""))
    assert outputs[0] == outputs[1]
    assert main(["export", str(tmp_path / "a"), "--onnx", str(tmp_path / "a.onnx")]) == 0
    about = {entry.key: entry.value for entry in onnx.load(tmp_path / "a.onnx").metadata_props}
    assert json.loads(about["pixel_range"]) == [0, 4080]


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"subsampling": 0}])
def test_a_cut_jpeg_that_has_its_end_marker_is_named_and_no_whole_one_is(tmp_path, capsys, options):
    write_tree(tmp_path, [f"b/{n}.png" for n in range(4)])
    (tmp_path / "a").mkdir()
    for number, share in enumerate((0.5, 0.7, 0.97)):
        picture(number, 120, 90).save(tmp_path / f"a/whole {number}.jpg", **options)
        whole = (tmp_path / f"a/whole {number}.jpg").read_bytes()
        (tmp_path / f"a/cut {number}.jpg").write_bytes(whole[: int(share * len(whole))] + b"\xff\xd9")
    found = check(tmp_path, capsys, "--decode")
    named = found.truncated + [file["path"] for file in found.skipped]  # one that is cut in a header cannot be read
    assert sorted(named) == [f"a/cut {number}.jpg" for number in range(3)] and "cut 2.jpg" in found.warnings


def test_no_real_photo_is_taken_for_cut(pacs_mini):
    assert not any(map(images.is_cut_before_its_end_marker, sorted(pacs_mini.glob("*/*/*"))[::10]))


def test_heic_is_read_upright_or_its_extra_is_named(tmp_path, monkeypatch):
    heif = pytest.importorskip("pillow_heif")
    (tmp_path / "class").mkdir()
    upright, exif = picture(0, 64, 96), Image.Exif()
    exif[0x0112] = 6
    heif.register_heif_opener()
    upright.rotate(90, expand=True).save(tmp_path / "class/a.heic", quality=95, exif=exif.tobytes())
    assert build_index(tmp_path).size.tolist() == [[64, 96]]
    assert mean_errors(load_image(tmp_path / "class/a.heic")[None], as_batch([upright])) < 5

    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.delitem(Image.OPEN, "HEIF")
    monkeypatch.setattr(images, "_formats", images._formats.__wrapped__)
    assert "fastdg[heic]" in build_index(tmp_path).skipped[0].reason
