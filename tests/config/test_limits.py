"""Input past a limit is refused before it is worked on, and a name stays text."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest

from fastdg.cli import main
from fastdg.common.errors import UserError
from fastdg.config import load_config
from tests.support.runs import python, short_run, train


def multiplying(first, again):
    lines = [f"k{n}: &k{n} {again.format(', '.join([f'*k{n - 1}'] * 10), f'${{k{n - 1}}}' * 10)}" for n in range(1, 11)]
    return "\n".join([f"k0: &k0 {first}", *lines])


FILES = {
    "aliases": (multiplying("[a, b]", "[{0}]"), "limit of 10,000 values"),
    "merges": (multiplying("{a: 1}", "{{<<: [{0}]}}"), "limit of 10,000 values"),
    "an alias in itself": ("data: {sources: &a [*a]}", "limit of 10,000 values"),
    "brackets": ("seed: " + "[" * 2000 + "]" * 2000, "limit of 32 levels"),
    "open braces": ("seed: " + "{a: " * 200_000, "limit of 32 levels"),
    "length": ("#" * 3_000_000, "limit of 1 MB"),
    "references": (multiplying("x", "'{1}'"), "limit of 10,000 values"),
    "references with defaults": (
        multiplying("x", "'{1}'").replace("${", "${oc.select:").replace("}", ",x}"),
        "could multiply",
    ),
    "nested references": ("out: '" + "${" * 2000 + "}" * 2000 + "'", "cannot be read"),
    "rows": (
        json.dumps({"rows": [{"when": {f"a{n}": list(range(10)) for n in range(10)}, "set": {}}]}),
        "limit of 10,000 ways",
    ),
}


@pytest.mark.parametrize("command", ["train", "sweep"])
@pytest.mark.parametrize("name", FILES)
def test_a_file_past_a_limit(tmp_path, capsys, command, name):
    text, message = FILES[name]
    (tmp_path / "mine.yaml").write_text(text)
    assert main([command, str(tmp_path / "mine.yaml"), f"out={tmp_path / 'out'}"]) == 2
    error = capsys.readouterr().err
    assert "mine.yaml" in error and message in error and len(error) < 1300


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("data.target=" + "[" * 2000 + "]" * 2000, "data.target is nested more deeply"),
        ("data.batch_per_domain=1000000", "data.batch_per_domain=1000000 is out of range: it must be from 1 to 65536"),
        ("data.batch_per_domain=50000", "At data.image_size=224, the limit is 42,799"),
        ("data.pixel_range=9,1", "black and of white"),
        ("data.pixel_range=[0,nan]", "black and of white"),
        ("data.pixel_range=4095", "Set data.pixels=viewer"),
        ("data.parts.a=dev", "names no part"),
        ("data.small_domains=drop", "Set data.min_domain_size"),
        ("data.group_pattern=(", "not a regular expression"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_argument(argument, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config("pacs", [argument])


def test_a_huge_batch_is_refused_before_torch_is_imported():
    done = python("-X", "importtime", "-m", "fastdg", "train", "demo", "data.batch_per_domain=1000000")
    assert done.returncode == 2 and not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


def test_a_batch_that_the_memory_cannot_hold_names_its_key(digits, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=4 * 10**9))
    assert main(["train", *short_run(digits, tmp_path), "data.batch_per_domain=5000", "data.image_size=224"]) == 2
    assert "data.batch_per_domain=5000 makes a step of 15,000 images" in capsys.readouterr().err


def test_a_number_that_costs_no_memory_has_no_limit(digits, tmp_path):
    assert train(digits, tmp_path, "sfa.update_every=100000000 train.steps=2 data.image_size=16")["steps"] == 2


def test_a_sweep_past_its_limit(tmp_path, capsys):
    ten = ",".join(map(str, range(1, 11)))
    keys = ["seed", "train.steps", "train.variant", "train.log_every", "train.eval_every", "optim.warmup"]
    assert main(["sweep", "demo", *(f"{key}={ten}" for key in keys), f"out={tmp_path}"]) == 2
    assert "limit of 100,000 ways" in capsys.readouterr().err


def test_aliases_references_and_the_environment_still_work(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", "/data")
    text = "seed: &n 3\ntrain: {steps: *n}\nout: runs/${seed}\ndata: {root: '${oc.env:DATA}/a', target: '\\${x}'}"
    (tmp_path / "mine.yaml").write_text(text + "\ndata.columns: {split: null}\ndata.pixel_range: [0, 4095]")
    config = load_config(tmp_path / "mine.yaml")
    assert (config.train.steps, config.out, config.data.root, config.data.target) == (3, "runs/3", "/data/a", "${x}")
    assert (config.data.columns, config.data.pixel_range) == ({"split": "null"}, [0, 4095])
    assert load_config("demo", ["data.root=${oc.env:DATA}/b"]).data.root == "/data/b"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["${x}", "${seed}", "${oc.env:HOME}", "a${", "\\${x}", "???"])
def test_a_domain_may_have_any_name(digits, tmp_path, capsys, name):
    root = tmp_path / "${data}"
    for source, domain in (("pen", name), ("neon", "other")):
        shutil.copytree(digits / source, root / domain)
    run = tmp_path / "run"
    result = train(root, run, f"method=erm train.steps=1 data.image_size=16 data.target={name} data.rename.0={name}")
    assert result["target"] == name and name in result["classes"]
    assert main(["train", str(run / "config.yaml"), "train.steps=2"]) == main(["evaluate", str(run)]) == 0
    capsys.readouterr()
    assert main(["report", str(run), "--format", "csv"]) == 0 and f",{name}," in capsys.readouterr().out
