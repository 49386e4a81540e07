"""What the server of jobs.py does once, so that no rank has to."""

import gc
from contextlib import suppress
from importlib import import_module

from fastdg.config import load_config

for name in ("fastdg.api", "fastdg.recipe.run", "fastdg.runtime.processes", "pytest", "scipy.optimize", "nvidia.dali"):
    with suppress(ImportError):
        import_module(name)
load_config("demo")  # the first reading of a text file loads chardet's models
gc.freeze()  # or a rank's first collection would copy every page
