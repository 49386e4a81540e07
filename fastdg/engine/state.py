"""Everything that a step changes, as named tensors. No name depends on the number of processes or the device."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fastdg.engine.learners import Learner
from fastdg.engine.step import Step


def training_state(step: Step) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    for task, learner in step.learners.items():
        for part, module in _modules(learner).items():
            state |= module.state_dict(prefix=f"{task}/{part}/")
        for name, parameter in learner.model.named_parameters():
            moments = learner.optimizer.state.get(parameter, {})
            state |= {f"{task}/optimizer/{name}/{kind}": value for kind, value in moments.items()}
    if scaler := step.scaler.state_dict():
        state["loss_scale/scale"] = torch.tensor(scaler["scale"])
        state["loss_scale/good_steps"] = torch.tensor(scaler["_growth_tracker"])
    return state


def restore_training_state(step: Step, state: Mapping[str, Tensor], steps_done: int) -> None:
    for task, learner in step.learners.items():
        for part, module in _modules(learner).items():
            module.load_state_dict(_below(state, f"{task}/{part}/"))
        if learner.teacher:
            learner.teacher.updates = steps_done
        parameters = dict(learner.model.named_parameters())
        for path, value in _below(state, f"{task}/optimizer/").items():
            name, _, kind = path.partition("/")
            # A fused optimiser reads a parameter and its moments as flat memory, so their layouts have to match.
            like = parameters[name].new_empty(()) if kind == "step" else torch.empty_like(parameters[name])
            learner.optimizer.state[parameters[name]][kind] = like.copy_(value)
    if saved := _below(state, "loss_scale/"):
        values = {"scale": saved["scale"].item(), "_growth_tracker": saved["good_steps"].item()}
        step.scaler.load_state_dict(step.scaler.state_dict() | values)  # ignored unless this process uses fp16 too


def _modules(learner: Learner) -> dict[str, nn.Module]:
    teacher = {"teacher": learner.teacher.model} if learner.teacher else {}
    return {"model": learner.model, **teacher, **learner.objective.stateful}


def _below(state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
