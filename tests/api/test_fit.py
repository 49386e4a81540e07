"""Training from Python gives what the commands give, from whatever a program holds."""

import json
import logging
import os
import random
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

import fastdg
from fastdg.cli import main
from fastdg.common.paths import CACHE_VARIABLE
from fastdg.config import load_config
from fastdg.config.python_values import as_arguments, as_grid
from fastdg.engine.trainer import Trainer
from fastdg.runtime import allocator, precision
from fastdg.runtime.compiling import choose_compiling
from fastdg.runtime.ways import Ways
from tests.support.jobs import until
from tests.support.runs import python

SMALL = {"method": "dcaug_label", "train.steps": 6, "train.eval_every": 3, "train.log_every": 3, "train.device": "cpu"}
SMALL |= {"train.precision": "fp32", "data.batch_per_domain": 4, "data.image_size": 16, "data.target": "pen"}


@pytest.fixture(scope="module")
def command(digits, tmp_path_factory):
    """The run that the command trains."""
    out = tmp_path_factory.mktemp("command")
    assert main(["train", "demo", f"data.root={digits}", f"out={out}", *(f"{k}={v}" for k, v in SMALL.items())]) == 0
    return fastdg.open_run(out)


@pytest.fixture(scope="module")
def frame(digits):
    files = sorted(digits.glob("*/*/*"))
    return pd.DataFrame(
        [(file, file.parent.name, file.parts[-3]) for file in files], columns=["path", "label", "domain"]
    )


def assert_same(run, other):
    torch.testing.assert_close(run.model.state_dict(), other.model.state_dict(), rtol=0, atol=0)
    assert [line.get("loss") for line in run.metrics] == [line.get("loss") for line in other.metrics]
    assert run.result.target_accuracy == other.result.target_accuracy


def at_step(monkeypatch, number, action):
    step = Trainer.train_step

    def training(self, batch):
        if batch.step == number:
            action()
        return step(self, batch)

    monkeypatch.setattr(Trainer, "train_step", training)


def test_fit_gives_the_commands_run_and_then_gives_it_back(command, digits, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run = fastdg.fit("demo", SMALL | {"data.root": digits})
    out, err = capsys.readouterr()
    assert not out and "step 6/6  source validation" in err and "10 classes" in err
    at_step(monkeypatch, 1, pytest.fail)
    assert dict(fastdg.fit("demo", SMALL, data=digits).result) == json.loads((run.path / "result.json").read_text())

    monkeypatch.chdir(digits)
    assert_same(run, command)
    assert run.path == tmp_path / "runs/demo-dcaug_label-pen-seed0" and isinstance(run, fastdg.Run)
    assert type(run.model) is type(fastdg.load(run.path)) and f"target {run.result.target_accuracy:.1%}" in repr(run)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["frame", "arrays", "dataset"])
def test_data_in_memory_trains_as_its_files_do(form, command, frame, tmp_path):
    pixels = np.stack([Image.open(file).convert("RGB") for file in frame.path])
    numbers = frame.domain.astype("category").cat
    columns = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255, frame.label.astype(int), numbers.codes
    data, target = {
        "frame": (frame, "pen"),
        "arrays": ({"images": pixels, "labels": frame.label.to_numpy(), "domains": list(frame.domain)}, "pen"),
        "dataset": (TensorDataset(*map(torch.tensor, map(np.asarray, columns))), numbers.categories.get_loc("pen")),
    }[form]
    run = fastdg.fit("demo", SMALL | {"data.target": target}, data=data, out=tmp_path)
    assert run.model.evaluate().accuracy == run.result.target_accuracy
    assert set(run.model.predict(pixels[:9]).labels) <= set(range(10) if form == "dataset" else "0123456789")
    if form != "dataset":  # a domain's name seeds its split
        assert_same(run, command)


def test_other_data_is_refused_and_leaves_nothing(frame, tmp_path):
    fastdg.fit("demo", SMALL, data=frame, out=tmp_path)
    before = sorted(tmp_path.rglob("*"))
    for other in (frame.assign(label=np.roll(frame.label, 1)), frame.assign(path=frame.path.map(Image.open))[5:]):
        with pytest.raises(fastdg.UserError, match="have changed"):
            fastdg.fit("demo", SMALL, data=other, out=tmp_path)
    assert sorted(tmp_path.rglob("*")) == before


