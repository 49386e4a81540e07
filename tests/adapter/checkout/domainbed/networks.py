import torchvision
from torch import nn


class ResNet(nn.Module):
    n_outputs = 2048

    def __init__(self, hparams):
        super().__init__()
        self.network = torchvision.models.resnet50()
        self.network.fc = nn.Identity()
        self.after, self.is_frozen = nn.Dropout(hparams["resnet_dropout"]), hparams["freeze_bn"]
        self.train()

    def forward(self, x):
        return self.after(self.network(x))

    def train(self, mode=True):
        for module in self.modules():
            module.training = mode and not (self.is_frozen and isinstance(module, nn.BatchNorm2d))


def Featurizer(input_shape, hparams):
    assert input_shape[1:] == (224, 224)
    return ResNet(hparams)


def Classifier(features, classes, is_nonlinear):
    if is_nonlinear:
        return nn.Sequential(nn.Tanh(), nn.Linear(features, 7), nn.ReLU(), nn.Linear(7, classes))
    return nn.Linear(features, classes)
