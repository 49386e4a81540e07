"""Turns a signal to any rank into a stop of all of them, at a point where the run can be saved."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from fastdg.common.errors import Stopped
from fastdg.common.processes import handling, signals_among
from fastdg.runtime.ranks import Ranks

SIGNALS = signals_among("SIGINT", "SIGTERM", "SIGUSR1")


class Listener:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._received = 0  # the signal's number
        self._vote = torch.zeros(1, dtype=torch.int64)
        self._counting: Any = None

    @contextmanager
    def listening(self) -> Iterator[Callable[[], None]]:
        """Gives a check for every rank to call equally often. It raises `Stopped` on all of them at the same call."""
        with handling(SIGNALS, self.receive):
            yield self.check

    def receive(self, number: int, frame: object) -> None:
        if number == self._received == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self._received = number

    def check(self) -> None:
        number = self._received if self._ranks.count == 1 else self._agreed()
        if number:
            raise Stopped(signal.Signals(number))

    def _agreed(self) -> int:
        """A vote is counted while the next step runs, so no rank waits for it."""
        if self._counting:
            self._counting.wait()
        if number := int(self._vote):
            return number
        self._counting = dist.all_reduce(self._vote.fill_(self._received), dist.ReduceOp.MAX, async_op=True)
        return 0
