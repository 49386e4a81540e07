"""From files to updated weights: fastdg beside the baselines, and where its step's time goes."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from statistics import fmean, median

import torch
from torch.utils.flop_counter import FlopCounterMode

from bench.arms import BASELINES, PEER, Arm, Contender, Turn
from bench.baseline_data import PREFETCH
from bench.machine import CORES, matrix_rate
from bench.setting import Case, Setting, open_data
from bench.table import Figure, Row
from fastdg.common.errors import first_line
from fastdg.config.schema import as_shape
from fastdg.data.loading.batches import Batch
from fastdg.engine.trainer import Trainer
from fastdg.runtime.device import Runtime

# Further arms of fastdg's. They never cost the others their figures by failing.
OPTIONS = {"fast": "dcaug.scoring=fast", "one choice": "dcaug.per_sample=false"}  # each has ratios of its own
LEVERS = OPTIONS | {"no graph": "train.cuda_graphs=false", "decoding": "data.resident=false"}
PACS_RUN = {"steps": 5000, "evaluated images": 25 * 1588 + 1639}  # with art_painting as the target


def headline(setting: Setting) -> Case:
    return Case("pacs", setting.sizes.network, "dcaug_label")


def everything_on(setting: Setting) -> Case:
    """The baselines' dense covariances would take 2.9 GB and most of the time here, so fastdg runs it alone."""
    return Case("domainnet", setting.sizes.large, "teach_dcaug_sfa")


def cases(setting: Setting) -> list[Case]:
    first = headline(setting)
    larger = replace(first, data="domainnet") if setting.runtime.device.type == "cuda" else first
    others = [replace(first, method=method) for method in ("erm", "dcaug_domain", "sfa_a", "teach_dcaug_sfa")]
    return list(dict.fromkeys([first, replace(larger, network=setting.sizes.large), everything_on(setting), *others]))


def measure(setting: Setting, case: Case) -> Iterator[Row]:
    is_headline, title, batch = case == headline(setting), setting.title(case), setting.batch_size(case)
    sizes = setting.sizes
    names = ["fastdg", *(BASELINES if case != everything_on(setting) else ())]
    if case.method == "dcaug_label":
        names[1:1] = OPTIONS
        names += [PEER] if setting.peer and case.data == "pacs" else []
    if setting.runtime.cuda_graphs and (case.method == "dcaug_label" or case == everything_on(setting)):
        names.append("no graph")  # also for the stages, which a graph hides
    if setting.runtime.device.type == "cuda" and is_headline:
        names.append("decoding")  # the generated files are few, so they always stay on the device
    with ExitStack() as stack:
        arms = {}
        for name in names:
            config = setting.config(case, LEVERS[name]) if name in LEVERS else setting.config(case)
            try:
                arms[name] = stack.enter_context(closing(Arm(name, config, setting.peer)))
            except Exception as error:
                if name not in LEVERS:
                    raise
                yield Row(f"{title}, with {LEVERS[name]}", problem=f"failed: {first_line(error)}")
        turns, limits = _take_turns(setting, arms, sizes.rounds if case.method == "dcaug_label" else sizes.few_rounds)
        ran = {name: arm.call(Contender.what_ran) for name, arm in arms.items() if name in ("fastdg", *LEVERS)}
        evaluation = arms["fastdg"].call(Contender.evaluation_rates, sizes.rounds) if is_headline else {}

    ours = [turn.seconds for turn in turns["fastdg"]]
    step = setting.step_seconds[case] = median(ours)
    rates = [Figure(name, [batch / turn.seconds for turn in taken], "images/s") for name, taken in turns.items()]
    ratios = [
        Figure(
            f"{prefix}over {other}",
            [a.seconds / b.seconds for a, b in zip(turns[other], turns[name], strict=True)],
            "×",
        )
        for name, prefix in [("fastdg", ""), *((option, f"{option} ") for option in OPTIONS)]
        for other in turns
        if name in turns and other not in (name, *OPTIONS)
    ]
    idle = [LEVERS[name] for name in ran if name in LEVERS and ran[name] == ran["fastdg"]]
    yield Row(f"**{title}**", rates + ratios, "; ".join(f"{key} changed nothing" for key in idle), ran)
    if case.method != "dcaug_label" and case != everything_on(setting):
        return
    yield Row("… by stage", _stages(turns.get("no graph", turns["fastdg"])))
    if "no graph" not in turns:
        yield from (Row(f"… by stage, {name}", _stages(turns[name])) for name in OPTIONS if name in turns)
    on_gpu = setting.runtime.device.type == "cuda"
    memory = "peak of torch's allocator, without DALI's buffers" if on_gpu else "peak memory, without workers"
    yield Row(f"… {memory}", [Figure(name, [taken[-1].peak_bytes / 1e9], "GB") for name, taken in turns.items()])
    start = "… to the first step" + (f", compile cache {setting.compile_cache}" if setting.runtime.compiled else "")
    yield Row(start, [Figure(name, [arm.first_step], "s") for name, arm in arms.items()])
    flops = _flops_per_image(setting, case) * batch
    shares = [100 * flops / own / limit for own, limit in zip(ours, limits, strict=True)]
    rate = Figure("", [flops / own / 1e9 for own in ours], "GFLOP/s")
    yield Row("… arithmetic", [rate, Figure("of the matrix-product rate", shares, "%")])
    if evaluation:
        yield Row("… evaluation", [Figure(name, values, "images/s") for name, values in evaluation.items()])
        evaluating = PACS_RUN["evaluated images"] / median(evaluation["cached"])
        whole = arms["fastdg"].first_step + PACS_RUN["steps"] * step + evaluating
        yield Row("… 5,000 steps and PACS's evaluations", [Figure("projected", [whole / 60], "min")])


