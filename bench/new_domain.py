"""`python -m bench.new_domain RUN…`: how well `audit` and `adapt --labels` work, on runs that have a target.

Each run's backbone must be frozen. Its training images can then stand for further images of the known domains.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdg.common.tables import TextTable
from fastdg.config.spelling import data_name
from fastdg.data.index import Ints
from fastdg.data.split import all_rows
from fastdg.evaluation.drift import find_drift
from fastdg.evaluation.features import StoredFeatures, made_by
from fastdg.model.audit import SAMPLED
from fastdg.model.calibrate import known_images
from fastdg.model.labelled import labelled
from fastdg.model.teach import corrected
from fastdg.model.to_label import choose_to_label
from fastdg.model.trained import Model, load
from fastdg.model.wrong_labels import LISTED_SHARE, doubts
from fastdg.run.model_file import pretrained_digest

LABELS = 30  # to teach, and as many to measure
IN_FOLDER = 0.95
PLANTED = LISTED_SHARE / 2

Figures = Iterator[tuple[str, float]]


class Images(NamedTuple):
    features: Tensor
    labels: Tensor
    domains: Ints


def images_of(model: Model) -> tuple[Images, Images]:
    """The training images and the target's. The run has left their features in the cache."""
    with labelled(model, {}, "bench") as data:
        evaluator, index, split = data.evaluator, data.evaluator.index, data.evaluator.split
        key = made_by(model.config, pretrained_digest(model), evaluator.loader.name, evaluator.runtime, data.config)  # type: ignore[attr-defined]
        loader = StoredFeatures(evaluator.through(data.network.features).loader, index, model.head.pooled, key)
        found = [
            replace(evaluator, loader=loader).features(all_rows(own), model.head.pooled)
            for own in (split.train, split.target)
        ]
    sources, target = (
        Images(own.cpu(), torch.from_numpy(split.label[rows]), index.domain[rows]) for rows, own in found
    )
    return sources, target


def alarms(model: Model, sources: Images, target: Images, rng: np.random.Generator) -> Figures:
    """Each draw has its own known images, so that the luck of one validation set does not decide."""
    stored = known_images(model)[1]
    rows, rest = np.split(rng.permutation(len(sources.labels)), [len(stored.labels)])
    known = replace(stored, features=sources.features[rows].numpy(), domains=sources.domains[rows])
    domains, labels = sources.domains[rest], sources.labels[rest].numpy()
    folders = {
        "alarms: the known domains": sources.features[rest],
        "alarms: one of them": sources.features[rest[domains == rng.choice(np.unique(domains))]],
        "alarms: one class of them": sources.features[rest[labels == labels[0]]],
        "alarms: the new domain": target.features,
        "alarms: 30 of its images": target.features[rng.permutation(len(target.labels))[:30]],
    }
    for name, features in folders.items():
        predicted = model.head(torch.cat([sources.features[rows], features[:SAMPLED]])).argmax(dim=1)
        yield name, find_drift(known, features[:SAMPLED].numpy(), predicted.numpy()).is_found


def teaching(model: Model, target: Images, rng: np.random.Generator) -> Figures:
    """Each draw has its own folder, since one folder always gives the same images to teach."""
    folder = rng.permutation(len(target.labels))[: min(SAMPLED, round(IN_FOLDER * len(target.labels)))]
    known, features, labels = known_images(model)[1].features, target.features[folder], target.labels[folder]
    for name, rows in {
        "as trained": folder[:0],
        "random labels": rng.permutation(len(folder))[:LABELS],
        "chosen labels": choose_to_label(features.numpy(), LABELS, 0, rng)[0],
        "chosen beside as many to measure": choose_to_label(features.numpy(), LABELS, LABELS, rng)[0],
    }.items():
        head, others = (model.head.weight, model.head.bias), np.setdiff1d(np.arange(len(folder)), rows)
        if len(rows):
            head = corrected(model.head.linear(), torch.from_numpy(known), features[rows], labels[rows])  # type: ignore[assignment]
        predicted = torch.nn.functional.linear(features[others], *head).argmax(dim=1)
        yield name, float((predicted == labels[others]).double().mean())


def planting(sources: Images, classes: int, rng: np.random.Generator) -> Figures:
    labels, count = sources.labels.clone(), len(sources.labels)
    planted = rng.permutation(count)[: round(PLANTED * count)]
    labels[planted] = (labels[planted] + torch.from_numpy(rng.integers(1, classes, len(planted)))) % classes
    listed = doubts(sources.features, labels, classes)[0].argsort(descending=True)[: 2 * len(planted)]
    yield "planted errors found", float(np.isin(planted, listed.numpy()).mean())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.new_domain", description=__doc__)
    parser.add_argument("runs", metavar="RUN", type=Path, nargs="+")
    parser.add_argument("--draws", type=int, default=40, help="for each run")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in arguments.runs:
        sources, target = images_of(model := load(run, "cpu"))
        for rng in np.random.default_rng(0).spawn(arguments.draws):
            planted = planting(sources, len(model.classes), rng)
            for name, value in [*alarms(model, sources, target, rng), *teaching(model, target, rng), *planted]:
                found[name][data_name(model.card.keys)].append(value)
    means = {name: {data: round(100 * fmean(own), 1) for data, own in sets.items()} for name, sets in found.items()}
    header = ["percent", *next(iter(means.values()))]
    print(TextTable([header, *([name, *map(str, own.values())] for name, own in means.items())]).markdown())
    if arguments.json:
        arguments.json.write_text(
            json.dumps({"runs": len(arguments.runs), "draws": arguments.draws} | means, indent=2) + "\n"
        )


if __name__ == "__main__":
    main()
