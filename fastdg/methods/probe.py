"""A linear probe: the head that best fits a frozen backbone's features. Tuning from it is LP-FT (Kumar et al., 2022).

minimise    Σ weight_i · CE(W f_i + b, y_i)  +  ½ · l2 · s² · ‖W‖²

s² is the features' total variance, so one l2 suits every backbone, however large its features are.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_ITERATIONS = 500


def fit_probe(features: Tensor, labels: Tensor, weights: Tensor, classes: int, l2: float) -> tuple[Tensor, Tensor]:
    """W and b, by L-BFGS. `weights` has one for each row, and they add up to 1."""
    mean = weights @ features
    s = (weights @ (features - mean).square().sum(dim=1)).sqrt().clamp(min=1e-12)
    standard = (features - mean) / s
    w = features.new_zeros(classes, features.shape[1], requires_grad=True)
    b = features.new_zeros(classes, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [w, b], max_iter=MOST_ITERATIONS, history_size=20, tolerance_grad=1e-6, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        risk = weights @ F.cross_entropy(F.linear(standard, w, b), labels, reduction="none")
        total = risk + l2 / 2 * w.square().sum()
        total.backward()
        return total

    optimizer.step(loss)
    weight = w.detach() / s
    return weight, b.detach() - weight @ mean
