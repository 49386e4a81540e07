import torch
from torch import nn


@torch.no_grad()
def roughen(network):
    """Fresh batch norm is the identity, or zero at the end of a residual block, and would hide most mistakes."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight.uniform_(0.5, 1.2)
            module.bias.normal_(0.1, 0.2)
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.6, 1.6)
    return network


def relative_error(ours, theirs):
    """Of two lists of tensors, each taken as one long vector."""
    ours, theirs = (torch.cat([tensor.detach().flatten() for tensor in tensors]) for tensors in (ours, theirs))
    return float((ours - theirs).norm() / theirs.norm())
