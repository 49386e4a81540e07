"""DomainBed's own runs in a report: a real sweep of its own, and records that are made up."""

import csv
import re
import shutil

import pytest

from fastdg.cli import main
from fastdg.data.benchmarks import BENCHMARKS
from fastdg.report.report import Report
from tests.conftest import SHARED
from tests.support.domainbed_runs import as_text, records, their_run, their_sweep
from tests.support.reports import lines, put

REAL = SHARED.parent / "domainbed"
RULES = ["source", "leave_one_out", "oracle"]  # in the order of DomainBed's tables
PACS = ["art_painting", "cartoon", "photo", "sketch"]
ERM = "ERM (DomainBed)"

# What DomainBed's model_selection.py, at commit b93c22a, chooses from `their_sweep`: the target's accuracy in 64ths,
# by target and seed. Trials tie for the best in 2, 4 and 4 of the 8 cells.
CHOSEN = {
    "source": [[41, 58], [45, 38], [34, 40], [58, 45]],
    "leave_one_out": [[41, 56], [31, 30], [34, 33], [52, 37]],
    "oracle": [[46, 56], [45, 38], [41, 33], [54, 33]],
}


def ours(root, settings, accuracy, config="pacs", **more):
    return put(root, f"optim.lr=5e-5 model.dropout=0 optim.weight_decay=0 {settings}", 90, accuracy, config, **more)


def refusal(capsys, *arguments):
    assert main(["report", *map(str, arguments)]) == 2
    return capsys.readouterr().err


@pytest.mark.skipif(not REAL.is_dir(), reason=f"real-data test: {REAL} is not there")
@pytest.mark.parametrize("rule", RULES)
def test_a_real_sweep_gives_domainbeds_own_tables(rule, capsys):
    printed = re.findall(r"^ERM .*", (REAL / "sweep-tables.txt").read_text(), re.MULTILINE)[2 * RULES.index(rule) :]
    expected = re.findall(r"(\S+) \+/- (\S+)", printed[0] + printed[1])
    assert main(["report", str(REAL / "sweep"), "--select", rule, "--format", "csv"]) == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))[:5]
    assert [row["target"] for row in rows] == ["Caltech101", "LabelMe", "SUN09", "VOC2007", "average"]
    assert [(row["mean"], row["standard_error_as_domainbed"]) for row in rows] == expected


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_chooses_as_domainbeds(tmp_path, rule):
    their_sweep(tmp_path)
    table = Report(tmp_path, [], rule, False).tables[0]
    (row,) = table.rows
    assert table.columns == [*PACS, "average"] and not table.warnings
    assert [[0.64 * each for each in score.by_seed.values()] for score in row.scores[:4]] == [
        pytest.approx(each) for each in CHOSEN[rule]
    ]


@pytest.fixture
def both(tmp_path):
    for seed, (erm, vrex, own) in enumerate([(0.5, 0.52, 60), (0.54, 0.58, 61)]):
        their_run(tmp_path, "ERM", seed=seed, accuracy=erm, steps=601)
        their_run(tmp_path, "VREx", seed=seed, accuracy=vrex, steps=601)
        ours(tmp_path, f"method=erm train.steps=601 seed={seed}", own)


def test_their_rows_stand_beside_ours(both, report):
    assert lines(text := report()) == {
        "method": ["art_painting", "over ERM"],
        "erm": ["60.5 ± 0.5", ""],
        ERM: ["52.0 ± 2.0", ""],
        "VREx (DomainBed)": ["55.0 ± 3.0", "+3.0 (-9.7 to +15.7)"],
    }
    assert "Warning" not in text and "validates on augmented images" in text
    assert lines(report("--against", "erm"))[ERM][1].startswith("-8.5 (")
    assert lines(report("--against", "ERM"))["erm"][1].startswith("+8.5 (")
    by_oracle = report("--select", "oracle", "--against", "erm")
    assert "over erm" not in by_oracle and "**" not in by_oracle


@pytest.mark.parametrize("kind", ["markdown", "latex", pytest.param("html", marks=pytest.mark.slow)])
def test_a_reader_can_tell_whose_error_and_oracle_a_table_has(both, tmp_path, report, kind):
    text = report("--oracle", "--format", kind)
    text = (tmp_path / "report.html").read_text() if kind == "html" else text
    assert "n - 1" in text and re.search(r"use n, which makes it 29\\?% smaller", text)
    assert "oracle takes the last step" in text and "The two cannot be compared" in text and "VREx (DomainBed)" in text


