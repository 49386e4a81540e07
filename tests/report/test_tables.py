"""The tables, from results that are made up so that their figures can be worked out by hand."""

import csv
import io
import json
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from fastdg.cli import main
from fastdg.data.benchmarks import BENCHMARKS
from fastdg.run import Run
from fastdg.sweep.manifest import editing_manifest
from tests.support.reports import lines, put


@pytest.fixture
def sweep(tmp_path):
    """λ = 0.2 wins on validation in seeds 0 and 1, and λ = 0.8 in seed 2. On the target, the loser is always better."""
    folders = {}
    for seed, (on_x, on_y) in enumerate([(50, 70), (52, 66), (57, 68)]):
        for target, erm in (("x", on_x), ("y", on_y)):
            put(tmp_path, f"method=erm data.target={target} seed={seed}", 80, erm)
            for lam in (0.2, 0.8):
                wins = (lam == 0.2) == (seed < 2)
                settings = f"method=dcaug_label data.target={target} seed={seed} dcaug.lam={lam}"
                folders[target, seed, lam] = put(
                    tmp_path, settings, 90 + seed if wins else 85, erm + 2 + seed if wins else 99
                )
    return folders


def test_means_errors_the_choice_by_validation_and_the_paired_difference(sweep, report):
    text = report()
    # ERM's seeds average 60, 59 and 62.5. The gains are 2, 3 and 4: 3 ± 4.303 / √3.
    assert lines(text) == {
        "method": ["x", "y", "average", "over ERM"],
        "erm": ["53.0 ± 2.1", "68.0 ± 1.2", "60.5 ± 1.0", ""],
        "dcaug_label": ["56.0 ± 2.6", "71.0 ± 1.0", "63.5 ± 1.5", "+3.0 (+0.5 to +5.5)"],
    }
    assert lines(text, 1)["dcaug_label"][:3] == ["91.0 ± 0.6"] * 3 and "0.2 (4), 0.8 (2)" in text and "99" not in text
    with_oracle = lines(report("--oracle"))
    assert with_oracle["method"][-1] == "oracle (chosen by target)" and with_oracle["dcaug_label"] == [
        *lines(text)["dcaug_label"],
        "99.0",
    ]
    assert list(lines(report("--by", "dcaug.lam")))[1:] == [
        "erm",
        "dcaug_label, dcaug.lam=0.2",
        "dcaug_label, dcaug.lam=0.8",
    ]
    assert (
        r"dcaug\_label & \textbf{56.0 $\pm$ 2.6} & \textbf{71.0 $\pm$ 1.0} & \textbf{63.5 $\pm$ 1.5} "
        r"& +3.0 (+0.5 to +5.5) \\"
    ) in report("--format", "latex")
    assert "synthetic:digits,out of domain,dcaug_label,average,63.5,1.5,3,0,3.0,0.5,5.5,\n" in report("--format", "csv")


@pytest.mark.slow
@pytest.mark.parametrize(
    "lose",
    [
        shutil.rmtree,
        lambda folder: (folder / "result.json").unlink(),
        lambda folder: (folder / "result.json").write_text("{"),
    ],
)
def test_a_missing_run_is_marked_even_if_it_would_have_lost(sweep, report, lose):
    lose(sweep["x", 0, 0.8])
    assert lines(report())["dcaug_label"] == ["missing 1 of 3", "71.0 ± 1.0", "missing 1 of 3"]
    assert "dcaug_label,x,,,2,1,,,,\n" in report("--format", "csv")


def test_no_error_or_interval_is_printed_as_zero(tmp_path, report):
    for seed in range(3):
        for method, figure in {"erm": 50, "sfa_s": 52, "sfa_a": 53 + seed / 1000}.items():
            put(tmp_path, f"method={method} seed={seed}", 90, figure)
    text = report()
    assert (lines(text)["sfa_s"], lines(text)["sfa_a"]) == (["52.0", "+2.0"], ["53.0 ± 0.1", "+3.0 (+2.9 to +3.1)"])
    assert "every seed gave the same figure" in text
    table = report("--format", "csv")
    assert "sfa_s,average,52.0,,3,0,2.0,,," in table and "sfa_a,average,53.0,0.1,3,0,3.0,2.9,3.1," in table


def test_other_backbones_and_data_sets_are_not_rivals(tmp_path, report):
    for data, shift in (("a", 0), ("b", 10)):
        for number, (method, name) in enumerate((m, n) for n in ("digits_cnn", "alexnet") for m in ("erm", "sfa_s")):
            put(tmp_path, f"data.root=/d/{data} method={method} model.name={name}", 90, 50 + shift + number**2)
    summary = lines(report())
    assert summary["method"] == ["a", "b", "average", "over ERM"]
    assert summary["sfa_s, model.name=alexnet"] == ["59.0", "69.0", "64.0", "+5.0"]


