"""Data in the shapes that public sets and common tools give it. A file of labels is read, or named with the reason."""

import json
import shlex
import time
from itertools import product
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastdg.config.schema import DataConfig
from fastdg.data.index import building
from fastdg.data.index.building import build_index
from tests.support.checks import check
from tests.support.images import write_tree
from tests.support.layouts import write_shard

pytestmark = pytest.mark.usefixtures("cache")

CLASSES, SITES = ("cat", "dog", "fox"), ("east", "west")
SAMPLES = [(f"{n:03}", site, label) for n, (site, label, _) in enumerate(product(SITES, CLASSES, range(4)))]
AS_ONE = {"all": dict.fromkeys(CLASSES, 8)}
BY_SITE = {site: dict.fromkeys(CLASSES, 4) for site in SITES}


def each(pattern):
    """The pattern for each sample. `day` has nothing to do with the label."""
    lines = []
    for n, site, label in SAMPLES:
        more = {"day": int(n) % 2, "night": 1 - int(n) % 2, "guess": "dog" if n == "000" else label}
        lines.append(pattern.format(n=n, site=site, label=label, number=CLASSES.index(label), **more))
    return lines


def write(path, *lines, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("".join(f"{line}\n" for line in lines).encode(encoding))


def labels(root, **keys):
    index = build_index(root, DataConfig(**keys))
    return {file: index.classes[label] for file, label in zip(index.files, index.label, strict=True)}


def test_labels_only_in_a_table_that_has_no_paths(tmp_path, capsys):
    """As Camelyon17, whose folders are patients."""
    write_tree(tmp_path, each("patches/patient_{site}_{day}/patch_{n}.png"))
    write(tmp_path / "metadata.csv", "patch,center,day,finding", *each("{n},{site},{day},{label}"))
    found = check(tmp_path, capsys)
    assert "metadata.csv is not read" in found.refusal and "'finding' ('cat', 'dog', 'fox')" in found.refusal
    assert found.status == 2 and "unread_labels" in found.caveats
    chosen = check(tmp_path, capsys, "data.layout=domainbed")
    assert "metadata.csv is not read" in chosen.said and "unread_labels" not in chosen.caveats and not chosen.status
    keys = ["data.columns.label=finding", "data.columns.domain=center"]
    for pattern in ("patches/patient_{center}_{day}/patch_{patch}.png", "patch_{patch}"):
        assert check(tmp_path, capsys, *keys, f"data.columns.path={pattern}").domains == BY_SITE


def test_ids_without_endings_and_the_keys_that_the_error_offers(tmp_path, capsys):
    """As Kaggle's competitions, in which the test images may have the same numbers."""
    write_tree(tmp_path, each("train_images/a{n}.png") + each("test_images/a{n}.png"))
    (tmp_path / "train_images/a000.png").unlink()
    write(tmp_path / "train.csv", "id_code,diagnosis", *each("a{n},{label}"))
    write(tmp_path / "test.csv", "id_code", *each("a{n}"))
    write(tmp_path / "sample_submission.csv", "id_code,diagnosis", *each("a{n},cat"))
    found = check(tmp_path, capsys)
    assert found.status == 2 and "train.csv" in found.said and "'id_code' ('a000', 'a001', 'a002')" in found.said
    keys = shlex.split(found.said.partition("perhaps ")[2].partition(". ")[0])
    found = check(tmp_path, capsys, *keys)
    assert [file["path"] for file in found.skipped] == ["a000"]
    assert "test.csv is not read" in found.said and "sample_submission.csv is not read" in found.said
    expected = dict(zip(each("train_images/a{n}.png")[1:], each("{label}")[1:], strict=True))
    assert labels(tmp_path, columns={"path": "id_code", "label": "diagnosis"}) == expected


@pytest.mark.parametrize(
    ("files", "cell"),
    [
        (["part_{day}/1.2.{n}.png"], "1.2.{n}"),
        (["part_{day}/x{n}.png"], "x{n}.png"),
        (["data/images/x{n}.png", "data/masks/x{n}.png"], "x{n}"),
        (["all/{day}/{n}.png", "all/2{day}/{n}.png"], "{day}/{n}"),
    ],
)
def test_ids_are_found_in_whichever_folders_hold_them(tmp_path, files, cell):
    write_tree(tmp_path, [path for pattern in files for path in each(pattern)])
    write(tmp_path / "truth.csv", "image_id,label", *each(cell + ",{label}"))
    expected = dict(zip(each(files[0]), each("{label}"), strict=True))
    assert labels(tmp_path) == labels(tmp_path / "truth.csv") == expected


def test_an_id_that_fits_two_files_is_refused_with_a_pattern_that_works(tmp_path, capsys):
    write_tree(tmp_path, each("left/x{n}.png") + each("right/x{n}.png"))
    write(tmp_path / "t.csv", "image,label", *each("x{n},{label}"))
    found = check(tmp_path, capsys)
    assert found.status == 2 and "left/x000.png or right/x000.png" in found.said and "left/{image}.png" in found.said
    assert check(tmp_path, capsys, "data.columns.path=left/{image}.png").domains == AS_ONE


def test_a_rows_number_is_no_id_if_another_column_names_the_image(tmp_path, capsys):
    write_tree(tmp_path, [f"images/{n}.png" for n in range(24)])
    write(tmp_path / "train.csv", "id,photo,label", *(f"{n},{23 - n}.png,{n % 2}" for n in range(24)))
    found = check(tmp_path, capsys)
    assert found.status == 2 and "perhaps data.columns.path=photo" in found.said


def test_columns_of_0_and_1_are_no_classes_while_another_column_could_be(tmp_path, capsys):
    write_tree(tmp_path, each("{n}.png"))
    write(tmp_path / "t.csv", "image,species,male,female", *each("{n}.png,{label},{day},{night}"))
    assert "set data.columns.label=null" in check(tmp_path, capsys).said
    assert check(tmp_path, capsys, "data.columns.label=null").classes == ["female", "male"]


def test_a_table_for_each_part_and_a_part_that_has_no_true_labels(tmp_path, capsys):
    write_tree(tmp_path, each("train/{n}.png") + each("test/{n}.png"))
    write(tmp_path / "train_labels.csv", "id,label", *each("{n},{label}"))
    write(tmp_path / "test_labels.csv", "id,label", *each("{n},unknown"))
    found = check(tmp_path, capsys)
    assert (found.domains, found.parts) == (AS_ONE, {"all": {"train": 24}}) and "'unknown'" in found.warnings


@pytest.mark.parametrize(
    ("legend", "name"),
    [("name,id rare,1 common,0", "rare"), ("k,text 0,common 1,rare 9,a 9,b", "rare"), ("a,b,name 0,1,x 1,0,y", None)],
)
def test_a_legends_columns_are_never_guessed_among(tmp_path, capsys, legend, name):
    write(write_tree(tmp_path, ["a.png", "b.png"]) / "t.csv", "path,label", "a.png,0", "b.png,1")
    write(tmp_path / "legend.csv", *legend.split())
    if name:
        assert labels(tmp_path, legend="legend.csv")["b.png"] == name
    else:
        assert "one called 'label' and one called 'name'" in check(tmp_path, capsys, "data.legend=legend.csv").said


def test_json_lines_win_over_folders_that_are_batches(tmp_path, capsys):
    write_tree(tmp_path, each("batch_{day}/{n}.png"))
    rows = each('{{"file_name": "batch_{day}/{n}.png", "label": "{label}", "domain": "{site}", "boxes": [[1, 2]]}}')
    write(tmp_path / "metadata.jsonl", *rows, "")
    assert check(tmp_path, capsys).domains == BY_SITE
    for last, message in (
        ("{", "line 25: this is not one JSON object"),
        ("[" * 2000, "line 25: this is not one JSON object"),
        ('{"file_name": "a.png", "label": ["cat", "dog"], "domain": "east"}', "line 25: the label is ["),
        ('{"file_name": "a.png", "label": null, "domain": "east"}', "line 25: the label is empty"),
    ):
        write(tmp_path / "metadata.jsonl", *rows, last)
        found = check(tmp_path, capsys)
        assert found.status == 2 and message in found.said


@pytest.mark.parametrize("classes", [CLASSES, ("camera", "dog", "part")])
def test_one_hot_columns_in_each_part(tmp_path, capsys, classes):
    """As Roboflow exports them."""
    for site, part in zip(SITES, ("train", "valid"), strict=True):
        own = [(n, label) for n, their_site, label in SAMPLES if their_site == site]
        write_tree(tmp_path, [f"{part}/{n}.png" for n, _ in own])
        rows = [f"{n}.png, " + ", ".join(str(float(label == other)) for other in CLASSES) for n, label in own]
        write(tmp_path / part / "_classes.csv", "filename, " + ", ".join(classes), *rows)
    found = check(tmp_path, capsys)
    assert (found.domains, found.parts) == (
        {"all": dict.fromkeys(classes, 8)},
        {"all": {"train": 12, "validation": 12}},
    )
    assert labels(tmp_path)["valid/016.png"] == "dog"
    write(tmp_path / "valid/_classes.csv", "filename, " + ", ".join(classes), *rows[:-1], "023.png, 0, 1, 1")
    assert f"line 13: an image needs one class, and this row marks dog and {classes[2]}" in check(tmp_path, capsys).said


def test_a_confidence_column_is_a_models_only_if_its_labels_are_the_folders(tmp_path, capsys):
    write_tree(tmp_path / "days", each("day_{day}/{n}.png"))
    write(tmp_path / "days/labels.csv", "path,label,confidence", *each("day_{day}/{n}.png,{label},0.9"))
    found = check(tmp_path / "days", capsys)
    assert found.status == 2 and "labels.csv is not read: it has a confidence column" in found.refusal
    assert "labels.csv is not read" in check(tmp_path / "days", capsys, "data.target=east").said
    assert check(tmp_path / "days", capsys, "data.layout=table").domains == AS_ONE

    write_tree(tmp_path / "classes", each("{label}/{n}.png"))
    write(tmp_path / "classes/labels.csv", "path,label,confidence", *each("{label}/{n}.png,cat,0.9"))
    found = check(tmp_path / "classes", capsys)
    assert found.domains == AS_ONE and "labels.csv is not read: it has a confidence column" in found.warnings


def test_a_legend_and_parts_with_names_of_their_own(tmp_path, capsys):
    """As WILDS has them."""
    write_tree(tmp_path, each("train/{n}.png"))
    parts = ["train", "train", "id_val", "seq"] * 6
    rows = [f"{row},{part}" for row, part in zip(each("{n}.png,{number},{site}"), parts, strict=True)]
    write(tmp_path / "metadata.csv", "filename,y,location,split", *rows)
    write(tmp_path / "categories.csv", "y,category_id,name", "0,7,cat", "2,3,fox", "1,0,dog", "3,9,eel")
    found = check(tmp_path, capsys)
    assert found.status == 2 and "metadata.csv" in found.said and "'y' ('0', '1', '2')" in found.said

    keys = ["data.columns.label=y", "data.columns.domain=location"]
    assert "data.parts.seq=train" in check(tmp_path, capsys, *keys).said
    found = check(tmp_path, capsys, *keys, "data.columns.split=null")
    assert (found.classes, found.parts) == (["0", "1", "2"], {}) and "data.legend=categories.csv" in found.said
    found = check(tmp_path, capsys, *keys, "data.parts.seq=test", "data.parts.sqe=val", "data.legend=categories.csv")
    assert found.domains == BY_SITE and found.parts["east"] == {"train": 6, "validation": 3, "test": 3}
    assert "no column of the split has: sqe" in found.warnings and "categories.csv is not read" not in found.said
    assert check(tmp_path, capsys, *keys, "data.parts.seq=null").domains["west"] == {"0": 3, "1": 3, "2": 3}
    write(tmp_path / "categories.csv", "y,name", "0,cat")
    said = check(tmp_path, capsys, *keys, "data.parts.seq=val", "data.legend=categories.csv").said
    assert "has no name for the labels 1, 2" in said


@pytest.mark.parametrize(
    ("name", "header", "row", "is_a_doubt"),
    [
        ("finding.csv", "picture,finding", "{n}.png,{site}", True),
        ("deep/er/finding.tsv", "picture\tfinding", "{n}\t{site}", True),
        ("notes/other.csv", "path,label", "{label}/{n}.png,{site}", True),
        ("finding.jsonl", "", '{{"picture": "{n}.png", "finding": "{site}"}}', True),
        ("labels.txt", "", "{label}/{n}.png {site}", True),
        ("ids.txt", "", "{n} {site}", True),
        ("coco.json", "", '{{"file_name": "{n}.png"}}', True),
        ("labels.xlsx", "", "", True),
        ("scores.mat", "", "", False),
        ("labels", "", "{site}", True),
        ("labels.tsv.gz", "", "", True),
        ("y.yaml", "", "{n}: {site}", True),
        ("y.txt", "", "{site}", True),
        ("y.csv", "finding", "{site}", True),
        ("spaced.csv", "path label", "{label}/{n}.png {site}", True),
        ("spaced.csv", "label path", "{site} {label}/{n}.png", True),
        ("labels.csv", "", "", True),
        ("history.csv", "", "", False),
        ("sex.csv", "path,male,female", "{label}/{n}.png,{day},{night}", True),
        ("parts.csv", "path,train,val", "{label}/{n}.png,{day},{night}", False),
        ("guesses.jsonl", "", '{{"file": "{label}/{n}.png", "label": "{guess}"}}', True),
        ("guesses.csv", "id,label", "{n},{guess}s", True),
        ("same.txt", "", "{label}/{n}.png {number}", False),
        ("metadata.jsonl", "", '{{"file_name": "{label}/{n}.png", "label": {number}}}', False),
        ("README.txt", "See logo.png.", "", False),
        ("README.txt", "", "Line {n} of as many as there are images.", False),
        ("licences.csv", "file,by,terms", "{label}/{n}.png,{site},CC-{day}", False),
        ("images.csv", "file,author,License URL,width", "{label}/{n}.png,{site},CC-{day},6{day}", False),
        ("index.csv", "photo,species,code,caption", "{n}.png,{label},{number},Photo {n}", False),
        ("index.csv", "photo,species", "{n}.png,{guess}", True),
        ("labels.csv", "photo,weight", "{n}.png,1.{n}", True),
        ("labels.csv", "photo,author", "{n}.png,{site}", True),
        ("labels.csv", "photo,species,author", "{n}.png,{label},{site}", False),
        ("index.csv", "photo,test_result", "{n}.png,{day}", True),
        ("history.csv", "epoch,loss", "1{n},0.{n}", False),
        ("md5sums.txt", "", "0af{n}  {label}/{n}.png", False),
        ("make_labels.py", "import csv", "", False),
        ("budget.xlsx", "", "", False),
    ],
)
def test_a_file_that_may_hold_other_labels_than_the_folders_stops_a_run(
    tmp_path, capsys, name, header, row, is_a_doubt
):
    write_tree(tmp_path, each("{label}/{n}.png"))
    write(tmp_path / name, *filter(None, [header, *each(row)]))
    found = check(tmp_path, capsys)
    assert found.domains == AS_ONE and f"{name} is not read: " in found.said
    assert (found.status == 2) == is_a_doubt == (f"{name} is not read" in (found.refusal or ""))
    assert ("data.layout=folders" in found.said) == is_a_doubt
    settled = check(tmp_path, capsys, "data.layout=folders")
    assert (settled.status, settled.domains, settled.caveats) == (0, AS_ONE, [])


def test_a_file_beside_each_image_is_named_in_one_short_message(tmp_path, capsys):
    write_tree(tmp_path, each("day_{day}/{n}.png"))
    for path in each("day_{day}/{n}.xml"):
        write(tmp_path / path, "<name>cat</name>")
    (line,) = [line for line in check(tmp_path, capsys).refusal.splitlines() if ".xml" in line]
    assert "and 14 more are not read" in line


def test_a_runs_own_files_are_no_labels(tmp_path, capsys):
    write_tree(tmp_path, each("{label}/{n}.png"))
    for name in ("config.yaml", "metrics.jsonl", "skipped.jsonl"):
        write(tmp_path / "run" / name, '{"path": "cat/000.png"}')
    assert "not read" not in check(tmp_path, capsys).said


def test_keys_that_the_layout_has_no_use_for_are_named(tmp_path, capsys):
    write_tree(tmp_path, each("{label}/{n}.png"))
    keys = ["data.columns.label=y", "data.legend=names.csv", "data.parts.a=val", "data.pixel_range=4095"]
    found = check(tmp_path, capsys, *keys)
    assert all(key in found.refusal for key in ("data.columns", "data.legend"))
    assert all(key in found.warnings for key in ("data.parts", "data.pixel_range"))


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (each("x{n}/1.png"), "nearly one each"),
        ([*each("all of them/{n}.png"), "plots/1.png"], "holds 24 of 25"),
    ],
)
def test_classes_that_look_like_none(tmp_path, capsys, files, words):
    found = check(write_tree(tmp_path, files), capsys)
    assert words in found.warnings and "odd_classes" in found.caveats


