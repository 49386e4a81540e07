"""The tutorial runs in a real Jupyter kernel, and a script needs no `__main__` guard."""

import json
import os
import signal
import sys
import threading

import nbformat
import pytest
from nbclient import NotebookClient

import fastdg
from tests.support.jobs import until
from tests.support.runs import CHECKOUT, python
from tests.test_docs import examples

pytestmark = pytest.mark.slow


@pytest.fixture
def run_cell(tmp_path, monkeypatch):
    """Gives a cell's outputs. Its `kernel` can be interrupted."""
    command = [sys.executable, "-X", "faulthandler", "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (spec := tmp_path / "kernels/own").mkdir(parents=True)
    (spec / "kernel.json").write_text(json.dumps({"argv": command, "display_name": "own", "language": "python"}))
    for name, value in {"JUPYTER_PATH": tmp_path, "IPYTHONDIR": tmp_path / "ipython", "PYTHONPATH": CHECKOUT}.items():
        monkeypatch.setenv(name, str(value))
    notebook = nbformat.v4.new_notebook()
    client = NotebookClient(notebook, kernel_name="own", allow_errors=True)

    def run(code):
        notebook.cells.append(cell := nbformat.v4.new_code_cell(code))
        return client.execute_cell(cell, len(notebook.cells) - 1).outputs

    with client.setup_kernel(cwd=str(tmp_path)):
        run.process = client.km.provisioner.pid
        yield run


def shown(outputs, kind, form="text/plain"):
    return [each["data"][form] for each in outputs if each.output_type == kind]


def test_the_tutorial_with_an_interruption(run_cell, tmp_path):
    making, training, *others = examples("notebook.md", "python")
    assert not run_cell(making)

    def interrupt():
        until(lambda: any(file.stat().st_size for file in tmp_path.glob("runs/digits/metrics.jsonl")))
        os.killpg(run_cell.process, signal.SIGINT)  # as Jupyter's button does

    threading.Thread(target=interrupt, daemon=True).start()
    assert run_cell(training)[-1].ename == "KeyboardInterrupt"
    assert not fastdg.open_run(tmp_path / "runs/digits").is_finished

    outputs = run_cell(training)
    said = "".join(each.get("text", "") for each in outputs)
    assert said.count("resuming") == 1 and "step 300/300  source validation" in said and "\x1b" not in said
    assert any('<progress value="300" max="300">' in each for each in shown(outputs, "display_data", "text/html"))
    run = fastdg.open_run(tmp_path / "runs/digits")
    assert shown(outputs, "execute_result") == [repr(run)] and run.result.val_accuracy > 0.85

    for code in others:
        outputs = run_cell(code)
        assert shown(outputs, "execute_result"), outputs
    figures = "[float(np.mean(found.labels == digits.target[new])), figures.accuracy, runs[0].result.target_accuracy]"
    predicted, evaluated, plain = json.loads(*shown(run_cell(figures), "execute_result"))
    assert predicted == pytest.approx(evaluated) and evaluated == pytest.approx(run.result.target_accuracy, abs=0.05)
    assert plain + 0.15 < predicted


SCRIPT = """
import os, sys, threading
import numpy as np
import fastdg

print("started")
images = np.random.default_rng(0).integers(0, 256, (2100, 16, 16, 3), np.uint8)  # enough for workers to index them
data = {"images": images, "labels": np.arange(2100) % 2}
keys = {"data.target": None, "method": "erm", "train.steps": 2, "data.image_size": 16}
environment = dict(os.environ)
print(fastdg.fit("demo", keys, data=data, out="one").result.steps)
print([run.result.seed for run in fastdg.fit_many("demo", keys | {"seed": [4]}, data=data, out="many")])
print(*(each.name for each in threading.enumerate()), set(os.environ.items()) ^ set(environment.items()))
"""


def test_a_script_without_a_guard(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    # This process has imported the libraries that set these.
    fresh = {name: value for name, value in os.environ.items() if not name.startswith(("KMP_", "TORCH", "DALI_"))}
    done = python("script.py", cwd=tmp_path, env=fresh | {"PYTHONPATH": str(CHECKOUT)})
    assert done.stdout.splitlines() == ["started", "2", "[4]", "MainThread set()"], done.stderr
    assert "step 2/2" in done.stderr