def test_what_cannot_be_compared_is_said(tmp_path, report):
    put(tmp_path, "method=erm train.steps=10", 90, 10, data_fingerprint="a")
    put(tmp_path, "method=sfa_s", 90, 50, data_fingerprint="b")
    text = report()
    assert "over ERM" not in text and "did not see the same images" in text and "every cell: 10, 600" in text


def test_a_rows_own_source_is_not_a_missing_target(tmp_path, report):
    for source, target in ("xy", "xz", "yx", "yz"):
        put(tmp_path, f"method=erm data.sources={source} data.target={target}", 90, 40 + 10 * (target == "z"))
    assert list(lines(report()).values())[1:] == [["-", "40.0", "50.0", "45.0"], ["40.0", "-", "50.0", "45.0"]]


def test_the_folds_of_three_domains_among_more_share_a_row(tmp_path, report):
    for target, sources, accuracy in (("x", "y,z", 50), ("y", "x,z", 60), ("z", "x,y", 70)):
        put(tmp_path, f"method=erm data.target={target} data.sources=[{sources}]", 80, accuracy)
    assert lines(report())["erm"][:4] == ["50.0", "60.0", "70.0", "60.0"]


def test_a_sweep_that_a_release_with_fewer_keys_began_has_one_row(tmp_path, report):
    old, new = (put(tmp_path, f"method=erm data.target={name}", 80, value) for name, value in (("x", 50), ("y", 60)))
    with editing_manifest(tmp_path) as entries:
        for folder in (old, new):
            entries[folder.name] = {"keys": Run(folder).keys | {"train.select_by": "auto"}, "rows": []}
    (old / "config.yaml").write_text((old / "config.yaml").read_text().replace("  select_by: accuracy\n", ""))
    header, _, keys = (new / "config.yaml").read_text().partition("\n")
    (new / "config.yaml").write_text(f"{header}\nauto_chose: [train.select_by]\n{keys}")
    assert lines(report())["erm"][:3] == ["50.0", "60.0", "55.0"]


def test_adapted_models_of_other_backbones_have_other_rows(tmp_path, report):
    for target, name in (("x", "small"), ("y", "large")):
        about = {"data": "d", "method": "erm", "seed": 0, "keys": {"model.name": name}, "target": target}
        record = {"format": 1, "method": "bn", "on_target": about | {"figure": "accuracy", "before": 0.5, "after": 0.6}}
        (tmp_path / name).mkdir()
        (tmp_path / name / "adaptation.json").write_text(json.dumps(record))
    assert lines(report())["erm, model.name=small, with bn"][:2] == ["60.0", "missing"]


def test_one_run_without_a_target(tmp_path, capsys):
    assert main(["report", str(put(tmp_path, "data.target=null", 91.26, None))]) == 0
    assert lines(capsys.readouterr().out) == {"method": ["none held out"], "teach_dcaug_sfa": ["91.3"]}
    assert (
        main(["report", str(tmp_path / "run 000/metrics.jsonl")]) == main(["report", str(tmp_path), "--by", "lam"]) == 2
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "settings", "change", "shown"),
    [
        ("pacs", "method=teach_dcaug train.precision=bf16", {}, "88.4"),
        ("pacs", "method=teach_dcaug dcaug.lam=0.8", {}, None),
        ("pacs", "method=dcaug_label dcaug.reward=mixed", {}, "81.8"),
        ("pacs_sfa", "method=sfa_a", {}, "81.7"),
        ("pacs_sfa", "method=sfa_a", {"official_split": []}, None),
        ("pacs", "method=erm train.steps=4000", {}, None),
        ("pacs", "method=erm model.name=resnet50.a1_in1k", {}, None),
        ("pacs", "method=erm", {"images": dict.fromkeys(BENCHMARKS["pacs"].images, 280)}, None),
        ("pacs", "method=erm", {"targets": 3}, None),
    ],
)
def test_the_published_figure_needs_the_papers_protocol(tmp_path, report, config, settings, change, shown):
    images = BENCHMARKS["pacs"].images
    result = {"images": images, "classes": list("abcdefg"), "official_split": list(images)} | change
    for target in list(images)[: change.get("targets")]:
        put(tmp_path, f"{settings} data.target={target}", 90, 80, config, **result)
    header, row = lines(report()).values()
    assert dict(zip(header, row, strict=True)).get("published") == shown


@pytest.mark.slow
def test_names_stay_text(tmp_path, report):
    names = ["<b>", "=1+1", "a_b&c", "x|y$%\\"]
    for name in names:
        put(
            tmp_path,
            ["data.root=/<i>&", f"data.target={name}"],
            90,
            50,
            target_by_class={name: dict.fromkeys([*names, "_$a^$"], 0.5)},
        )
    assert [row["target"] for row in csv.DictReader(io.StringIO(report("--format", "csv")))][:4] == [
        "<b>",
        "'=1+1",
        *names[2:],
    ]
    assert r"method & \textless{}b\textgreater{} & =1+1 & a\_b\&c & x\textbar{}y\$\%\textbackslash{} &" in report(
        "--format", "latex"
    )
    assert re.search(r"\| +&lt;b> \| +=1\+1 \| +a_b&amp;c \| x\\\|y\\\$%\\\\ \|", report())

    report("--format", "html")
    parser, tags, texts = HTMLParser(), set(), set()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.add
    parser.feed((tmp_path / "report.html").read_text())
    assert {*names, "<i>&"} < texts and not tags & {"b", "i"} and "img" in tags


