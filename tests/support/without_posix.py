"""Takes from fastdg's own code what Windows lacks or refuses. Libraries keep it: they have other code for Windows."""

import builtins
import os
import re
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

import psutil

SOURCE = tuple(str(Path(__file__).parents[2] / folder) + os.sep for folder in ("fastdg", "kernels"))
STANDARD, INSTALLED = sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")
MODULES = {
    "fcntl",
    "grp",
    "posix",
    "pty",
    "pwd",
    "readline",
    "resource",
    "syslog",
    "termios",
    "tty",
    "triton",
    "nvidia",
}
OF_OS = re.compile(
    r"fork.*|register_at_fork|killpg|nice|sysconf|confstr|uname|getloadavg|sched_.*|[gs]et(e?[ug]id|pgid|pgrp|sid)"
    r"|.?chown|fchmod|fdatasync|sync|f?statvfs|lockf|mkfifo|pread|pwrite|posix_.*|sendfile|wait[34]?|waitid|W[A-Z]{4,}"
    r"|O_(DIRECTORY|NONBLOCK|NOFOLLOW|CLOEXEC|SYNC)|symlink"
)
OF_SIGNAL = re.compile(
    r"SIG(?!(ABRT|FPE|ILL|INT|SEGV|TERM)$)[A-Z0-9]+|alarm|pause|[gs]etitimer|pthread_.*|sig[a-z]{4,}"
)
FORBIDDEN = re.compile(r'[\\:*?"<>|]|[. ]$')  # in a file's name


def _is_ours(depth, through_the_standard_library=False):
    frame = sys._getframe(depth + 1)
    while through_the_standard_library and frame.f_back:
        file = frame.f_code.co_filename
        if not file.startswith((STANDARD, "<frozen")) or file.startswith(INSTALLED) or "importlib" in file:
            break
        frame = frame.f_back
    return frame.f_code.co_filename.startswith(SOURCE)


def _hide(module, names):
    class Poorer(ModuleType):
        def __getattribute__(self, name):
            if names.fullmatch(name) and _is_ours(1):
                raise AttributeError(f"module '{module.__name__}' has no attribute '{name}' on Windows")
            return set() if name == "supports_dir_fd" and _is_ours(1) else super().__getattribute__(name)

    module.__class__ = Poorer


def _audit(event, arguments):
    if event not in ("open", "os.mkdir", "os.rename", "os.remove") or not _is_ours(1, True):
        return
    paths = [each for each in arguments[: 1 + (event == "os.rename")] if isinstance(each, str | bytes | os.PathLike)]
    for path in map(Path, map(os.fsdecode, paths)):
        if FORBIDDEN.search(path.name):
            raise OSError(22, "Invalid argument on Windows", str(path))
        if event == "open" and path.is_dir() and _is_ours(1):
            raise PermissionError(13, "Windows opens no folder", str(path))
        if event in ("os.rename", "os.remove") and str(path.absolute()) in _in_use():
            raise PermissionError(13, "Windows keeps a file that is open", str(path))


def _in_use():
    mapped = re.findall(r" (/.*)", Path("/proc/self/maps").read_text())
    return {*mapped, *(file.path for file in psutil.Process().open_files())}


def remove_posix():
    """For the rest of the process."""
    plain_import, start = builtins.__import__, subprocess.Popen.__init__

    def importing(name, *arguments, **options):
        if name.partition(".")[0] in MODULES and _is_ours(1):
            raise ModuleNotFoundError(f"No module named '{name}' on Windows", name=name)
        return plain_import(name, *arguments, **options)

    def starting(self, *arguments, **options):
        if (options.get("preexec_fn") or options.get("pass_fds")) and _is_ours(1, True):
            raise ValueError("preexec_fn and pass_fds are not supported on Windows")
        start(self, *arguments, **options)

    builtins.__import__, subprocess.Popen.__init__ = importing, starting
    _hide(os, OF_OS)
    _hide(signal, OF_SIGNAL)
    sys.addaudithook(_audit)