def test_python_values_mean_what_the_commands_words_mean():
    keys = {"optim": {"lr": np.float64(5e-5)}, "seed": torch.tensor(3), "data.root": Path("a b/c"), "data.target": 7}
    keys |= {"data.image_size": (32, 48), "data.sources": {2, 1}, "model.pretrained": False, "train.minutes": None}
    keys |= {"data.rename": {0: "né", "b": None}, "objective.options": {"w": 0.5, "on": True}, "train.steps": "auto"}
    words = "optim.lr=5e-5 seed=3 data.target=7 data.image_size=[32,48] data.sources=1,2 model.pretrained=false "
    words += "train.minutes=null data.rename.0=né data.rename.b=null objective.options.w=0.5 objective.options.on=true "
    words += "train.steps=auto objective.name=a.py:B"
    ours = load_config("demo", as_arguments(keys | {"objective.name": "a.py:B"}))
    assert ours == load_config("demo", [*words.split(), "data.root=a b/c"])
    assert load_config("demo", as_arguments({"data.target": "Paris, France"})).data.targets == ["Paris, France"]
    grid = as_grid({"seed": range(2), "method": "erm", "data.sources": [["a", "b"]], "optim.lr": np.array([0.5])})
    assert grid == {"seed": ["0", "1"], "method": ["erm"], "data.sources": ['["a", "b"]'], "optim.lr": ["0.5"]}


