"""Batch norm that is not frozen takes its statistics from the whole batch, whichever ranks hold it.

torch's SyncBatchNorm does not run on a CPU, and reads the device in every layer. Modules change class in place, and
every parameter keeps its name.
"""

from typing import Any

import torch
from timm.layers.norm_act import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastdg.common.errors import UserError
from fastdg.models.classifier import Classifier
from fastdg.runtime.ranks import Ranks


class SyncedNorm(_BatchNorm):
    ranks: Ranks

    def forward(self, x: Tensor) -> Tensor:
        normalized: Tensor = _normalize(self, x) if self.training else super().forward(x)
        return normalized

    def _check_input_dim(self, x: Tensor) -> None:
        """It stands in for batch norm of any dimension."""


class SyncedNormAct(BatchNormAct2d):
    ranks: Ranks

    def forward(self, x: Tensor) -> Tensor:
        activated: Tensor = self.act(self.drop(_normalize(self, x))) if self.training else super().forward(x)  # type: ignore[no-untyped-call]
        return activated


SYNCED: dict[object, type] = {_BatchNorm.forward: SyncedNorm, BatchNormAct2d.forward: SyncedNormAct}


def synchronize_bn(model: Classifier, ranks: Ranks) -> None:
    if ranks.count == 1 or model.config.freeze_bn:
        return
    for norm in model.batch_norms():
        if type(norm).forward not in SYNCED or norm.momentum is None:
            raise UserError(
                f"{model.config.name}'s {type(norm).__name__} cannot take its statistics from several processes. "
                "Set model.freeze_bn=true, or use one process."
            )
        norm.__class__ = SYNCED[type(norm).forward]
        norm.ranks = ranks  # type: ignore[assignment]


def has_unshared_statistics(network: nn.Module, in_micro_batches: bool) -> bool:
    """Whether a batch norm in it would take its statistics from only a part of a batch that is split."""
    live = [module for module in network.modules() if isinstance(module, _BatchNorm) and module.training]
    return any(in_micro_batches or not isinstance(norm, SyncedNorm | SyncedNormAct) for norm in live)


def _normalize(norm: Any, x: Tensor) -> Tensor:
    values = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(values, [0, *range(2, x.ndim)], correction=0)
    own = torch.stack([torch.full_like(mean, x.numel() // len(mean)), mean, variance])
    counts, means, variances = norm.ranks.shard(norm.ranks.count).gather(own[None]).unbind(dim=1)  # each [ranks, K]
    count = counts.sum(dim=0)
    mean = (counts * means).sum(dim=0) / count
    variance = (counts * (variances + (means - mean).square())).sum(dim=0) / count
    if norm.track_running_stats:
        with torch.no_grad():
            norm.running_mean.lerp_(mean, norm.momentum)
            norm.running_var.lerp_(variance * count / (count - 1), norm.momentum)
            norm.num_batches_tracked.add_(1)

    shape = -1, *[1] * (x.ndim - 2)
    scale = torch.rsqrt(variance + norm.eps) * (norm.weight if norm.affine else 1)
    scaled: Tensor = (values - mean.view(shape)) * scale.view(shape)
    return (scaled + norm.bias.view(shape) if norm.affine else scaled).to(x.dtype)
