"""What the commands need of the system, and what a plain run loads."""

import ntpath
import os
import subprocess
from pathlib import Path, PureWindowsPath

import psutil
import pytest

from fastdg.common import paths
from fastdg.common.atomic import write_atomically
from fastdg.common.processes import kill_with_children
from fastdg.doctor.findings import anonymous
from tests.support.jobs import until
from tests.support.runs import python, short_run

WITHOUT_POSIX = """
import os, sys
from tests.support.without_posix import remove_posix
remove_posix()
import fastdg.doctor
from fastdg.cli import main
from fastdg.common.processes import signals_among

assert not signals_among("SIGUSR1")
fastdg.doctor.PARTS = {"device": 1.0}
os.chdir(sys.argv[1])
for command in sys.argv[2:]:
    assert main(command.split()) == 0, command
"""


@pytest.mark.slow
def test_the_commands_run_without_what_windows_lacks(digits, tmp_path, cache):
    config, _, _, *keys = short_run(digits, "")
    small = f"{config} data.root={digits} {' '.join(keys)} data.image_size=16 data.backend=torch"
    commands = [
        f"data check {digits} --sheet sheet.png",
        f"train {small} out=run",
        f"train {small} out=run train.steps=8",
        "evaluate run --html figures.html",
        f"predict run {digits}/pen/3 --out labels.csv",
        f"predict run {digits}/pen/4 --out labels.csv",
        f"calibrate run data.root={digits}/collage --out calibrated",
        f"sweep {small} data.target=pen out=sweep",
        "report sweep",
        "doctor",
    ]
    done = python("-X", "faulthandler", "-c", WITHOUT_POSIX, tmp_path, *commands)
    assert done.returncode == 0, done.stderr
    assert "resuming run after step 6" in done.stderr and "the run is done" in done.stdout
    assert "pen/4/000" in (tmp_path / "labels.csv").read_text()


def test_a_file_is_replaced_once_its_reader_has_let_go(tmp_path, monkeypatch):
    refusals, replace = [PermissionError(13, "in use")] * 2, Path.replace

    def replacing(self, target):
        if refusals:
            raise refusals.pop()
        replace(self, target)

    monkeypatch.setattr(Path, "replace", replacing)
    write_atomically(tmp_path / "file", b"new")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"new"]


def test_paths_of_windows(monkeypatch):
    class WindowsPath(PureWindowsPath):
        def absolute(self):
            return self

    assert anonymous(r"cannot open D:\clinic\a.png or 'E:\my scans'") == "cannot open <path> or <path>"
    with monkeypatch.context() as patch:
        patch.setattr(paths, "Path", WindowsPath)
        patch.setattr(os.path, "relpath", ntpath.relpath)
        found = [paths.path_from(WindowsPath(r"C:\runs\a"), WindowsPath(each)) for each in (r"C:\data", r"D:\data")]
    assert found == ["../../data", "D:/data"]


def test_children_are_killed_without_process_groups(monkeypatch):
    monkeypatch.delattr(os, "killpg")
    with subprocess.Popen(["sh", "-c", "sleep 600 & echo $!; wait"], stdout=subprocess.PIPE) as process:
        child = psutil.Process(int(process.stdout.readline()))
        kill_with_children(process)

    def has_ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(has_ended)
    assert process.returncode < 0


PLAIN_RUN = """
import sys
from fastdg.cli import main
assert main(["train", *sys.argv[1:]]) == 0
print(*sys.modules, file=sys.stderr)
import timm.utils.summary, wandb
assert timm.utils.summary.wandb.log is wandb.log  # timm's own use of it still works
"""
UNUSED = "wandb tensorboard matplotlib sklearn pandas pyarrow onnx onnxruntime onnxscript captum submitit jinja2 rich"
UNUSED += " pillow_heif IPython fastdg.report fastdg.model fastdg.data.in_memory"


@pytest.mark.slow
def test_a_plain_run_imports_nothing_that_it_does_not_use(digits, tmp_path):
    """With an option, Python is started afresh and is not forked."""
    done = python("-X", "faulthandler", "-c", PLAIN_RUN, *short_run(digits, tmp_path))
    assert done.returncode == 0, done.stderr
    loaded = set(done.stderr.split())
    assert "timm" in loaded and not loaded & set(UNUSED.split())
