"""A linear probe: the head that best fits a frozen backbone's features. Tuning from it is LP-FT (Kumar et al., 2022).

minimise    Σ weight_i · CE(W f_i + b, y_i)  +  ½ · l2 · s² · ‖W‖²

s² is the features' total variance, so one l2 suits every backbone, however large its features are. A run that starts
from a trained head has ‖W − W₀‖² instead, so that a few new images correct that head and do not replace it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg.models.task import task_for

MOST_ITERATIONS = 500
MOST_VALUES = 2**22  # features or logits at a time, so that the fit needs little memory beside the features


def fit_probe(
    features: Tensor,
    labels: Tensor,
    weights: Tensor,
    classes: int,
    l2: float,
    start: nn.Linear | None = None,
    iterations: int = MOST_ITERATIONS,
    holds_bias: bool = False,
) -> tuple[Tensor, Tensor]:
    """W and b, by L-BFGS. `features` are [views, images, width], and `weights` [views, images] add up to 1.

    With `holds_bias`, the penalty covers b too. Otherwise a class that has no image could never be predicted.
    """
    w0, b0 = (start.weight.detach(), start.bias.detach()) if start else (0, 0)
    width = features.shape[-1]
    rows = max(1, MOST_VALUES // max(classes, width))
    parts = [
        part
        for view, shares in zip(features, weights, strict=True)
        for part in zip(view.split(rows), labels.split(rows), shares.split(rows), strict=True)
    ]
    mean = torch.stack([shares @ part for part, _, shares in parts]).sum(dim=0)
    variances = [shares @ (part - mean).square().sum(dim=1) for part, _, shares in parts]
    s = torch.stack(variances).sum().sqrt().clamp(min=1e-12)
    w = features.new_zeros(classes, width, requires_grad=True)
    b = features.new_zeros(classes, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [w, b], max_iter=iterations, history_size=20, tolerance_grad=1e-6, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = l2 / 2 * (w.square().sum() + (b.square().sum() if holds_bias else 0))
        total.backward()
        for part, truth, shares in parts:
            logits = F.linear((part - mean) / s, w, b) + (start(part).detach() if start else 0)
            risk = shares @ task_for(labels.ndim == 2).loss(logits, truth, "none")
            risk.backward()
            total = total.detach() + risk.detach()
        return total

    optimizer.step(loss)
    weight = w.detach() / s
    return w0 + weight, b0 + b.detach() - weight @ mean
