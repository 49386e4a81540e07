import random

import pytest
import torch

from fastdg.common.errors import UserError
from fastdg.run import checkpoints
from fastdg.run.checkpoints import Checkpoint, Checkpoints


def saved(folder, *steps):
    store = Checkpoints(folder)
    store.newest()
    for step in steps:
        weight = torch.arange(24.0).view(1, 2, 3, 4).to(memory_format=torch.channels_last) + step
        store.save(
            Checkpoint(
                {"step": step},
                {"weight": weight, "tied": weight, "count": torch.tensor(step), "none": torch.zeros(0, 3)},
            )
        )
    return [path.name for path in store.paths()]


def test_the_newest_two_are_kept_in_the_order_of_their_steps(tmp_path):
    (tmp_path / "notes.txt").touch()
    assert saved(tmp_path, 8, 9, 10, 10) == ["step-10.safetensors", "step-9.safetensors"]
    assert Checkpoints(tmp_path).newest().tensors["tied"].flatten().tolist() == list(range(10, 34))
    assert (tmp_path / "notes.txt").exists()


def test_no_damage_goes_unnoticed(tmp_path, caplog):
    saved(tmp_path, 1, 2)
    path, rng = tmp_path / "step-2.safetensors", random.Random(0)
    whole, expected = path.read_bytes(), Checkpoints(tmp_path).newest()
    flips = [whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in [*flips, *(whole[:length] for length in range(0, len(whole), 7)), whole + b"\0", bytes(len(whole))]:
        path.write_bytes(damaged)
        caplog.clear()
        found = Checkpoints(tmp_path).newest()
        if found.values["step"] == 2:  # only the header's padding can change to no effect
            assert found.values == expected.values
            torch.testing.assert_close(found.tensors, expected.tensors, atol=0, rtol=0)
        else:
            assert "step-2.safetensors is damaged" in caplog.text


def test_a_damaged_one_does_not_push_out_a_good_one(tmp_path):
    saved(tmp_path, 1, 9)
    (tmp_path / "step-9.safetensors").write_bytes(b"")
    assert saved(tmp_path, 5) == ["step-5.safetensors", "step-1.safetensors"]


def test_a_later_format_or_an_unreadable_file_is_not_taken_for_damage(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(checkpoints, "FORMAT", 2)
        saved(tmp_path, 1)
    with pytest.raises(UserError, match="needs a newer fastdg"):
        Checkpoints(tmp_path).newest()
    (tmp_path / "step-2.safetensors").mkdir()
    with pytest.raises(UserError, match=r"cannot read .*step-2"):
        Checkpoints(tmp_path).newest()
