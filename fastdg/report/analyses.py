"""The papers' figures that need a model. Each is from one target and one seed, and none affects model selection."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from torch import Tensor

from fastdg.common.errors import UserError
from fastdg.config import Config
from fastdg.data.loading.batches import Batch
from fastdg.methods.sfa import build_sfa
from fastdg.models.classifier import Classifier
from fastdg.models.transforms.cutting import Layer, find_layer
from fastdg.report.affinity import affinity_against_diversity
from fastdg.report.drawing import COLOURS, WIDTH, Chart, colour, dot, legend, panels, short
from fastdg.report.probe import Probe
from fastdg.report.runs import Entry
from fastdg.report.study import Study, is_plain_erm

log = logging.getLogger(__name__)

SHOWN = 8  # kept views, and as many rejected ones
IMAGES = 400


def analyses(study: Study, target: str) -> Iterator[tuple[str, Callable[[], Chart]]]:
    """Each figure's title, and what draws it."""
    by_group = {group.name: group.chosen(target) for group in study.groups}
    seeds = [set(chosen) for chosen in by_group.values() if chosen]
    if not seeds:
        return
    seed = min(set.intersection(*seeds) or seeds[0])
    runs = {name: chosen[seed] for name, chosen in by_group.items() if seed in chosen}
    erm = next((name for name, run in runs.items() if is_plain_erm(run)), None)
    with_dcaug = [name for name, run in runs.items() if run.keys["dcaug.reward"] != "none"]
    noisy = [name for name, run in runs.items() if run.keys["sfa.enabled"]]
    plain = {name: run for name, run in runs.items() if name not in noisy}

    wanted: dict[str, Callable[[], tuple[str, Figure]]] = {}
    if with_dcaug:
        wanted[f"Kept and rejected views: {with_dcaug[0]}"] = partial(_gallery, runs[with_dcaug[0]])
    if any(run.keys["augment.policy"] != "none" for run in plain.values()):
        wanted["Affinity against diversity"] = partial(affinity_against_diversity, plain, erm, IMAGES)
    if noisy:
        compared = {name: runs[name] for name in (erm, noisy[0]) if name}
        wanted[f"Features with and without SFA's noise: {noisy[0]}"] = partial(_features, compared)

    def chart(title: str) -> Chart:
        log.info("drawing: %s", title)
        try:
            with torch.no_grad():
                caption, figure = wanted[title]()
            return Chart(title, f"{caption} Target {target}, seed {seed}.", figure)
        except UserError as error:
            log.warning("'%s' is left out: %s", title, error)
            return Chart(title, f"Not drawn: {error}")

    yield from ((title, partial(chart, title)) for title in wanted)


def _gallery(run: Entry) -> tuple[str, Figure]:
    probe = Probe(run)
    samples: dict[bool, list[list[tuple[Tensor, str]]]] = {True: [], False: []}  # by whether the wider view is kept
    for batch in probe.batches("train", 8 * SHOWN):
        weak, wider = probe.views(batch)
        _, kept, rewards = probe.choose(batch, weak, wider)
        _, (stage, *_) = probe.views.draw(batch.step, len(weak))
        for i, (op, magnitude) in enumerate(zip(stage.ops, stage.magnitudes, strict=True)):
            names = probe.split.classes[int(batch.labels[i])], f"{op} {magnitude:.3g}" if magnitude else op
            titles = [f"{short(name, 20)}\nR = {float(rewards[view, i]):+.3f}" for view, name in enumerate(names)]
            samples[bool(kept[i])].append([(weak[i].cpu(), titles[0]), (wider[i].cpu(), titles[1])])
    figure = Figure((WIDTH, 6.6), layout="constrained")
    for half, was_kept in zip(figure.subfigures(2, 1, squeeze=False).flat, samples, strict=True):
        half.suptitle(f"the wider view is {'kept' if was_kept else 'rejected'}", fontweight="bold", x=0.01, ha="left")
        grid = half.subplots(2, SHOWN)
        for axes in grid.flat:
            axes.set_axis_off()
        for column, sample in zip(grid.T, samples[was_kept], strict=False):
            for axes, (image, title) in zip(column, sample, strict=True):
                interpolation = "nearest" if image.shape[-1] < 64 else "antialiased"
                axes.imshow(image.permute(1, 2, 0).numpy(), interpolation=interpolation)
                axes.set_title(title, fontsize=8)
    caption = "Training images at random, as the last step's models judge them. The weak view is above the wider one."
    return f"{caption} The higher reward R is trained on.", figure


def _features(runs: dict[str, Entry]) -> tuple[str, Figure]:
    config = list(runs.values())[-1].config  # ERM's features get the same noise, which it has never met
    probes = {name: Probe(run) for name, run in runs.items()}
    parts = ["validation", "target"] if config.data.targets else ["validation"]
    figure, axes = panels(len(runs) * (len(parts) + 1), height=3, across=len(parts) + 1)
    remaining = iter(axes)
    for name, probe in probes.items():
        torch.manual_seed(0)
        layer = find_layer(probe.model, config.sfa.layer)
        clouds: dict[str, tuple[Tensor, Tensor]] = {}
        for part in parts:
            batches = probe.batches(part, IMAGES)
            labels = torch.cat([batch.labels for batch in batches])
            features = torch.cat([probe.model.features(batch.images) for batch in batches])
            clouds["sources" if part == "validation" else part] = features, labels
            if part == "validation":
                noisy = torch.cat([_with_noise(probe.model, layer, config, batch) for batch in batches])
                clouds["sources, with noise"] = noisy, labels
        points = torch.nn.functional.normalize(torch.cat([cloud for cloud, _ in clouds.values()])).cpu().numpy()
        tsne = TSNE(perplexity=min(30, (len(points) - 1) / 3), random_state=0, init="random", max_iter=600)
        flat = tsne.fit_transform(points)
        ends = np.cumsum([len(labels) for _, labels in clouds.values()])
        for (title, (_, labels)), own in zip(clouds.items(), np.split(flat, ends[:-1]), strict=True):
            panel = next(remaining)
            panel.scatter(*flat.T, s=0)  # the same limits in every panel
            panel.scatter(*own.T, s=7, linewidths=0, c=[colour(label) for label in labels.tolist()])
            panel.set(title=f"{short(name)}: {title}", xticks=[], yticks=[])
            panel.spines[:].set(visible=True, color="#cccccc")
    if len(classes := probe.split.classes) <= len(COLOURS):
        legend(figure, classes, dot)
    caption = f"t-SNE of the normalised final feature, coloured by class, with noise at {layer.name}."
    return f"{caption} A row shares one map.", figure


def _with_noise(model: Classifier, layer: Layer, config: Config, batch: Batch) -> Tensor:
    """ξ is drawn from the batch's own covariance."""
    sfa = build_sfa(replace(config.sfa, update_every=1, discount=0), layer, len(model.classes)).to(batch.images.device)
    with layer.module.register_forward_hook(lambda _module, _inputs, z: sfa(z, batch.labels)):
        return model.features(batch.images)
