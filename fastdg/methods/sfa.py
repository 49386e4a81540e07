"""SFA (Li et al., ICCV 2021): noise on one layer's features, in training only, shaped by each class's covariance."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastdg.common.errors import suggest
from fastdg.common.tracking import tracked
from fastdg.config.schema import SFAConfig
from fastdg.kernels.dispatch import use_triton
from fastdg.kernels.noise import DISTRIBUTIONS, Noise, check_noise, fused_add_noise
from fastdg.models.task import Task
from fastdg.models.transforms.cutting import Layer
from fastdg.runtime.ranks import ALONE, Shard

NEGLIGIBLE = 1e-4  # the share of Σ_c that may be dropped
FREE = 2**30  # the age of a slot that holds no row


def add_noise(z: Tensor, xi: Tensor | None, noise: Noise, channel_dim: int) -> Tensor:
    """Equations 4 to 6: ẑ = α ⊙ z + β + ξ. α and β are drawn for each element, and ξ [N, K] is given."""
    z_hat = z.to(torch.promote_types(z.dtype, torch.float32))
    if noise.alpha_deviation:
        alpha = 1 + noise.alpha_deviation * unit_noise(z, noise.distribution)
        z_hat = z_hat * alpha
    if noise.beta_deviation:
        beta = noise.beta_deviation * unit_noise(z, noise.distribution)
        z_hat = z_hat + beta
    if xi is not None:
        z_hat = z_hat + _per_pixel(xi, z.ndim, channel_dim)
    return z_hat.to(z.dtype)


def unit_noise(like: Tensor, distribution: str) -> Tensor:
    """Draws with mean 0 and variance 1."""
    if distribution == "normal":
        return torch.randn(like.shape, device=like.device)
    uniform = 2 * torch.rand(like.shape, device=like.device) - 1 + 2**-24  # never exactly ±1
    if distribution == "uniform":
        return math.sqrt(3) * uniform
    return -math.sqrt(0.5) * uniform.sign() * torch.log1p(-uniform.abs())


def noisy_loss(logits: Tensor, labels: Tensor, gamma: float, task: Task) -> Tensor:
    """The second term of equation 10, from the logits through ẑ. The first term is the run's objective."""
    return gamma * task.loss(logits, labels)


def uses_kernel(device: torch.device) -> bool:
    """A GPU does `add_noise` in one Triton kernel, but only while that kernel agrees with the equations above."""
    return use_triton(check_noise, device, add_noise)


