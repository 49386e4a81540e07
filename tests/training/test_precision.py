"""`train.precision=auto`, and that a stored run keeps the precision in which it began."""

import json
import shutil

import pytest
import torch

from fastdg.cli import main
from fastdg.evaluation import Evaluator
from fastdg.run import model_file
from fastdg.run.checkpoints import Checkpoints
from fastdg.runtime import precision
from tests.support.jobs import last_state
from tests.support.runs import train

KEYS = "train.precision=auto data.image_size=16 data.holdout=0.05 data.sources=pen,neon data.target=null"


@pytest.fixture
def on_a_cpu(monkeypatch):
    def choose(with_bf16):
        monkeypatch.setattr(precision, "is_native", lambda name, device: name == "fp32" or with_bf16)

    return choose


def evaluated_in(run, monkeypatch, *keys):
    seen, call = set(), Evaluator.answers
    with monkeypatch.context() as patch:
        patch.setattr(Evaluator, "answers", lambda self, *rest: seen.add(self.runtime.precision) or call(self, *rest))
        assert main(["evaluate", str(run), *keys]) == 0
    return seen


@pytest.mark.parametrize(
    ("instructions", "in_onednn", "expected"), [(True, True, "bf16"), (False, True, "fp32"), (True, False, "fp32")]
)
def test_auto_is_bf16_only_with_instructions_for_it(instructions, in_onednn, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: instructions)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: in_onednn)
    assert precision.choose_precision("auto", torch.device("cpu")) == expected


@pytest.mark.slow
@pytest.mark.parametrize("began_in", ["fp32", "bf16"])
def test_a_run_resumes_and_is_evaluated_as_it_began(digits, tmp_path, on_a_cpu, monkeypatch, capsys, began_in):
    on_a_cpu(with_bf16=began_in == "bf16")
    train(digits, tmp_path / "whole", f"{KEYS} train.steps=4")
    assert train(digits, tmp_path / "moved", f"{KEYS} train.steps=2")["precision"] == began_in
    (tmp_path / "moved/result.json").unlink()

    on_a_cpu(with_bf16=began_in != "bf16")
    assert train(digits, tmp_path / "moved", f"{KEYS} train.steps=4")["precision"] == began_in
    assert f"so it stays in {began_in}" in capsys.readouterr().err
    torch.testing.assert_close(last_state(tmp_path / "moved"), last_state(tmp_path / "whole"), atol=0, rtol=0)
    alone = shutil.copy(tmp_path / "moved/model.safetensors", tmp_path / "alone.safetensors")
    assert evaluated_in(alone, monkeypatch) == {began_in}
    assert evaluated_in(alone, monkeypatch, "train.precision=fp16") == {"fp16"}
    for options in ([], ["--precision", "fp16"]):
        capsys.readouterr()
        assert main(["predict", str(alone), str(digits / "pen/3/000.jpg"), *options]) == 0
        assert (f"so it stays in {began_in}" in capsys.readouterr().err) == (not options)


@pytest.mark.slow
@pytest.mark.parametrize("finished", [False, True])
def test_a_run_that_did_not_store_its_precision_began_in_fp32(digits, tmp_path, on_a_cpu, monkeypatch, finished):
    save, origin = Checkpoints.save, model_file.origin

    def without_precision(values):
        del values["precision"]
        return values

    on_a_cpu(with_bf16=False)
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", lambda self, saved: without_precision(saved.values) and save(self, saved))
        patch.setattr("fastdg.engine.trainer.origin", lambda *given: without_precision(origin(*given)))
        train(digits, tmp_path, f"{KEYS} train.steps=2 train.cuda_graphs=false data.cache_gb=1")
    if not finished:
        (tmp_path / "result.json").unlink()

    on_a_cpu(with_bf16=True)
    assert evaluated_in(tmp_path, monkeypatch) == {"fp32"}
    assert train(digits, tmp_path, f"{KEYS} train.steps=4")["precision"] == "fp32"
    assert json.loads((tmp_path / "result.json").read_text())["steps"] == 4
