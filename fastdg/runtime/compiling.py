"""Whether `torch.compile` is used, where its code is kept, and what happens when it fails."""

import logging
import os
from collections.abc import Callable
from itertools import count
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from fastdg.common.errors import UserError, first_line, is_out_of_memory
from fastdg.common.paths import CACHE_VARIABLE, cache_folder
from fastdg.runtime.ways import Problem, Ways

log = logging.getLogger(__name__)

Function = Callable[..., Any]

MOST_VERSIONS = 64  # of one function. All stages of the views run through one, and all scoring models through another
LIMITS = "recompile_limit", "accumulated_recompile_limit"
EAGER_BACKWARD = "force_non_lazy_backward_lowering"  # so that it fails where `compiled_or` can catch it
SETTINGS = [*((torch._dynamo.config, name) for name in LIMITS), (torch._functorch.config, EAGER_BACKWARD)]

_runs = count(1)  # torch keeps the versions of this process's earlier runs, and counts them against its limits


def choose_compiling(wanted: bool | str, device: torch.device, ways: Ways) -> bool:
    if not (device.type == "cuda" if wanted == "auto" else wanted):
        return False
    _keep_compiled_code()
    most = MOST_VERSIONS * next(_runs)
    for name in LIMITS:
        setattr(torch._dynamo.config, name, max(getattr(torch._dynamo.config, name), most))
    setattr(torch._functorch.config, EAGER_BACKWARD, True)
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(1, device=device))
    except Exception as error:  # no C compiler, no Triton, or a card too old for it
        if wanted is True:
            why = _cause(error)
            raise UserError(f"torch.compile does not work here ({why}). Set train.compile=false.") from None
        ways.give_up("torch.compile", Problem(_cause(error)))
        return False
    return True


def compiled_or(function: Function, otherwise: Function, way: str, ways: Ways, **options: Any) -> Function:
    """`function` compiled with these options, until `way` is given up: here if it fails, or by a check."""
    # With the eager step's random numbers, a check can compare the two even if the backbone has dropout.
    compiled = torch.compile(function, dynamic=False, options={"fallback_random": True, **options})

    def call(*arguments: Any) -> Any:
        if way in ways.given_up:
            return otherwise(*arguments)
        try:
            return compiled(*arguments)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            problem = Problem(_cause(error))
        result = otherwise(*arguments)  # it raises too, if the fault is not the compiler's
        ways.give_up(way, problem)
        return result

    return call


def _cause(error: Exception) -> str:
    """The compiler wraps it, under a first line that says only which backend raised it."""
    return first_line(getattr(error, "inner_exception", error))


def _keep_compiled_code() -> None:
    """torch's own cache is in the temporary folder, which a cluster empties after every job."""
    if os.environ.get(CACHE_VARIABLE, default_cache_dir()) == default_cache_dir():
        folder = cache_folder() / "compiled"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            os.environ[CACHE_VARIABLE] = str(folder)
        except OSError as error:
            log.warning("cannot write to %s (%s), so compiled code is kept only for a time", folder, error.strerror)
