"""Compares fastdg with DomainBed's own code, from a checkout that you name. pytest does not run it.

python -m tests.parity.algorithms CHECKOUT [NAME…] [--keep]
python -m tests.parity.adapter CHECKOUT [--live-bn] [NAME…]
python -m tests.parity.data CHECKOUT
"""

import importlib
import logging
import sys
import warnings
from unittest import mock

sys.dont_write_bytecode = True
warnings.simplefilter("ignore")
logging.disable(logging.WARNING)


def checkout(root, *names, stubs=()):
    """All three repositories call their package `domainbed`."""
    for name in [name for name in sys.modules if name.split(".")[0] == "domainbed"]:
        del sys.modules[name]
    sys.modules.update({name: mock.MagicMock() for name in stubs})
    sys.path.insert(0, str(root))
    importlib.invalidate_caches()
    modules = [importlib.import_module(f"domainbed.{name}") for name in names]
    sys.path.pop(0)
    return modules


def say(name, verdict, text):
    print(f"{name:13}{verdict:9}{text}", flush=True)
