"""Labels as annotation tools and competitions write them: each is read rightly, or refused with keys that work."""

import csv
import io
import json
import re
import shlex
import zipfile
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastdg.common.errors import UserError
from fastdg.config.schema import DataConfig
from fastdg.data.index.building import build_index
from fastdg.data.index.vetting import refuse_doubts, vet
from tests.support.checks import check
from tests.support.images import picture, write_tree
from tests.support.layouts import write_shard

pytestmark = pytest.mark.usefixtures("cache")

CLASSES, SEVERAL = ("cat", "dog", "fox"), "data.multilabel=true"
SETS = [("cat",), ("dog",), ("fox",), ("cat", "dog"), ("dog", "fox"), ("cat",)] * 2
OF_SETS, BY_PLACE = {"cat": 6, "dog": 6, "fox": 4}, {"0": 6, "1": 6, "2": 4}
WITH_COLUMNS = ["csv", "jsonl", "parquet", "shards"]
EVERY_LAYOUT = [*WITH_COLUMNS, "list", "folders"]


def png(number):
    picture(number, 12, 10).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def export(root, layout, records, content=png):
    """Each record has the cells of one image, and may give that image's `number`."""
    numbers = [record.get("number", n) for n, record in enumerate(records)]
    records = [{key: value for key, value in record.items() if key != "number"} for record in records]
    pairs = list(zip(numbers, records, strict=True))
    if layout == "shards":
        members = {f"{n}.png": content(n) for n in numbers} | {f"{n}.json": json.dumps(r).encode() for n, r in pairs}
        write_shard(root / "train-0.tar", dict(sorted(members.items())))
    elif layout == "parquet":
        rows = [{"image": {"bytes": content(n), "path": f"{n}.png"}, **record} for n, record in pairs]
        pq.write_table(pa.Table.from_pylist(rows), root / "train-0.parquet")
    else:
        rows = [{"path": f"{r['label'] if layout == 'folders' else 'images'}/{n}.png", **r} for n, r in pairs]
        for n, row in zip(numbers, rows, strict=True):
            (root / row["path"]).parent.mkdir(exist_ok=True)
            (root / row["path"]).write_bytes(content(n))
        if layout == "csv":
            write_csv(root / "labels.csv", rows[0], *(row.values() for row in rows))
        elif layout == "jsonl":
            (root / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
        elif layout == "list":
            (root / "train.txt").write_text("".join(f"{row['path']} {row['label']}\n" for row in rows))
        elif layout == "parquet of paths":
            pq.write_table(pa.Table.from_pylist(rows), root / "train-0.parquet")
    return root


def write_csv(path, *rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def labelled(labels):
    return [{"label": label} for label in labels]


def flags(own, no=0):
    return {name: 1 if name in own else no for name in CLASSES}


@pytest.fixture
def read(tmp_path, capsys):
    def counts(*keys):
        found = check(tmp_path, capsys, *keys)
        assert found.status == 0, found.said
        return dict(sum(map(Counter, found.domains.values()), Counter()))

    return counts


@pytest.fixture
def refused(tmp_path, capsys):
    """Checks that the refusal offers these keys, and gives them."""

    def offers(offered, *keys):
        found = check(tmp_path, capsys, *keys)
        assert found.status == 2 and offered in found.said.partition("error")[2], found.said
        return [*keys, *shlex.split(offered)]

    return offers


@pytest.mark.parametrize("layout", ["csv", "jsonl", "parquet of paths"])
@pytest.mark.parametrize(("column", "yes", "no"), [("Confidence", 1, 0), ("seen", "yes", "no"), ("y", 1, -1)])
def test_rows_that_deny_a_class(tmp_path, read, refused, layout, column, yes, no):
    rows = [
        {"number": n, "label": name, column: yes if name in own else no}
        for n, own in enumerate([*SETS, ()])
        for at, name in enumerate(CLASSES)
        if name in own or (n + at) % 2
    ]
    export(tmp_path, layout, rows)
    assert read(*refused(f"data.columns.present={column}", SEVERAL)) == OF_SETS
    assert read(*refused("data.columns.present=null", SEVERAL)) == Counter(row["label"] for row in rows)
    assert len(build_index(tmp_path, DataConfig(multilabel=True, columns={"present": column})).files) == 13


@pytest.mark.parametrize("layout", WITH_COLUMNS)
def test_a_denial_in_a_row_of_its_own_and_far_down(tmp_path, read, refused, layout):
    export(tmp_path, layout, [{"label": CLASSES[n % 3], "present": n < 210} for n in range(213)])
    assert read(*refused("data.columns.present=present")) == dict.fromkeys(CLASSES, 70)


def test_a_flag_that_is_about_the_image_denies_nothing(tmp_path, read):
    rows = [{"number": n, "label": name, "is_blurred": n % 2} for n, own in enumerate(SETS) for name in own]
    export(tmp_path, "csv", rows)
    assert read(SEVERAL) == OF_SETS


@pytest.mark.parametrize("layout", EVERY_LAYOUT)
@pytest.mark.parametrize(
    "write",
    [
        list,
        lambda own: [flag == 1 for flag in own],
        lambda own: [2.0 * flag - 1 for flag in own],
        lambda own: " ".join(map(str, own)),
        lambda own: "[{}. {}. {}.]".format(*own),
        lambda own: "".join(map(str, own)),
    ],
)
def test_vectors_of_flags(tmp_path, read, layout, write):
    export(tmp_path, layout, labelled(write(list(flags(own).values())) for own in [*SETS, ()]))
    assert read(SEVERAL) == BY_PLACE


@pytest.mark.parametrize("layout", WITH_COLUMNS)
def test_lists_of_class_numbers_are_no_flags(tmp_path, read, layout):
    export(tmp_path, layout, labelled([[0], [1], [0, 1], [1, 0], []] * 2))
    assert read(SEVERAL) == {"0": 6, "1": 6}


def test_a_vector_that_is_too_short_and_one_without_the_key(tmp_path, capsys, refused):
    export(tmp_path, "csv", labelled([[1, 0, 0], [0, 1, 0]] * 6 + [[1, 0]]))
    assert "line 14): the label [1, 0] has 2 flags" in check(tmp_path, capsys, SEVERAL).said
    refused(SEVERAL)


def test_a_vector_takes_the_names_in_a_parquet_files_schema(tmp_path, read):
    about = json.dumps({"info": {"features": {"label": {"feature": {"names": CLASSES}}}}})
    columns = {"image": list(map(png, range(12))), "label": [list(flags(own).values()) for own in SETS]}
    pq.write_table(pa.table(columns, metadata={"huggingface": about}), tmp_path / "train.parquet")
    assert read(SEVERAL) == OF_SETS


@pytest.mark.parametrize("layout", EVERY_LAYOUT)
@pytest.mark.parametrize(("joiner", "key"), [(" ", "data.separator=space"), ("+", "data.separator=+")])
@pytest.mark.parametrize("keys", [[], [SEVERAL]])
def test_joined_names(tmp_path, read, refused, layout, joiner, key, keys):
    export(tmp_path, layout, labelled(map(joiner.join, SETS)))
    assert read(*refused(f"{SEVERAL} {key}", *keys)) == OF_SETS
    assert len(read(*refused("data.odd_classes=keep", *keys))) == 5


def test_names_of_several_words_are_classes(tmp_path, read):
    cards = [f"{rank} of {suit}" for rank in ("ace", "two", "ten", "king") for suit in ("hearts", "clubs", "spades")]
    export(tmp_path, "csv", labelled([*cards, "joker", "card back"] * 3))
    assert len(read()) == 14


def test_tags_that_never_stand_alone(tmp_path, read, refused):
    """As Planet's tiles of the Amazon."""
    tags = [f"{sky} forest{more}" for sky in ("clear", "haze") for more in ("", " road", " water", " road water")]
    export(tmp_path, "csv", labelled(tags * 2))
    assert read(*refused(f"{SEVERAL} data.separator=space")) == {"forest": 16} | dict.fromkeys(
        ["clear", "haze", "road", "water"], 8
    )


@pytest.mark.parametrize("layout", EVERY_LAYOUT)
@pytest.mark.parametrize(
    "write",
    [
        lambda own: own[0] if len(own) == 1 else json.dumps({"choices": own}),
        lambda own: {"choices": list(own)},
        flags,
        lambda own: {name: name in own for name in CLASSES},
        lambda own: str(own),
        lambda own: str(set(own)),
    ],
)
def test_objects_tuples_and_sets(tmp_path, read, refused, layout, write):
    export(tmp_path, layout, labelled(map(write, SETS)))
    assert read(*refused(SEVERAL)) == OF_SETS


def test_an_object_of_scores_is_no_label(tmp_path, capsys):
    export(tmp_path, "jsonl", labelled([{"cat": 0.3, "dog": 0.7}] * 3))
    assert "no 0 or 1 for each class" in check(tmp_path, capsys, SEVERAL).said


@pytest.mark.parametrize("layout", WITH_COLUMNS)
@pytest.mark.parametrize("no", [0, -1, None])
def test_a_column_for_each_class_of_which_one_begins_late(tmp_path, read, layout, no):
    sets = [("cat",), ("dog",)] * 105 + SETS
    export(tmp_path, layout, [flags(own, no) for own in sets])
    assert read(SEVERAL) == {"cat": 111, "dog": 111, "fox": 4}


@pytest.mark.parametrize("layout", WITH_COLUMNS)
@pytest.mark.parametrize("no", [-1, None])
def test_such_columns_with_one_class_for_each_image(tmp_path, read, layout, no):
    export(tmp_path, layout, [flags([name], no) for name in CLASSES * 3])
    assert read() == dict.fromkeys(CLASSES, 3)


@pytest.mark.parametrize("layout", WITH_COLUMNS)
def test_an_uncertain_finding(tmp_path, read, refused, layout):
    """As CheXpert, which also has facts about the patient."""
    rows = [*(flags(own, None) for own in SETS), {"cat": 1, "dog": 0, "fox": -1}]
    export(tmp_path, layout, [{"Sex": "FM"[n % 2], "Age": 30 + n} | row for n, row in enumerate(rows)])
    keys = refused(f"data.columns.label=null {SEVERAL}")
    for choice, more in (("absent", {"cat": 7}), ("present", {"cat": 7, "fox": 5}), ("drop", {})):
        assert read(*refused(f"data.uncertain={choice}", *keys)) == OF_SETS | more


def test_a_list_of_attributes_below_their_names(tmp_path, read):
    """As CelebA."""
    write_tree(tmp_path, [f"aligned/{n}.png" for n in range(12)])
    lines = ["{}.png {:2} {:2} {:2}".format(n, *flags(own, -1).values()) for n, own in enumerate(SETS)]
    (tmp_path / "list_attr.txt").write_text("\n".join(["12", "cat dog fox ", *lines]))
    assert read(SEVERAL) == OF_SETS


@pytest.mark.parametrize("layout", ["csv", "list", "parquet"])
@pytest.mark.parametrize(
    ("here", "there"),
    [
        ("images/{c}{n}.png", r"C:\Users\me\pets\images\{c}{n}.png"),
        ("{c}/{n}.png", "/home/user{n}/pets/{c}/{n}.png"),
        ("photos/{c}/{n}.png", "/mnt/old name/{c}/{n}.png"),
        ("photos/{c}{n}.png", "gs://bucket/upload/{n}/{c}{n}.png"),
        ("train/{c}/{n}.png", "Pets-v1.0-small/train/{c}/{n}.png"),
    ],
)
def test_paths_from_another_machine(tmp_path, layout, here, there):
    samples = [{"c": name, "n": n} for name in CLASSES for n in range(3)]
    write_tree(tmp_path, [here.format(**sample) for sample in samples[1:]])
    rows = [(there.format(**sample), sample["c"].upper()) for sample in samples]
    file = tmp_path / {"csv": "t.csv", "list": "x_train.txt", "parquet": "t.parquet"}[layout]
    if layout == "parquet":
        pq.write_table(pa.Table.from_pylist([{"path": path, "label": label} for path, label in rows]), file)
    else:
        write_csv(file, ("path", "label"), *rows)
    for root in (tmp_path, file):
        index = build_index(root)
        found = {path: index.classes[label] for path, label in zip(index.files, index.label, strict=True)}
        assert found == {here.format(**sample): sample["c"].upper() for sample in samples[1:]}
        assert len(index.skipped) == 1  # and no other class's file of that name takes its place


def test_a_missing_domain_does_not_take_anothers_files(tmp_path):
    write_tree(tmp_path, [f"art/{name}/1.png" for name in CLASSES])
    for domain in ("art", "clip"):
        (tmp_path / f"{domain}_train.txt").write_text("".join(f"/data/{domain}/{c}/1.png {c}\n" for c in CLASSES))
    index = build_index(tmp_path)
    assert index.counts() == {"art": dict.fromkeys(CLASSES, 1)} and len(index.skipped) == 3


@pytest.mark.parametrize(
    ("here", "there", "message"),
    [
        (["1.png"], ["/x/cat/1.png", "/x/dog/1.png"], "both end as 1.png does"),
        (["test/1.png", "test/2.png"], ["/x/train/1.png", "/x/train/2.png"], "is not in"),
        (["a/1.png", "b/1.png"], ["/x/1.png"], "is not in"),
    ],
)
def test_paths_whose_ends_name_no_one_image(tmp_path, here, there, message):
    write_csv(write_tree(tmp_path, here) / "t.csv", ("path", "label"), *zip(there, CLASSES, strict=False))
    with pytest.raises(UserError, match=message):
        build_index(tmp_path)


@pytest.mark.parametrize("layout", EVERY_LAYOUT)
@pytest.mark.parametrize("name", ["no_label", "Unlabeled", "not tagged", "NaN", "-1"])
def test_images_that_nobody_tagged(tmp_path, read, refused, layout, name):
    export(tmp_path, layout, labelled([*CLASSES, name] * 3))
    if (layout, name) == ("folders", "-1"):  # among words, somebody chose that name
        assert read()[name] == 3
        return
    assert read(*refused(shlex.quote(f"data.rename.{name}=null"))) == dict.fromkeys(CLASSES, 3)
    assert read(*refused("data.odd_classes=keep"))[name] == read(f"data.rename.{name}=other")["other"] == 3


def test_a_domain_that_held_only_untagged_images(tmp_path, read, refused):
    write_tree(tmp_path, [f"{folder}/{n}.png" for folder in ("a/cat", "a/dog", "new/unsorted") for n in range(5)])
    assert read("data.rename.unsorted=null") == {"cat": 5, "dog": 5}


@pytest.mark.parametrize("layout", EVERY_LAYOUT)
@pytest.mark.parametrize("write", [lambda n: n / 10, lambda n: f"{n / 4}kg", lambda n: 18 + 3 * n])
def test_a_measurement_in_place_of_a_class(tmp_path, capsys, read, refused, layout, write):
    export(tmp_path, layout, labelled(write(n % 12) for n in range(36)))
    assert "regression" in check(tmp_path, capsys).refusal
    assert len(read(*refused("data.odd_classes=keep"))) == 12


def test_whole_numbers_are_classes_unless_their_column_is_a_quantity(tmp_path, read, refused):
    export(tmp_path, "csv", [{"taxon": 900 + n % 12 * 7, "age_years": n % 12} for n in range(60)])
    assert len(read("data.columns.label=taxon")) == 12
    refused("data.odd_classes=keep", "data.columns.label=age_years")


def test_a_class_for_each_image_is_refused_unless_a_model_has_them(tmp_path):
    index = build_index(export(tmp_path, "csv", labelled(range(12))))
    with pytest.raises(UserError, match="nearly one each"):
        refuse_doubts(index, DataConfig())
    vet(index, DataConfig())  # which is all that a run that has begun must pass
    refuse_doubts(index, DataConfig(), known=index.classes)


@pytest.mark.parametrize("layout", EVERY_LAYOUT)
@pytest.mark.parametrize(
    "names",
    [
        range(40),
        [-1, 1],
        [0.5, 1.5, 2.5],
        ["unknown", "none", "other", "Na"],
        ["dog", "hot dog", "lion", "sea lion", "bat", "baseball", "baseball bat"],
        ["apple", "pie", "apple pie"],
        [f"{colour} {thing}" for colour in ("red", "blue", "dark") for thing in ("car", "bus", "van")],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "R&B", "C++"],
        ["masks", "no_masks"],
    ],
)
def test_ordinary_classes(tmp_path, read, layout, names):
    export(tmp_path, layout, labelled([*names] * 3))
    assert read() == dict.fromkeys(map(str, names), 3)


def test_masks_beside_their_images(tmp_path, read, refused):
    write_tree(tmp_path, [f"{name}/{kind}/{n}.png" for name in CLASSES for kind in ("images", "masks") for n in (1, 2)])
    refused("data.rename.masks=null")


def test_capital_and_small_letters(tmp_path, read, refused):
    export(tmp_path, "csv", labelled("AaB" * 2))
    assert read(*refused("data.rename.A=capital_A")) == {"capital_A": 2, "a": 2, "B": 2}
    assert read(*refused("data.rename.A=a")) == {"a": 4, "B": 2}


@pytest.mark.parametrize("layout", EVERY_LAYOUT)
def test_a_class_whose_files_all_fail(tmp_path, read, refused, layout):
    export(tmp_path, layout, labelled(["cat", "dog"] * 10 + ["fox"] * 2), lambda n: png(n) if n < 20 else b"DICM")
    for key in ("data.rename.fox=null", "data.bad_limit=1"):
        assert read(*refused(key)) == {"cat": 10, "dog": 10}


@pytest.mark.parametrize("folder", ["fox", "train/fox", "east/fox"])
@pytest.mark.parametrize("file", ["{}.dcm", "IM{}", "study/{}.nii.gz"])
def test_a_class_in_another_format(tmp_path, read, refused, folder, file):
    write_tree(tmp_path, [f"{folder.replace('fox', name)}/{n}.png" for name in ("cat", "dog") for n in range(5)])
    for n in range(5):
        (path := tmp_path / folder / file.format(n)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(128) + b"DICM")
    assert read(*refused("data.rename.fox=null")) == {"cat": 5, "dog": 5}


@pytest.mark.parametrize("shard", ["0.tar", "1.tar"])
def test_a_class_in_another_format_in_a_shard(tmp_path, read, refused, shard):
    shards = {"0.tar": {}, shard: {}}
    for n, name in enumerate(CLASSES * 3):
        image = {f"{n}.dcm": bytes(9)} if name == "fox" else {f"{n}.png": png(n)}
        shards[shard if name == "fox" else "0.tar"] |= image | {f"{n}.cls": name.encode()}
    for name, members in shards.items():
        write_shard(tmp_path / name, members)
    assert read(*refused("data.rename.fox=null")) == {"cat": 3, "dog": 3}


def test_other_files_that_are_no_class(tmp_path, read):
    export(tmp_path, "folders", labelled(["cat"] * 6 + ["dog"] * 6))
    for n in range(6):
        for name in (f"cat/{n}.CR2", f"scripts/s{n}.py", f"docs/d{n}.md", f"Annotation/a{n}", f"models/m{n}.pt"):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).touch()
    assert read() == {"cat": 6, "dog": 6}


