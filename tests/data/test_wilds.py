"""WILDS's folders, against WILDS's own code.

wilds_values.json is what WILDS 2.0.0 gave on the folders of `write_wilds`. For each set, `digest` covers the file that
its class opened for each image, with the label and the domain. The figures are its `eval` of what `guess` gives.
"""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from fastdg.cli import main
from fastdg.common.errors import UserError
from fastdg.config import load_config
from fastdg.config.schema import DataConfig
from fastdg.data.index import building
from fastdg.data.index.building import build_index
from fastdg.data.split import split_index
from fastdg.evaluation import Evaluator
from fastdg.evaluation.criterion import Criterion
from fastdg.evaluation.metrics import Answers
from fastdg.run.images import Images
from tests.support.wilds import VERSIONS, guess, write_wilds

THEIRS = json.loads((Path(__file__).parent / "wilds_values.json").read_text())
FIGURES = {"acc_avg": "accuracy", "F1-macro_all": "present_macro_f1", "recall-macro_all": "balanced_accuracy"}
FIGURES["acc_worst_region"] = "worst_region"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    parent = tmp_path_factory.mktemp("wilds")
    return {name: write_wilds(parent, name) for name in VERSIONS}


@pytest.fixture
def copy_of(published, tmp_path):
    return lambda name: Path(shutil.copytree(published[name], tmp_path / published[name].name))


def read(name, root, settings=""):
    config = load_config(name, [f"data.root={root}", *settings.split()])
    index = build_index(root, config.data)
    return index, split_index(index, config.data, config.seed)


def sets_of(split):
    return {"train": np.concatenate(list(split.train.values())), **split.wilds}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize("name", VERSIONS)
def test_each_set_has_wilds_files_labels_and_domains(published, name):
    index, split = read(name, published[name])
    found = {}
    for part, rows in sets_of(split).items():
        domains = [index.domains[number].rpartition("_")[2] for number in index.domain[rows]]
        lines = [f"{index.files[row]} {split.label[row]} {domain}" for row, domain in zip(rows, domains, strict=True)]
        found[part] = len(lines), hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()[:16]
    assert found == {part: (own["images"], own["digest"]) for part, own in THEIRS[name].items()}
    assert split.validation == {"val": split.wilds["val"]} and split.target == {"test": split.wilds["test"]}
    assert len(index.files) == sum(size for size, _ in found.values()) and not index.skipped


def summary_of(index, split, part, select_by="accuracy"):
    rows, classes = sets_of(split)[part], len(split.classes)
    truth = split.label[rows]
    said = np.array([guess(index.files[row], label, classes) for row, label in zip(rows, truth, strict=True)])
    zeros = np.zeros(len(rows), int)
    answers = Answers([part], classes, rows, zeros, truth, said, zeros * 1.0, None, np.zeros((len(rows), 0)))
    return Evaluator(index, split, None, 1, None, criterion=Criterion(select_by)).summary(answers)


@pytest.mark.parametrize("name", VERSIONS)
def test_the_figures_are_wilds(published, name):
    index, split = read(name, published[name])
    select_by = load_config(name).train.select_by
    headline = {"iwildcam": "F1-macro_all", "fmow": "acc_worst_region"}.get(name, "acc_avg")  # its `val_metric`
    for part, theirs in THEIRS[name].items():
        found = summary_of(index, split, part, select_by)
        ours = {"accuracy": found.accuracy, **found.figures}
        for figure in theirs.keys() & FIGURES:
            assert ours[FIGURES[figure]] == pytest.approx(theirs[figure], abs=1e-6), (part, figure)
        assert found.score == pytest.approx(theirs[headline], abs=1e-6)
        regions = {key.partition(":")[2]: value for key, value in theirs.items() if key.startswith("acc_region")}
        assert found.breakdown.get("by_region", {}) == pytest.approx(regions, abs=1e-6)
        if name == "fmow":
            assert summary_of(index, split, part, "worst_domain").score == pytest.approx(theirs["acc_worst_year"])


def test_the_folders_tell_wilds_figures_from_their_neighbours(published):
    """Or the test above would pass with scikit-learn's usual macro F1, the region Other, or a mean over domains."""
    found = summary_of(*read("iwildcam", published["iwildcam"]), "test")
    assert found.figures["macro_f1"] < found.figures["present_macro_f1"] - 0.05
    assert abs(np.mean(list(found.breakdown["by_domain"].values())) - found.accuracy) > 0.05
    assert THEIRS["fmow"]["val"]["acc_region:Other"] < THEIRS["fmow"]["val"]["acc_worst_region"]


def test_the_seed_and_the_target_do_not_move_the_split(published):
    _, usual = read("fmow", published["fmow"])
    _, other = read("fmow", published["fmow"], "seed=3 data.target=null")
    assert list(other.wilds) == ["id_val", "val"] and not other.target
    assert all(np.array_equal(rows, sets_of(usual)[part]) for part, rows in sets_of(other).items())