def test_a_table_that_comes_later_is_not_hidden_by_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(building, "WORTH_CACHING", 1), monkeypatch.setattr(building, "SETTLED", 0)
    write_tree(tmp_path, each("train/day_{day}/{n}.png"))
    write(tmp_path / "train/metadata.csv", "file_name,finding", *each("day_{day}/{n}.png,{label}"))
    (doubt,) = build_index(tmp_path).doubts
    assert build_index(tmp_path).doubts == [doubt] and doubt.startswith("train/metadata.csv is not read")
    time.sleep(0.02)  # the file system's clock is coarse
    write(tmp_path / "train/metadata.csv", "file_name,label", *each("day_{day}/{n}.png,{label}"))
    assert build_index(tmp_path).counts() == AS_ONE


def test_shards(tmp_path, capsys, cache):
    pictures = [(write_tree(tmp_path / "src", each("{n}.png")) / name).read_bytes() for name in each("{n}.png")]
    root = tmp_path / "data"

    def shards(**more):
        for site in SITES:
            members = {}
            for (n, own, label), picture in zip(SAMPLES, pictures, strict=True):
                if own == site:
                    members |= {f"../{n}.png": picture, f"../{n}.cls": f"{CLASSES.index(label)}\n".encode()}
                    members |= {f"../{n}.{ending}": make(label, picture) for ending, make in more.items()}
            write_shard(root / site / "train-000.tar", members)

    shards()
    pq.write_table(pa.table({"url": ["a"], "label": [0]}), root / "east/train-000.parquet")  # as img2dataset adds
    index = build_index(root)
    assert index.counts() == {site: dict.fromkeys("012", 4) for site in SITES} and set(index.part) == {1}
    assert [Path(index.path(row)).read_bytes() for row in range(24)] == pictures
    assert all(Path(file).resolve().is_relative_to(cache) for file in index.files)
    shards(json=lambda label, _: json.dumps({"species": label}).encode(), **{"mask.png": lambda _, picture: picture})
    assert "data.columns.path=jpg" in check(root, capsys).said
    assert check(root, capsys, "data.columns.path=png", "data.columns.label=species").domains == BY_SITE
    shard = root / "east/train-000.tar"
    shard.write_bytes(shard.read_bytes()[:2700])
    assert f"cannot read {shard}" in check(root, capsys).said


