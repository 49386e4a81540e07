"""Draws the stages of the weak view, and of the policy that goes on top of it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.transforms import AutoAugment, AutoAugmentPolicy

from fastdg.augment.operations import OPERATIONS, Function
from fastdg.augment.spaces import STEPS, Range, search_space
from fastdg.augment.stages import Stage, apply
from fastdg.common.errors import UserError, suggest
from fastdg.config.schema import AugmentConfig, Size

Rng = np.random.Generator

JITTER = ("Brightness", "Contrast", "Color", "Hue")
IMAGENET = AutoAugment(AutoAugmentPolicy.IMAGENET).policies  # each is twice (operation, probability, level)
AUTOAUGMENT_LEVELS = 10


def draw_weak(config: AugmentConfig, count: int, rng: Rng) -> list[Stage]:
    """Flip, colour jitter in each image's own order, grey, quarter turns. The loader has already cropped."""
    stages = _sometimes("Flip", config.flip, count, rng)
    if config.jitter:
        for column in rng.random((count, len(JITTER))).argsort(axis=1).T.tolist():
            stages.append(Stage(JITTER, [JITTER[i] for i in column], rng.uniform(-config.jitter, config.jitter, count)))
    stages += _sometimes("Gray", config.gray, count, rng)
    if config.quarter_turns:
        stages.append(Stage(("Rotate",), ["Rotate"] * count, 90 * rng.integers(4, size=count).astype(np.float64)))
    return stages


def pool_of(config: AugmentConfig, size: Size, own: Iterable[str] = ()) -> dict[str, Range]:
    """The operations that the policy draws from."""
    space = search_space(config.space, size, own) | ({"Invert": Range()} if config.policy == "autoaugment" else {})
    for op in config.exclude or ():
        if op not in (known := [*OPERATIONS, *own]):
            raise UserError(f"augment.exclude has '{op}', which is no operation. {suggest(op, known)}")
    return {op: each for op, each in space.items() if op not in (config.exclude or ())} or {"Identity": Range()}


def draw_policy(
    config: AugmentConfig, size: Size, count: int, rng: Rng, own: Mapping[str, Function] | None = None
) -> list[Stage]:
    """`own` are a user's operations, which join the pool."""
    own = own or {}
    if config.policy == "none":
        return []
    space = pool_of(config, size, own)
    if config.policy == "autoaugment":
        return _autoaugment(space, count, rng)

    names = list(space)
    stages = []
    for _ in range(config.num_ops if config.policy == "randaugment" else 1):
        ops = [names[i] for i in rng.integers(len(names), size=count).tolist()]
        if config.policy == "randaugment":
            shares = np.full(count, config.magnitude / (STEPS - 1))
        elif config.space == "wider":
            shares = rng.random(count)
        else:
            shares = rng.integers(STEPS, size=count) / (STEPS - 1)
        stages.append(replace(_stage(space, ops, shares, rng), own=own))
    return stages


def wider(images: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Makes DCAug's wider view: each image gets one random operation, at a random and often extreme magnitude.

    Args:
        images: uint8, `[B, 3, H, W]`, on any device.
        generator: A CPU generator for the draws. Without one, they follow torch's seed.

    Returns:
        The new images, with the same shape and type.
    """
    rng = np.random.default_rng(int(torch.randint(2**62, (), generator=generator, device="cpu")))
    (stage,) = draw_policy(AugmentConfig(policy="trivial"), min(images.shape[-2:]), len(images), rng)
    return apply(images, stage.ops, stage.magnitudes.tolist())


def _sometimes(op: str, probability: float, count: int, rng: Rng) -> list[Stage]:
    ops = [op if draw < probability else "Identity" for draw in rng.random(count).tolist()]
    return [Stage(("Identity", op), ops, np.zeros(count))] if probability else []


def _stage(space: dict[str, Range], ops: list[str], shares: NDArray[np.float64], rng: Rng) -> Stage:
    draws = zip(ops, shares.tolist(), (rng.random(len(ops)) < 0.5).tolist(), strict=True)
    return Stage(tuple(space), ops, np.array([space[op].at(share, negate) for op, share, negate in draws], np.float64))


def _autoaugment(space: dict[str, Range], count: int, rng: Rng) -> list[Stage]:
    chosen = [IMAGENET[i] for i in rng.integers(len(IMAGENET), size=count)]
    stages = []
    for entries in zip(*chosen, strict=True):
        ops = [op if rng.random() < probability and op in space else "Identity" for op, probability, _ in entries]
        shares = np.array([(level or 0) / (AUTOAUGMENT_LEVELS - 1) for _, _, level in entries])
        stages.append(_stage(space | {"Identity": Range()}, ops, shares, rng))
    return stages
