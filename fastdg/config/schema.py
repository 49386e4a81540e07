"""Every key, with its type, default and allowed values. docs/config.md says what each one means."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from fastdg.config.declared import ADDONS, BASELINES, METHODS, SWITCHES
from fastdg.config.fields import at_least, auto_or_bool, below_one, between, bounded, one_of, only_with, positive, share
from fastdg.config.presets import DOMAINBED, METHOD_PARTS, PRESETS, is_domainbeds
from fastdg.config.spelling import COMPOSED
from fastdg.config.tuning import Tuning, parse_tuning

T = TypeVar("T")
Size = int | list[int]  # a square's side, or [height, width]

LAYOUTS = ("domainbed", "dassl", "lists", "table", "parquet", "webdataset", "single", "nested")  # for any data
WILDS_LAYOUTS = ("camelyon17", "iwildcam", "fmow", "rxrx1")
SMALL_BACKBONES = ("digits_cnn", "mnist_cnn", "mnist_cnn_red_green")  # those of models/small.py, with no batch norm
CRITERIA = ("accuracy", "balanced_accuracy", "macro_f1", "worst_domain", "loss", "mean_average_precision")


def as_shape(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


@dataclass
class DataConfig:
    root: str | None = None
    layout: str = one_of("auto", "folders", *LAYOUTS, *WILDS_LAYOUTS, *COMPOSED)
    columns: dict[str, str] | None = None
    parts: dict[str, str] | None = None
    legend: str | None = None
    encoding: str | None = field(default=None, kw_only=True)
    group_pattern: str | None = None
    sources: list[str] | None = None
    target: str | list[str] | None = None
    rename: dict[str, str] | None = None
    min_overlap: float = between(0, 1, default=0.5)
    min_domain_size: int | None = at_least(1, default=None)
    small_domains: str = one_of("pool", "drop")
    pixels: str = one_of("viewer", "plain", "channels")
    pixel_range: list[float] | None = None
    strict: bool = False
    bad_limit: float = between(0, 1, default=0.2)
    split: str = one_of("domainbed", "official", "stratified")
    copies: str | None = field(default=None, kw_only=True, metadata={"choices": ("near", "identical", "ignore", None)})
    image_size: Size = between(8, 4096, default=224)  # noqa: RUF009 (the default is a number)
    batch_per_domain: int = between(1, 2**16, default=32)
    holdout: float = bounded(0.2, "above 0 and below 1", lambda value: 0 < value < 1)
    backend: str = one_of("auto", "dali", "torch")
    threads: int | None = between(1, 1024, default=None)
    cache_gb: float | None = at_least(0, default=None)
    resident: bool | str = auto_or_bool()
    fit: str = one_of("squash", "pad", "crop")
    balance: str = one_of("none", "classes")
    multilabel: bool = False
    separator: str | None = None
    added: list[str] | None = None
    sampling: str = one_of("domains", "images")
    domains_per_step: int | None = at_least(1, default=None)
    uncertain: str = one_of("refuse", "absent", "present", "drop")
    odd_classes: str = one_of("refuse", "keep")
    integer_labels: bool = False
    replacement: bool = True

    @property
    def is_wilds(self) -> bool:
        return self.layout in WILDS_LAYOUTS

    @property
    def takes_every_source(self) -> bool:
        return self.sampling == "domains" and self.domains_per_step is None

    def domains_in_step(self, sources: int) -> int:
        """How many times a step takes `batch_per_domain` images. With `images`, all the sources count as one."""
        return 1 if self.sampling == "images" else self.domains_per_step or sources

    @property
    def pixels_per_image(self) -> int:
        return math.prod(as_shape(self.image_size))

    @property
    def targets(self) -> list[str]:
        return [self.target] if isinstance(self.target, str) else self.target or []


@dataclass
class AugmentConfig:
    crop: bool = True
    crop_area: float = between(0.01, 1, default=0.7)
    flip: float = between(0, 1, default=0.5)
    jitter: float = between(0, 0.5, default=0.3)
    gray: float = between(0, 1, default=0.1)
    policy: str = one_of("none", "trivial", "randaugment", "autoaugment")
    space: str = one_of("wider", "wide", "default")
    num_ops: int = between(1, 16, default=1)
    magnitude: int = between(0, 30, default=9)
    quarter_turns: bool = False
    exclude: list[str] | None = None


@dataclass
class ModelConfig:
    name: str = "resnet50.tv_in1k"
    pretrained: bool | str = True
    dropout: float = below_one(0.0)
    freeze_bn: bool = True
    feature_scale: float | None = positive(None)
    tune: str = "all"
    init: str | None = None
    backbones: int = between(1, 2, default=1)
    standardize: bool = False
    head: str = one_of("linear", "text")
    prompt: str = only_with("head", "text", field(default="a photo of a CLASS."))

    @property
    def has_head(self) -> bool:
        """Whether the head knows the classes before it has seen an image."""
        return bool(self.init) or self.head == "text"

    @property
    def tuning(self) -> Tuning:
        return parse_tuning(self.tune)


@dataclass
class LoRAConfig:
    rank: int = between(1, 1024, default=4)
    alpha: float | None = positive(None)


@dataclass
class ProbeConfig:
    enabled: bool = False
    l2: float = positive(1e-3)
    images: int | None = at_least(2, default=None)
    views: int = between(0, 64, default=0)


@dataclass
class DistillConfig:
    teacher: str | None = None
    unlabelled: list[str] | None = None
    answers: int = between(1, 10**8, default=10_000)
    temperature: float = positive(1.0)


@dataclass
class TrainConfig:
    steps: int = between(0, 10**9, default=5000)
    head_warmup: int = at_least(0, default=0)
    retrain: bool = False
    variant: int = between(0, 2**31, default=0)
    eval_every: int = at_least(1, default=200)
    log_every: int = at_least(1, default=50)
    checkpoint_every: int | None = at_least(1, default=None)
    micro_batch: int | None = at_least(1, default=None)
    device: str = one_of("auto", "cpu", "cuda")
    precision: str = one_of("auto", "fp32", "bf16", "fp16")
    compile: bool | str = auto_or_bool()
    cuda_graphs: bool | str = auto_or_bool()
    profile: bool = False
    tensorboard: bool = False
    wandb: bool = False
    minutes: float | None = between(0.1, 10**6, default=None)
    share_frozen: bool = True
    select_by: str = one_of(*CRITERIA, "present_macro_f1", "worst_region")
    full_weight_at: int = at_least(1, default=1)
    record_target: bool = False
    stop_at: int | None = at_least(1, default=None)

    @property
    def last_step(self) -> int:
        return min(self.steps, self.stop_at or self.steps)


@dataclass
class OptimConfig:
    name: str = one_of("adam", "adamw", "sgd")
    lr: float = positive(5e-5)
    backbone_lr_scale: float = at_least(0, default=1.0)
    weight_decay: float = at_least(0, default=0.0)
    momentum: float = below_one(0.9)
    beta1: float = below_one(0.9)
    beta2: float = below_one(0.999)
    schedule: str = one_of("constant", "cosine", "step")
    warmup: int = at_least(0, default=0)
    layer_decay: float = share(1.0)
    step_size: int = only_with("schedule", "step", at_least(1, default=1000))
    step_factor: float = only_with("schedule", "step", share(0.1))


@dataclass
class DCAugConfig:
    reward: str = one_of("none", "label", "domain", "mixed", "mixed_ema")
    lam: float = between(0, 1, default=0.5)
    per_sample: bool = True
    scoring: str = one_of("exact", "fast")
    domain_model: str = "auto"
    domain_pretrained: bool | str = "auto"
    domain_lr: float | None = positive(None)

    @property
    def needs_domains(self) -> bool:
        return self.reward in ("domain", "mixed", "mixed_ema")


@dataclass
class TeacherConfig:
    decay: float = below_one(0.999)
    final: bool = False


@dataclass
class ObjectiveConfig:
    name: str = "erm"
    options: dict[str, str] | None = None

    @property
    def is_own(self) -> bool:
        return self.name not in ("erm", *BASELINES)

    @property
    def is_domainbeds(self) -> bool:
        return is_domainbeds(self.name)

    @property
    def plugin(self) -> str:
        """Where its class is, as MODULE:Name."""
        name = self.name.removeprefix(f"{DOMAINBED}:")
        return f"{DOMAINBED}.algorithms:{name}" if self.is_domainbeds and ":" not in name else name


@dataclass
class HooksConfig:
    operations: list[str] | None = None
    reward: str | None = None
    loss: str | None = None
    options: dict[str, str] | None = None
    callbacks: list[str] | None = None


@dataclass
class SFAConfig:
    enabled: bool = False
    alpha: bool = True
    beta: bool = True
    adaptive: bool = False
    sigma: float = at_least(0, default=1.0)
    sigma_beta: float | None = at_least(0, default=None)
    sigma_is: str = one_of("variance", "deviation")
    distribution: str = one_of("normal", "laplace", "uniform")
    layer: str = "auto"
    gamma: float = at_least(0, default=1.0)
    warmup: int = at_least(0, default=500)
    update_every: int = at_least(1, default=12)
    discount: float = between(0, 0.95, default=0.3)
    covariance_of: str = one_of("clean", "noisy")
    noisy_updates_bn: bool = False


def _with_each_methods_keys(schema: type[T]) -> type[T]:
    for name, method in METHODS.items():
        schema.__annotations__[name] = method.Keys
        setattr(schema, name, field(default_factory=method.Keys))
    return schema


@dataclass
@_with_each_methods_keys
class Config:
    method: str = one_of(*PRESETS)
    seed: int = between(0, 2**32 - 1, default=0)
    out: str | None = None
    data: DataConfig = field(default_factory=DataConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    lora: LoRAConfig = field(default_factory=LoRAConfig, kw_only=True)
    probe: ProbeConfig = field(default_factory=ProbeConfig, kw_only=True)
    distill: DistillConfig = field(default_factory=DistillConfig, kw_only=True)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    dcaug: DCAugConfig = field(default_factory=DCAugConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    sfa: SFAConfig = field(default_factory=SFAConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    hooks: HooksConfig = field(default_factory=HooksConfig)

    def __post_init__(self) -> None:
        self.unsized: tuple[str, ...] = ()  # the keys that are `auto` and wait for the data. Not a key itself
        self.chosen: tuple[str, ...] = ()  # and those to which the run has given a value on its own device
        self.given: frozenset[str] = frozenset()  # the keys that the user has set, and not a shipped config
        self.former: dict[str, Any] = {}  # where this very command gave a key another value in an earlier release
        self.stored_in: Path | None = None  # the run whose config.yaml this was read from

    @property
    def training_seed(self) -> int:
        """The seed of all that training draws. The split and the initial weights follow from `seed` alone."""
        return self.seed + (self.train.variant << 32)

    @property
    def method_warmup(self) -> int:
        """The steps before a baseline starts, for those that wait."""
        return getattr(self.keys_of(self.objective.name), "warmup", 0)

    @property
    def starts_trained(self) -> bool:
        """Whether the model has a trained head before its first step. It is then evaluated as step 0."""
        return self.probe.enabled or self.model.has_head

    @property
    def has_plain_probe(self) -> bool:
        """Whether its probe, if it has one, goes by whole images alone."""
        return not (self.probe.views or self.model.head == "text")

    @property
    def tied_to_length(self) -> str | None:
        """The setting, if any, by which a longer run is not this one continued."""
        if self.optim.schedule == "cosine":
            return f"optim.schedule={self.optim.schedule}"
        if self.train.stop_at:
            return f"train.stop_at={self.train.stop_at}"
        return "train.retrain=true" if self.train.retrain else None

    @property
    def hooks_in_use(self) -> list[tuple[str, str]]:
        """The key and the name of each hook that changes what this run trains."""
        named = [("hooks.operations", name) for name in self.hooks.operations or ()]
        named += [("hooks.reward", self.hooks.reward or ""), ("hooks.loss", self.hooks.loss or "")]
        return [(key, name) for key, name in named if name and not self.ignores(key)]

    @property
    def plugins_that_train(self) -> list[str]:
        return [self.objective.plugin] * self.objective.is_own + [name for _, name in self.hooks_in_use]

    def follows_domainbed(self, follows: str) -> bool:
        """For a baseline that WILDS has too, in another form."""
        return not self.data.is_wilds if follows == "auto" else follows == "domainbed"

    def keys_of(self, method: str) -> Any:
        return getattr(self, method) if method in METHODS else None

    def has(self, method: str) -> bool:
        """Whether the run has that baseline or add-on."""
        if switch := SWITCHES.get(method):
            return bool(getattr(self.keys_of(method), switch.name) != switch.default)
        return method == self.objective.name

    def addons_with(self, hook: str) -> list[str]:
        """The titles of the run's add-ons that define that method of `Addon`."""
        return [addon.title for name, addon in ADDONS.items() if hook in addon.defines and self.has(name)]

    def ignores(self, key: str) -> bool:
        """Whether the key belongs to a part that this run does not have."""
        section, _, name = key.partition(".")
        if key.endswith(".enabled") or (key in METHOD_PARTS and section != "hooks"):
            return False  # these decide which parts it has
        if key.startswith("hooks.options"):
            return not self.hooks_in_use
        keys = getattr(self, section, None)
        if (item := getattr(keys, "__dataclass_fields__", {}).get(name)) and "only_with" in item.metadata:
            other, value = item.metadata["only_with"]
            return bool(getattr(keys, other) != value)
        if section in METHODS:
            return not self.has(section)
        has_dcaug = self.dcaug.reward != "none"
        has = {
            "data.added": bool(self.data.added),
            "augment.exclude": self.augment.policy != "none",
            "dcaug": has_dcaug,
            "teacher": (has_dcaug or self.teacher.final or bool(self.hooks.loss)) and not self.addons_with("average"),
            "sfa": self.sfa.enabled,
            "lora": self.model.tuning.kind == "lora",
            "probe": self.probe.enabled,
            "distill": bool(self.distill.teacher),
            "objective": self.objective.is_own,
            "hooks.operations": self.augment.policy in ("trivial", "randaugment"),
            "hooks.reward": has_dcaug,
        }
        return not has.get(key, has.get(section, True))
