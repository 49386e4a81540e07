"""The baselines' keys, with DomainBed's defaults. A method that DomainBed lacks has its own paper's or code's."""

from dataclasses import dataclass

from fastdg.config.fields import at_least, below_one, between, one_of, positive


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


@dataclass
class DDAIG:
    lam: float = at_least(0, default=0.3)
    alpha: float = between(0, 1, default=0.5)
    width: int = between(1, 1024, default=64)
    warmup: int = at_least(0, default=600)


@dataclass
class JiGen:
    weight: float = at_least(0, default=0.7)
    ordered: float = between(0, 1, default=0.9)
    permutations: int = between(1, 1000, default=30)
    gray: float = between(0, 1, default=0.1)
    classify: str = one_of("all", "ordered")


@dataclass
class EISNet(JiGen):
    triplet: float = at_least(0, default=0.5)
    margin: float = at_least(0, default=2.0)
    negatives: int = at_least(1, default=256)
    queue: int = between(1, 2**16, default=1024)
    decay: float = below_one(0.999)


@dataclass
class MDSDI:
    disentangle: str = one_of("code", "paper")


@dataclass
class CrossGrad:
    eps: float = at_least(0, default=1.0)
    alpha: float = between(0, 1, default=0.5)


@dataclass
class MLDG:
    beta: float = at_least(0, default=1.0)


@dataclass
class CDANN(DANN):
    dropout: float = below_one(0.0)
    penalty: float = at_least(0, default=0.0)
    discriminator_steps: int = between(1, 1000, default=1)
    lr: float | None = positive(None)
    weight_decay: float | None = at_least(0, default=None)


@dataclass
class EpiFCR:
    features: float = at_least(0, default=2.0)
    classifier: float = at_least(0, default=0.05)
    random: float = at_least(0, default=0.1)
    warmup: int = at_least(0, default=500)


@dataclass
class MASF:
    local: float = at_least(0, default=0.005)
    margin: float = at_least(0, default=10.0)
    inner_lr: float = at_least(0, default=1e-5)
    clip: float = positive(2.0)


@dataclass
class L2AOT:
    domain: float = at_least(0, default=1.0)
    cycle: float = at_least(0, default=10.0)
    label: float = at_least(0, default=1.0)
    alpha: float = between(0, 1, default=0.5)
    width: int = between(1, 512, default=64)
    lr: float = positive(3e-4)
    warmup: int = at_least(1, default=500)


@dataclass
class MetaReg:
    warmup: int = at_least(1, default=500)
    inner_steps: int = between(1, 100, default=3)
    inner_lr: float = positive(1e-3)
    lr: float = positive(1e-5)


@dataclass
class CCSA:
    alpha: float = between(0, 1, default=0.25)
    margin: float = at_least(0, default=1.0)


@dataclass
class MMDAAE:
    width: int = between(1, 16384, default=2000)
    reconstruction: float = at_least(0, default=0.1)
    mmd: float = at_least(0, default=0.1)
    adversary: float = at_least(0, default=0.1)
    lr: float = positive(1e-4)
