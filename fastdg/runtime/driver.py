"""Tells a machine that has no NVIDIA card from one whose card torch cannot use, and says what to install."""

import ctypes
import sys
from typing import NamedTuple

import torch

from fastdg.common.errors import UserError, first_line

NO_CARD = (34, 100)  # CUDA's errors for a stub in place of the driver, and for no visible device
OLDEST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
ON_THE_CPU = 'To use the CPU, set train.device=cpu, or --device cpu where the command has it, or load(run, "cpu").'


class Driver(NamedTuple):
    cuda: tuple[int, int]  # the newest version that it supports
    error: int  # what it answers when it is started


def find_driver() -> Driver | None:
    """Asks the driver itself, since torch answers every problem with "not available"."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    error = library.cuInit(0)
    return None if error in NO_CARD else Driver((version.value // 1000, version.value % 1000 // 10), error)


def has_gpu() -> bool:
    """Raises if there is a card that torch cannot use. A run that was meant for it could take weeks on the CPU."""
    driver = find_driver()
    if driver and (problem := _mismatch(driver)):
        raise UserError(f"this machine has an NVIDIA card, but {problem}. {ON_THE_CPU}")
    return torch.cuda.is_available()


def check_card(device: torch.device) -> None:
    """torch finds a card that is too old for its build, and fails at the first kernel."""
    try:
        torch.ones(1, device=device)
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        raise UserError(
            f"torch {torch.__version__} has no code for the {torch.cuda.get_device_name(device)} ({first_line(error)})"
            f". Install a build of torch that supports this card: pytorch.org lists them. {ON_THE_CPU}"
        ) from None


def _mismatch(driver: Driver) -> str | None:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA. Install a build that has it, as PyPI's for Linux does"
    needed, (major, minor) = int(torch.version.cuda.split(".")[0]), driver.cuda
    if 0 < major < needed:
        newer = f"NVIDIA's driver {OLDEST_DRIVERS[needed]} or later" if needed in OLDEST_DRIVERS else "a newer driver"
        older = f", or torch's build for CUDA {major} from pytorch.org and fastdg[cuda{major}]"
        return (
            f"its driver supports only CUDA {major}.{minor}, and torch {torch.__version__} needs CUDA {needed}. "
            f"Install {newer}{older if major in OLDEST_DRIVERS else ''}"
        )
    if not torch.cuda.is_available():
        return f"CUDA does not start (error {driver.error}). See what nvidia-smi says. A new driver needs a restart"
    return None
