"""Files that go bad while a run is under way."""

import json
import os
import shutil
import signal
from functools import partial

import numpy as np
import pytest
import torch

from fastdg.cli import main
from fastdg.config import load_config
from fastdg.data.index.building import build_index
from fastdg.data.loading.batches import training_batches
from fastdg.data.loading.loader import Loader
from fastdg.data.split import split_index
from fastdg.evaluation import Evaluator
from fastdg.recipe import loaders
from fastdg.runtime.device import Runtime
from tests.support.jobs import Job, before_step, last_state, untimed_metrics
from tests.support.runs import short_run, train

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
LONGER = ["train.steps=24", "train.eval_every=12", "data.image_size=16", "data.batch_per_domain=8", "method=erm"]


@pytest.fixture
def root(digits, tmp_path):
    return shutil.copytree(digits, tmp_path / "data")


def skipped(out):
    return {line["path"]: line["reason"] for line in map(json.loads, (out / "skipped.jsonl").read_text().splitlines())}


def test_a_bad_file_is_replaced_from_its_domain_with_the_right_label_and_left_out_of_evaluation(root, backend):
    config = load_config("demo", ["data.bad_limit=1"])
    index = build_index(root)
    split = split_index(index, config.data, 0)
    loader = Loader(backend, index, config.data, 42, CPU)
    originals = torch.stack([loader.load_one(row, np.array([0, 0, 32, 32])) for row in range(400)]).float()
    before = list(training_batches(config, index, split, loader, range(1, 4)))
    gone = np.flatnonzero(index.label < 3)
    for row in gone:
        os.unlink(index.path(row))  # noqa: PTH108
    for old, new in zip(before, training_batches(config, index, split, loader, range(1, 4)), strict=True):
        rows = torch.cdist(new.images.float().flatten(1), originals.flatten(1)).argmin(dim=1).numpy()
        assert (new.labels.numpy() == index.label[rows]).all() and (new.labels >= 3).all()
        assert (new.domains.numpy() + 1 == index.domain[rows]).all() and not np.isin(
            rows, np.concatenate([*split.validation.values()])
        ).any()
        assert torch.equal(new.images[old.labels >= 3], old.images[old.labels >= 3])

    def always_5(images):
        return torch.eye(10)[[5] * len(images)]

    scores = Evaluator(index, split, loader, 42, Runtime(CPU, "fp32", False))(always_5, {"pen": np.arange(200, 300)})
    assert scores.accuracy == pytest.approx(1 / 7)
    loader.close()


def spoil(root, pattern):
    for number, file in enumerate(sorted(root.glob(pattern))):
        file.unlink() if number % 2 else file.write_bytes(b"<html>")


def spoil_while_reading(root, pattern, rank):
    """The loader is reading ahead, so it is chance whether the next few steps get these files whole."""
    if rank == 0:
        before_step(1, partial(spoil, root, pattern))


def spoil_before_reading(root, pattern, stop_at, rank):
    """Once they are indexed. Runs that are compared must lose them at the same step."""

    def batches(*arguments):
        spoil(root, pattern)
        return training_batches(*arguments)

    loaders.training_batches = batches
    if stop_at:
        before_step(stop_at, lambda: signal.raise_signal(signal.SIGTERM))


def test_they_are_named_and_recorded_whichever_rank_meets_them(root, tmp_path, backend):
    arguments = [*short_run(root, tmp_path / "run"), *LONGER, f"data.backend={backend}"]
    job = Job(2, arguments, tmp_path, partial(spoil_while_reading, root, "*/2/00[34].*")).succeeds()
    recorded = skipped(tmp_path / "run")
    assert {path.partition("/")[0] for path in recorded} == {"collage", "neon", "pen", "poster"}
    assert all(path[-9:-4] in ("2/003", "2/004") and str(root / path) in job.stderr() for path in recorded)
    assert "skipped" in job.stderr(1) and f"skipped files      {len(recorded)}" in job.stdout()
    assert json.loads((tmp_path / "run/result.json").read_text())["backend"] == backend


def test_a_run_that_has_lost_files_still_resumes_as_the_same_run(digits, tmp_path):
    for name, stop_at, status in (("whole", None, 0), ("pieces", 13, 128 + signal.SIGTERM)):
        root = shutil.copytree(digits, tmp_path / f"{name} data")
        arguments = [*short_run(root, tmp_path / name), *LONGER, "data.batch_per_domain=40", "data.sources=pen"]
        job = Job(1, arguments, tmp_path, partial(spoil_before_reading, root, "pen/[09]/00[09].jpg", stop_at))
        assert job.wait() == [status], job.stderr()
    assert len(skipped(tmp_path / "pieces")) == 4 and "resuming" in Job(1, arguments, tmp_path).succeeds().stderr()
    torch.testing.assert_close(last_state(tmp_path / "pieces"), last_state(tmp_path / "whole"), atol=0, rtol=0)
    assert untimed_metrics(tmp_path / "pieces") == untimed_metrics(tmp_path / "whole")


@pytest.mark.parametrize(
    ("pattern", "setting", "message"),
    [
        ("pen/[0-4]/*", "data.bad_limit=0.2", "21 of the 100 files of 'pen' cannot be read"),
        ("pen/*/*", "data.bad_limit=1", "20 files in a row cannot be read"),
        ("pen/*/003.jpg", "data.strict=true", "data.strict=true refuses"),
    ],
)
def test_many_bad_files_or_one_under_strict_stop_the_run(root, tmp_path, pattern, setting, message):
    arguments = [*short_run(root, tmp_path / "run"), *LONGER, setting]
    job = Job(1, arguments, tmp_path, partial(spoil_while_reading, root, pattern))
    assert job.wait() != [0] and message in job.stderr().splitlines()[-1] and skipped(tmp_path / "run")


def test_bad_files_at_the_start(root, tmp_path, capsys):
    (root / "pen/1/000.jpg").write_bytes(b"")
    assert main(["train", *short_run(root, tmp_path / "run"), "data.strict=true"]) == 2
    assert "pen/1/000.jpg (an empty file)" in capsys.readouterr().err and not (tmp_path / "run").exists()
    assert train(root, tmp_path / "run")["skipped_files"] == 1
    assert skipped(tmp_path / "run") == {"pen/1/000.jpg": "an empty file"}
    for file in root.glob("pen/[0-2]/*"):
        file.write_bytes(b"")
    assert main(["train", *short_run(root, tmp_path / "other")]) == 2 and "30 of the 100" in capsys.readouterr().err
    train(root, tmp_path / "other", "data.sources=neon")
