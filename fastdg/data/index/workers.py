"""Work on every file of a large data set, in forked processes. Threads would mostly wait for the GIL."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fastdg.common.errors import TrainingError
from fastdg.common.tracking import tracked
from fastdg.data.images import Unreadable

T = TypeVar("T")

WORTH_FORKING = 2000  # files
LEAST_WORKERS, MOST_WORKERS = 8, 16  # more than the cores, to hide a network disk's latency

_work: list[Callable[[slice], Any]] = []  # in a worker


def in_chunks(what: str, count: int, chunk: int, work: Callable[[slice], T]) -> Iterator[T]:
    """`work`'s result for each `chunk` of `count` rows, in order. It must change nothing: it may run elsewhere."""
    chunks = [slice(start, min(start + chunk, count)) for start in range(0, count, chunk)]
    workers = max(1, min(max(os.cpu_count() or 1, LEAST_WORKERS), MOST_WORKERS, len(chunks)))
    pool: Executor = ThreadPoolExecutor(workers)
    if count >= WORTH_FORKING and sys.platform == "linux" and not multiprocessing.current_process().daemon:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start, (work, os.getpid()))
        work = _do  # a closure cannot be pickled, so the workers inherit it through the fork
    try:
        # Python warns of forking while there are threads. That is safe here: a worker takes none of their locks.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            results = pool.map(work, chunks)
        with tracked(what, count, "files") as advance:
            for rows, result in zip(chunks, results, strict=True):
                advance(rows.stop - rows.start)
                yield result
    except BrokenProcessPool:
        raise TrainingError(f"a process was killed while {what}. The machine may be out of memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def for_each_file(
    what: str, rows: NDArray[np.integer[Any]], chunk: int, dtype: DTypeLike, work: Callable[[int], Any]
) -> tuple[NDArray[Any], dict[int, str]]:
    """`work`'s result for each of `rows`, and by row the reason why a file is unreadable."""

    def work_on(part: slice) -> tuple[NDArray[Any], dict[int, str]]:
        results, problems = np.zeros(len(rows[part]), dtype), {}
        for position, row in enumerate(rows[part].tolist()):
            try:
                results[position] = work(row)
            except Unreadable as error:
                problems[row] = str(error)
        return results, problems

    results, problems = zip(work_on(slice(0)), *in_chunks(what, len(rows), chunk, work_on), strict=True)
    return np.concatenate(results), {row: why for some in problems for row, why in some.items()}


def _start(work: Callable[[slice], Any], parent: int) -> None:
    from threadpoolctl import threadpool_limits  # importing it changes the environment

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    _work.append(work)
    threadpool_limits(1)  # the workers fill the cores already
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()


def _do(rows: slice) -> Any:
    return _work[0](rows)