def test_pooling_joins_small_cameras_and_keeps_every_set(published):
    def files(settings):
        index, split = read("iwildcam", published["iwildcam"], settings)
        return split, {part: sorted(index.files[row] for row in rows) for part, rows in sets_of(split).items()}

    split, pooled = files("data.min_domain_size=5")
    assert {name: len(rows) for name, rows in split.train.items()} == {"location_0": 17, "location_2": 10, "pooled": 3}
    assert pooled == files("")[1]


def test_another_split_leaves_out_a_domain(published):
    _, split = read(
        "camelyon17", published["camelyon17"], "data.split=domainbed data.target=hospital_0 data.holdout=0.3"
    )
    assert list(split.train) == list(split.validation) == [f"hospital_{number}" for number in range(1, 5)]
    assert list(split.target) == ["hospital_0"] and not split.wilds


def test_species_keep_their_numbers(copy_of):
    root = copy_of("iwildcam")
    named = read("iwildcam", root)[1].classes
    assert named[:4] == ["000 empty", "001 tayassu pecari", "002 dasyprocta punctata", "003 Tayassu Pecari"]
    (root / "categories.csv").unlink()
    assert read("iwildcam", root)[1].classes == [f"{number:03}" for number in range(12)]


def test_times_count_in_utc_and_may_have_fractions(copy_of):
    root = copy_of("fmow")
    table = root / "rgb_metadata.csv"
    before = read("fmow", root)[0]
    table.write_text(table.read_text().replace("2012-12-31T23:59:59Z", "2013-01-01T00:59:59.750+01:00"))
    after = read("fmow", root)[0]
    assert list(after.files) == list(before.files) and np.array_equal(after.part, before.part)


def test_a_table_that_a_spreadsheet_saved(published, copy_of):
    root = copy_of("camelyon17")
    text = (root / "metadata.csv").read_text().replace(",004,", ",4,").replace(",", ";").replace("\n", "\r\n")
    (root / "metadata.csv").write_text(text + ";;;;;;;;\r\n", encoding="utf-8-sig", newline="")
    saved, clean = (read("camelyon17", each)[0] for each in (root, published["camelyon17"]))
    assert list(saved.files) == list(clean.files) and np.array_equal(saved.part, clean.part)


def test_a_folder_is_recognised_unless_columns_are_named(copy_of):
    for name in VERSIONS:
        root = copy_of(name)
        assert build_index(root.rename(root.with_name(f"moved-{len(name)}"))).layout == name
    as_table = DataConfig(columns={"label": "y", "domain": "location_remapped"})
    index = build_index(root.with_name("moved-8"), as_table)
    assert (index.layout, len(index.files), index.classes[:3]) == ("table", 67, ["0", "1", "10"])


@pytest.mark.parametrize(
    ("name", "file", "old", "new", "message"),
    [
        ("camelyon17", "metadata.csv", "21792,0,", "21792,-1,", "line 2: tumor is '-1', and must be one of 0, 1"),
        ("camelyon17", "metadata.csv", ",center,", ",hospital,", "lacks the columns center. It has patient"),
        ("camelyon17", "metadata.csv", "\n1,000,1,", "\n1,000,", "line 3: it has 8 cells and the header 9"),
        ("iwildcam", "metadata.csv", ",id_val,", ",dev,", "split is 'dev', and must be one of train, id_val"),
        ("iwildcam", "metadata.csv", ",seq-0,0,", ",seq-0,,", "line 2: y is '', and must be a whole number"),
        ("fmow", "rgb_metadata.csv", "2002-03-01T10:00:00Z", "01/03/2002", "line 2: timestamp is '01/03/2002'"),
        ("rxrx1", "metadata.csv", ",val,", ",valid,", "dataset is 'valid', and must be one of train, val, test"),
    ],
)
def test_a_changed_table_is_refused_with_its_line(copy_of, name, file, old, new, message):
    root = copy_of(name)
    edit(root / file, old, new)
    with pytest.raises(UserError, match=message):
        read(name, root)


@pytest.mark.parametrize("file", ["rgb_metadata.csv", "country_code_mapping.csv", "images", "RELEASE_v1.1.txt"])
def test_a_missing_file_is_named(copy_of, file):
    root = copy_of("fmow")
    (root / file).rename(root / "gone")
    with pytest.raises(UserError, match=f"has no {file}, which is part of FMoW v1.1"):
        read("fmow", root)


def test_fmow_without_regions_is_refused(copy_of):
    root = copy_of("fmow")
    (root / "country_code_mapping.csv").write_text("name,alpha-3,region\nFrance,FR,Europe\n")
    with pytest.raises(UserError, match="give no image a region"):
        read("fmow", root)


