"""Counts the arithmetic and the memory traffic of the step as a GPU runs it, and estimates an H100's time from them.

No value and no clock is read, so the null GPU gives the same counts as a real one.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import conv_flop_count, flop_registry

from bench.setting import Case, Setting, open_data
from bench.table import Figure, Row
from fastdg.common.tracking import Work, tracked_by
from fastdg.engine.start_up import start_up
from fastdg.engine.trainer import Trainer
from fastdg.engine.trials import trial_batch
from fastdg.runtime.device import choose_runtime

# What a large kernel is taken to reach: 60% of an H100 SXM's 989 TFLOP/s in bf16, and 80% of its 3.35 TB/s.
FLOP_RATE, BYTE_RATE = 0.6 * 989e12, 0.8 * 3.35e12
LEAST_SECONDS = 2e-6  # of any kernel in a graph
VARIANTS = {
    "a choice for each image": "dcaug.per_sample=true",
    "one choice a batch": "dcaug.per_sample=false",
    "an eighth of the batch": "data.batch_per_domain=4",  # what one of eight GPUs has
}
STAGES = {
    "weak view": "views",
    "wider view": "views",
    "selection": "scoring",
    "objective": "forward",
    "EMA": "optimiser",
}


@dataclass
class Count:
    kernels: int = 0
    flops: float = 0
    bytes: float = 0
    seconds: float = 0  # on an H100

    def add(self, flops: float, moved: float) -> None:
        """A kernel takes as long as the slower of its arithmetic and its traffic."""
        self.kernels, self.flops, self.bytes = self.kernels + 1, self.flops + flops, self.bytes + moved
        self.seconds += max(flops / FLOP_RATE, moved / BYTE_RATE, LEAST_SECONDS)


class Counter(TorchDispatchMode):
    """Sees what the libraries are asked for, also by compiled code. Each tensor is taken to be read or written once."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts: dict[str, Count] = defaultdict(Count)
        self.stage = "other"

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        name = op.overloadpacket.__name__
        if op.is_view or name.startswith(("empty", "new_empty", "_unsafe_view", "set_", "_reinterpret", "_record")):
            return result
        flops = 0
        if op.overloadpacket in flop_registry:
            flops = flop_registry[op.overloadpacket](*args, **kwargs, out_val=result)
        elif name == "cudnn_convolution_relu":
            flops = conv_flop_count(args[0].shape, args[1].shape, result.shape)
        if name == "convolution_backward":  # a kernel for the input's gradient, and another for the weight's
            gradient, x, weight = args[:3]
            wanted = [pair for pair in ((weight, result[0]), (x, result[1])) if pair[1] is not None]
            for pair in wanted:
                self.counts[self.stage].add(flops / len(wanted), _bytes((gradient, pair)))
            return result
        schema = op._schema.arguments
        changed = [value for value, given in zip(args, schema, strict=False) if given.is_write]
        if moved := _bytes((args, kwargs, changed or (None if "out" in kwargs else result))):
            self.counts[self.stage].add(flops, moved)
        return result

    @contextmanager
    def following(self, work: Work) -> Iterator[None]:
        self.stage = STAGES.get(work.name, work.name)
        yield
        self.stage = "other"

    @contextmanager
    def with_generated_kernels(self) -> Iterator[None]:
        run: Any = CachingAutotuner.run

        def counted(kernel: Any, *args: Any, **options: Any) -> Any:
            names = kernel.triton_meta["signature"]
            twice = [value for value, name in zip(args, names, strict=False) if name.startswith("in_out")]
            self.counts[self.stage].add(0, _bytes((args, twice)))
            return run(kernel, *args, **options)

        with patch.object(CachingAutotuner, "run", counted):
            yield


def count_step(trainer: Trainer) -> dict[str, Count]:
    batch, counter = trial_batch(trainer, step=2), Counter()
    start_up(trainer, trainer.steps_left)
    with tracked_by(counter.following), counter.with_generated_kernels(), counter:
        trainer.train_step(batch)
    return counter.counts


def measure(setting: Setting) -> Iterator[Row]:
    case = Case("domainnet", setting.sizes.large, "dcaug_label")
    if setting.runtime.device.type != "cuda":
        yield Row("the compiled step's traffic", problem="not counted: it needs a GPU, or the null GPU")
        return
    for variant, key in VARIANTS.items():
        config = setting.config(case, key, "train.cuda_graphs=false")  # a replay would hide its kernels
        trainer = Trainer(config, open_data(config)[1], choose_runtime(config.train))
        counts = count_step(trainer)
        total = Count(*map(sum, zip(*(vars(count).values() for count in counts.values()), strict=True)))
        rate = Figure("estimated", [trainer.shard.total / total.seconds], "images/s")
        ran = {"fastdg": {"ways": trainer.runtime.ways.taken, "given_up": list(trainer.runtime.ways.given_up)}}
        yield Row(f"counted: {setting.title(case)}, {variant}", [*_figures(total), rate], what_ran=dict(ran))
        yield from (Row(f"… {stage}", _figures(count)) for stage, count in counts.items())


def _figures(count: Count) -> list[Figure]:
    return [
        Figure("launches", [count.kernels], "kernels"),
        Figure("arithmetic", [count.flops / 1e12], "TFLOP"),
        Figure("traffic", [count.bytes / 1e9], "GB"),
        Figure("on an H100", [count.seconds * 1e3], "ms"),
    ]


def _bytes(tree: Any) -> int:
    """An expanded tensor is read from a smaller storage."""
    tensors = (each for each in tree_leaves(tree) if isinstance(each, Tensor) and each.is_cuda)
    return sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors)
