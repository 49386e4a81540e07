"""A method's whole step. An `Objective` has the one that is written here, and an `Algorithm` has its own."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from fastdg.common.tracking import tracked
from fastdg.methods.objective import Loss, Objective, named_terms, overrides
from fastdg.methods.step import Step


class OwnOptimizer(NamedTuple):
    parameters: list[nn.Parameter]
    keys: dict[str, Any]  # those of `optim` in which it differs from the run's


class Algorithm(Objective):
    """A method that needs more than one loss and one optimiser step. Subclass it, and override `update`.

    Its parameters train with the classifier, unless `optimizers` names them. A checkpoint holds them, its buffers and
    the state of its optimisers.
    """

    def update(self, step: Step) -> Loss:
        """Takes one training step. As it stands, it descends on `loss`.

        Returns:
            What is to be logged: a scalar, or a dict of scalars, of which the first is also logged as `loss`.
        """
        features, sfa = step.features_and_sfa()
        with tracked("objective"):
            terms = named_terms(self.loss(features, step.head, step.batch), f"{type(self).__name__}.loss")
        loss = torch.stack([*terms.values()]).sum() + sfa
        # What a loss leaves out at this step has a gradient of zero, so every rank exchanges the same ones.
        optional = () if is_mean_over_samples(self) else (features, *step.head.parameters(), *self.parameters())
        step.descend(sum((0 * tensor.sum() for tensor in optional), loss))
        named = {name: term for name, term in terms.items() if name}
        return {"": loss, **named} if named else loss

    def optimizers(self) -> dict[str, OwnOptimizer]:
        """Further optimisers, by the names that `update` calls them. Make each one with `optimizer_for`."""
        return {}

    @staticmethod
    def optimizer_for(*parts: nn.Module | nn.Parameter, **keys: Any) -> OwnOptimizer:
        """An optimiser like the run's, but for the keys of `optim` that you give, such as `lr=1e-3`.

        A key whose value is `None` stays as the run has it.
        """
        parameters = [p for part in parts for p in (part.parameters() if isinstance(part, nn.Module) else [part])]
        given = {key: value for key, value in keys.items() if value is not None}
        return OwnOptimizer([parameter for parameter in parameters if parameter.requires_grad], given)


def update_of(objective: Objective) -> Callable[[Step], Loss]:
    """One that is no `Algorithm` may have the name for something else."""
    return objective.update if isinstance(objective, Algorithm) else partial(Algorithm.update, objective)  # type: ignore[arg-type]


def optimizers_of(objective: Objective) -> dict[str, OwnOptimizer]:
    return objective.optimizers() if isinstance(objective, Algorithm) else {}


def has_own_update(objective: Objective) -> bool:
    return isinstance(objective, Algorithm) and type(objective).update is not Algorithm.update


def is_mean_over_samples(objective: Objective) -> bool:
    """A subclass with a loss, a step or parameters of its own does not inherit the promise."""
    has_own = overrides(objective, "loss") or overrides(objective, "risk") or has_own_update(objective)
    return objective._mean_over_samples and not (has_own or list(objective.parameters()))