@pytest.mark.parametrize("above", ["", "train/", "archive/"])
def test_two_levels_above_the_classes(tmp_path, capsys, read, refused, above):
    places = [f"{version}/{place}" for version in "01" for place in ("beach", "snow")]
    write_tree(tmp_path, [f"{above}{place}/{name}/{n}.png" for place in places for name in CLASSES for n in (1, 2)])
    assert read(*refused("data.layout=folders")) == {"beach": 12, "snow": 12}
    domains = check(tmp_path, capsys, *refused("data.layout=nested")).domains
    names = [re.sub("/", "_", above.replace("train/", "") + place) for place in places]
    assert domains == {name: dict.fromkeys(CLASSES, 2) for name in names}


def test_folders_inside_a_class_that_are_its_own(tmp_path, read):
    write_tree(tmp_path, [f"{site}/{name}/{name}{n}/1.png" for site in "ab" for name in CLASSES for n in (1, 2)])
    assert read() == dict.fromkeys(CLASSES, 4)


def test_a_table_with_a_row_for_each_folder(tmp_path, read, refused):
    write_tree(tmp_path, [f"p{patient}/{n}.png" for patient in range(6) for n in range(4)])
    write_csv(tmp_path / "t.csv", ("folder", "name"), *((f"p{n}", f"Name {n}") for n in range(6)))
    assert len(read()) == 6
    write_csv(tmp_path / "t.csv", ("folder", "finding"), *((f"p{n}", CLASSES[n % 3]) for n in range(6)))
    refused("data.layout=folders")


