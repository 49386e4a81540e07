"""The baselines' keys, with DomainBed's defaults. MixStyle, which DomainBed lacks, has its own paper's."""

from dataclasses import dataclass

from fastdg.config.fields import at_least, between, positive


@dataclass
class Alignment:
    gamma: float = at_least(0, default=1.0)


@dataclass
class IRM:
    lam: float = at_least(0, default=100.0)
    anneal: int = at_least(0, default=500)


@dataclass
class GroupDRO:
    eta: float = at_least(0, default=0.01)


@dataclass
class DANN:
    lam: float = at_least(0, default=1.0)
    width: int = between(1, 16384, default=256)
    depth: int = between(1, 16, default=3)


@dataclass
class Mixup:
    alpha: float = positive(0.2)


@dataclass
class MixStyle:
    p: float = between(0, 1, default=0.5)
    alpha: float = positive(0.1)
    layers: list[str] | None = None
    eps: float | None = positive(None)


@dataclass
class RSC:
    feature_drop: float = between(0, 1, default=1 / 3)
    batch_drop: float = between(0, 1, default=1 / 3)


@dataclass
class SagNet:
    lam: float = at_least(0, default=0.1)
