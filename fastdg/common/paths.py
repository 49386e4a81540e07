"""Paths that depend on the user."""

import os
from pathlib import Path

from fastdg.common.errors import UserError

CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"  # where torch keeps compiled code. Importing its compiler sets it


def user_path(given: str | os.PathLike[str]) -> Path:
    """Expands a leading ~, which a shell leaves as it is in `key=~/folder`."""
    try:
        return Path(given).expanduser()
    except RuntimeError:
        raise UserError(f"cannot expand the ~ in {given}: there is no such user. Did you mean ~/…?") from None


def path_from(start: Path, path: Path) -> str:
    """With forward slashes on every system. It is absolute if the two lie on different drives of Windows."""
    try:
        return Path(os.path.relpath(path, start)).as_posix()
    except ValueError:
        return path.absolute().as_posix()


def cache_folder() -> Path:
    """The folder for files that can be made again. It may be deleted between runs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastdg"
