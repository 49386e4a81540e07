"""The baselines of both papers' tables. Each is an `Objective`, as a user's own would be, built from its own keys."""

from fastdg.methods.baselines.ccsa import CCSA
from fastdg.methods.baselines.cdann import CDANN
from fastdg.methods.baselines.coral import CORAL
from fastdg.methods.baselines.crossgrad import CrossGrad
from fastdg.methods.baselines.dann import DANN
from fastdg.methods.baselines.ddaig import DDAIG
from fastdg.methods.baselines.eisnet import EISNet
from fastdg.methods.baselines.epi_fcr import EpiFCR
from fastdg.methods.baselines.groupdro import GroupDRO
from fastdg.methods.baselines.irm import IRM
from fastdg.methods.baselines.jigen import JiGen
from fastdg.methods.baselines.l2a_ot import L2AOT
from fastdg.methods.baselines.masf import MASF
from fastdg.methods.baselines.mdsdi import MDSDI
from fastdg.methods.baselines.metareg import MetaReg
from fastdg.methods.baselines.mixstyle import MixStyle
from fastdg.methods.baselines.mixup import Mixup
from fastdg.methods.baselines.mldg import MLDG
from fastdg.methods.baselines.mmd import MMD
from fastdg.methods.baselines.mmd_aae import MMDAAE
from fastdg.methods.baselines.rsc import RSC
from fastdg.methods.baselines.sagnet import SagNet
from fastdg.methods.objective import Objective

BY_NAME: dict[str, type[Objective]] = {
    "coral": CORAL,
    "mmd": MMD,
    "irm": IRM,
    "groupdro": GroupDRO,
    "dann": DANN,
    "mixup": Mixup,
    "mixstyle": MixStyle,
    "rsc": RSC,
    "sagnet": SagNet,
    "ddaig": DDAIG,
    "eisnet": EISNet,
    "mdsdi": MDSDI,
    "crossgrad": CrossGrad,
    "jigen": JiGen,
    "mldg": MLDG,
    "cdann": CDANN,
    "epi_fcr": EpiFCR,
    "masf": MASF,
    "l2a_ot": L2AOT,
    "metareg": MetaReg,
    "ccsa": CCSA,
    "mmd_aae": MMDAAE,
}
