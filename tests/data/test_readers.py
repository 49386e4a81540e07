"""Tables and lists as people save them give the clean file's result, or a message with the line and the cause."""

import csv
import io
import random
import re
import unicodedata

import pytest

from fastdg.common.errors import UserError
from fastdg.config.schema import DataConfig
from fastdg.data.index.building import build_index
from tests.support.images import write_tree

DOMAINS, CLASSES = ["007", "Real World", "é"], ["1.10", "t-shirt", "NA", "a, b", "10"]
NAMES = ["1.png", "two words 3.png", "é;'x'.png", "UP.PNG"]
TRUTH = sorted((domain, kind, f"{domain}/{kind}/{name}") for domain in DOMAINS for kind in CLASSES for name in NAMES)


@pytest.fixture
def root(tmp_path):
    return write_tree(tmp_path, [path for _, _, path in TRUTH])


def found(root, **keys):
    index = build_index(root, DataConfig(**keys))
    assert not index.skipped
    rows = zip(index.domain, index.label, index.files, strict=True)
    return sorted((index.domains[d], index.classes[c], file.removeprefix(f"{index.root}/")) for d, c, file in rows)


def some_spelling(rng, root):
    forms = [str, lambda path: path.replace("/", "\\"), "./{}".format, f"{root}/{{}}".format]
    return rng.choice([*forms, lambda path: unicodedata.normalize("NFD", path)])


def save(rng, path, lines, blank):
    for _ in range(rng.choice([0, 3])):
        lines.insert(rng.randrange(len(lines) + 1), blank)
    ending = rng.choice(["\n", "\r\n", "\r"])
    path.write_bytes(
        (ending.join(lines) + rng.choice(["", ending])).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
    )


@pytest.mark.slow
def test_any_way_of_saving_a_table(root):
    for seed in range(150):
        rng = random.Random(seed)
        delimiter, spell, case = rng.choice(",;\t"), some_spelling(rng, root), rng.choice([str, str.upper, str.title])
        pad, quoting = rng.choice(["{}", " {} "]).format, rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        header = [
            "domain",
            rng.choice(["label", "class", "class_name"]),
            rng.choice(["path", "file name"]),
            "notes",
            "",
        ]
        rows = [
            [d, c, spell(path), rng.choice(["", 'a "b"', "x,y;z"]), ""] for d, c, path in rng.sample(TRUTH, len(TRUTH))
        ]
        rows += rng.sample(rows, rng.choice([0, 2]))
        order, lines = rng.sample(range(5), 5), []
        for row in [list(map(case, header)), *rows]:
            line = io.StringIO()
            csv.writer(line, delimiter=delimiter, quoting=quoting, lineterminator="").writerow(
                pad(row[i]) for i in order
            )
            lines.append(line.getvalue())
        titles = rng.choice([[], [f"sep={delimiter}"], ["Images, by label; March" + delimiter * 4, ""]])
        save(rng, root / "table.csv", titles + lines, rng.choice(["", delimiter * 4, "  "]))
        assert found(rng.choice([root, root / "table.csv"]), layout=rng.choice(["auto", "table"])) == TRUTH, seed


@pytest.mark.slow
def test_any_way_of_saving_lists(root):
    for seed in range(100):
        rng = random.Random(seed)
        numbers = dict(zip(CLASSES, rng.sample(range(rng.choice([0, 1]), 9), 5), strict=True))
        gap, spell = rng.choice([" ", "\t", "  ", ",", "; "]), some_spelling(rng, root)
        label = rng.choice([f"{gap}{{number}}", f"{gap}{{kind}}", ""]).format
        quote = rng.choice(["{}", '"{}"']).format
        for domain in DOMAINS:
            lines = [
                quote(spell(path)) + label(kind=kind, number=numbers[kind]) + rng.choice(["", " "])
                for d, kind, path in TRUTH
                if d == domain
            ]
            rng.shuffle(lines)
            for part, some in (("train", lines[:14]), ("test", lines[14:])):
                title = rng.choice([[], ["path label"], ["# from 1.png on"]])
                save(rng, root / f"{domain}_{part}.txt", title + some, "")
        assert [(d, unicodedata.normalize("NFC", c), path) for d, c, path in found(root)] == TRUTH, seed


