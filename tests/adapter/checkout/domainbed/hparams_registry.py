import numpy as np


def default_hparams(algorithm, dataset):
    found = {"lr": 2e-3 if "MNIST" in dataset else 1e-4, "weight_decay": 0.0, "batch_size": 3, "resnet_dropout": 0.0}
    found |= {"freeze_bn": False, "resnet18": False, "nonlinear_classifier": False, "for_another": 1}
    if algorithm == "Restless":
        found |= {"restart_at": 2, "pull": 0.5}
    if algorithm == "Twin":
        found |= {"lr_g": 5e-4, "beta1": 0.5, "batch_size": 2}
    return found


def random_hparams(algorithm, dataset, seed):
    rng = np.random.RandomState(seed)
    drawn = {"lr": rng.uniform(1e-4, 1e-3), "weight_decay": rng.uniform(0, 1e-3), "batch_size": rng.choice([2, 4, 5])}
    drawn |= {"resnet_dropout": rng.choice([0.1, 0.2]), "pull": rng.uniform(), "for_another": rng.uniform()}
    return {name: drawn.get(name, default) for name, default in default_hparams(algorithm, dataset).items()}
