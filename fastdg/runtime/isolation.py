"""torch has some settings for the whole process. A run needs its own, and its caller's must come back."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from typing import Any

import torch
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily

from fastdg.runtime.compiling import SETTINGS


@contextmanager
def own_torch_state(on_gpu: bool) -> Iterator[None]:
    """Inside, torch computes as it does in a new process. Afterwards, all that a run changes is as it was."""
    with ExitStack() as stack:
        stack.callback(_free_memory)
        _put_back_switches(stack)
        _keep_tqdm_from_starting_a_thread(stack)
        stack.enter_context(torch.random.fork_rng([torch.cuda.current_device()] if on_gpu else []))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in ("cpu", "cuda") if on_gpu else ("cpu",):
            stack.enter_context(torch.autocast(kind, enabled=False))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        while _get_current_function_mode():  # such as a default device
            stack.enter_context(_pop_mode_temporarily())
        yield


def _put_back_switches(stack: ExitStack) -> None:
    cudnn: Any = torch.backends.cudnn
    # allow_tf32 also sets the two newer switches, so it is last here and is put back first.
    tf32 = (cudnn.conv, "fp32_precision"), (cudnn.rnn, "fp32_precision"), (cudnn, "allow_tf32")
    for owner, name in (*SETTINGS, (cudnn, "benchmark"), *tf32):
        with suppress(RuntimeError):  # torch refuses to read allow_tf32 once the newer switches differ from it
            stack.callback(setattr, owner, name, getattr(owner, name))


def _keep_tqdm_from_starting_a_thread(stack: ExitStack) -> None:
    """torch.fx and the weights' download make its bars. Even a hidden one starts a thread that never ends."""
    bar = import_module("tqdm").tqdm
    stack.callback(setattr, bar, "monitor_interval", bar.monitor_interval)
    bar.monitor_interval = 0


def _free_memory() -> None:
    gc.collect()  # a run's models are in cycles
    torch.cuda.empty_cache()
