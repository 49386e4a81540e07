"""Signals, other processes and this one's share of the machine, through calls that every system has."""

import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import psutil

JOBS_PER_GPU = "FASTDG_JOBS_PER_GPU"  # a sweep tells those of its workers that share a GPU their number


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def jobs_per_gpu() -> int:
    return int(os.environ.get(JOBS_PER_GPU, 1))


def signals_among(*names: str) -> list[signal.Signals]:
    """Those that this system has."""
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Only the main thread can handle a signal. A handler that was not set from Python could not be put back."""
    is_main = threading.current_thread() is threading.main_thread()
    ours = [number for number in numbers if is_main and signal.getsignal(number) is not None]
    before = {number: signal.signal(number, handler) for number in ours}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def kill_with_children(process: "subprocess.Popen[bytes]") -> None:
    """It must have been started in a session of its own. Where there are sessions, that finds its orphans too."""
    if hasattr(os, "killpg"):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    elif process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(process.pid)
            for each in [parent, *parent.children(recursive=True)]:  # first, or it could start others
                with suppress(psutil.NoSuchProcess):
                    each.kill()
    process.wait()
