import os

import pytest
import torch

from fastdg.common.errors import UserError
from fastdg.config.schema import TrainConfig
from fastdg.runtime.device import choose_runtime
from tests.support.runs import python


def test_auto_on_each_device(device):
    runtime = choose_runtime(TrainConfig(device=device.type))
    on_gpu = device.type == "cuda"
    assert (runtime.compiled, runtime.cuda_graphs) == (on_gpu, on_gpu)
    if on_gpu:
        assert runtime.precision != "fp32" and not torch.backends.cudnn.allow_tf32


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_no_fallback_is_silent(caplog):
    assert not choose_runtime(TrainConfig(cuda_graphs=True)).cuda_graphs
    assert "runs on the CPU" in caplog.text and "train.cuda_graphs needs" in caplog.text
    with pytest.raises(UserError, match="no CUDA device"):
        choose_runtime(TrainConfig(device="cuda"))


@pytest.mark.slow
def test_compiled_code_is_kept_in_the_cache_folder(tmp_path):
    script = "from fastdg.runtime.compiling import *; choose_compiling(True, torch.device('cpu'), Ways())"
    environment = {name: value for name, value in os.environ.items() if name != "TORCHINDUCTOR_CACHE_DIR"}
    # For one kernel, neither trying each vector instruction set nor precompiling the headers repays its seconds.
    environment |= {"TORCHINDUCTOR_VEC_ISA_OK": "0", "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0"}
    python("-c", script, env=environment | {"XDG_CACHE_HOME": str(tmp_path)}, check=True)
    assert any((tmp_path / "fastdg/compiled/fxgraph").iterdir())
