"""A run that keeps its sources' pixels. A GPU does so by default, and the CPU when it is told to."""

import shutil

import pytest
import torch

from fastdg.cli import main
from fastdg.data import index
from fastdg.data.loading import loader
from fastdg.engine.trainer import Trainer
from fastdg.runtime import memory
from tests.support.images import mean_errors
from tests.support.jobs import last_state
from tests.support.runs import short_run, train

pytestmark = pytest.mark.slow

KEYS = "method=erm augment.crop=true data.backend=torch"


def batches_of(root, out, keys, monkeypatch):
    seen, step = [], Trainer.train_step
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_step", lambda trainer, batch: seen.append(batch) or step(trainer, batch))
        train(root, out, f"{KEYS} {keys}")
    return seen


@pytest.mark.parametrize("frame", ["", "data.image_size=[24,40] data.fit=pad", "data.image_size=[40,24] data.fit=crop"])
def test_its_batches_are_the_decoding_loaders_even_with_a_bad_file(frame, digits, tmp_path, monkeypatch):
    root, open_rgb = shutil.copytree(digits, tmp_path / "data"), index.open_rgb

    def failing(path, *more):
        if "/pen/3/" in path:
            raise loader.Unreadable("gone bad")
        return open_rgb(path, *more)

    monkeypatch.setattr(index, "open_rgb", failing)
    keys = f"{frame} data.batch_per_domain=8 data.resident="
    kept, decoded = (batches_of(root, tmp_path / way, keys + way, monkeypatch) for way in ("true", "false"))
    assert "gone bad" in (tmp_path / "true/skipped.jsonl").read_text() and len(kept) == 6
    for ours, theirs in zip(kept, decoded, strict=True):
        assert torch.equal(ours.labels, theirs.labels) and mean_errors(ours.images, theirs.images).max() < 1


def test_a_resumed_run_keeps_to_its_way_while_that_fits(digits, tmp_path, monkeypatch, capsys):
    assert train(digits, tmp_path / "whole", f"{KEYS} data.resident=true")["resident"]
    train(digits, tmp_path / "parts", f"{KEYS} data.resident=true train.steps=2")
    assert train(digits, tmp_path / "parts", KEYS)["resident"]
    torch.testing.assert_close(last_state(tmp_path / "parts")["label/model/head.weight"],
                               last_state(tmp_path / "whole")["label/model/head.weight"], atol=0, rtol=0)  # fmt: skip

    monkeypatch.setattr(memory, "ON_A_CPU", 1000)
    assert not train(digits, tmp_path / "parts", f"{KEYS} train.steps=8")["resident"]
    assert "from here on the run decodes them at every step" in capsys.readouterr().err
    assert main(["train", *short_run(digits, tmp_path / "small"), "data.resident=true"]) == 2
    assert "Set data.resident=auto" in capsys.readouterr().err


def test_a_cpu_decodes_at_every_step_and_says_so(digits, tmp_path):
    result = train(digits, tmp_path, "method=erm train.steps=1")
    assert not result["resident"] and result["decoded_on"] == {
        "gpu": 0,
        "cpu": 380,
    }  # a fifth of the target is not used
