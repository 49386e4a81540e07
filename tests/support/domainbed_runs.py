"""Folders as DomainBed's sweep leaves them, with figures that are made up."""

import json
import random
from itertools import combinations, product

HPARAMS = {"batch_size": 32, "lr": 5e-5, "weight_decay": 0.0, "resnet_dropout": 0.0, "resnet18": False}


def records(algorithm="ERM", test_envs=(0,), seed=0, trial=0, accuracy=None, domains=4, given=None, **more):
    """Without `accuracy`, they are 64ths from a narrow range, so that there are ties and no rounding to break them."""
    args = {"algorithm": algorithm, "dataset": "PACS", "test_envs": list(test_envs), "trial_seed": seed}
    args |= {"hparams_seed": trial, "hparams": given and json.dumps(given), "seed": 0, "steps": 601}
    args |= {"checkpoint_freq": None, "holdout_fraction": 0.2} | more
    generator = random.Random(f"{algorithm} {list(test_envs)} {seed} {trial}")
    found = []
    for step in (0, 300, 600):
        record = {"args": args, "hparams": HPARAMS | {"lr": 5e-5 * (1 + trial)} | (given or {}), "step": step}
        for number, part in product(range(domains), ("in", "out")):
            spread = 30 if (list(test_envs), part) == ([number], "in") else 3
            record[f"env{number}_{part}_acc"] = accuracy or (30 + int(spread * generator.random())) / 64
        found.append(record | {"loss": 1 / (1 + step)})
    return found


def as_text(lines):
    return "".join(json.dumps(line, sort_keys=True) + "\n" for line in lines)


def their_run(root, *arguments, **more):
    """Returns its results.jsonl."""
    root.mkdir(exist_ok=True)
    folder = root / f"{len(list(root.iterdir())):032x}"
    folder.mkdir()
    (folder / "results.jsonl").write_text(as_text(records(*arguments, **more)))
    (folder / "done").write_text("done")
    (folder / "model.pkl").write_text("not a pickle")
    return folder / "results.jsonl"


def their_sweep(root, algorithms=("ERM",), seeds=2, trials=3):
    held_out = [*combinations(range(4), 1), *combinations(range(4), 2)]
    return {key: their_run(root, *key) for key in product(algorithms, held_out, range(seeds), range(trials))}
