"""Which commands a folder that holds a run accepts."""

import shutil
import signal

import pytest
from filelock import FileLock

from fastdg.cli import main
from tests.support.images import picture
from tests.support.runs import metrics, outcome_of, short_run, train


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def again(digits, tmp_path, capsys):
    """Trains a run, and gives a function that repeats the command with more settings."""
    train(shutil.copytree(digits, tmp_path / "data"), tmp_path / "run")
    summary = capsys.readouterr().out

    def command(*settings):
        status = main(["train", *short_run(tmp_path / "data", tmp_path / "run"), *settings])
        out, err = capsys.readouterr()
        return status, err.splitlines()[-1], out == summary

    return command


@pytest.mark.slow
@pytest.mark.parametrize("finished", [True, False])
def test_other_keys_or_images_are_refused_with_the_difference(again, tmp_path, finished):
    if not finished:
        (tmp_path / "run/result.json").unlink()
    before = contents(tmp_path / "run")

    def refusal(*settings):
        status, message, _ = again(*settings)
        assert status == 2 and contents(tmp_path / "run") == before
        return message

    assert "(seed=0 there, 1 here; optim.lr=0.001 there, 0.1 here)" in refusal(
        "seed=1", "optim.lr=0.1", "train.steps=8"
    )
    assert "has trained 6 steps, more than train.steps=4" in refusal("train.steps=4")
    (tmp_path / "data/pen/0/000.jpg").unlink()
    picture(0, 32, 32).save(tmp_path / "data/neon/3/001.png")  # the same name and size in pixels
    assert "neon/3 has other images; pen/0 had 10 images and has 9" in refusal()


@pytest.mark.slow
def test_a_finished_run_prints_its_result_and_changes_nothing(again, tmp_path):
    before = contents(tmp_path / "run")
    assert again()[::2] == (0, True) and contents(tmp_path / "run") == before


@pytest.mark.slow
def test_data_may_move_and_speed_keys_may_change(again, tmp_path):
    moved = (tmp_path / "data").rename(tmp_path / "scratch")
    assert (
        again(f"data.root={moved}", "train.steps=8", "train.micro_batch=5", "data.backend=torch", "train.profile=true")[
            0
        ]
        == 0
    )
    assert len(metrics(tmp_path / "run")) == 8 and (tmp_path / "run/trace.json").exists()


@pytest.mark.slow
def test_editing_the_runs_own_config_does_not_hide_a_change(again, tmp_path, capsys):
    config = tmp_path / "run/config.yaml"
    config.write_text(config.read_text().replace("steps: 6", "steps: 8"))
    assert main(["train", str(config)]) == 0 and metrics(tmp_path / "run")[-1]["step"] == 8
    config.write_text(config.read_text().replace("lr: 0.001", "lr: 0.1"))
    assert main(["train", str(config)]) == 2 and "optim.lr=0.001 there, 0.1 here" in capsys.readouterr().err


@pytest.mark.slow
def test_without_its_checkpoints_a_finished_run_is_still_kept(again, tmp_path):
    shutil.rmtree(tmp_path / "run/checkpoints")
    before = contents(tmp_path / "run")
    assert again()[::2] == (0, True) and "seed=0 there" in again("seed=1")[1]
    (tmp_path / "data/pen/0/000.jpg").unlink()
    assert "have changed" in again()[1] and contents(tmp_path / "run") == before


@pytest.mark.slow
def test_without_its_checkpoints_a_run_gets_more_steps_by_starting_again(again, tmp_path):
    shutil.rmtree(tmp_path / "run/checkpoints")
    before = outcome_of(tmp_path / "run")
    train(tmp_path / "data", tmp_path / "whole", "train.steps=8")
    assert again("train.steps=8")[0] == 0 and outcome_of(tmp_path / "run") == outcome_of(tmp_path / "whole")
    assert outcome_of(tmp_path / "run/previous") == before


@pytest.mark.slow
def test_a_model_that_no_checkpoint_holds_is_set_aside_until_it_is_replaced(again, tmp_path, monkeypatch):
    shutil.rmtree(tmp_path / "run/checkpoints")
    (tmp_path / "run/result.json").unlink()
    model = (tmp_path / "run/model.safetensors").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr("fastdg.engine.trainer.Trainer.fit", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        assert again()[0] == again()[0] == 130
    assert (tmp_path / "run/previous/model.safetensors").read_bytes() == model
    assert again()[0] == 0 and not (tmp_path / "run/previous").exists()


@pytest.mark.slow
def test_a_damaged_result_can_be_made_again(again, tmp_path):
    lines = metrics(tmp_path / "run")
    (tmp_path / "run/result.json").write_text("{")
    assert "Delete it" in again()[1]
    (tmp_path / "run/result.json").unlink()
    assert again()[0] == 0 and metrics(tmp_path / "run") == lines


def test_a_folder_with_other_files_or_another_job_is_refused(digits, tmp_path, capsys):
    with FileLock(tmp_path / ".lock"):
        assert main(["train", *short_run(digits, tmp_path)]) == 2 and "another job" in capsys.readouterr().err
    (tmp_path / "config.yaml").write_text("seed: 1")
    assert main(["train", *short_run(digits, tmp_path)]) == 2 and "not written by fastdg" in capsys.readouterr().err
    assert (tmp_path / "config.yaml").read_text() == "seed: 1"


def test_more_steps_for_a_run_whose_keys_follow_its_length_give_the_command_that_works(digits, tmp_path, capsys):
    keys = ["teacher.decay=auto", "train.eval_every=auto", "data.image_size=16"]
    train(digits, tmp_path, " ".join([*keys, "train.steps=2"]))
    assert main(["train", *short_run(digits, tmp_path), *keys, "train.steps=12"]) == 2
    assert main(capsys.readouterr().err.rpartition(": fastdg ")[2].split()) == 0
