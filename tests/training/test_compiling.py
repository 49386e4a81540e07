"""A compiler that fails, or that gives wrong values, costs a run its speed and nothing else."""

import json
from functools import partial
from itertools import product
from types import SimpleNamespace

import pytest
import timm
import torch
from functorch.compile import make_boxed_func
from safetensors.torch import save_file
from torch._dynamo.backends.common import aot_autograd

from fastdg.augment import OPERATIONS
from fastdg.engine import compiled_passes, passes
from fastdg.engine.start_up import start_up
from fastdg.kernels import convolution
from tests.support.jobs import last_state
from tests.support.networks import SHALLOW_RESNET, SHALLOW_VIT
from tests.support.runs import SMALL_METHODS, gradients_seen, make_batch, make_trainer, train
from tests.support.weights import relative_error, roughen

pytestmark = pytest.mark.slow

LEFT_OUT = ",".join(name for name in OPERATIONS if name not in ("Identity", "Solarize"))  # test_step.py compiles all
KEYS = f"method=dcaug_label model.name={SHALLOW_VIT} augment.jitter=0 augment.exclude=[{LEFT_OUT}] train.steps=2"
VIEWS, SCORING, PASSES = "the compiled views", "the compiled plain network", "the compiled training passes"


def sound(graph, _):
    return make_boxed_func(graph)


def refusing(graph, _):
    raise OSError("no compiler for this")


def crashing(graph, _):
    return make_boxed_func(lambda *values: 1 / 0)


def off(graph, _):
    def changed(value):
        return value.flip(0) if isinstance(value, torch.Tensor) and value.ndim else value

    return make_boxed_func(lambda *values: [changed(each) for each in graph(*values)])


def for_images(compiler):
    """Of the graphs without a gradient, those that give images are the views'."""
    return lambda graph, inputs: (compiler if gives_images(graph) else sound)(graph, inputs)


def for_features(compiler):
    return lambda graph, inputs: (sound if gives_images(graph) or len(inputs) == 1 else compiler)(graph, inputs)


def gives_images(graph):
    return graph.graph.output_node().args[0][0].meta["val"].dtype == torch.uint8


@pytest.fixture(scope="module")
def eager(digits, tmp_path_factory):
    train(digits, out := tmp_path_factory.mktemp("eager"), KEYS)
    return last_state(out)


@pytest.mark.parametrize(
    ("compilers", "given_up", "why"),
    [
        ({}, [], ""),
        ({"inference_compiler": for_images(refusing)}, [VIEWS], "no compiler for this"),
        ({"inference_compiler": for_images(off)}, [VIEWS], "differ from Kornia's"),
        ({"inference_compiler": for_features(refusing)}, [SCORING], "no compiler for this"),
        ({"inference_compiler": for_features(off)}, [SCORING], "not the model's own"),
        ({"fw_compiler": refusing}, [PASSES], "no compiler for this"),
        ({"bw_compiler": refusing}, [PASSES], "no compiler for this"),
        ({"bw_compiler": crashing}, [PASSES], "division by zero"),
        ({"bw_compiler": off}, [PASSES], "do not give the eager step's result"),
    ],
)
def test_only_the_faulty_part_runs_eagerly(compilers, given_up, why, eager, digits, tmp_path, monkeypatch, capsys):
    backend = aot_autograd(**dict.fromkeys(["fw_compiler", "bw_compiler", "inference_compiler"], sound) | compilers)
    compile = partial(torch.compile, backend=backend)
    monkeypatch.setattr(torch, "compile", lambda function, options=None, **rest: compile(function, **rest))
    torch.compiler.reset()
    train(digits, tmp_path, f"{KEYS} train.compile=true")
    messages = capsys.readouterr().err
    assert json.loads((tmp_path / "result.json").read_text())["given_up"] == given_up
    assert messages.count("going on without") == len(given_up) and why in messages
    ours = last_state(tmp_path)
    for name in (name for name in eager if name.endswith("exp_avg")):
        torch.testing.assert_close(ours[name], eager[name], atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("faster", "stored", "is_wrong", "taken"),
    [("fused", {}, False, "fused"), ("plain", {}, False, "plain"), (None, {passes.PASSES: "fused"}, True, "plain")],
)
def test_the_faster_passes_are_taken_if_they_give_the_eager_values(
    faster, stored, is_wrong, taken, tmp_path, monkeypatch
):
    """With the real compiler. The CPU runs cuDNN's call in three passes, and is told which way is the faster."""
    conv2d, calls, cpu = torch.nn.functional.conv2d, [], torch.device("cpu")

    def noted(x, weight, bias, *geometry):
        calls.append(type(x) is torch.Tensor)
        return conv2d(x, weight, None if is_wrong else bias, *geometry)

    monkeypatch.setattr(convolution, "F", SimpleNamespace(conv2d=noted))
    monkeypatch.setattr(passes, "FUSING_DEVICES", ("cpu",))
    monkeypatch.setattr(compiled_passes, "fastest", lambda works, _: [work() for work in works.values()] and faster)
    save_file(roughen(timm.create_model(SHALLOW_RESNET)).state_dict(), weights := tmp_path / "weights.safetensors")
    keys = f"method=erm model.name={SHALLOW_RESNET} model.pretrained={weights}"
    keys += " augment.jitter=0 augment.gray=0 augment.flip=0"
    torch.compiler.reset()
    (_, ours), (_, eager) = make_trainer(cpu, keys, compiled=True), make_trainer(cpu, keys)
    ours.runtime.ways.taken |= stored
    start_up(ours, ours.steps_left)
    assert ours.runtime.ways.taken == {passes.PASSES: taken}
    assert [problem.wrong_values for problem in ours.runtime.ways.given_up.values()] == [True] * is_wrong
    calls.clear()
    gradients = [gradients_seen(trainer.learners["label"]) for trainer in (ours, eager)]
    for trainer in (ours, eager):
        trainer.train_step(make_batch(1, 32, cpu))
    relus = sum(isinstance(module, torch.nn.ReLU) for module in eager.final_model.modules())
    assert sum(calls) == (relus if taken == "fused" else 0)
    assert relative_error(*gradients) < 1e-4


OWN = """
import torch, fastdg
class Own(fastdg.Objective):
    def __init__(self, setup):
        super().__init__(setup)
        self.gain, self.calls = torch.nn.Parameter(torch.rand(()) + 1), 0
    def loss(self, features, head, batch):
        self.calls += 1
        return torch.nn.functional.cross_entropy(self.gain * head(features), batch.labels) / self.calls
"""


@pytest.mark.parametrize("keys", ["method=erm objective.name={}/own.py:Own", "method=metareg", "method=ddaig"])
def test_the_check_leaves_no_trace_and_reaches_past_a_methods_warm_up(keys, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(OWN)
    cpu, compile, keys = torch.device("cpu"), torch.compile, f"{keys.format(tmp_path)} {SMALL_METHODS} augment.jitter=0"
    backend = aot_autograd(fw_compiler=sound, bw_compiler=off, inference_compiler=sound)
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, backend=backend, dynamic=False))
    torch.compiler.reset()
    (_, ours), (_, eager) = make_trainer(cpu, keys, compiled=True), make_trainer(cpu, keys)
    start_up(ours, ours.steps_left)
    assert list(ours.runtime.ways.given_up) == [PASSES]
    for trainer, step in product((ours, eager), (1, 2, 3, 4)):
        trainer.train_step(make_batch(step, 32, cpu))
    torch.testing.assert_close(ours.state_dict(), eager.state_dict(), atol=0, rtol=0)
