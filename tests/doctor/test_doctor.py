"""`fastdg doctor`, whose parts run in processes of their own. Faults reach those through `sitecustomize`."""

import getpass
import json
import os
from pathlib import Path

import pytest
import torch

from fastdg import doctor
from fastdg.cli import main
from fastdg.doctor.findings import anonymous
from fastdg.doctor.training import start_up_findings
from fastdg.runtime.ways import Problem
from tests.support.runs import make_trainer


@pytest.fixture
def examine(tmp_path, monkeypatch, capsys, warm_starts):
    def examining(parts, fault=""):
        (tmp_path / "sitecustomize.py").write_text(fault)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.setattr(doctor, "PARTS", parts)
        status = main(["doctor", "--json", str(tmp_path / "report.json")])
        text, printed = (tmp_path / "report.json").read_text(), capsys.readouterr().out
        findings = {finding["name"]: finding for finding in json.loads(text)["findings"]}
        assert all(finding["text"] in printed for finding in findings.values())
        assert not any(private in text for private in (str(tmp_path), str(Path.cwd()), f'{getpass.getuser()}"'))
        return status, findings

    return examining


@pytest.mark.slow
def test_a_sound_machine_passes_without_dali(examine, device):
    briefly = "from fastdg.doctor import training; training.SECONDS, training.UNTIMED = 0.01, 1"
    status, findings = examine(doctor.PARTS, f"import sys; sys.modules['nvidia.dali'] = None; {briefly}")
    assert status == 0 and findings["DALI"]["status"] == "off"
    assert findings["decoder, PNG"]["text"].startswith("Pillow on the CPU")
    assert findings["resnet18, capture"]["status"] == ("ok" if torch.cuda.is_available() else "off")
    for model in ("resnet18", "vit_small_patch16_224"):
        speed = findings[f"{model}, speed"]
        pace = min(("device", "loader"), key=lambda name: speed["figures"][f"{name}_alone"])
        assert speed["figures"]["images_per_second"] > 0 and f"the {pace} sets the pace" in speed["text"]


@pytest.mark.slow
def test_wrong_values_fail_it_and_hide_nothing_else(examine):
    pytest.importorskip("nvidia.dali")
    fault = """
import torch
from fastdg.data.loading import loader
attend = torch.nn.functional.scaled_dot_product_attention
torch.nn.functional.scaled_dot_product_attention = lambda *given: attend(*given, scale=0.14)
loader._upright = lambda images, orientations: images
"""
    status, findings = examine({"device": 1, "decoders": 1}, fault)
    faults = {name: finding["status"] for name, finding in findings.items() if finding["status"] not in ("ok", "off")}
    assert status == 1 and faults == {"attention": "wrong", "decoder, turned JPEG": "wrong"}
    assert findings["decoder, PNG"]["text"].startswith("DALI's opencv_png_decoder on the CPU")


@pytest.mark.slow
def test_a_crash_and_a_hang_hide_nothing_else(examine):
    fault = """
import os, sys, time
if "resnet" in sys.orig_argv:
    time.sleep(600)
elif "vit" in sys.orig_argv:
    sys.exit(f"no file in {sys.orig_argv[-1]}")
else:
    import torch
    torch._fused_sdp_choice = lambda *given: os.abort()
"""
    status, findings = examine({"resnet": 0.005, "vit": 1, "device": 1}, fault)
    assert status == 1 and "did not end within" in findings["resnet"]["text"] and findings["vit"]["status"] == "failed"
    assert findings["precision, fp32"]["status"] == "ok" and "SIGABRT" in findings["device"]["text"]


def test_a_way_that_is_given_up_is_a_fault_only_if_its_values_were_wrong():
    _, trainer = make_trainer(torch.device("cpu"), "method=dcaug_label")
    trainer.runtime.ways.give_up("the compiled views", Problem("no compiler"))
    trainer.runtime.ways.give_up("a CUDA graph", Problem("another loss", wrong_values=True))
    assert [finding.status for finding in start_up_findings(trainer)] == ["off", "wrong", "ok"]


def test_no_path_or_name_stays_in_a_message(monkeypatch):
    monkeypatch.setenv("HOME", "/home/Jo Smith")
    monkeypatch.setenv("LOGNAME", "jsmith")
    message = "cc '/home/Jo Smith/a b/x.c' -I/scratch/lab/include failed for jsmith in ~/work, at 5 images/s"
    assert anonymous(message) == "cc <path> <path> failed for <name> in <path> at 5 images/s"
