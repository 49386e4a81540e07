import gc
import logging
import os
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.support.warm import warm_python
from tests.support.weights import roughen

# Triton reads this when it is imported. Without a GPU, its interpreter runs the kernels' own code.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# The compiler's workers would each import torch, for cores that other tests are using.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
gc.set_threshold(20_000)  # at the usual 700, importing and compiling spend much of their time looking for garbage
# pytest listens to each logger that does not propagate, and for any listener the compiler writes out every graph.
logging.getLogger("torch.__trace").propagate = True
logging.getLogger("torch.__trace").handlers.clear()

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="module", autouse=True)
def old_objects_are_left_alone():
    """Or every `gc.collect()` would walk through all that has been imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def warm_executable():
    if sys.platform != "linux" or torch.cuda.is_available():
        yield sys.executable
        return
    with warm_python() as executable:
        yield executable


@pytest.fixture
def warm_starts(warm_executable, monkeypatch):
    """Whoever starts `sys.executable`, the test or fastdg, gets a Python that has already imported torch."""
    monkeypatch.setattr(sys, "executable", warm_executable)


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