def test_a_missing_image_stops_a_run(copy_of, tmp_path, capsys):
    root = copy_of("rxrx1")
    (root / "images/U2OS-05/Plate1/B02_s1.png").unlink()
    assert main(["train", "rxrx1", f"data.root={root}", f"out={tmp_path / 'run'}"]) == 2
    assert "U2OS-05/Plate1/B02_s1.png" in capsys.readouterr().err
    assert main(["data", "check", str(root), "--json"]) == 0
    assert "target_skipped" in [each["kind"] for each in json.loads(capsys.readouterr().out)["caveats"]]


def test_a_wrong_version_or_folder_is_named(published, tmp_path):
    old = tmp_path / "iwildcam_v1.0"
    old.mkdir()
    (old / "RELEASE_v1.0.txt").touch()
    for config in (DataConfig(), DataConfig(layout="iwildcam")):
        with pytest.raises(UserError, match=r"is version 1\.0 of iWildCam, and fastdg reads version 2\.0"):
            build_index(old, config)
    for root, message in {
        tmp_path / "iwildcam_v2.0": r"does not exist\. .* has iwildcam_v1\.0\. Get version 2\.0",
        published["fmow"]: "holds FMoW, not iWildCam",
        published["fmow"].parent: r"Set data\.root=.*/iwildcam_v2\.0",
        old / "RELEASE_v1.0.txt": "is a file",
    }.items():
        with pytest.raises(UserError, match=message):
            read("iwildcam", root)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("data.target=hospital_0", "has its own test set"),
        ("data.target=tset", "Did you mean 'test'"),
        ("data.sources=hospital_0", "data.sources would leave out images"),
        ("data.min_domain_size=5 data.small_domains=drop", "drop would leave out images"),
        ("data.split=stratified", "data.target=test is a set of WILDS's own split"),
        ("data.multilabel=true", "one class for each image"),
        ("method=coral data.domains_per_step=4", "more than the 3 source domains"),
    ],
)
def test_keys_that_would_change_the_split_are_refused(published, settings, message):
    with pytest.raises(UserError, match=message):
        read("camelyon17", published["camelyon17"], settings)


def test_the_cache_keeps_sets_and_regions_until_a_table_changes(copy_of, cache, monkeypatch):
    monkeypatch.setattr(building, "WORTH_CACHING", 1)
    monkeypatch.setattr(building, "SETTLED", 0)
    root, config = copy_of("fmow"), load_config("fmow").data
    first = build_index(root, config)
    (stored,) = cache.rglob("catalogue-*")
    written = stored.stat().st_ino
    again = build_index(root, config)
    assert stored.stat().st_ino == written and again.layout == "fmow"
    assert np.array_equal(again.region, first.region) and np.array_equal(again.part, first.part)
    edit(root / "country_code_mapping.csv", "FRA,Europe", "FRA,Oceania")
    changed = build_index(root, config)
    assert set(changed.region) == {"Africa", "Asia", "Oceania", "Other"}
    assert Images(changed, config).fingerprints != Images(first, config).fingerprints


def test_a_file_that_goes_bad_keeps_its_region(published):
    index, _ = read("fmow", published["fmow"])
    rows = np.flatnonzero(np.isin(index.region, ["Africa", "Europe"])).tolist()  # the longest names
    places = json.loads(json.dumps({index.files[row]: index.place_of(row) for row in rows}))
    fewer = index.without(dict.fromkeys(rows, "gone"))
    assert set(fewer.region) == {"Asia", "Other"}
    assert fewer.with_places(places).region.tolist() == index.region.tolist()


def test_data_check_counts_the_sets(published, capsys):
    assert main(["data", "check", str(published["iwildcam"]), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    sets = found["wilds"]["sets"]
    assert {part: own["images"] for part, own in sets.items()} == {
        part: own["images"] for part, own in THEIRS["iwildcam"].items()
    }
    assert sets["test"] == {"images": 15, "domains": 4, "classes": 5} and found["refusal"] is None
    assert "train has 30 images, not 129,809" in found["benchmark"]["differences"]
    assert [each["kind"] for each in found["caveats"]] == ["unlike_wilds"]
    assert main(["data", "check", str(published["rxrx1"])]) == 0
    assert ["OOD", "validation", "22", "1", "11"] in map(str.split, capsys.readouterr().out.splitlines())


def test_a_test_image_that_is_also_trained_on_is_a_leak(copy_of, capsys):
    root = copy_of("rxrx1")
    shutil.copy(root / "images/RPE-01/Plate1/B02_s1.png", root / "images/U2OS-05/Plate1/B02_s2.png")
    assert main(["data", "check", str(root)]) == 0
    assert "This leak includes 1 of the 22 that are measured" in capsys.readouterr().err


def test_download_says_where_wilds_is(tmp_path, capsys):
    assert main(["data", "download", "FMoW", str(tmp_path)]) == 2
    assert "Get fmow_v1.1 from" in capsys.readouterr().err
