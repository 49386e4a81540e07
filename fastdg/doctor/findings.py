"""What the doctor says of one thing, in words that may be sent to strangers."""

import getpass
import platform
import re
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from fastdg.common.errors import first_line

# "off" is not in use here, and runs do without it. "failed" could not be checked.
Status = Literal["ok", "off", "wrong", "failed"]
Verdict = tuple[Status, str]

# In quotes, or a word with a slash of either kind.
PATH = re.compile(r"""'[^']*[/\\][^']*'|"[^"]*[/\\][^"]*"|(?<!\S)(?!images/s)\S*[/\\]\S*""")


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    text: str
    figures: Mapping[str, float] = field(default_factory=dict)

    @property
    def is_fault(self) -> bool:
        return self.status in ("wrong", "failed")


def guarded(name: str, check: Callable[..., Verdict], *arguments: object) -> Finding:
    """The checks of values raise an AssertionError."""
    try:
        return Finding(name, *check(*arguments))
    except Exception as error:
        return Finding(name, "wrong" if isinstance(error, AssertionError) else "failed", first_line(error))


def anonymous(text: str) -> str:
    """A library's message may hold a path, the user's name or the machine's."""
    folders = {str(Path.home()), str(Path.cwd()), tempfile.gettempdir(), sys.prefix} - {"/"}
    for folder in sorted(folders, key=len, reverse=True):  # first, since they may hold spaces
        text = text.replace(folder, "/")
    text = PATH.sub("<path>", text)
    names = [platform.node()]
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getpass.getuser())
    for name in filter(None, names):
        text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "<name>", text)
    return text
