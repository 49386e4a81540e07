"""Text is read exactly, or the reader stops and says what to type."""

import os
import random
import subprocess
import sys

import pytest

from fastdg.common.errors import UserError
from fastdg.common.text import Texts
from fastdg.config import load_config
from tests.support.checks import check
from tests.support.images import write_tree

pytestmark = pytest.mark.usefixtures("cache")

WORDS = {
    "niño señal árbol camión pájaro": ["cp1252", "mac_roman", "cp850"],
    "pâté œuf forêt château bébé": ["cp1252", "iso8859_15", "mac_roman"],
    "Möwe Bär Fußball Tür Käfer": ["cp1252", "cp850"],
    "maçã cão pão avião limão": ["cp1252"],
    "blåbær sjø ørn tåke får": ["cp1252"],
    "żółw łoś źrebię gęś ćma": ["cp1250", "iso8859_2"],
    "kočka kůň ježek liška růže": ["cp1250", "iso8859_2"],
    "kuş ağaç balık köpek çiçek": ["cp1254"],
    "šuo katė žuvis ąžuolas ūkis": ["cp1257"],
    "кошка собака лиса ёж медведь": ["cp1251", "koi8_r", "cp866"],
    "кіт їжак ґава єнот ведмідь": ["cp1251"],
    "γάτα σκύλος αλεπού ψάρι άλογο": ["cp1253"],
    "חתול כלב שועל סוס דג": ["cp1255"],
    "قطة كلب ثعلب حصان سمكة": ["cp1256"],
    "แมว สุนัข ปลา ช้าง ม้า": ["cp874"],
    "ねこ 犬 キツネ 馬 魚": ["cp932", "euc_jp"],
    "猫 狗 狐狸 马 鱼": ["gbk"],
    "貓 狗 狐狸 馬 魚": ["big5"],
    "고양이 강아지 여우 말 물고기": ["cp949"],
}


@pytest.mark.parametrize("words", WORDS, ids=range(len(WORDS)))
def test_no_table_is_garbled_in_silence(tmp_path, words):
    path, rng = tmp_path / "t.csv", random.Random(0)
    for classes, rows in ((2, 6), (3, 24), (5, 3000)):
        lines = [f"images/{n}.jpg,{rng.choice(words.split()[:classes])}\n" for n in range(rows)]
        text = "".join(["path,label\n", *lines])
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"):
            path.write_bytes(text.encode(encoding))
            for texts in (Texts(), Texts("cp1252")):  # the key may be meant for another file
                assert texts.open(path).read() == text and not texts.unsure
        for encoding in WORDS[words]:
            path.write_bytes(text.encode(encoding))
            guessing, told = Texts(), Texts(encoding)
            assert guessing.open(path).read() == text or "data.encoding=" in guessing.unsure[path]
            assert told.open(path).read() == text and not told.unsure


@pytest.mark.parametrize(
    "text", ["", "a~{ab~},x+AGE-y\n", "# coding: latin-1\né\n", "a,b\n" * 100_000 + "é,ü\n"], ids=len
)
def test_utf_8_that_looks_like_something_else(tmp_path, text):
    (tmp_path / "t.csv").write_text(text, "utf-8")
    texts = Texts()
    assert texts.open(tmp_path / "t.csv").read() == text and not texts.unsure


@pytest.mark.parametrize(
    ("files", "keys"),
    [
        ({"train.txt": "a.png niño\nb.png árbol\n"}, []),
        ({"t.csv": "path,label\na.png,0\nb.png,1\n", "n.csv": "label,name\n0,niño\n1,árbol\n"}, ["data.legend=n.csv"]),
        ({"t.csv": "path,año\na.png,niño\nb.png,árbol\n"}, ["data.columns.label=año"]),
        ({"t.csv": "path,niño,árbol\na.png,1,0\nb.png,0,1\n"}, []),
    ],
)
def test_the_key_reaches_every_file_of_labels(tmp_path, capsys, files, keys):
    write_tree(tmp_path, [f"{n}{name}.png" for name in "ab" for n in range(3)])
    for name, text in files.items():
        lines = [f"{n}{line}" if ".png" in line else line for n in range(3) for line in text.splitlines()]
        (tmp_path / name).write_text("\n".join(dict.fromkeys(lines)), "cp850")
    found = check(tmp_path, capsys, *keys)
    assert found.status == 2 and "data.encoding=" in found.said
    found = check(tmp_path, capsys, *keys, "data.encoding=cp850")
    assert (found.status, found.classes) == (0, ["niño", "árbol"])


def test_a_named_encoding_that_does_not_fit(tmp_path):
    (tmp_path / "t.csv").write_text("path,label\na.png,niño\n", "cp1252")
    with pytest.raises(UserError, match="line 2: this is not utf-8 text"):
        Texts("utf-8").open(tmp_path / "t.csv")


def test_a_file_that_is_not_read_may_have_any_encoding(tmp_path, capsys):
    write_tree(tmp_path, [f"{name}/{n}.png" for name in ("cat", "dog") for n in range(5)])
    (tmp_path / "notes.txt").write_text("Fotos de José\n", "cp1252")
    (tmp_path / "people.csv").write_text("name,town\nJosé,Málaga\n", "cp1252")
    assert check(tmp_path, capsys).status == 0


@pytest.mark.parametrize("name", ["cp9999", "base64", "undefined", "a\0"])
def test_an_unknown_encoding(name):
    with pytest.raises(UserError, match="is no text encoding"):
        load_config("pacs", [f"data.encoding={name}"])


def test_a_config_must_be_unicode(tmp_path):
    (tmp_path / "mine.yaml").write_text("data:\n  target: señal\n", "cp1252")
    with pytest.raises(UserError, match=r"mine\.yaml .* save it as UTF-8"):
        load_config(str(tmp_path / "mine.yaml"), [])


@pytest.mark.slow
def test_a_path_that_the_locale_cannot_write(tmp_path):
    write_tree(tmp_path, ["a.png", "é.png"])
    (tmp_path / "t.csv").write_text("path,label\na.png,cat\né.png,dog\n", "utf-8")
    command = [sys.executable, "-m", "fastdg", "data", "check", tmp_path]
    in_ascii = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    done = subprocess.run(command, env=in_ascii, capture_output=True, check=False)
    assert done.returncode == 2 and b"Set PYTHONUTF8=1" in done.stderr
