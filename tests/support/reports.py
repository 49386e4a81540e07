"""Sweeps that are really planned, with figures that are made up, and the cells of their reports."""

import json
import random
from statistics import fmean

import yaml

from fastdg.config import load_config, to_yaml
from fastdg.config.run_file import HEADER
from fastdg.engine.selection import Selection
from fastdg.evaluation import Evaluation
from fastdg.sweep.manifest import editing_manifest, place
from fastdg.sweep.plan import plan_runs
from fastdg.sweep.recipes import Recipe, parse_grid

DOMAINS = ["collage", "neon", "pen", "poster"]
STEPS = [2, 4, 6]


def lines(markdown, table=0):
    """Each row's cells, without their bold."""
    rows = [
        [cell.strip().removeprefix("**").removesuffix("**") for cell in line.split("|")[1:-1]]
        for line in markdown.split("###")[table + 1].splitlines()
        if line.startswith("|")
    ]
    return {row[0]: row[1:] for row in rows if not row[0].startswith("-")}


def put(root, settings, validation, target, config="demo", **more):
    keys = load_config(config, settings if isinstance(settings, list) else settings.split())
    folder = root / f"run {len(list(root.iterdir())):03}"
    folder.mkdir()
    (folder / "config.yaml").write_text(f"{HEADER}\n{to_yaml(keys)}")
    (folder / "metrics.jsonl").touch()
    result = {
        "format": 1,
        "target": keys.data.target,
        "val_accuracy": validation / 100,
        "target_accuracy": target and target / 100,
    }
    (folder / "result.json").write_text(
        json.dumps(result | {"data_fingerprint": "", "synthetic_data": False, "device_name": "CPU"} | more)
    )
    return folder


def made_up_sweep(root, out, settings, leave_one_out=False, **search):
    """Plans it in `out`, and writes what each run would have."""
    grid = parse_grid([f"data.root={root}", "train.steps=6", "train.eval_every=2", *settings.split()])
    runs = plan_runs(Recipe(["demo"], **search), grid, None, leave_one_out)
    with editing_manifest(out) as entries:
        place(runs, entries, out)
    for run in runs:
        _write(run, out / run.folder)
    return runs


def _write(run, folder):
    """Accuracies are multiples of 1/64 from a narrow range, so that there are ties, and no rounding to break them."""
    keys = run.keys
    targets = [name for name in DOMAINS if name in keys["data.target"]]
    generator = random.Random(f"{keys['method']} {keys['seed']} {run.trial} {targets}")
    selection, evaluations = Selection(None, "", {}), {}
    for step in STEPS:
        validation = {name: (50 + int(3 * generator.random())) / 64 for name in DOMAINS if name not in targets}
        on_target = {name: (30 + int((3 if targets[1:] else 30) * generator.random())) / 64 for name in targets}
        evaluations[step] = {"step": step, "val_by_domain": validation, "target_by_domain": on_target}
        if selection.is_beaten_by(scores := Evaluation(validation, 0, {}, {}, fmean(validation.values()))):
            selection.step, selection.validation = step, scores
    on_target = evaluations[selection.step]["target_by_domain"]
    result = {"format": 1, "target": keys["data.target"], "steps": keys["train.steps"], "selected_step": selection.step}
    result |= {"val_accuracy": selection.validation.accuracy, "target_accuracy": fmean(on_target.values())}
    result |= {"target_by_domain": on_target, "data_fingerprint": "", "synthetic_data": False, "device_name": "CPU"}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(f"{HEADER}\n{yaml.safe_dump(keys, sort_keys=False)}")
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in evaluations.values()))
    (folder / "result.json").write_text(json.dumps(result))
