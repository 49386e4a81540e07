import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fastdg.common.errors import UserError
from fastdg.config.schema import DataConfig
from fastdg.data.caveats import of_data, warn_of
from fastdg.data.index.building import build_index
from fastdg.data.index.vetting import refuse_doubts, vet
from fastdg.data.split import split_index
from tests.support import layouts
from tests.support.images import write_tree
from tests.support.runs import train

pytestmark = pytest.mark.usefixtures("cache")

SHORT = "data.target=null data.image_size=16 train.steps=2 data.holdout=0.05"


@pytest.fixture(scope="module", params=["digits", "pacs_mini"])
def original(request, tmp_path_factory):
    source, out = request.getfixturevalue(request.param), tmp_path_factory.mktemp("run")
    train(source, out, SHORT)
    return source, load_file(out / "model.safetensors")


def images(index):
    rows = zip(index.domain, index.label, strict=True)
    return [(index.domains[d], index.classes[c], Path(index.path(row)).read_bytes()) for row, (d, c) in enumerate(rows)]


@pytest.mark.slow
@pytest.mark.parametrize("write", layouts.WRITERS, ids=lambda write: write.__name__)
def test_every_layout_gives_the_same_index_and_the_same_model(original, tmp_path, write):
    source, weights = original
    write(source, tmp_path / "data")
    before = sorted((tmp_path / "data").rglob("*"))
    expected = [(file.parent.parent.name, file.parent.name, file.read_bytes()) for file in sorted(source.glob("*/*/*"))]
    for layout in ("auto", layouts.WRITERS[write]):
        index = build_index(tmp_path / "data", DataConfig(layout=layout))
        assert index.layout == layouts.WRITERS[write] and images(index) == expected and not index.skipped
    assert train(tmp_path / "data", tmp_path / "run", SHORT)["layout"] == index.layout
    torch.testing.assert_close(load_file(tmp_path / "run/model.safetensors"), weights, atol=0, rtol=0)
    assert sorted((tmp_path / "data").rglob("*")) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "sizes"),
    [(layouts.dassl_kfold, [80, 20, 100]), (layouts.dassl_full, [60, 20, 20]), (layouts.lists, [80, 20, 20])],
)
def test_the_sfa_configs_use_the_official_parts(digits, tmp_path, write, sizes):
    from fastdg.config import load_config

    write(digits, tmp_path)
    for name in ("digits_sfa", "pacs_sfa", "vlcs_sfa"):
        config = load_config(name, ["data.target=pen"]).data
        index = build_index(tmp_path, config)
        split = split_index(index, config, 0)
        assert [len(split.train["neon"]), len(split.validation["neon"]), len(split.target["pen"])] == sizes
        assert {Path(index.files[row]).stem for row in split.validation["neon"]} == {"001", "006"}


@pytest.mark.slow
def test_a_single_domain_trains(digits, tmp_path):
    result = train(digits / "pen", tmp_path, "data.target=null")
    assert (result["layout"], result["sources"], result["classes"]) == ("single", ["all"], list("0123456789"))


@pytest.mark.slow
def test_several_targets_and_chosen_sources(digits, tmp_path, capsys):
    result = train(digits, tmp_path / "both", "data.target=pen,neon data.sources=poster")
    assert (result["sources"], result["target"]) == (["poster"], ["neon", "pen"])
    alone = train(digits, tmp_path / "one", "data.target=pen data.sources=poster")
    assert result["target_by_domain"]["pen"] == alone["target_accuracy"] and "(neon " in capsys.readouterr().out
    assert result["target_accuracy"] == pytest.approx(sum(result["target_by_domain"].values()) / 2)


