import copy
import itertools
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from domainbed import networks


class Base(nn.Module):
    def __init__(self, input_shape, num_classes, num_domains, hparams):
        super().__init__()
        self.hparams, self.sizes = hparams, (input_shape, num_classes)
        self.network = self.new_network()
        self.optimizer = self.new_optimizer()

    def new_network(self):
        features = networks.Featurizer(self.sizes[0], self.hparams)
        head = networks.Classifier(features.n_outputs, self.sizes[1], self.hparams["nonlinear_classifier"])
        return nn.Sequential(features, head)

    def update(self, minibatches, unlabeled=None):
        return self.descend(sum(F.cross_entropy(self.network(x), y) for x, y in minibatches))

    def descend(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"domains": 3, "loss": loss.item()}

    def predict(self, x):
        return self.network(x)


class ERM(Base):
    def new_optimizer(self):
        return torch.optim.Adam(
            self.network.parameters(), self.hparams["lr"], weight_decay=self.hparams["weight_decay"]
        )


class Running:
    def __init__(self, value):
        self.values = [value]


class Restless(ERM):
    """It keeps state in every way that no `state_dict` sees, and predicts with a network that it makes later."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.count, self.rng, self.kept = 0, np.random.default_rng(1), {}
        self.scales = [nn.Linear(1, 1).cuda()]

    def update(self, minibatches, unlabeled=None):
        self.count += 1
        if self.count == self.hparams["restart_at"]:
            self.optimizer = torch.optim.SGD([*self.network.parameters(), self.scales[0].bias], 1e-3, momentum=0.9)
            self.slow = self.new_network()
            self.slow.load_state_dict(copy.deepcopy(self.network.state_dict()))
        x, y = random.choice(minibatches)
        loss = F.cross_entropy(self.network(x + self.scales[0].bias + torch.rand(())), y)
        running = self.kept.setdefault("loss", Running(loss.detach()))
        running.values.append(np.float32(np.random.rand() + self.rng.random()))
        said = self.descend(loss * sum(running.values))
        if hasattr(self, "slow"):
            for slow, fast in zip(self.slow.parameters(), self.network.parameters(), strict=True):
                slow.data.lerp_(fast.data, self.hparams["pull"])
        return said

    def predict(self, x):
        return getattr(self, "slow", self.network)(x)


class Twin(Base):
    """It has a rate of another name, no weight decay, and the `update` of SWAD's fork."""

    def new_optimizer(self):
        return torch.optim.Adam(self.network.parameters(), self.hparams.lr_g, (self.hparams["beta1"], 0.9))

    def update(self, x, y, **kwargs):
        return self.descend(F.cross_entropy(self.network(torch.cat(x)), torch.cat(y)))


class Noisy(ERM):
    def predict(self, x):
        return self.network(x + torch.randn_like(x))


class Doubled(ERM):
    def predict(self, x):
        return 2 * self.network(x)


class Wider(ERM):
    def new_network(self):
        return networks.Featurizer((4, 224, 224), self.hparams)


class Cycling(ERM):
    def update(self, minibatches, unlabeled=None):
        self.turns = itertools.cycle(range(3))
        return super().update(minibatches)


class Switching(ERM):
    def update(self, minibatches, unlabeled=None):
        self.activation = F.relu
        return super().update(minibatches)


class Stubborn(ERM):
    def new_network(self):
        self.hparams["freeze_bn"] = True
        return super().new_network()


class Homemade(nn.Linear):
    update = predict = nn.Linear.forward
