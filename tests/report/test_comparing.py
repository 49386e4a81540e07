"""What a row is compared with, and what a table says of rows that are not alike."""

import csv
import json

import pytest

from fastdg.cli import main
from tests.support.reports import lines, put


def test_any_method_is_a_baseline(tmp_path, report, capsys):
    for seed in range(3):
        for method, figure in {"erm": 50, "coral": 51 + 5 * seed, "mmd": 53 + 6 * seed}.items():
            put(tmp_path, f"method={method} seed={seed}", 90, figure)
    table = lines(text := report("--against", "coral"))
    # The gains are 2, 3 and 4: 3 ± 4.303 / √3.
    assert [table[name][1] for name in ("method", "coral", "mmd")] == ["over coral", "", "+3.0 (+0.5 to +5.5)"]
    assert table["erm"][1].startswith("-6.0 (") and "from coral is paired" in text and "ERM" not in text
    rows = csv.DictReader(report("--against", "CORAL", "--format", "csv").splitlines())
    row = next(row for row in rows if row["method"] == "mmd")
    assert (row["baseline"], row["over_baseline"], row["over_baseline_low"]) == ("CORAL", "3.0", "0.5")
    assert main(["report", str(tmp_path), "--against", "corral"]) == 2
    assert "Did you mean 'coral'? The choices are: erm, coral, mmd." in capsys.readouterr().err


def test_a_method_is_taken_under_each_rows_conditions_and_a_whole_name_for_all(tmp_path, report):
    for data in "ab":
        for method, size, figure in (("coral", 16, 50), ("mmd", 16, 51), ("coral", 32, 60), ("mmd", 32, 64)):
            put(tmp_path, f"data.root={data} method={method} data.image_size={size}", 90, figure)
    put(tmp_path, "data.root=a method=irm data.image_size=64", 90, 70)

    def gains(text, table):
        return {name: cells[-1] for name, cells in lines(text, table).items() if cells[-1]}

    text = report("--against", "coral")
    expected = {"method": "over coral", "mmd, data.image_size=16": "+1.0", "mmd, data.image_size=32": "+4.0"}
    assert gains(text, 0) == gains(text, 2) == expected and "irm, data.image_size=64: there is no difference" in text
    assert gains(report("--against", "coral, data.image_size=16"), 2)["irm, data.image_size=64"] == "+20.0"


def test_a_corrected_method_is_the_baseline_before_its_earlier_form(tmp_path, report):
    for size in (16, 32):
        for seed in (0, 1):
            file = put(tmp_path, f"method=dann data.image_size={size} seed={seed}", 90, 40) / "config.yaml"
            file.write_text(file.read_text().replace("  follows: auto\n", ""))
        put(tmp_path, f"method=dann data.image_size={size}", 90, 50)
        put(tmp_path, f"method=erm data.image_size={size}", 90, 53)
    table = lines(report("--against", "dann"))
    assert table["erm, data.image_size=16"][1] == "+3.0" and "dann, data.image_size=16, as of 5aa434d" in table


def test_domainbeds_class_for_erm_is_the_baseline_where_there_is_no_other(tmp_path, report):
    for name, figure in (("ERM", 50), ("Fish", 53)):
        file = put(tmp_path, "method=erm", 90, figure) / "config.yaml"
        file.write_text(file.read_text().replace(": erm", f": domainbed:{name}"))
    assert lines(report())["domainbed:Fish"] == ["53.0", "+3.0"]
    put(tmp_path, "method=erm data.root=elsewhere", 90, 10)
    assert lines(report(), table=2)["domainbed:Fish"] == ["53.0", "+3.0"]  # each data set has its own
    put(tmp_path, "method=erm", 90, 49)
    assert lines(report(), table=2)["domainbed:Fish"] == ["53.0", "+4.0"]


def test_an_adapted_model_is_compared_with_the_one_that_it_was(tmp_path, report):
    about = {"data": "d", "method": "erm", "seed": 0, "keys": {}, "target": "x", "figure": "accuracy"}
    record = {"format": 1, "method": "bn", "on_target": about | {"before": 0.5, "after": 0.6}}
    (tmp_path / "adaptation.json").write_text(json.dumps(record))
    assert lines(report("--against", "erm, as trained"))["erm, with bn"] == ["60.0", "+10.0"]


def test_an_adapted_model_is_reported_though_the_run_that_it_came_from_is_damaged(tmp_path, tmp_path_factory, report):
    file = put(tmp_path_factory.mktemp("elsewhere"), "method=dann", 90, 50) / "config.yaml"
    file.write_text(file.read_text() + "{")
    about = {"data": "d", "method": "dann", "seed": 0, "keys": {}, "target": "x", "figure": "accuracy"}
    record = {"format": 1, "method": "bn", "from": str(file.parent), "on_target": about | {"before": 0.5, "after": 0.6}}
    (tmp_path / "adaptation.json").write_text(json.dumps(record))
    assert lines(report())["dann, with bn"] == ["60.0"]


def on_one_source(root, settings, source, named=False, **by_target):
    settings += f" data.target={','.join(by_target)}" + f" data.sources={source}" * named
    figures = {name: value / 100 for name, value in by_target.items()}
    return put(root, settings, 90, sum(by_target.values()) / len(by_target), sources=[source], target_by_domain=figures)


@pytest.mark.parametrize("named", [False, True])
def test_one_source_gives_a_column_for_each_target(tmp_path, report, named):
    on_one_source(tmp_path, "method=erm", "x", named, y=40, z=60)
    on_one_source(tmp_path, "method=sfa_s", "x", y=45, z=61)
    assert lines(text := report()) == {
        "method": ["y", "z", "average", "over ERM"],
        "erm": ["40.0", "60.0", "50.0", ""],
        "sfa_s": ["45.0", "61.0", "53.0", "+3.0"],
    }
    assert "trained on x alone" in text
    on_one_source(tmp_path, "method=erm", "y", named, x=10, z=20)
    (on_one_source(tmp_path, "method=sfa_s", "y", named, x=1, z=2) / "result.json").unlink()
    table = lines(report("--against", "erm, data.sources=x"))
    assert table["erm, data.sources=y"] == ["10.0", "-", "20.0", "15.0", ""]
    assert table["sfa_s, data.sources=x"] == ["-", "45.0", "61.0", "53.0", "+3.0"]
    assert table["sfa_s, data.sources=y"] == ["missing", "-", "missing", "missing", ""]


def test_batch_norm_is_no_difference_in_a_network_without_any(tmp_path, report):
    for frozen, method in (("true", "erm"), ("false", "coral")):
        put(tmp_path, f"method={method} model.freeze_bn={frozen}", 90, 50, "rotated_mnist")
    assert "different defaults" not in report()


@pytest.mark.parametrize("given", ["", "optim.lr=1e-4 optim.weight_decay=0 model.dropout=0"])
def test_a_table_says_when_its_rows_had_different_defaults(tmp_path, report, given):
    for target in ("art_painting", "sketch"):
        for method in ("teach_dcaug", "dcaug_domain", "coral"):
            put(tmp_path, f"method={method} data.target={target} {given}", 90, 50, "pacs")
    said = "optim.lr is 5e-05 for coral; 5e-05, 1e-05 by target for the other rows."
    assert report().count(said) == (0 if given else 2) and (said in report("--format", "csv")) != bool(given)
    assert ("different defaults" in report("--format", "latex")) != bool(given)