@pytest.mark.parametrize(
    ("folders", "layout", "found"),
    [
        ("cat dog dog/puppies", "auto", "single all/cat all/dog"),
        ("cat/day cat/night dog/day", "single", "single all/cat all/dog"),
        ("train/cat train/dog val/cat", "auto", "single all/cat all/dog"),
        ("train/cat train/dog test/cat", "domainbed", "domainbed test/cat train/cat train/dog"),
        ("train/x/cat train/x/dog val/y/cat", "auto", "dassl x/cat x/dog y/cat"),
        ("train/x/cat train/x/dog val/y/cat plots", "auto", "dassl x/cat x/dog y/cat"),
        ("train/cat train/dog val/cat docs", "auto", "single all/cat all/dog"),
        ("x/full/cat x/test/dog", "auto", "dassl x/cat x/dog"),
        ("x/train/cat x/train/dog x/test y/train/cat y/test", "auto", "dassl x/cat x/dog y/cat"),
        ("x/train x/car y/train", "auto", "domainbed x/car x/train y/train"),
        ("x/cat x/dog test/cat", "auto", "domainbed test/cat x/cat x/dog"),
        ("x/full/cat x/full/dog", "auto", "dassl x/cat x/dog"),
        ("kfold/x/cat kfold/x/dog kfold/y/cat", "auto", "domainbed x/cat x/dog y/cat"),
        ("a/b/x/train/cat a/b/x/val/dog a/b/y/val/dog", "auto", "dassl x/cat x/dog y/dog"),
        ("x/cat/2023 x/dog/2024", "domainbed", "domainbed x/cat x/dog"),
        # A level that is the same everywhere
        ("x/images/cat x/images/dog y/images/cat", "auto", "domainbed x/cat x/dog y/cat"),
        ("x/images/cat x/images/dog y/images/cat", "domainbed", "domainbed x/cat x/dog y/cat"),
        ("x/rgb/224/cat x/rgb/224/dog y/rgb/224/cat", "auto", "domainbed x/cat x/dog y/cat"),
        ("x/jpg/train/cat x/jpg/val/cat y/jpg/train/dog", "auto", "dassl x/cat y/dog"),
        ("x/train/jpg/cat x/val/jpg/cat y/train/jpg/dog", "auto", "dassl x/cat y/dog"),
        ("train/cat/raw train/dog/raw val/cat/raw", "auto", "single all/cat all/dog"),
        ("train/images/cat train/images/dog val/images/cat", "auto", "single all/cat all/dog"),
        ("cat/raw dog/raw", "auto", "single all/cat all/dog"),
        ("images/cat images/dog", "auto", "single all/cat all/dog"),
        ("images/cat images/dog", "domainbed", "domainbed images/cat images/dog"),
        ("images/cat images/dog docs test", "auto", "single all/cat all/dog"),
        ("images/cat images/dog images/eel docs test", "auto", "single all/cat all/dog all/eel"),
        ("x/images/cat x/images/dog y/images/cat docs/figures", "auto", "domainbed x/cat x/dog y/cat"),
        ("train/train/cat train/train/dog test/test/cat", "auto", "single all/cat all/dog"),
        ("photo/cat photo/dog", "auto", "domainbed photo/cat photo/dog"),
        ("x/cat y/cat", "domainbed", "domainbed x/cat y/cat"),
        # A part without labels
        ("train/cat train/dog test/unknown", "auto", "single all/cat all/dog"),
        ("train/cat train/dog val/0 test/0", "single", "single all/cat all/dog"),
        ("train/cat/images train/dog/images val/images test/images", "auto", "single all/cat all/dog"),
        ("x/train/cat x/train/dog x/test/any y/train/cat y/test/cat", "auto", "dassl x/cat x/dog y/cat"),
        ("train/x/cat train/y/dog test/x/none test/y/none", "auto", "dassl x/cat y/dog"),
        ("train/x/cat train/x/dog test/none val/none", "auto", "dassl x/cat x/dog"),
        ("x/cat x/dog y/cat test/unknown", "auto", "domainbed x/cat x/dog y/cat"),
        ("train/good test/good test/bad", "auto", "single all/bad all/good"),
        ("train_station test_tube", "auto", "single all/test_tube all/train_station"),
    ],
)
def test_the_shape_of_folders(tmp_path, folders, layout, found):
    index = build_index(
        write_tree(tmp_path, [f"{folder}/1.png" for folder in folders.split()]), DataConfig(layout=layout)
    )
    assert " ".join([index.layout, *(f"{domain}/{name}" for domain, name, _ in index.class_spans())]) == found


def test_other_files_beside_the_folders_do_not_take_over(digits, tmp_path):
    root = shutil.copytree(digits, tmp_path / "data")
    (root / "predictions.csv").write_text("path,label,confidence\npen/0/000.jpg,7,0.9\n")
    (root / "sizes.csv").write_text("domain,count\npen,100\n")
    (root / "test.txt").write_text("remember to test this")
    assert build_index(root).layout == "domainbed"


