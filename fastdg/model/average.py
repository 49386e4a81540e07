"""DiWA (Ramé et al., NeurIPS 2022): the mean of the weights of runs that began from the same ones."""

import logging
from pathlib import Path

import torch
from torch import nn

from fastdg.common.errors import UserError, listed
from fastdg.config.presets import Settings
from fastdg.model.labelled import HOW_TO_READ, HOW_TO_RUN, labelled
from fastdg.model.trained import load, serve
from fastdg.run import ModelCard, Run
from fastdg.run.derived import DerivedFolder, save_derived
from fastdg.run.images import saw_the_same

log = logging.getLogger(__name__)

SAME_KIND = "model.name", "model.feature_scale", "model.backbones", "model.standardize", "data.fit", "data.multilabel"
# With another of these, one run has trained on what another holds out, or its weights mean something else.
SAME_KEYS = ["seed", "data.target", "data.sources", "data.split", "data.holdout"]
SAME_KEYS += ["data.copies", "data.added", "data.image_size", "data.pixels", "data.pixel_range"]


def average(runs: list[Path], out: DerivedFolder, greedy: bool, given: Settings) -> list[Path]:
    """Writes a folder that `evaluate`, `predict` and `export` take. Returns the runs that went into it."""
    _check(runs, given)
    members = _restricted(runs, given) if greedy else runs
    # A retrained run has seen all that the others have, and its validation images too.
    origin = max(map(ModelCard.read, members), key=lambda card: card.retrained).training
    model = load(members[0])
    _set_to_mean(model, members)
    save_derived(model, out, origin | {"averaged_from": [str(run.absolute()) for run in members]})
    return members


def _check(runs: list[Path], given: Settings) -> None:
    if fixed := set(given) - {*HOW_TO_RUN, *HOW_TO_READ}:
        raise UserError(f"{min(fixed)} is fixed by the runs. `average` takes {', '.join(HOW_TO_READ + HOW_TO_RUN)}.")
    cards = list(map(ModelCard.read, runs))
    facts = list(map(_facts, runs, cards))
    if len({card.path.resolve() for card in cards}) < max(2, len(runs)):
        raise UserError("an average needs two runs or more, each named once.")
    for run, theirs in zip(runs, facts, strict=True):
        if name := next((name for name in theirs if theirs[name] != facts[0][name]), None):
            raise UserError(
                f"{run} cannot be averaged with {runs[0]}: its {name} is {theirs[name]}, not {facts[0][name]}. "
                "Runs have to share their initial weights and split. Keep the seed, and vary train.variant or optim.lr."
            )
    if not saw_the_same(card.training for card in cards):
        names = listed(list(map(str, runs)))
        raise UserError(f"{names} cannot be averaged: their data's fingerprints differ, so they saw other images.")


def _facts(run: Path, card: ModelCard) -> dict[str, object]:
    if card.adapted or (card.teacher and card.saw_unlabelled):
        raise UserError(f"{run} has been adapted, which an average would hide. Name the original runs.")
    if not card.initial_weights:
        raise UserError(f"{run} does not record its initial weights, so it cannot be averaged. Train it again.")
    if run.is_dir() and Run(run).exists and not Run(run).is_finished:
        raise UserError(f"{run} has not finished. Finish it, or name {card.path} to take its best model so far.")
    facts = {key: getattr(card, key.partition(".")[2]) for key in SAME_KIND}
    facts |= {key: card.keys.get(key) for key in SAME_KEYS}
    return facts | {"list of hidden layers": card.hidden, "initial weights' fingerprint": card.initial_weights}


@torch.no_grad()
def _set_to_mean(model: nn.Module, runs: list[Path]) -> None:
    """Batch norm's statistics too. One run is in memory at a time."""
    for count, run in enumerate(runs, start=1):
        for mean, value in zip(model.state_dict().values(), load(run).state_dict().values(), strict=True):
            if mean.is_floating_point():
                mean.lerp_(value.to(mean.device), 1 / count)


def _restricted(runs: list[Path], given: Settings) -> list[Path]:
    """The paper's algorithm 1: from the best run down, keep each that does not lower source validation accuracy."""
    if retrained := [run for run in runs if ModelCard.read(run).retrained]:
        raise UserError(f"{retrained[0]} was retrained on the validation images, so --greedy has none to choose by.")
    model = serve(runs[0], given)
    model.thresholds = None  # they are the first run's own
    with labelled(model, given, "average") as data:
        if not (validation := data.evaluator.split.validation):
            raise UserError("--greedy needs the runs' own images. Say where they are with data.root=ROOT.")

        def accuracy(members: list[Path]) -> float:
            _set_to_mean(data.model, members)
            return data.evaluator(data.network, validation).accuracy

        alone = {run: accuracy([run]) for run in runs}
        first, *others = sorted(runs, key=alone.__getitem__, reverse=True)
        members, best = [first], alone[first]
        log.info("%s: source validation %.1f%%", first, 100 * best)
        for run in others:
            together = accuracy([*members, run])
            log.info("%s: %.1f%% with it, so it is %s", run, 100 * together, "kept" if together >= best else "left out")
            if together >= best:
                members, best = [*members, run], together
    return members