def _take_turns(setting: Setting, arms: dict[str, Arm], rounds: int) -> tuple[dict[str, list[Turn]], list[float]]:
    """Also the matrix-product rate just before each of fastdg's turns: on a shared machine it drifts."""
    # A GPU can outrun its loader, so a turn first uses up the batches that were made while the arm was waiting.
    # On a CPU the queue is full at every step, and loading is paid for in the cores that it takes from the step.
    on_gpu = setting.runtime.device.type == "cuda"
    untimed = max(4, math.ceil(PREFETCH * CORES / 3)) if on_gpu else 0
    timed = max(setting.sizes.turn, untimed)  # workers deliver in bursts, and a turn has to span them
    turns: dict[str, list[Turn]] = {name: [] for name in arms}
    limits = []
    for number in range(rounds):
        limits.append(matrix_rate(setting.runtime, rounds=1))
        for name, arm in arms.items():
            time.sleep(0.5 if on_gpu else 0.05)  # for the last arm's workers to fill their queue and rest
            turns[name].append(arm.call(Contender.turn, untimed + (number == 0), timed))
    return turns, limits


def _stages(turns: list[Turn]) -> list[Figure]:
    step = fmean(turn.seconds for turn in turns)
    shares = {stage: 100 * fmean(turn.stages[stage] for turn in turns) / step for stage in turns[0].stages}
    return [Figure(stage, [share], "%") for stage, share in (shares | {"other": 100 - sum(shares.values())}).items()]


def _flops_per_image(setting: Setting, case: Case) -> float:
    """In the convolutions and products that the step really runs, counted on the CPU."""
    config = setting.config(case, "data.batch_per_domain=1")
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # the counter does not know its fused calls
        trainer = Trainer(config, open_data(config)[1], Runtime(torch.device("cpu"), "fp32", compiled=False))
        count = trainer.shard.total
        images = torch.randint(256, (count, 3, *as_shape(config.data.image_size)), dtype=torch.uint8)
        with FlopCounterMode(display=False) as counter:
            trainer.train_step(Batch(1, images, torch.arange(count), torch.arange(count), trainer.shard))
    return float(counter.get_total_flops() / count)
