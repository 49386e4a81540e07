"""Which runs a sweep means, seen through its dry run."""

import json

import pytest

from fastdg.cli import main
from fastdg.data.benchmarks import BENCHMARKS
from fastdg.sweep.manifest import editing_manifest, place
from fastdg.sweep.plan import plan_runs
from fastdg.sweep.recipes import load_recipe, parse_grid, sweep_names
from fastdg.sweep.workers import slots
from tests.support.images import write_tree


@pytest.fixture
def planned(digits, tmp_path, capsys):
    def dry_run(settings, config="demo"):
        assert main(["sweep", config, f"data.root={digits}", f"out={tmp_path}/out", *settings.split(), "--list"]) == 0
        assert not (tmp_path / "out").exists()
        return [line.split(digits.name + "/")[1] for line in capsys.readouterr().out.splitlines()]

    return dry_run


def test_the_product_over_every_target_without_runs_that_would_be_the_same(planned):
    arms = ["erm", "dcaug_label,dcaug.lam=0.2", "dcaug_label,dcaug.lam=0.8"]
    expected = [
        f"{arm}/{target}/seed{seed}"
        for seed in (0, 1)
        for arm in arms
        for target in ("collage", "neon", "pen", "poster")
    ]
    assert planned("method=erm,dcaug_label dcaug.lam=0.2,0.8 seed=0,1") == expected


def test_targets_and_sources_can_be_given(planned):
    assert planned("method=erm data.target=pen,[neon,pen],null") == [
        f"erm/{t}/seed0" for t in ("pen", "neon+pen", "all")
    ]
    assert planned("method=erm data.sources=[neon,pen]") == ["erm/collage/seed0", "erm/poster/seed0"]


def test_a_sweep_file_of_ones_own(planned, tmp_path):
    (tmp_path / "small.yaml").write_text("base: demo")
    (tmp_path / "mine.yaml").write_text(
        "configs: [small.yaml]\ngrid: {data.target: pen}\n"
        "arms:\n- {name: plain, grid: {method: erm}}\n- {name: a/b, grid: {method: sfa_s, sfa.sigma: [1e-1, 1]}}"
    )
    assert planned("", str(tmp_path / "mine.yaml")) == [
        "plain/pen/seed0",
        "a_b,sfa.sigma=0.1/pen/seed0",
        "a_b,sfa.sigma=1.0/pen/seed0",
    ]
    assert planned("method=erm seed=7", str(tmp_path / "mine.yaml")) == ["plain/pen/seed7"]


def test_a_later_sweep_finds_the_earlier_runs_and_takes_no_others_place(digits, tmp_path):
    def folders(settings):
        runs = plan_runs(
            load_recipe("demo"), parse_grid([f"data.root={digits}", "data.target=pen", *settings.split()]), None
        )
        with editing_manifest(tmp_path) as entries:
            place(runs, entries, tmp_path)
        return [run.folder.split("/")[1].removeprefix("teach_dcaug_sfa") for run in runs]

    assert folders("") == folders("train.steps=900") == folders("train.steps=900 data.threads=1") == [""]
    assert folders("train.steps=900 dcaug.lam=0.2,0.5") == [",dcaug.lam=0.2", ""]
    assert folders("optim.lr=0.5") == ["-2"] and folders("train.steps=50") == [""]
    (begun := tmp_path / digits.name / "teach_dcaug_sfa/pen/seed0").mkdir(parents=True)
    (begun / "metrics.jsonl").write_text('{"step": 20}\n')
    assert folders("train.steps=5") == ["-3"]
    assert folders("method=erm dcaug.lam=0.2") == folders("method=erm dcaug.lam=0.2,0.8") == ["erm"]
    assert len(json.loads((tmp_path / "sweep.json").read_text())["runs"]) == 5
    assert folders("optim.schedule=cosine") != folders("optim.schedule=cosine train.steps=900")


