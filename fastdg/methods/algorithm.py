"""An objective that takes the optimisers' steps itself."""

from typing import Any, NamedTuple

from torch import nn

from fastdg.methods.objective import Loss, Objective
from fastdg.methods.update import Step


class OwnOptimizer(NamedTuple):
    parameters: list[nn.Parameter]
    keys: dict[str, Any]  # those of `optim` in which it differs from the run's


class Algorithm(Objective):
    """A method that needs more than one loss and one optimiser step. Subclass it, and override `update`.

    Its parameters train with the classifier, unless `optimizers` names them. A checkpoint holds them, its buffers and
    the state of its optimisers. `loss`, `mix` and `at_layer` are not used.
    """

    _passes_single_sources = False  # true if the classifier runs on a part of the sources at a time

    def update(self, step: Step) -> Loss:
        """Takes one training step. As it stands, it is ERM's.

        Returns:
            What is to be logged: a scalar, or a dict of scalars, of which the first is also logged as `loss`.
        """
        risk = step.risk(step.images)
        step.descend(risk)
        return risk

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
