"""Whether `torch.compile` is used, where its code is kept, and what happens when it fails."""

import logging
import os
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
from torch import Tensor
from torch._inductor.runtime.cache_dir_utils import default_cache_dir
from torch.utils._pytree import tree_map_only

from fastdg.common.errors import UserError, first_line, is_out_of_memory
from fastdg.common.paths import CACHE_VARIABLE, cache_folder
from fastdg.runtime.ways import Problem, Ways

log = logging.getLogger(__name__)

Function = Callable[..., Any]

MOST_VERSIONS = 64  # of one function. All stages of the views run through one, and all scoring models through another
LIMITS = "recompile_limit", "accumulated_recompile_limit"
EAGER_BACKWARD = "force_non_lazy_backward_lowering"  # so that it fails where `compiled_or` can catch it
SETTINGS = [*((torch._dynamo.config, name) for name in LIMITS), (torch._functorch.config, EAGER_BACKWARD)]

USUAL_ROWS, USUAL_VALUES = 96, 96 * 64 * 56 * 56  # DomainBed's batch, at a ResNet's first stage. Larger rows come fewer
FEWEST_ROWS = {"cuda": 2, "cpu": 16}  # torch specialises on 1, and chooses other CPU convolutions below 16
# torch keeps code apart by its options. So which kind runs never depends on what the process has compiled before.
ANY_SIZE = {"size_asserts": True}
if hasattr(torch._inductor.config.triton, "mix_order_reduction_non_strict_mode"):
    ANY_SIZE["triton.mix_order_reduction_non_strict_mode"] = True  # or layer norm's kernels change with the size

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
    """`function` compiled with these options, until `way` is given up: here if it fails, or by a check.

    Its first argument is a batch.
    """
    # With the eager step's random numbers, a check can compare the two even if the backbone has dropout.
    compiled = _for_any_batch(function, way, {"fallback_random": True, **options})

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


def _for_any_batch(function: Function, way: str, options: dict[str, Any]) -> Function:
    """One piece of code serves every size of batch. Where it cannot, a size gets code of its own."""
    for_one, for_any = (torch.compile(function, dynamic=False, options=own) for own in (options, options | ANY_SIZE))
    refused: set[int] = set()

    def call(*arguments: Any) -> Any:
        batch = arguments[0]
        if len(batch) < FEWEST_ROWS[batch.device.type] or len(batch) in refused:
            return for_one(*arguments)
        try:
            return for_any(*tree_map_only(Tensor, partial(_with_open_size, batch), arguments))
        except Exception as error:  # the code needs the number, or the compiler's choices hold only for other numbers
            if is_out_of_memory(error):
                raise
            why = _cause(error)
        result = for_one(*arguments)
        refused.add(len(batch))
        log.info("batches of %d need code of their own for %s: %s", len(batch), way, why)
        return result

    return call


def _with_open_size(batch: Tensor, values: Tensor) -> Tensor:
    """Inductor shapes its kernels for one size. Were that the first one seen, a run would depend on those before."""
    if values.shape[:1] != batch.shape[:1]:
        return values
    values = _standing_alone(values)
    usual = min(max(USUAL_VALUES // batch.shape[1:].numel(), FEWEST_ROWS[batch.device.type]), USUAL_ROWS)
    torch._dynamo.mark_dynamic(values, 0, hint_override=usual | 1)  # odd, or it may be taken for a number of channels
    return values


def _standing_alone(values: Tensor) -> Tensor:
    """The same values in no view: the compiler would specialise on its base and offset, which move with the size."""
    if not values.storage_offset():
        alias: Tensor = torch.ops.aten._unsafe_view(values, values.shape)
        return alias
    if values.requires_grad:
        return values.clone()
    rest = values.untyped_storage()[values.storage_offset() * values.element_size() :]
    return values.new_empty(0).set_(rest, 0, values.shape, values.stride())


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