def test_each_combination_of_parts_is_a_row_of_its_own(digits):
    grid = parse_grid(
        [f"data.root={digits}", "data.target=pen", "method=erm", "objective.name=erm,rsc", "train.retrain=false,true"]
    )
    assert [run.rows for run in plan_runs(load_recipe("demo"), grid, None)] == [
        ["erm"],
        ["erm, train.retrain=true"],
        ["erm, objective.name=rsc"],
        ["erm, objective.name=rsc, train.retrain=true"],
    ]


@pytest.mark.slow
def test_the_shipped_sweeps_are_the_papers_tables(tmp_path):
    for benchmark in BENCHMARKS.values():
        write_tree(
            tmp_path / benchmark.folder, [f"{domain}/{kind}/0.png" for domain in benchmark.images for kind in "ab"]
        )
    tables = [name for name in sweep_names() if "_table" in name]
    runs = {name: plan_runs(load_recipe(name), {"seed": ["0"]}, tmp_path) for name in tables}
    # 22 targets in the five benchmarks and 4 in each of SFA's. A DCAug row tries three values of λ.
    assert [len(each) for each in runs.values()] == [
        22 * 5,
        22 * 21,
        22 * 13,
        4 * 12,
        *(4 * rows for rows in (9, 11, 11, 4, 5, 7, 7, 4)),
    ]
    by_table = {name: {repr(run.keys) for run in each} for name, each in runs.items()}
    assert by_table["dcaug_table3"] < by_table["dcaug_table1"] | by_table["dcaug_table2"]
    terms = {
        (run.keys["sfa.alpha"], run.keys["sfa.beta"], run.keys["sfa.adaptive"]): run.rows
        for run in runs["sfa_table8"]
        if run.keys["sfa.enabled"]
    }
    assert all(
        rows == [" + ".join(name for name, on in zip(("alpha", "beta", "xi"), key, strict=True) if on)]
        for key, rows in terms.items()
    )
    averages = [
        round(sum(arm.published.values()) / 5, 1)
        for arm in load_recipe("dcaug_table1").arms + load_recipe("dcaug_table2").arms
        if arm.published
    ]
    assert averages == [64.2, 64.3, 64.7, 64.9, 65.0, 64.2, 65.2, 65.2, 67.0]
    assert [round(sum(arm.published_in_domain.values()) / 5, 1) for arm in load_recipe("dcaug_table3").arms] == [
        83.9,
        84.0,
        84.2,
        84.4,
        84.5,
        84.5,
        85.6,
    ]


def test_each_visible_gpu_gets_a_job_before_any_gets_two(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-a")
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in slots(2, 2)] == ["5", "GPU-a", "5", "GPU-a"]
    assert {slot["FASTDG_JOBS_PER_GPU"] for slot in slots(2, 3)} == {"3"} and "FASTDG_JOBS_PER_GPU" not in slots(2, 1)[
        0
    ]
    assert slots(0, 1) == [{}] and len(slots(0, 3)) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("demo {root}", "Add out=DIR"),
        ("demo {root} {out} method=erm,sfa", "unknown method 'sfa'"),
        ("demo {root} {out} dcaug.lam=0.5,1.5", "from 0 to 1"),
        ("demo {root} {out} data.target=pen,pem", "Did you mean 'pen'?"),
        ("demo {root}/pen {out}", "data.target=null"),
        ("demo {root} {out} seed=0, 1", "'1' is not key=value"),
        ("dcaug_table1 {root} {out}", "--only CONFIG"),
        ("dcaug_table1 {out} --only pax", "Did you mean 'pacs'?"),
        ("dcaug_table9 {out}", "Did you mean 'dcaug_table"),
    ],
)
def test_a_mistake_is_found_before_anything_starts(digits, tmp_path, capsys, arguments, message):
    assert main(["sweep", *arguments.format(root=f"data.root={digits}", out=f"out={tmp_path}/out").split()]) == 2
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())