class ClassCovariance(nn.Module):
    """Every class's running covariance Σ_c, kept as factors.

    Σ_c is nearly always singular and, stored densely, large. So one pool keeps the centred rows of past windows. With
    A_c a class's rows, each weighted for its age, Σ_c = A_cᵀ A_c, and A_cᵀ ε is an exact draw from N(0, Σ_c).
    """

    rows: Tensor  # [R, K], centred and divided by √(n − 1)
    owner: Tensor  # [R], the row's class
    age: Tensor  # [R], how often that class has been updated since

    def __init__(self, channels: int, classes: int, discount: float) -> None:
        super().__init__()
        self.classes, self.discount = classes, discount
        self.windows = math.ceil(math.log(NEGLIGIBLE, discount)) if discount else 1  # 8 at the paper's 0.3
        self.register_buffer("rows", torch.zeros(0, channels))
        self.register_buffer("owner", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("age", torch.zeros(0, dtype=torch.int64))

    def update(self, features: Tensor, labels: Tensor) -> None:
        """Equation 7: Σ_c ← discount · Σ_c + (1 − discount) · Cov(class c in this window), from features [W, K].

        A class with fewer than two samples in the window keeps its Σ_c. New rows replace the oldest.
        """
        self.reserve(len(labels))
        features = features.to(self.rows.dtype)
        member = labels == torch.arange(self.classes, device=labels.device)[:, None]  # [C, W]
        count = member.sum(dim=1)
        mean = member.to(features.dtype) @ features / count.clamp(min=1)[:, None]
        updated = count >= 2

        self.age.add_(updated[self.owner]).clamp_(max=FREE)
        slots = self.age.argsort(descending=True, stable=True)[: len(labels)]
        self.rows.index_copy_(0, slots, (features - mean[labels]) / (count[labels, None] - 1).clamp(min=1).sqrt())
        self.owner.index_copy_(0, slots, labels)
        self.age.index_copy_(0, slots, torch.where(updated[labels], 0, FREE))

    def sample(self, labels: Tensor, epsilon: Tensor | None = None) -> Tensor:
        """Equation 8: ξ_c ~ N(0, Σ_c), as [N, K]. A class has one draw. `epsilon` [R] is standard normal."""
        if epsilon is None:
            epsilon = torch.randn(len(self.rows), device=self.rows.device)
        # A product, not a scatter-add: it needs no atomics, so the same ε always gives the same ξ.
        return ((labels[:, None] == self.owner) * (self._weights() * epsilon)).to(self.rows.dtype) @ self.rows

    def matrix(self, label: int) -> Tensor:
        """Σ_c [K, K], for inspection. Training never forms it."""
        factor = self.rows * (self._weights() * (self.owner == label))[:, None]
        return factor.T @ factor

    def reserve(self, window: int) -> None:
        """Makes room for windows of that many rows. From then on, no update changes a shape or an address."""
        # A rare class is updated only when it has two samples, so it holds up to two rows more than its share.
        self._grow(self.windows * (window + 2 * self.classes))

    def _weights(self) -> Tensor:
        return ((1 - self.discount) * self.discount ** self.age.float()).sqrt()

    def _grow(self, slots: int) -> None:
        self.rows = _padded(self.rows, slots)
        self.owner = _padded(self.owner, slots)
        self.age = _padded(self.age, slots, FREE)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name, empty in (("rows", 0), ("owner", 0), ("age", FREE)):
            if prefix + name in state_dict:
                self._grow(len(state_dict[prefix + name]))
                state_dict[prefix + name] = _padded(state_dict[prefix + name], len(self.rows), empty)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class NoisePlan(NamedTuple):
    """What the host decides for one batch."""

    shard: Shard
    update_from: int  # how many of the newest rows update Σ, if this batch completes a window, and otherwise 0
    epsilon: Tensor | None  # standard normal, for ξ. None leaves it to torch's generator


class SFA(nn.Module):
    """SFA's feature noise. Call it as `sfa(z, labels)`, or attach it to a layer of any model.

    It is the identity in eval mode, and its `state_dict` holds the covariances.

    Args:
        channels: The number of channels of the feature, K.
        classes: The number of classes.
        sigma: The variance of α, and of β unless `sigma_beta` is given. 0 turns a term off.
        adaptive: Whether to add ξ, which follows each class's covariance (SFA-A), or only α and β (SFA-S).
        update_every: How many batches go into one update of the covariances.
        discount: The weight of the old covariance in an update.
        sigma_beta: The variance of β.
        distribution: That of α and β: `normal`, `laplace` or `uniform`.
        covariance_of: `clean` follows z, as the paper's equation 7 does. `noisy` follows α ⊙ z + β, as its
            algorithm 1 does.
        channel_dim: The dimension that holds the channels, if it is not the usual one.
    """

    window: Tensor  # [W, K]: the latest spatial means. Each batch pushes the oldest out, so that no shape changes
    window_labels: Tensor  # [W]

    def __init__(
        self,
        channels: int,
        classes: int,
        sigma: float = 1.0,
        adaptive: bool = True,
        update_every: int = 8,
        discount: float = 0.3,
        *,
        sigma_beta: float | None = None,
        distribution: str = "normal",
        covariance_of: str = "clean",
        channel_dim: int | None = None,
    ) -> None:
        super().__init__()
        sigma_beta = sigma if sigma_beta is None else sigma_beta
        if not (sigma >= 0 and sigma_beta >= 0):
            raise ValueError(f"sigma is a variance and cannot be negative: {sigma}, {sigma_beta}")
        if update_every < 1 or not 0 <= discount < 1:
            raise ValueError(f"update_every must be at least 1 and discount in [0, 1), not {update_every}, {discount}")
        if distribution not in DISTRIBUTIONS:
            raise ValueError(f"unknown distribution '{distribution}'. {suggest(distribution, DISTRIBUTIONS)}")
        if covariance_of not in ("clean", "noisy"):
            raise ValueError(f"covariance_of must be 'clean' or 'noisy', not {covariance_of!r}")

        self.channels, self.channel_dim = channels, channel_dim
        self.update_every, self.covariance_of = update_every, covariance_of
        self.noise = Noise(math.sqrt(sigma), math.sqrt(sigma_beta), distribution)
        self.covariance = ClassCovariance(channels, classes, discount) if adaptive else None
        self.register_buffer("window", torch.zeros(0, channels))
        self.register_buffer("window_labels", torch.zeros(0, dtype=torch.int64))
        # What has yet to count toward Σ. These are not buffers, because deciding to update must not read the device.
        self.window_batches = self.window_rows = 0
        self._attached: tuple[nn.Module, nn.Module] | None = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # it counts batches, and each count would recompile
    def forward(
        self, z: Tensor, labels: Tensor, plan: NoisePlan | None = None, set_aside: list[Tensor] | None = None
    ) -> Tensor:
        """Gives ẑ, and counts the batch toward the covariances.

        Args:
            z: Feature maps `[N, K, H, W]`, tokens `[N, T, K]` or vectors `[N, K]`.
            labels: Their classes, `[N]`.
            plan: For `fastdg train`, which plans a step before it runs it.
            set_aside: For a micro-batch. Its spatial means are added to this list, and not yet counted.
        """
        if not self.training:
            return z
        dim = self._channel_dim(z, labels)
        if self.covariance is None:
            return self._add_noise(z, None, dim)

        plan = plan or self.plan(ALONE.shard(len(z)))
        followed = z if self.covariance_of == "clean" else self._add_noise(z, None, dim)
        with tracked("covariance"), torch.no_grad(), torch.autocast(z.device.type, enabled=False):
            means = _spatial_mean(followed, dim)
            if set_aside is None:
                self.observe(means, labels, plan)  # algorithm 1's order: a batch counts before its ξ is drawn
            else:
                set_aside.append(means)
            xi = self.covariance.sample(labels, plan.epsilon)
        if self.covariance_of == "clean":
            return self._add_noise(z, xi, dim)
        return (followed + _per_pixel(xi, z.ndim, dim)).to(z.dtype)

    def plan(self, shard: Shard, rng: np.random.Generator | None = None) -> NoisePlan:
        """Counts the next batch. This is apart from `forward` because a replayed CUDA graph runs no Python."""
        if self.covariance is None:
            return NoisePlan(shard, 0, None)
        rows = self.window_rows + shard.total
        self._grow(rows)
        self.window_batches = (self.window_batches + 1) % self.update_every
        self.window_rows = rows if self.window_batches else 0
        epsilon = torch.from_numpy(rng.standard_normal(len(self.covariance.rows), np.float32)) if rng else None
        return NoisePlan(shard, 0 if self.window_batches else rows, epsilon)

    def observe(self, means: Tensor, labels: Tensor, plan: NoisePlan) -> None:
        """Adds every process's spatial means to the window, and updates Σ if that completes it."""
        for window, own in ((self.window, means), (self.window_labels, labels)):
            newest = plan.shard.gather(own)
            window.copy_(torch.cat([window[len(newest) :], newest]))
        if self.covariance and plan.update_from:
            self.covariance.update(self.window[-plan.update_from :], self.window_labels[-plan.update_from :])

    def reserve(self, rows: int) -> None:
        """Makes room for a window of that many rows, after which no buffer changes its shape or its address."""
        if self.covariance:
            self._grow(rows)
            self.covariance.reserve(rows)

    def attach(self, model: nn.Module, layer: str) -> Self:
        """Names the module of `model` whose output gets the noise inside `noisy`. The model itself stays as it is."""
        modules = dict(model.named_modules(remove_duplicate=False))
        if layer not in modules:
            raise ValueError(f"unknown layer '{layer}'. {suggest(layer, filter(None, modules))}")
        self._attached = model, modules[layer]  # in a tuple, or they would be part of this module
        return self

    @contextmanager
    def noisy(self, labels: Tensor) -> Iterator[None]:
        """A call of the attached model inside this block goes through ẑ, and leaves batch norm's statistics alone."""
        if self._attached is None:
            raise RuntimeError("call attach(model, layer) first")
        model, layer = self._attached
        calls = []

        def add(_layer: nn.Module, _inputs: object, z: object) -> object:
            if not isinstance(z, Tensor):
                raise TypeError(f"the attached layer gives a {type(z).__name__}. Attach to one that gives a tensor")
            calls.append(z.shape)
            return self.to(z.device)(z, labels) if model.training else z

        norms = [m for m in model.modules() if isinstance(m, _BatchNorm) and m.training and m.track_running_stats]
        try:
            for norm in norms:
                norm.track_running_stats = False
            # Compiled code would not see a hook that was added after it was compiled.
            with layer.register_forward_hook(add), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            for norm in norms:
                norm.track_running_stats = True
        if not calls:
            raise RuntimeError("the attached layer did not run inside `noisy`, so no noise was added")

    def _add_noise(self, z: Tensor, xi: Tensor | None, dim: int) -> Tensor:
        add = fused_add_noise if uses_kernel(z.device) else add_noise
        with tracked("SFA noise"):
            return add(z, xi, self.noise, dim)

    def _channel_dim(self, z: Tensor, labels: Tensor) -> int:
        usual = 2 if z.ndim == 3 else 1
        dim = usual if self.channel_dim is None else self.channel_dim % z.ndim
        if z.shape[dim] != self.channels or labels.shape != z.shape[:1]:
            raise ValueError(
                f"expected {self.channels} channels in dimension {dim} and a label for each sample, "
                f"not features {list(z.shape)} and labels {list(labels.shape)}"
            )
        return dim

    def _grow(self, rows: int) -> None:
        if rows > len(self.window):
            self.window = _padded(self.window, rows, in_front=True)
            self.window_labels = _padded(self.window_labels, rows, in_front=True)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.window_batches)

    def set_extra_state(self, state: Tensor) -> None:
        self.window_batches = int(state)

    def _save_to_state_dict(self, state_dict: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Only the rows that have yet to count are saved."""
        super()._save_to_state_dict(state_dict, prefix, keep_vars)
        for name in (f"{prefix}window", f"{prefix}window_labels"):
            state_dict[name] = state_dict[name][len(self.window) - self.window_rows :]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in {f"{prefix}window", f"{prefix}window_labels"} & state_dict.keys():
            self.window_rows = len(state_dict[name])
            self._grow(self.window_rows)
            state_dict[name] = _padded(state_dict[name], len(self.window), in_front=True)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def build_sfa(config: SFAConfig, layer: Layer, classes: int) -> SFA:
    power = 1 if config.sigma_is == "variance" else 2
    sigma_beta = config.sigma if config.sigma_beta is None else config.sigma_beta
    return SFA(
        layer.channels,
        classes,
        sigma=config.sigma**power if config.alpha else 0,
        sigma_beta=sigma_beta**power if config.beta else 0,
        adaptive=config.adaptive,
        update_every=config.update_every,
        discount=config.discount,
        distribution=config.distribution,
        covariance_of=config.covariance_of,
        channel_dim=layer.channel_dim,
    )


def _spatial_mean(z: Tensor, channel_dim: int) -> Tensor:
    pixels = [dim for dim in range(1, z.ndim) if dim != channel_dim]
    return z.mean(pixels, dtype=torch.float32) if pixels else z.detach().float()


def _per_pixel(xi: Tensor, ndim: int, channel_dim: int) -> Tensor:
    """ξ [N, K], shaped to broadcast over a feature map."""
    return xi.view(*xi.shape, *[1] * (ndim - 2)).movedim(1, channel_dim)


def _padded(tensor: Tensor, rows: int, value: int = 0, in_front: bool = False) -> Tensor:
    """The tensor itself, if it already has that many rows."""
    if len(tensor) >= rows:
        return tensor
    with torch.inference_mode(False):  # it will be changed in place, perhaps outside that mode
        padding = tensor.new_full((rows - len(tensor), *tensor.shape[1:]), value)
        return torch.cat([padding, tensor] if in_front else [tensor, padding])