def test_an_archive_of_the_folders_is_no_shard(tmp_path, capsys):
    write_tree(tmp_path, each("{label}/{n}.png"))
    write_shard(tmp_path / "backup.tar", {"cat/000.png": b"x"})
    found = check(tmp_path, capsys)
    assert found.domains == AS_ONE and "backup.tar is not read" in found.said
    assert "unpack an archive" in check(tmp_path / "backup.tar", capsys).said


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1252", ["crème brûlée", "pâté", "œuf"]),
        ("cp1252", ["Möwe", "Bär", "Fußball"]),
        ("cp1252", ["niño", "año", "café"]),
        ("cp1251", ["кошка", "собака", "лиса"]),
        ("utf-8", ["crème", "maçã", "猫咪"]),
        ("utf-16", ["crème", "maçã", "猫咪"]),
    ],
)
def test_a_table_as_excel_saves_it(tmp_path, capsys, encoding, names):
    write_tree(tmp_path, each("{n}.png"))
    rows = [f"{n}.png;{names[CLASSES.index(label)]}\r" for n, _, label in SAMPLES]
    write(tmp_path / "t.csv", "path;label\r", *rows, encoding=encoding)
    found = check(tmp_path, capsys)
    if encoding.startswith("cp"):
        assert found.status == 2 and "t.csv is not UTF-8" in found.refusal and "data.encoding=" in found.refusal
        found = check(tmp_path, capsys, f"data.encoding={encoding}")
    assert (found.status, found.classes, found.warnings) == (0, sorted(names), "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_table_that_is_longer_than_what_is_sampled(tmp_path, encoding):
    write_tree(tmp_path, ["a.png", "b.png"])
    for shift in range(4):
        rows = ["a.png,Bär," + "ä" * 500] * 300
        write(tmp_path / "t.csv", "path,Größe,note" + " " * shift, *rows, "b.png,Möwe,", encoding=encoding)
        assert labels(tmp_path, columns={"label": "Größe"}) == {"a.png": "Bär", "b.png": "Möwe"}


def test_domains_that_become_classes_because_they_hold_only_one_get_a_warning(tmp_path, capsys):
    found = check(write_tree(tmp_path, each("{site}/cat/{n}.png")), capsys)
    assert found.classes == list(SITES) and "folders called 'cat'" in found.warnings
