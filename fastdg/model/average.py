"""DiWA (Ramé et al., NeurIPS 2022): the mean of the weights of runs that began from the same ones."""

import logging
from pathlib import Path

import torch

from fastdg.common.errors import UserError, listed
from fastdg.config.checks import build
from fastdg.config.presets import Settings
from fastdg.data.split import split_index
from fastdg.model.labelled import HOW_TO_READ, HOW_TO_RUN, evaluator, own_index, portable_settings
from fastdg.model.predict import serve
from fastdg.models.classifier import Classifier
from fastdg.models.inference import for_inference
from fastdg.run import ModelCard
from fastdg.run.card import model_path
from fastdg.run.derived import DerivedFolder, save_derived
from fastdg.run.images import saw_the_same
from fastdg.run.model_file import load
from fastdg.run.run_folder import RunFolder

log = logging.getLogger(__name__)

# With another of these, one run has trained on what another holds out, or its weights mean something else.
SAME_KEYS = ["seed", "data.target", "data.sources", "data.split", "data.holdout"]
SAME_KEYS += ["data.copies", "data.added", "data.image_size", "data.pixels", "data.pixel_range"]


def average(runs: list[Path], out: DerivedFolder, greedy: bool, given: Settings) -> list[Path]:
    """Writes a folder that `evaluate`, `predict` and `export` take. Returns the runs that went into it."""
    _check(runs, given)
    members = _restricted(runs, given) if greedy else runs
    model = load(members[0])
    _set_to_mean(model, members)
    # A retrained run has seen all that the others have, and its validation images too.
    training = max(map(ModelCard.read, members), key=lambda card: card.retrained).training | {
        "averaged_from": [str(run.absolute()) for run in members],
    }
    save_derived(model, members[0], out, training)
    return members


def _check(runs: list[Path], given: Settings) -> None:
    if fixed := set(given) - {*HOW_TO_RUN, *HOW_TO_READ}:
        raise UserError(f"{min(fixed)} is fixed by the runs. `average` takes {', '.join(HOW_TO_READ + HOW_TO_RUN)}.")
    facts = [_facts(run) for run in runs]
    files = {model_path(run).resolve() for run in runs}
    if len(files) < max(2, len(runs)):
        raise UserError("an average needs two runs or more, each named once.")
    for run, theirs in zip(runs, facts, strict=True):
        if name := next((name for name in theirs if theirs[name] != facts[0][name]), None):
            raise UserError(
                f"{run} cannot be averaged with {runs[0]}: its {name} is {theirs[name]}, not {facts[0][name]}. "
                "Runs have to share their initial weights and split. Keep the seed, and vary train.variant or optim.lr."
            )
    if not saw_the_same(ModelCard.read(run).training for run in runs):
        names = listed(list(map(str, runs)))
        raise UserError(f"{names} cannot be averaged: their data's fingerprints differ, so they saw other images.")


def _facts(run: Path) -> dict[str, object]:
    origin = ModelCard.read(run).training
    folder = RunFolder(run)
    model = load(run)
    if "adapted" in origin:
        raise UserError(
            f"{run} has been adapted, and an average of such models would hide that. Name the original runs."
        )
    if "initial_weights" not in origin:
        raise UserError(f"{run} does not record its initial weights, so it cannot be averaged. Train it again.")
    if folder.config.exists() and not folder.result.exists():
        raise UserError(f"{run} has not finished. Finish it, or name {folder.model} to take its best model so far.")
    return {
        "model.name": model.config.name,
        "model.feature_scale": model.config.feature_scale,
        "model.backbones": model.config.backbones,
        "model.standardize": model.config.standardize,
        "data.fit": model.fit,
        "data.multilabel": model.multilabel,
        **{key: origin["keys"].get(key) for key in SAME_KEYS},
        "initial weights' fingerprint": origin["initial_weights"],
    }


@torch.no_grad()
def _set_to_mean(model: Classifier, runs: list[Path]) -> None:
    """Batch norm's statistics too. One run is in memory at a time."""
    for count, run in enumerate(runs, start=1):
        for mean, value in zip(model.state_dict().values(), load(run).state_dict().values(), strict=True):
            if mean.is_floating_point():
                mean.lerp_(value.to(mean.device), 1 / count)


def _restricted(runs: list[Path], given: Settings) -> list[Path]:
    """The paper's algorithm 1: from the best run down, keep each that does not lower source validation accuracy."""
    if retrained := [run for run in runs if ModelCard.read(run).retrained]:
        raise UserError(f"{retrained[0]} was retrained on the validation images, so --greedy has none to choose by.")
    stored, trained_on = portable_settings(runs[0])
    config = build(stored | given)
    if not (index := own_index(runs[0], config, trained_on, may_be_other=False)):
        raise UserError("--greedy needs the runs' own images. Say where they are with data.root=ROOT.")
    split = split_index(index, config.data, config.seed, record=trained_on.get("split"))
    model, runtime = serve(runs[0], config.train)
    model.thresholds = None  # they are the first run's own
    with evaluator(config, index, split, runtime, model) as (measure, _):
        network = for_inference(model, runtime, measure.batch_size)

        def accuracy(members: list[Path]) -> float:
            _set_to_mean(model, members)
            return measure(network, split.validation).accuracy

        alone = {run: accuracy([run]) for run in runs}
        first, *others = sorted(runs, key=alone.__getitem__, reverse=True)
        members = [first]
        best = alone[first]
        log.info("%s: source validation %.1f%%", first, 100 * best)
        for run in others:
            together = accuracy([*members, run])
            log.info("%s: %.1f%% with it, so it is %s", run, 100 * together, "kept" if together >= best else "left out")
            if together >= best:
                members.append(run)
                best = together
    return members