def test_a_table_that_is_sorted_by_a_label_of_an_unknown_name(tmp_path, read, refused):
    paths = [f"batch{n % 2}/{n}.png" for n in range(220)]
    write_csv(
        write_tree(tmp_path, paths) / "t.csv", ("photo", "finding"), *zip(paths, "a" * 210 + "b" * 10, strict=True)
    )
    assert read(*refused("data.columns.path=photo data.columns.label=finding")) == {"a": 210, "b": 10}


def test_a_parquet_file_with_unknown_columns_beside_folders(tmp_path, read, refused):
    paths = [f"batch{n % 2}/{n}.png" for n in range(9)]
    pq.write_table(pa.table({"photo": paths, "finding": CLASSES * 3}), write_tree(tmp_path, paths) / "t.parquet")
    refused("data.layout=folders")
    assert read("data.columns.path=photo", "data.columns.label=finding") == dict.fromkeys(CLASSES, 3)


def test_a_spreadsheet_that_names_the_images(tmp_path, refused):
    write_tree(tmp_path, [f"batch{n % 2}/p{n}.png" for n in range(8)])
    with zipfile.ZipFile(tmp_path / "study.xlsx", "w") as zipped:
        zipped.writestr("xl/sharedStrings.xml", "".join(f"<si><t>p{n}</t></si>" for n in range(8)))
    refused("data.layout=folders")


def test_a_benchmarks_own_files_are_no_doubt(tmp_path, read, refused):
    paths = [f"{domain}/{name}/{domain}{name}.png" for domain in ("photo", "sketch") for name in "abcdefg"]
    write_csv(write_tree(tmp_path, paths) / "info.csv", ("photo", "kind"), *zip(paths, "xy" * 7, strict=True))
    assert len(read()) == 7
    write_tree(tmp_path, ["photo/h/1.png"])  # so it only has the same domains
    refused("data.layout=folders")
