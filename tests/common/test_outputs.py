"""Which files may be replaced, and that a mark leaves each format valid."""

import csv
import io
import json
import os
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from fastdg.common.cells import csv_line
from fastdg.common.errors import UserError
from fastdg.common.marks import ROOM, is_unchanged, marked
from fastdg.common.outputs import OutputFile
from tests.support.images import picture

pytestmark = pytest.mark.usefixtures("cache")


def sample(kind):
    content = io.BytesIO()
    if kind in ("png", "jpg", "jpeg", "pdf"):
        picture(0, 8, 8).save(content, kind.replace("jpg", "jpeg"))
    elif kind == "onnx":
        import onnx

        onnx.save(onnx.parser.parse_model("<ir_version: 8> g (float[1] x) => (float[1] y) {y = Relu(x)}"), content)
    elif kind == "safetensors":
        content.write(safetensors.numpy.save({"w": np.arange(3.0)}, {"model": "mine"}))
    else:
        content.write(b'{\n  "a": [1]\n}' if kind == "json" else b"<svg><text>a</text></svg>\n")
    return content.getvalue()


@pytest.mark.parametrize("kind", ROOM)
def test_a_mark_notices_a_change_to_any_byte(kind, tmp_path):
    file, content = tmp_path / "file", marked(sample(kind), kind)
    file.write_bytes(content)
    assert is_unchanged(file)
    for place in range(len(content) + 1):
        file.write_bytes(content[:place] + bytes([(content + b" ")[place] ^ 1]) + content[place + 1 :])
        assert not is_unchanged(file), place


def test_marked_files_are_valid():
    import onnx

    def of(kind):
        return marked(sample(kind), kind)

    for kind in ("png", "jpg"):
        Image.open(io.BytesIO(of(kind))).verify()  # each of a PNG's CRCs
        assert Image.open(io.BytesIO(of(kind))).tobytes() == Image.open(io.BytesIO(sample(kind))).tobytes()
    assert json.loads(of("json"))["a"] == [1] and ElementTree.fromstring(of("svg"))[0].text == "a"
    assert safetensors.numpy.load(of("safetensors"))["w"].tolist() == [0, 1, 2]
    assert int.from_bytes(of("safetensors")[:8], "little") % 8 == 0
    model = onnx.load_from_string(of("onnx"))
    assert model.graph == onnx.load_from_string(sample("onnx")).graph and json.loads(model.metadata_props[0].value)
    pdf = of("pdf")
    assert pdf[int(re.search(rb"\nstartxref\n(\d+)\n%%EOF\s*$", pdf)[1]) :].startswith(b"xref")
    assert of("latex").removeprefix(sample("latex")).startswith(b"% ")


@pytest.mark.parametrize("kind", ["html", "csv"])
def test_only_our_own_unchanged_file_is_replaced(kind, tmp_path, cache):
    path = tmp_path / "deep/file"
    for content in (b"first\n", b"second\n"):
        OutputFile(path, kind, False).write(content)
    shutil.rmtree(cache, ignore_errors=True)
    for content in (b"second\n", b"third\n"):
        OutputFile(path, kind, False).write(content)
        assert path.read_bytes().startswith(content)

    path.write_bytes(edited := path.read_bytes().replace(b"third", b"mine"))
    with pytest.raises(UserError, match=r"has been changed.*--force"):
        OutputFile(path, kind, False)
    assert path.read_bytes() == edited
    OutputFile(path, kind, True).write(b"forced\n")
    OutputFile(path, kind, False).write(b"last\n")
    assert path.read_bytes().startswith(b"last") and os.listdir(path.parent) == ["file"]  # noqa: PTH208


@pytest.mark.parametrize("kind", ["html", "csv"])
@pytest.mark.parametrize("theirs", [b"mine", b"a\n", b"a\nb\nchecked\n"])
def test_a_file_that_appears_during_the_work_stays(kind, theirs, tmp_path):
    def parts():
        yield b"a\n"
        (tmp_path / "file").write_bytes(theirs)
        yield b"b\n"

    with pytest.raises(UserError, match="--force"):
        OutputFile(tmp_path / "file", kind, False).write_parts(parts())
    assert (tmp_path / "file").read_bytes() == theirs and len(list(tmp_path.iterdir())) == 1


def test_an_unknown_table_is_refused_at_its_first_other_row(tmp_path):
    (tmp_path / "file").write_bytes(b"a\nb\nmine\nd\n")
    rows = iter([b"a\n", b"b\n", b"c\n", b"d\n"])
    with pytest.raises(UserError, match="--force"):
        OutputFile(tmp_path / "file", "csv", False).write_parts(rows)
    assert list(rows) == [b"d\n"]
    with pytest.raises(UserError, match="--force"):
        OutputFile(tmp_path / "file", "csv", False).write(b"a\nb\n")


def test_links_empty_files_and_what_is_no_file(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "link").symlink_to("empty")
    OutputFile(tmp_path / "link", "latex", False).write(b"table\n")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "empty").read_bytes().startswith(b"table")
    os.mkfifo(tmp_path / "pipe")
    for name, why in {".": "is a folder", "pipe": "is a device", "empty/inside": "is no folder"}.items():
        with pytest.raises(UserError, match=why):
            OutputFile(tmp_path / name, "csv", True)


def test_every_character_survives_csv():
    cells = [f"a{chr(code)}b" for code in (*range(256), 0x2028, 0xFEFF, 0xDCE9)] + ["\r", "a\r\n", " a ", '"']
    text = (csv_line(cells) * 2).decode(errors="surrogateescape")
    assert list(csv.reader(io.StringIO(text, newline=""))) == [cells, cells]