def test_so_can_a_reader_of_the_csv(both, report):
    rows = {row["method"]: row for row in csv.DictReader(report("--select", "oracle", "--format", "csv").splitlines())}
    assert (rows[ERM]["standard_error"], rows[ERM]["standard_error_as_domainbed"]) == ("2.0", "1.4")
    assert "last step" in rows[ERM]["oracle_definition"] and "source validation" in rows["erm"]["oracle_definition"]


@pytest.mark.slow
def test_the_page_of_their_runs_alone(tmp_path, report):
    their_run(tmp_path, accuracy=0.5)
    their_run(tmp_path, trial=1, accuracy=0.6)
    report("--format", "html")
    page = re.sub(r"</?td[^>]*>", "|", (tmp_path / "report.html").read_text())
    assert "2 of 2 runs finished" in page and 'alt="Source validation accuracy"' in page
    assert (
        "|art_painting||0||0||trial 1, lr=0.0001|" in page and "|batch_size||32|" in page and str(tmp_path) not in page
    )


@pytest.mark.parametrize(
    ("settings", "result", "tables"),
    [
        ("data.root=/d/pacs", {}, ["pacs"]),
        ("data.root=/d/kfold", {"images": BENCHMARKS["pacs"].images}, ["kfold"]),
        ("data.root=/d/pacs-mini", {"images": dict.fromkeys(PACS, 280)}, ["all data sets", "pacs-mini", "PACS"]),
        ("data.target=drawing", {}, ["all data sets", "PACS", "PACS (DomainBed)"]),
    ],
)
def test_only_the_same_data_shares_a_table(tmp_path, report, settings, result, tables):
    their_run(tmp_path)
    ours(tmp_path, settings, 50, **result)
    assert re.findall(r"### (.*): out of domain", report()) == tables


def test_the_coloured_digits_share_a_table_and_were_not_augmented(tmp_path, report):
    for number, (target, figure) in enumerate({"+90%": 70, "+80%": 72, "-90%": 10}.items()):
        their_run(tmp_path, test_envs=[number], dataset="ColoredMNIST", domains=3, accuracy=(figure + 1) / 100)
        ours(tmp_path, f"data.target={target}", figure, "colored_mnist")
    table = lines(text := report("--against", "erm"))
    assert table["method"][:3] == ["+80%", "+90%", "-90%"] and table[ERM] == ["73.0", "71.0", "11.0", "51.7", "+1.0"]
    assert "augmented" not in text and "model.name" not in text


def test_a_forks_own_data_set(tmp_path, report):
    their_run(tmp_path, test_envs=[1], dataset="Cells", domains=3, accuracy=0.5)
    assert lines(report())["method"] == ["env1"]
    ours(tmp_path, "data.root=cells data.target=b", 60, images={"c": 1, "b": 1, "a": 1})
    assert lines(text := report())["method"] == ["b"]
    assert lines(text)[ERM] == ["50.0"] and "that env0 is a, env1" in text


def cut(text, lines_kept):
    return "".join(text.splitlines(keepends=True)[:lines_kept])


@pytest.mark.parametrize(
    ("spoil", "is_done", "said"),
    [
        (lambda text: cut(text, 2), False, "it ends at step 300"),
        (lambda text: cut(text, 2), True, "it ends at step 300"),
        (lambda text: text.partition("\n")[2], True, "step 0 has no line"),
        (lambda text: text[:-40], True, "line 3 is cut off"),
        (lambda text: text.replace('"step": 0', '"step": \0'), True, "line 1 is cut off or is not JSON"),
        (lambda text: text.replace('"step": 300', '"step": null'), True, "line 2 has no valid step"),
        (lambda text: text.replace('2_out_acc": 0.7', '2_out_acc": NaN', 1), True, "line 1 has no env2"),
        (lambda text: text.replace("0.7", "70"), True, "from 0 to 1, but 70"),
        (lambda text: "", False, "it is empty"),
        (None, False, "no record of 1 run"),
    ],
)
def test_a_run_that_is_not_whole_is_missing_unless_it_is_asked_for(tmp_path, report, spoil, is_done, said):
    for seed, trial in ((0, 0), (1, 0), (1, 1)):
        their_run(tmp_path, seed=seed, trial=trial, accuracy=0.5)
    path = their_run(tmp_path, trial=1, accuracy=0.7)
    if not is_done:
        path.with_name("done").unlink()
    path.write_text(spoil(path.read_text())) if spoil else path.unlink()
    assert lines(text := report())[ERM] == ["missing 1 of 2"] and said in text and "With --partial" in text
    is_read = said.startswith(("it ends", "line", "step"))
    assert lines(text := report("--partial"))[ERM] == ["60.0 ± 10.0" if is_read else "50.0"] and said in text


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.rstrip().replace("\n", "\r\n\r\n").encode("utf-16"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: (cut(text, 2).replace("0.5", "0.9") + text).encode(),
        lambda text: (cut(text, 2).replace("0.5", "0.9")[:-40] + text).encode(),
        lambda text: (text + cut(text, 1).replace("0.5", "0.9")).encode(),
    ],
)
def test_a_whole_attempt_counts_however_it_is_stored(tmp_path, report, change):
    path = their_run(tmp_path, accuracy=0.5)
    path.write_bytes(change(path.read_text()))
    path.with_name("done").unlink()
    assert lines(text := report())[ERM] == ["50.0"] and "Warning" not in text


