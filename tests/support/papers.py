"""Both papers, transcribed as literally as possible: a sample at a time, dense covariances, nothing folded or fused.

It shares no code with the trainer but the backbone's definition.
"""

import copy
import math

import torch
from torch import nn


def cross_entropy(logits, label):
    return -torch.log(torch.exp(logits[label]) / torch.exp(logits).sum())


def mean_loss(logits, labels):
    return sum(cross_entropy(row, label) for row, label in zip(logits, labels, strict=True)) / len(labels)


class Network(nn.Module):
    def __init__(self, backbone, head, mean, std, feature_scale, freeze_bn):
        super().__init__()
        self.backbone, self.head = backbone, head
        self.mean, self.std, self.feature_scale, self.freeze_bn = mean, std, feature_scale, freeze_bn

    def forward(self, images, training):
        self.train(training)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d) and self.freeze_bn:
                module.eval()
        channels = [(images[:, c] / 255 - self.mean[c]) / self.std[c] for c in range(3)]
        features = self.backbone(torch.stack(channels, dim=1))
        if self.feature_scale:
            features = self.feature_scale * features / features.pow(2).sum(dim=1, keepdim=True).sqrt()
        return self.head(features)


class Trained:
    """A network with its optimiser, written out, and its moving average."""

    def __init__(self, network, optim, decay):
        self.student, self.teacher = network, copy.deepcopy(network)
        self.optim, self.decay, self.t = optim, decay, 0
        self.m = {name: 0 for name, _ in network.named_parameters()}
        self.v = dict(self.m)

    def gradients(self, loss):
        return torch.autograd.grad(loss, list(self.student.parameters()))

    def learn(self, gradients):
        self.t += 1
        with torch.no_grad():
            for (name, theta), gradient in zip(self.student.named_parameters(), gradients, strict=True):
                self.descend(name, theta, gradient)
            # DCAug's algorithm 1, lines 7 and 10. The first update is a copy.
            beta = 0 if self.t == 1 else self.decay
            for name, average in self.teacher.state_dict().items():
                if average.is_floating_point():
                    average.copy_((1 - beta) * self.student.state_dict()[name] + beta * average)

    def descend(self, name, theta, gradient):
        o = self.optim
        lr = o.lr * (o.backbone_lr_scale if name.startswith("backbone") else 1)
        g = gradient if o.name == "adamw" else gradient + o.weight_decay * theta
        if o.name == "sgd":
            self.m[name] = o.momentum * self.m[name] + g
            theta -= lr * self.m[name]
            return
        if o.name == "adamw":
            theta *= 1 - lr * o.weight_decay
        self.m[name] = 0.9 * self.m[name] + 0.1 * g
        self.v[name] = 0.999 * self.v[name] + 0.001 * g * g
        theta -= lr * self.m[name] / (1 - 0.9**self.t) / ((self.v[name] / (1 - 0.999**self.t)).sqrt() + 1e-8)


@torch.no_grad()
def reward(kind, lam, f, h, x, y, d):
    """DCAug's equation 2 for one image, with the terms of its table 4. f names the class and h the domain."""

    def loss(network, z):
        return cross_entropy(network(x[None], training=False)[0], z)

    if kind == "label":
        r_div, r_con = loss(f.student, y), loss(f.teacher, y)
    elif kind == "domain":
        r_div, r_con = loss(h.student, d), loss(h.teacher, d)
    elif kind == "mixed":
        r_div, r_con = loss(h.student, d), loss(f.student, y)
    else:
        r_div, r_con = loss(h.teacher, d), loss(f.teacher, y)
    return float((1 - lam) * r_div - lam * r_con)


class DenseCovariance:
    """SFA's equation 7."""

    def __init__(self, classes, update_every, discount):
        self.sigma = [0] * classes
        self.update_every, self.discount = update_every, discount
        self.batches = []

    def observe(self, means, labels):
        self.batches.append(list(zip(means.double(), labels.tolist(), strict=True)))
        if len(self.batches) < self.update_every:
            return
        for c in range(len(self.sigma)):
            rows = [row for batch in self.batches for row, label in batch if label == c]
            if len(rows) >= 2:
                centre = sum(rows) / len(rows)
                cov = sum(torch.outer(row - centre, row - centre) for row in rows) / (len(rows) - 1)
                self.sigma[c] = self.discount * self.sigma[c] + (1 - self.discount) * cov
        self.batches = []


def sfa_loss(network, layer, sfa, covariance, images, labels, draws, xi):
    """Equation 10. `draws` are α's and then β's noise with variance 1, and `xi` [N, K] is the sample of equation 8."""

    def deviation(sigma):
        return math.sqrt(sigma) if sfa.sigma_is == "variance" else sigma

    def perturb(module, inputs, z):
        alpha = 1 + deviation(sfa.sigma) * draws.pop(0) if sfa.alpha else 1
        beta = deviation(sfa.sigma if sfa.sigma_beta is None else sfa.sigma_beta) * draws.pop(0) if sfa.beta else 0
        z_hat = alpha * z + beta
        if not sfa.adaptive:
            return z_hat
        source = (z if sfa.covariance_of == "clean" else z_hat).detach()
        covariance.observe(source.mean(dim=(2, 3) if z.ndim == 4 else 1), labels)
        return z_hat + (xi[:, :, None, None] if z.ndim == 4 else xi[:, None, :])

    clean = mean_loss(network(images, training=True), labels)

    # The second pass runs the whole network again, on spare BN statistics unless it may update the real ones.
    order = list(network.backbone.named_modules())
    below = order[: max(i for i, (name, _) in enumerate(order) if f"{name}.".startswith(f"{layer}.")) + 1]
    shielded = [m for _, m in (below if sfa.noisy_updates_bn else order) if isinstance(m, nn.BatchNorm2d)]
    kept = [(norm.running_mean, norm.running_var) for norm in shielded]
    for norm in shielded:
        norm.running_mean, norm.running_var = norm.running_mean.clone(), norm.running_var.clone()
    with network.backbone.get_submodule(layer).register_forward_hook(perturb):
        noisy = mean_loss(network(images, training=True), labels)
    for norm, (mean, variance) in zip(shielded, kept, strict=True):
        norm.running_mean, norm.running_var = mean, variance
    assert not draws
    return clean + sfa.gamma * noisy
