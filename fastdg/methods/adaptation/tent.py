"""Tent (Wang et al., ICLR 2021): one step for each batch on the mean entropy, by batch norm's scale and shift alone.

The paper's model goes on using each batch's own statistics. A saved model cannot, so AdaBN then gives it fixed ones.
Two cases are not in the paper. Batch norm that was frozen in training keeps its statistics, and a backbone without
batch norm trains its layer norm or group norm.
"""

import torch
from torch import nn

from fastdg.common.errors import UserError
from fastdg.methods.adaptation import Batches, entropy
from fastdg.methods.adaptation.adabn import adabn
from fastdg.models.classifier import Classifier
from fastdg.runtime.device import Runtime


def tent(model: Classifier, batches: Batches, lr: float, runtime: Runtime, live_bn: bool) -> None:
    batch_norms = model.batch_norms()
    others = [module for module in model.modules() if isinstance(module, nn.LayerNorm | nn.GroupNorm)]
    parameters = [parameter for norm in batch_norms or others for parameter in norm.parameters(recurse=False)]
    if not parameters:
        raise UserError(f"Tent trains the normalisation layers, and {model.config.name} has none. Use --method t3a.")
    model.requires_grad_(False)
    for parameter in parameters:
        parameter.requires_grad_()
    for norm in batch_norms if live_bn else []:
        norm.training, norm.momentum = True, 0.0  # the sources' statistics stay, for AdaBN to blend in
    optimizer = torch.optim.Adam(parameters, lr)
    scaler = torch.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")
    for images in batches():
        optimizer.zero_grad()
        with runtime.autocast():
            loss = entropy(model(images)).mean()
        torch.autograd.backward(scaler.scale(loss))
        scaler.step(optimizer)
        scaler.update()
    if batch_norms and live_bn:
        with runtime.autocast():
            adabn(model, batches)