def test_early_versions_do_not_evaluate_the_last_step(tmp_path, report):
    their_run(tmp_path, accuracy=0.5, steps=800)
    assert lines(report())[ERM] == ["50.0"]


def test_commands_that_shared_a_folder_are_told_apart(tmp_path, report):
    pairs = zip(records(accuracy=0.5), records("IRM", accuracy=0.6), strict=True)
    (tmp_path / "results.jsonl").write_text(as_text(line for pair in pairs for line in pair))
    assert list(lines(report()).values())[1:] == [["50.0", ""], ["60.0", "+10.0"]]


def test_a_missing_fold_matters_only_to_its_own_rule(tmp_path, report, capsys):
    files = their_sweep(tmp_path, trials=2)
    by_source = report()
    shutil.rmtree(files["ERM", (0, 3), 1, 0].parent)
    cells = lines(text := report("--select", "leave_one_out"))[ERM]
    assert ["missing" in cell for cell in cells] == [True, False, False, True, True] and "test_envs 0 3" in text
    assert report() == by_source
    assert "--single_test_envs" in refusal(capsys, files["ERM", (0,), 0, 0].parent, "--select", "leave_one_out")


def test_other_experiments_get_other_rows_and_other_rates_compete(tmp_path, report, capsys):
    their_run(tmp_path, accuracy=0.5)
    their_run(tmp_path, accuracy=0.6, given={"lr": 1e-3})
    their_run(tmp_path, accuracy=0.4, given={"resnet18": True})
    their_run(tmp_path, "IRM", accuracy=0.45, given={"resnet18": True})
    assert list(lines(report()).items())[1:] == [
        (f"{ERM}, resnet18=false", ["60.0", ""]),
        (f"{ERM}, resnet18=true", ["40.0", ""]),
        ("IRM (DomainBed), resnet18=true", ["45.0", "+5.0"]),
    ]
    assert lines(text := report("--by", "lr"))[f"{ERM}, resnet18=false, lr=5e-05"][0] == "50.0"
    assert report("--by", "optim.lr") == text and "Did you mean 'batch_size'" in refusal(
        capsys, tmp_path, "--by", "batch"
    )


def test_what_would_flatter_a_row_is_said(tmp_path, report):
    for seed in (0, 1):
        path = their_run(tmp_path, task="domain_adaptation")
        path.write_text(path.read_text().replace('"seed": 0', f'"seed": {seed}'))
    assert f"{ERM}, task=domain_adaptation" in lines(text := report())
    assert "unlabelled images of the target" in text and "differ only in DomainBed's --seed" in text


def test_their_runs_on_one_source(tmp_path, report):
    their_run(tmp_path, test_envs=[0, 1, 3], accuracy=0.5)
    assert "has photo as its target" in report()
    their_run(tmp_path, test_envs=[0, 1, 2], accuracy=0.6)
    assert lines(report())[f"{ERM}, sources=photo"] == ["50.0", "50.0", "-", "50.0", "50.0"]


@pytest.mark.parametrize(("config", "data", "domains"), [("pacs", "PACS", 4), ("spawrious", "SpawriousO2O_easy", 3)])
def test_later_versions_have_another_backbone_by_default(tmp_path, report, config, data, domains):
    their_run(tmp_path, given={"resnet50_augmix": True, "freeze_bn": False}, dataset=data, domains=domains)
    ours(tmp_path, "method=erm train.steps=5000", 50, config)
    text = report()
    assert f"model.name is resnet50.tv_in1k for erm; resnet50.ram_in1k for {ERM}." in text
    assert "model.freeze_bn is true for erm; false" in text and "train.steps is 5000 for erm; 601" in text


def test_another_programs_file_is_named(tmp_path, capsys):
    (tmp_path / "results.jsonl").write_text('{"accuracy": 0.5}\n')
    assert f"{tmp_path / 'results.jsonl'} (line 1 has no args" in refusal(capsys, tmp_path)
