"""What DomainBed's code finds around it while it runs: the run's backbone, its device and its random numbers."""

import copy
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any

import numpy as np
import timm
import torch
import torchvision
from torch import nn

from fastdg.common.errors import UserError
from fastdg.config.domainbed.code import Code
from fastdg.config.plugins import blamed
from fastdg.methods.objective import Setup
from fastdg.models.backbones import create_backbone, has_pretrained_weights

MARK = "is_fastdg_backbone"  # an attribute, so that the class's own copies have it too
RESNET_SIZE = (224, 224)  # at which their `Featurizer` chooses its ResNet


class Surroundings:
    """Their `Featurizer` and its wrapper of a ResNet run as they are. Where they would download one, they get ours."""

    def __init__(self, code: Code, setup: Setup) -> None:
        self.code, self.device, self.model = code, setup.device, setup.config.model
        self.image_size, self.width = setup.config.data.image_size, setup.features
        self._start = copy.deepcopy(setup.classifier.backbone).cpu().train()
        self._start.to(memory_format=torch.contiguous_format)
        self._given = 0  # how many backbones the instance has asked for

    @contextmanager
    def entered(self, seed: int, is_new: bool = False) -> Iterator[None]:
        """The trainer seeds torch. `is_new` is for building an instance."""
        self._given = 0 if is_new else self._given
        with ExitStack() as stack:
            stack.callback(np.random.set_state, np.random.get_state())
            stack.callback(random.setstate, random.getstate())
            np.random.seed(seed)
            random.seed(seed)
            for scope in self.code.scopes:
                if callable(theirs := scope.get("Featurizer")):
                    stack.enter_context(_replaced(scope, "Featurizer", self._featurizer(theirs)))
            if self.device.type == "cpu":  # RDM and TRM call it whether or not there is a GPU
                torch.Tensor.cuda = lambda tensor, *_, **__: tensor  # type: ignore[method-assign]
                stack.callback(delattr, torch.Tensor, "cuda")
            stack.enter_context(redirect_stdout(sys.stderr))
            stack.enter_context(blamed(self.code.title))
            yield

    def backbone(self) -> nn.Module:
        """Without pretrained weights, each further one has random weights of its own, as in DomainBed."""
        if self._given and not has_pretrained_weights(self.model):
            backbone = create_backbone(self.model.name, False, self.image_size).network
        else:
            backbone = copy.deepcopy(self._start)
        if not hasattr(backbone, "fc"):
            backbone.fc = nn.Identity()  # their wrapper deletes it
        setattr(backbone, MARK, True)
        self._given += 1
        return backbone

    def _featurizer(self, theirs: Any) -> Any:
        def featurizer(shape: tuple[int, ...], *more: Any, **named: Any) -> Any:
            if len(shape) != 3:
                return theirs(shape, *more, **named)
            if shape[0] != 3:
                raise refusal(
                    self.code, f"its backbone reads {shape[0]} channels, and a saved model reads an image's 3"
                )
            ours = self.backbone()  # first, since it may need timm's own function
            makers = torchvision.models.resnet18, torchvision.models.resnet50, timm.create_model
            with ExitStack() as stack:
                for scope in (vars(torchvision.models), vars(timm), *self.code.scopes):
                    for name in [name for name, value in scope.items() if any(value is each for each in makers)]:
                        stack.enter_context(_replaced(scope, name, lambda *_, **__: copy.deepcopy(ours)))
                made = theirs((3, *RESNET_SIZE), *more, **named)
            made.n_outputs = self.width
            return made

        return featurizer


def refusal(code: Code, why: str) -> UserError:
    return UserError(f"{code.title} cannot be trained by fastdg: {why}. Train it in DomainBed itself.")


@contextmanager
def _replaced(scope: dict[str, Any], name: str, value: object) -> Iterator[None]:
    before, scope[name] = scope[name], value
    try:
        yield
    finally:
        scope[name] = before
