"""The baselines of DCAug's table 2. Each is an `Objective`, as a user's own would be, built from its own keys."""

from fastdg.methods.baselines.coral import CORAL
from fastdg.methods.baselines.dann import DANN
from fastdg.methods.baselines.groupdro import GroupDRO
from fastdg.methods.baselines.irm import IRM
from fastdg.methods.baselines.mixstyle import MixStyle
from fastdg.methods.baselines.mixup import Mixup
from fastdg.methods.baselines.mmd import MMD
from fastdg.methods.baselines.rsc import RSC
from fastdg.methods.baselines.sagnet import SagNet
from fastdg.methods.objective import Objective

BY_NAME: dict[str, type[Objective]] = {
    kind.__name__.lower(): kind for kind in (CORAL, MMD, IRM, GroupDRO, DANN, Mixup, MixStyle, RSC, SagNet)
}
