import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.support.weights import roughen

# Triton reads this when it is imported. Without a GPU, its interpreter runs the kernels' own code.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    return home / "fastdg"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        return torch.device("cpu")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # the references are true fp32
    torch.compiler.reset()  # or earlier tests' graphs use up the limit, and this one runs eagerly
    return torch.device("cuda", 0)


@pytest.fixture
def triton_device(device):
    """A device on which the kernels can run in this process."""
    pytest.importorskip("triton")
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off on a machine with a GPU: `make test-gpu` runs the kernels there")
    return device


@pytest.fixture
def use_kernels(triton_device, monkeypatch):
    """Makes the product call the Triton kernels on the CPU too."""
    from fastdg.kernels import dispatch

    monkeypatch.setattr(dispatch, "TRITON_DEVICES", ("cpu", "cuda"))
    dispatch.use_triton.cache_clear()
    yield
    dispatch.use_triton.cache_clear()


@pytest.fixture(params=["dali", "torch"])
def backend(request):
    if request.param == "dali":
        pytest.importorskip("nvidia.dali")
    return request.param


@pytest.fixture(scope="session")
def pacs_mini():
    if not (SHARED / "pacs-mini").is_dir():
        pytest.skip(f"real-data test: {SHARED / 'pacs-mini'} is not there")
    return SHARED / "pacs-mini"


@pytest.fixture(scope="session")
def awkward():
    if not (SHARED / "awkward").is_dir():
        pytest.skip(f"real-data test: {SHARED / 'awkward'} is not there")
    return SHARED / "awkward"


@pytest.fixture(scope="session")
def pacs_holdout(pacs_mini):
    return json.loads((SHARED / "pacs-mini-holdout.json").read_text())


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """Four styles of synthetic digits, JPEG and PNG, ten of each class."""
    from fastdg.data.synthetic import draw_digits

    root = tmp_path_factory.mktemp("digits")
    draw_digits(root, per_class=10)
    return root


@pytest.fixture(scope="session")
def vit_weights(tmp_path_factory):
    import timm

    path = tmp_path_factory.mktemp("weights") / "vit.safetensors"
    torch.manual_seed(1)
    save_file(timm.create_model("test_vit").state_dict(), path)
    return path


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    import timm  # after Triton's switch is set

    path = tmp_path_factory.mktemp("weights") / "resnet.safetensors"
    torch.manual_seed(1)
    save_file(roughen(timm.create_model("test_resnet")).state_dict(), path)
    return path