IMAGES = {"images": np.zeros((4, 8, 8, 3), np.uint8), "labels": list("abab")}
MISTAKES = {
    "Did you mean 'optim.lr'": lambda: fastdg.fit("demo", {"optim.rl": 1}),
    "Did you mean 'demo'": lambda: fastdg.fit("demmo", data=IMAGES),
    "train.steps must be a whole number": lambda: fastdg.fit("demo", {"train.steps": 1.5}),
    "config must be a name or a path, not a dict": lambda: fastdg.fit(IMAGES),
    "the keys are a DataFrame": lambda: fastdg.fit("demo", pd.DataFrame()),
    "the keys are a list": lambda: fastdg.fit("demo", ["seed=1"]),
    "unknown key 'images'": lambda: fastdg.fit("demo", IMAGES),
    "Put your code in a file": lambda: fastdg.fit("demo", {"objective.name": fastdg.Objective}),
    "out must be a name or a path": lambda: fastdg.fit("demo", out=3),
    "collage": lambda: fastdg.fit("demo", data=IMAGES, out="deep/er"),
    "cannot be read by position": lambda: fastdg.fit("demo", data=3),
    "needs one folder": lambda: fastdg.fit_many("demo", {"seed": [0, 1]}),
    "seed is an empty list": lambda: fastdg.fit_many("demo", {"seed": []}, out="many"),
    "Did you mean 'coral'": lambda: fastdg.fit_many("demo", {"method": ["corral"]}, data=IMAGES, out="many"),
    "per_gpu 0 is out of range": lambda: fastdg.fit_many("demo", out="many", per_gpu=0),
    "there is no run in": lambda: fastdg.open_run("nowhere"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_raises_and_writes_nothing(message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(fastdg.UserError, match=message):
        MISTAKES[message]()
    assert not any(tmp_path.iterdir())


def test_ctrl_c_interrupts_and_the_same_call_resumes(command, frame, tmp_path, monkeypatch):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            at_step(patch, 4, lambda: signal.raise_signal(signal.SIGINT))
            fastdg.fit("demo", SMALL, data=frame, out=tmp_path)
    finally:
        signal.signal(signal.SIGINT, before)
    assert "not finished" in repr(fastdg.open_run(tmp_path))
    at_step(monkeypatch, 4, pytest.fail)
    assert_same(fastdg.fit("demo", SMALL, data=frame, out=tmp_path), command)


def test_a_signal_reaches_the_programs_handler_once_the_run_is_saved(digits, tmp_path, monkeypatch):
    saved = []
    before = signal.signal(signal.SIGTERM, lambda *_: saved.extend(tmp_path.glob("checkpoints/*")))
    at_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGTERM))
    try:
        with pytest.raises(fastdg.TrainingError, match="stopped by SIGTERM"):
            fastdg.fit("demo", SMALL, data=digits, out=tmp_path)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert saved == [tmp_path / "checkpoints/step-2.safetensors"]


def test_calls_from_two_threads_at_once(command, digits, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        for run in pool.map(lambda name: fastdg.fit("demo", SMALL, data=digits, out=tmp_path / name), "ab"):
            assert_same(run, command)


def test_the_programs_torch_settings_do_not_reach_the_run(command, digits, tmp_path):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            run = fastdg.fit("demo", SMALL, data=digits, out=tmp_path)
            assert torch.is_inference_mode_enabled() and torch.is_autocast_enabled("cpu")
            assert torch.ones(1).is_meta and torch.ones(1).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(run, command)


def process_state():
    loggers = logging.root, logging.getLogger("fastdg")
    cudnn = torch.backends.cudnn
    return {
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "logging": [(each.level, each.propagate, each.disabled, each.handlers[:]) for each in loggers],
        "threads": (torch.get_num_threads(), set(threading.enumerate())),
        "random": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        "environment": (dict(os.environ), Path.cwd(), sys.stdout, sys.stderr, warnings.filters[:]),
        "cudnn": (cudnn.benchmark, cudnn.allow_tf32, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision),
        "compiler": (torch._dynamo.config.get_config_copy(), torch._functorch.config.get_config_copy()),
        "modes": (torch.is_grad_enabled(), torch.get_float32_matmul_precision()),
    }


@pytest.mark.slow
@pytest.mark.parametrize("rate", [1e-3, 1e30])
def test_the_process_is_left_as_it_was(rate, command, digits, device, tmp_path, monkeypatch):
    def as_on_a_gpu():
        precision.use_true_fp32()
        torch.backends.cudnn.benchmark = True
        choose_compiling(True, device, Ways())

    monkeypatch.setattr(allocator, "keep_freed_memory", pytest.fail)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.delenv(CACHE_VARIABLE, raising=False)
    at_step(monkeypatch, 1, as_on_a_gpu)
    keys = SMALL | {"optim.name": "sgd", "optim.lr": rate, "train.device": device.type}
    before = process_state()
    with pytest.raises(fastdg.TrainingError, match="not finite") if rate > 1 else nullcontext():
        fastdg.fit("demo", keys, data=digits, out=tmp_path)
    assert process_state() == before


def test_messages_are_shown_once_or_not_at_all(digits, tmp_path, capsys, caplog):
    fastdg.fit("demo", SMALL | {"train.cuda_graphs": True}, data=digits, out=tmp_path / "a")
    shown = capsys.readouterr().err
    assert "10 classes" in shown and "10 classes" not in caplog.text  # the program's logging takes only warnings
    assert "needs a GPU" not in shown and caplog.text.count("needs a GPU") == 1
    fastdg.fit("demo", SMALL | {"train.cuda_graphs": True}, data=digits, out=tmp_path / "b", progress=False)
    assert capsys.readouterr() == ("", "") and caplog.text.count("needs a GPU") == 2


@pytest.mark.slow
@pytest.mark.usefixtures("warm_starts")
def test_fit_many_from_a_thread(command, frame, tmp_path, capsys):
    def call(seeds):
        return fastdg.fit_many("demo", SMALL | {"seed": seeds}, data=frame, out=tmp_path)

    with ThreadPoolExecutor(1) as pool:
        runs = pool.submit(call, range(2)).result()
    assert [run.result.seed for run in runs] == [0, 1] and "[2/2]" in capsys.readouterr().err
    assert_same(runs[0], command)
    before = process_state()
    assert [run.path for run in call([1])] == [runs[1].path] and "1 is done" in capsys.readouterr().err
    assert process_state() == before
    assert main(["report", str(tmp_path)]) == 0 and "dcaug_label" in capsys.readouterr().out


@pytest.mark.slow
def test_ctrl_c_stops_fit_many_with_its_run_saved(digits, tmp_path):
    def interrupt():
        until(lambda: any(file.stat().st_size for file in tmp_path.rglob("metrics.jsonl")))
        os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            fastdg.fit_many("demo", SMALL | {"train.steps": 99999, "seed": [0, 1]}, data=digits, out=tmp_path)
    finally:
        signal.signal(signal.SIGINT, before)
    assert [file.parents[1].name for file in tmp_path.rglob("checkpoints/*")] == ["seed0"]


def test_opening_a_run_and_a_misspelt_key_need_no_torch(command):
    script = f"""
import sys, fastdg
print(fastdg.open_run({str(command.path)!r}).result.steps, "fit_many" in dir(fastdg))
try:
    fastdg.fit("demo", dict(sed=1))
except fastdg.UserError:
    print("torch" in sys.modules)
"""
    assert python("-c", script).stdout.split() == ["6", "True", "False"]