@pytest.mark.slow
@pytest.mark.parametrize("name", ["table.csv", "é_train.txt"])
def test_a_file_that_is_mangled_at_random_is_read_or_refused_by_name(root, name):
    rows = [row for row in TRUTH if row[0] == "é" and "," not in row[1]]
    lines = (
        ["domain,label,path", *map(",".join, rows)]
        if "csv" in name
        else [f"{p} {CLASSES.index(c)}" for _, c, p in rows]
    )
    whole, outcomes = "\n".join(lines).encode(), set()
    for seed in range(300):
        rng = random.Random(seed)
        at = rng.randrange(len(whole))
        (root / name).write_bytes(
            whole[:at] + rng.choice([b"", b'"', b",", b"\n", b"\0", b"\xff", b" "]) + whole[at + rng.randrange(3) :]
        )
        try:
            index = build_index(root / name)
            outcomes.add("read")
            assert len(index.files) + len(index.skipped) >= len(rows) - 1, seed
        except UserError as error:
            outcomes.add("refused")
            assert name in str(error) and re.search(r"line \d+", str(error)), seed
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\na.png,x\nb.png,\n", "line 3: the label is empty"),
        ("path,label\na.png,x\n,y\n", "line 3: the path is empty"),
        ("title\npath,label,domain\na.png,x,d\nb.png,y\n", "line 4: it has 2 cells and the header 3"),
        ("path,label\na.png,x\nb,c.png,y\n", "line 3: it has 3 cells and the header 2"),
        ('path,label,note\na.png,x,"open\nb.png,y,\n', "line 2: unexpected end of data. Is a quote left open?"),
        ("path,label,split\na.png,x,train\nb.png,y,fold 2\n", "line 3: the split is 'fold 2'"),
        (
            "path,label\na.png,x\nb.png,y\na.png,y\n",
            "a.png is listed with two labels or two domains (t.csv, line 2 and 4)",
        ),
        ("path,label,Label\na.png,x,y\n", "line 1: two columns are called 'label'"),
        ("picture,label\na.png,x\n", "data.columns.path=NAME"),
        ("a.png,x\nb.png,y\n", "The first row must name the columns"),
        ("path,label\na.png,x\0\n", "line 2: the label 'x\\x00' has a control character"),
        ("path,label\n", "no row below its header"),
        ("path,label\nC:\\data\\c.png,x\n", "line 2: 'C:/data/c.png' is not in"),
        ("", "there is no column"),
    ],
)
def test_a_bad_table_is_explained(tmp_path, text, message):
    (write_tree(tmp_path, ["a.png", "b.png"]) / "t.csv").write_bytes(text.encode("latin-1"))
    with pytest.raises(UserError, match=re.escape(message)):
        build_index(tmp_path)


def test_columns_by_any_name_numbers_as_pandas_writes_them_and_a_missing_file(tmp_path):
    write_tree(tmp_path, ["images/a.png", "images/b.png"])
    (tmp_path / "t.csv").write_text("Bild;Art;Ort;label\na.png;1.0;2;x\nb.png;10;2,0;x\nc.png;1;2;x\n")
    index = build_index(tmp_path, DataConfig(columns={"path": "Bild", "label": "art", "domain": "Ort"}))
    assert index.counts() == {"2": {"1": 1, "10": 1}} and index.skipped[0].path == "images/c.png"


def test_a_table_for_each_part(tmp_path):
    write_tree(tmp_path, ["train/a.png", "val/a.png"])
    for part in ("train", "val"):
        (tmp_path / f"{part}.csv").write_text(f"file,class\na.png,{part} class\n")
    assert build_index(tmp_path).part.tolist() == [1, 2]
    (tmp_path / "val.csv").rename(tmp_path / "old.csv")
    with pytest.raises(UserError, match=r"several tables of images: old\.csv, train\.csv"):
        build_index(tmp_path)


def test_a_lists_number_is_the_label_where_folders_do_not_say(tmp_path, caplog):
    write_tree(tmp_path, [f"{folder}/{n}.png" for folder in ("x/cat", "x/dog", "flat") for n in range(10)])
    (tmp_path / "x_train.txt").write_text("".join(f"flat/{n}.png {n % 2 + 5}\n" for n in range(10)))
    assert build_index(tmp_path).counts() == {"x": {"5": 5, "6": 5}}
    lines = [f"x/{kind}/{n}.png {number}\n" for number, kind in enumerate(["dog", "cat"]) for n in range(10)]
    (tmp_path / "x_train.txt").write_text("".join(lines).replace("dog/2.png 0", "dog/2.png 1"))
    assert build_index(tmp_path).counts() == {"x": {"cat": 11, "dog": 9}}
    assert "x/dog/2.png (x_train.txt, line 3) has the number of 'cat'" in caplog.text


def test_numbers_that_would_shift_a_label_are_refused(tmp_path):
    kinds = {"x": ["cat", "dog", "eel"], "y": ["dog", "eel"]}
    rows = [(d, f"{d}/{kind}/{n}.png", kinds[d].index(kind)) for d in kinds for kind in kinds[d] for n in range(3)]
    write_tree(tmp_path, [path for _, path, _ in rows])
    (tmp_path / "t.csv").write_text("domain,path,label\n" + "".join("{},{},{}\n".format(*row) for row in rows))
    with pytest.raises(UserError, match="'dog' have the label 1 in x and 0 in y"):
        build_index(tmp_path)
    lists = {d: "".join(f"{path} {number}\n" for own, path, number in rows if own == d) for d in kinds}
    for d in kinds:
        (tmp_path / f"{d}_train.txt").write_text(lists[d])
    assert build_index(tmp_path).counts()["y"] == {"dog": 3, "eel": 3}
    for text, message in (
        (lists["y"].replace("0.png 0", "0.png 1"), "do not follow"),
        ("y/dog/0.png 0 1", "line 1: '0 1'"),
    ):
        (tmp_path / "y_train.txt").write_text(text)
        with pytest.raises(UserError, match=message):
            build_index(tmp_path)


def test_a_list_without_a_domain_in_its_name_takes_it_from_the_paths(root):
    (root / "train.txt").write_text("".join(f"{path} {CLASSES.index(kind)}\n" for _, kind, path in TRUTH))
    assert found(root) == TRUTH and build_index(root).layout == "lists"
