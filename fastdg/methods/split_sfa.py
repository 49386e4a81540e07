"""SFA on a batch that comes in parts: a share for each rank, and micro-batches within a share."""

import numpy as np
import torch
from torch import Tensor

from fastdg.kernels.covariance import ClassCovariance
from fastdg.methods.sfa import SFA
from fastdg.randomness import Purpose, generator
from fastdg.ranks import Share
from fastdg.transfer import upload


class SplitSFA(SFA):
    """Every part sees the same Σ and the same ξ as the whole batch would. α and β are each part's own."""

    def begin(self, labels: Tensor, share: Share, seed: int, step: int) -> None:
        """`labels` are this rank's. Its parts follow in order, and only their first time through counts toward Σ."""
        self._labels, self._share, self._stream = labels, share, (seed, step, Purpose.XI)
        self._means: list[Tensor] = []
        self._unseen = len(labels)

    @property
    def updates_now(self) -> bool:
        """Whether this batch changes Σ, so that ξ is right only once all its parts have been through."""
        return self.covariance is not None and self.window_batches == self.update_every - 1

    def _draw(self, covariance: ClassCovariance, means: Tensor, labels: Tensor) -> Tensor:
        if self._unseen:
            self._means.append(means)
            self._unseen -= len(means)
            if not self._unseen:
                self._count(covariance, self._share.gather(torch.cat(self._means)), self._share.gather(self._labels))
        epsilon = generator(*self._stream).standard_normal(len(covariance.rows), np.float32)
        return covariance.sample(labels, upload(epsilon, means.device))
