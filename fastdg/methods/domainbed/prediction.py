"""Copies the network behind their `predict` into the classifier that fastdg validates and saves."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from fastdg.methods.domainbed.surroundings import MARK
from fastdg.models.classifier import ACTIVATIONS, Classifier, Head, Hidden
from fastdg.runtime.checks import agree

ROUNDING = 1e-3  # the classifier folds batch norm, and has its channels last
UNLIKE = "its `predict` is not one backbone followed by linear layers and activations, which is all that a model saves"


class CannotSave(Exception):
    """The message says why."""


class Prediction(NamedTuple):
    logits: Tensor
    backbone: nn.Module
    layers: list[nn.Module]  # those that follow it, of which the last is linear

    @property
    def hidden(self) -> Hidden:
        names = {kind: name for name, kind in ACTIVATIONS.items()}
        return [each.out_features if isinstance(each, nn.Linear) else names[type(each)] for each in self.layers[:-1]]


def watch_predict(theirs: Any, images: Tensor) -> Prediction:
    """Which modules `predict` runs. That may change as it trains. It leaves every mode and generator as it was."""
    called: list[nn.Module] = []
    modes = {module: module.training for module in theirs.modules()}
    with torch.no_grad(), torch.random.fork_rng([images.device] if images.is_cuda else []):
        theirs.eval()
        with register_module_forward_hook(lambda module, *_: called.append(module)):
            logits = theirs.predict(images.clone())
    for module, mode in modes.items():
        module.training = mode
    ran = set(called)
    backbones = [each for each in {*modes, *ran} if MARK in vars(each) and not ran.isdisjoint(each.modules())]
    inside = {module for backbone in backbones for module in backbone.modules()}
    kinds = (nn.Linear, *ACTIVATIONS.values())
    layers = [module for module in called if type(module) in kinds and module not in inside]
    if len(backbones) != 1 or not (layers and isinstance(layers[-1], nn.Linear)):
        raise CannotSave(UNLIKE)
    return Prediction(logits, backbones[0], layers)


def give_head(model: Classifier, theirs: Any, images: Tensor) -> None:
    """Makes room in the classifier for the layers that they predict with, and fills it."""
    prediction = watch_predict(theirs, images)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        if not agree(watch_predict(theirs, images).logits, prediction.logits, ROUNDING):
            raise CannotSave("its `predict` draws random numbers, so no saved model can give what it gives")
    if model.head.layout != prediction.hidden:
        model.head = Head(model.head.pooled, len(model.classes), model.head.dropout, None, prediction.hidden)
    copy_into(model, prediction)


@torch.no_grad()
def copy_into(model: Classifier, prediction: Prediction) -> None:
    if model.head.layout != prediction.hidden:
        raise CannotSave("its `predict` changes its layers as it trains")
    ours, theirs = model.backbone.state_dict(), prediction.backbone.state_dict()
    if ours.keys() != theirs.keys():
        raise CannotSave("it changes the layers of the backbone")
    pairs = [(ours[name], theirs[name]) for name in ours]
    for own, other in zip([*model.head.hidden, model.head], prediction.layers, strict=True):
        if isinstance(other, nn.Linear):
            pairs += [(own.weight, other.weight), (own.bias, own.bias * 0 if other.bias is None else other.bias)]
    if any(own.shape != other.shape for own, other in pairs):
        raise CannotSave(UNLIKE)
    for own, other in pairs:
        own.copy_(other)


@torch.no_grad()
def check_alike(model: Classifier, images: Tensor, prediction: Prediction) -> None:
    """Whatever they do between their modules shows only in the values. A run that diverges is stopped elsewhere."""
    with model.in_eval_mode():
        logits = model.head(model.backbone(images.contiguous(memory_format=torch.channels_last)))
    if prediction.logits.isfinite().all() and not agree(logits, prediction.logits, ROUNDING):
        raise CannotSave(UNLIKE)
