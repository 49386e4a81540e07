"""The folders of `adapt`, `calibrate` and `average`: locks, kills and what is not theirs."""

import os
import shutil
import signal
import sys
from itertools import count

import pytest
import torch
from safetensors.torch import load_file

from fastdg.cli import main
from fastdg.run.derived import derived_folder
from tests.support.jobs import PATIENCE, started
from tests.support.runs import train
from tests.support.using import printed, refused

pytestmark = [pytest.mark.usefixtures("cache"), pytest.mark.slow]


@pytest.fixture(scope="module")
def commands(digits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    root = shutil.copytree(digits, folder / "data")
    (root / "pen/0/bad.jpg").write_text("so that the runs have a skipped.jsonl")
    keys = "method=erm data.image_size=16 data.backend=torch train.steps=150 train.eval_every=150 optim.lr=3e-3"
    for variant in "01":
        train(root, folder / variant, f"{keys} train.variant={variant}")
    words = {"adapt": [root / "pen"], "calibrate": [], "average": [folder / "1"]}
    return {name: [name, str(folder / "0"), *map(str, more), "--out"] for name, more in words.items()}


def killed_before_change(number, words, cache_home):
    """Dies just before the folder's n-th change."""
    os.environ["XDG_CACHE_HOME"] = cache_home
    changes = count()

    def watch(event, arguments):
        is_change = event in ("os.rename", "os.remove", "os.mkdir") or (event == "open" and arguments[2] & os.O_CREAT)
        if is_change and str(arguments[0]).startswith(words[-1]) and next(changes) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    sys.exit(main(words))


@pytest.mark.parametrize(
    ("name", "had_finished"), [("adapt", False), ("adapt", True), ("calibrate", False), ("average", False)]
)
def test_the_command_works_again_after_a_kill_at_any_moment(name, had_finished, commands, tmp_path, cache, capsys):
    printed(capsys, *commands[name], whole := tmp_path / "whole")
    for number in count():
        out = tmp_path / f"out-{number}"
        if had_finished:
            shutil.copytree(whole, out)
        job = started(killed_before_change, number, [*commands[name], str(out)], str(cache.parent))
        job.join(PATIENCE)
        shutil.rmtree(cache, ignore_errors=True)
        printed(capsys, *commands[name], out)
        assert {file.name for file in out.iterdir()} == {file.name for file in whole.iterdir()} > {"skipped.jsonl"}
        torch.testing.assert_close(load_file(out / "model.safetensors"), load_file(whole / "model.safetensors"))
        if job.exitcode != -signal.SIGKILL:
            break
    assert job.exitcode == 0 and number > 6


@pytest.mark.parametrize("name", ["adapt", "calibrate", "average"])
def test_a_folder_that_is_in_use_or_holds_something_else_stays(name, commands, tmp_path, capsys):
    command, original, out = commands[name], commands[name][1], tmp_path / "out"
    with derived_folder(out, name, [], False):
        assert "another job" in refused(capsys, *command, out)
    assert not out.exists()

    run = shutil.copytree(original, tmp_path / "run")
    assert "training run" in refused(capsys, *command, run, "--force")
    out.mkdir()
    for theirs in (out / "notes.txt", out / "model.safetensors"):
        shutil.copy(run / "model.safetensors", theirs)
        assert "--force" in refused(capsys, *command, out)
        assert theirs.read_bytes() == (run / "model.safetensors").read_bytes()
    printed(capsys, *command, out, "--force")
    printed(capsys, *command, out)
    assert (out / "notes.txt").exists()
    assert "mixed up" in refused(capsys, *commands["calibrate" if name == "adapt" else "adapt"], out)
    assert "original" in refused(capsys, "calibrate", out, "--out", out, "--force")

    (out / "model.safetensors").write_bytes((out / "model.safetensors").read_bytes()[:-4] + b"mine")
    assert "has been changed" in refused(capsys, *command, out)