def test_a_domain_without_a_list_is_mentioned_and_one_without_images_need_not_be_used(digits, tmp_path, caplog):
    layouts.lists(digits, tmp_path)
    for part in ("train", "test"):
        (tmp_path / f"pen_{part}.txt").unlink()
    shutil.rmtree(tmp_path / "neon")
    index = build_index(tmp_path, DataConfig(sources=["poster"], target="collage"))
    assert (len(index.files), index.skipped) == (200, []) and "and none in pen/0, " in caplog.text
    assert len(build_index(tmp_path).skipped) == 100


@pytest.mark.slow
def test_nothing_is_left_out_or_leaked_without_a_word(digits, tmp_path, caplog):
    root = shutil.copytree(digits, tmp_path / "data")

    def warnings(**keys):
        caplog.clear()
        config = DataConfig(**keys)
        index = build_index(root, config)
        vet(index, config), refuse_doubts(index, config), warn_of(of_data(index, split_index(index, config, 0)))
        return "".join(record.message for record in caplog.records if record.levelname == "WARNING")

    rows = [f"{file.relative_to(root)},{file.parent.name}" for file in sorted(root.glob("*/*/*"))]
    (root / "t.csv").write_text("\n".join(["file,label", *rows[:30]]))
    with pytest.raises(UserError, match=r"t\.csv has only 30 of the 400 images"):
        warnings()
    assert "t.csv: only some of the 400 images" in warnings(layout="table")
    (root / "t.csv").write_text("\n".join(["file,label", *rows]))
    assert "so collage, neon, pen, poster are one" in warnings()
    parts = [f"{row},{['train', 'val', '', ''][number % 4]}" for number, row in enumerate(rows)]
    (root / "t.csv").write_text("\n".join(["file,label,split", *parts]))
    assert "200 images of all are in no part" in warnings(split="official")
    with pytest.raises(UserError, match="no column 'species'"):
        warnings(columns={"label": "species"})
    (root / "t.csv").unlink()
    assert not warnings(target="pen")
    (root / "latest").symlink_to("pen"), (root / "away").symlink_to("/no/such/disk")
    for file in root.glob("neon/3/*"):
        file.rename(file.with_suffix(".jp2"))
    with pytest.raises(UserError, match=r"(?s)away leads nowhere.*neon/3/000\.jp2"):
        warnings(target="pen")
    assert "90 of the target's files" in warnings(target="pen", rename={"away": "null", "3": "null"})


def test_parquet_is_copied_once_and_again_when_it_changes(digits, tmp_path, cache):
    layouts.parquet(digits, tmp_path / "data")
    first = Path(build_index(tmp_path / "data").path(0))
    written = first.stat().st_mtime_ns
    assert Path(build_index(tmp_path / "data").path(0)).stat().st_mtime_ns == written and first.is_relative_to(cache)
    shutil.rmtree(tmp_path / "data")
    fewer = shutil.copytree(digits, tmp_path / "fewer", ignore=shutil.ignore_patterns("00[1-9].*"))
    layouts.parquet(fewer, tmp_path / "data")
    assert len(build_index(tmp_path / "data").files) == 40 == len(list(cache.rglob("*#*")))


def test_other_kinds_of_parquet(tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    png = (write_tree(tmp_path, ["a.png"]) / "a.png").read_bytes()
    cells = [
        {"bytes": png, "path": "../../../outside.png"},
        {"bytes": None, "path": "a.png"},
        {"bytes": b"x", "path": None},
    ]
    named = {"huggingface": json.dumps({"info": {"features": {"site": {"names": ["north", "south"]}}}})}
    pq.write_table(
        pa.table({"img": cells, "site": [1, 0, 0], "label": [10, 9, 9]}, metadata=named), tmp_path / "x.parquet"
    )
    index = build_index(tmp_path / "x.parquet")
    assert images(index) == [("north", "9", png), ("south", "10", png)] and len(index.skipped) == 1

    pq.write_table(
        pa.table({"img": cells, "site": [1, -1, 0], "label": [1, 2, 3]}, metadata=named), tmp_path / "x.parquet"
    )
    with pytest.raises(UserError, match="row 1: the domain is -1"):
        build_index(tmp_path)
    for domain in "ab":
        (tmp_path / "set" / domain).mkdir(parents=True)
        pq.write_table(
            pa.table({"img": cells[:1] * 2, "label": [0.0, 1.0]}), tmp_path / f"set/{domain}/train-0.parquet"
        )
    assert build_index(tmp_path / "set").counts() == {domain: {"0": 1, "1": 1} for domain in "ab"}
    (tmp_path / "x.parquet").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(UserError, match=r"cannot read .*x\.parquet"):
        build_index(tmp_path)