def test_the_best_of_each_column_is_bold(tmp_path, report):
    for method, on_x, on_y in (("erm", 50, 70.04), ("coral", 60, 70), ("mmd", 55, 20)):
        put(tmp_path, f"method={method} data.target=x", 80, on_x)
        put(tmp_path, f"method={method} data.target=y", 80, on_y)
    first = report().split("###")[1]
    assert re.findall(r"\*\*(.*?)\*\*", first) == ["70.0", "60.0", "70.0", "65.0"]
    latex = report("--format", "latex")
    assert r"erm & 50.0 & \textbf{70.0} & 60.0 &" in latex and r"mmd & 55.0 & 20.0 & 37.5 & $-$22.5 \\" in latex
    assert "**" not in report("--format", "csv")


def test_each_table_has_a_label_of_its_own(tmp_path, report):
    for data in ("A b", "a_b", "{%}"):
        put(tmp_path, [f"data.root=/d/{data}"], 90, 50)
    labels = re.findall(r"\\label\{(.*)\}", report("--format", "latex"))
    assert len(set(labels)) == len(labels) == 8 and all(re.fullmatch(r"tab:[a-z0-9-]+", label) for label in labels)
    assert labels[0] == "tab:all-data-sets-out-of-domain" and "tab:a-b-in-domain-2" in labels


@pytest.mark.parametrize(("own", "key"), [("objective.name", "objective.options"), ("hooks.loss", "hooks.options")])
def test_an_entry_of_a_mapping_is_a_key(tmp_path, report, capsys, own, key):
    for weight, validation in ((1, 80), (10, 90)):
        put(tmp_path, f"method=erm {own}=a.py:A {key}.weight={weight} {key}.kind=x", validation, 40 + weight)
    name = f"erm, {own}=a.py:A"
    assert (
        f"{key}.weight is chosen by source validation, for each target and seed. Times chosen: 1 (0), 10 (1)"
        in report()
    )
    by_weight = lines(report("--by", f"{key}.weight"))
    assert (by_weight[f"{name}, {key}.weight=1"], by_weight[f"{name}, {key}.weight=10"]) == (["41.0"], ["50.0"])
    assert f"{name}, {key}.kind=x, {key}.weight=10" in lines(report("--by", key))
    assert main(["report", str(tmp_path), "--by", f"{key}.wieght"]) == 2
    assert f"Did you mean '{key}.weight'?" in capsys.readouterr().err


@pytest.mark.slow
def test_values_are_written_as_a_user_writes_them(tmp_path, report):
    put(tmp_path, "method=erm", 80, 50)
    others = (
        "data.rename.Hund=dog data.sources=a,b data.image_size=[16,32] data.pixel_range=[0,9] model.pretrained=true"
    )
    for layers in ("null", "a,b"):
        put(tmp_path, f"method=mixstyle train.retrain=true mixstyle.layers={layers} {others}", 80, 50)
    assert list(lines(report("--by", "data.rename.Hund")))[2] == (
        "mixstyle, train.retrain=true, model.pretrained=true, data.image_size=16x32, data.sources=a+b, "
        "data.pixel_range=0.0 to 9.0, data.rename.Hund=dog"
    )
    report("--format", "html")
    page = re.sub(r"<style>.*</style>|<img.*?>", "", (tmp_path / "report.html").read_text(), flags=re.DOTALL)
    for text in (report(), report("--format", "csv"), page):
        assert not re.search(r"None|True|False|[\[\]{}]", text)


def test_a_row_that_an_earlier_release_named_with_a_capital_is_one_row(tmp_path, report):
    with editing_manifest(tmp_path) as entries:
        for target, value in (("x", "True"), ("y", "true")):
            folder = put(tmp_path, f"method=erm train.retrain=true data.target={target}", 80, 50)
            entries[folder.name] = {"keys": Run(folder).keys, "rows": [f"erm, train.retrain={value}"]}
    assert list(lines(report())) == ["method", "erm, train.retrain=true"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, with booktabs")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_the_latex_compiles(sweep, tmp_path, report, packages):
    caveats = [{"kind": "long", "text": "A warning that is too long for a caption. " * 120}]
    put(tmp_path, ["data.root=/d/λ_ξ & 5%", "data.target=[x#$]"], 90, 50, caveats=caveats)
    (tmp_path / "tables.tex").write_text(report("--format", "latex"))
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}\input{{tables}}\end{{document}}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
    assert r"\newlabel{tab:synthetic-digits-out-of-domain}" in (tmp_path / "paper.aux").read_text()
    assert packages == "booktabs" or "Overfull" not in done.stdout
