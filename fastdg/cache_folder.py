"""Where fastdg keeps what it can make again. The folder may be deleted at any time between runs."""

import os
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastdg"
