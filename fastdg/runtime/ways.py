"""Some parts of a run can go in two ways. This is the record of those that it took, and those that it gave up."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fastdg.runtime.ranks import EVERY_RANK

log = logging.getLogger(__name__)

ROUNDS = 5
MARGIN = 1.02  # by which a way must beat the usual one, so that noise does not decide
HEAD_START = 2 * 10**8  # cycles, or about 100 ms. The host needs up to 60 ms to queue a ResNet-50's step


class Problem(NamedTuple):
    text: str
    wrong_values: bool = False  # or else it did not run


@dataclass
class Ways:
    taken: dict[str, str] = field(default_factory=dict)  # by part. A checkpoint holds it, and a resumed run keeps to it
    given_up: dict[str, Problem] = field(default_factory=dict)

    def give_up(self, way: str, problem: Problem) -> None:
        if way not in self.given_up:
            log.warning("going on without %s, which is slower: %s", way, problem.text, extra=EVERY_RANK)
            self.given_up[way] = problem

    @contextmanager
    def taking(self, part: str, way: str) -> Iterator[None]:
        """For a trial. It leaves the record as it was."""
        before = dict(self.taken)
        self.taken[part] = way
        try:
            yield
        finally:
            self.taken = before

    @contextmanager
    def without(self, way: str) -> Iterator[None]:
        """For a check, which needs the result of the plain way."""
        self.given_up[way] = Problem("it is being checked")
        try:
            yield
        finally:
            del self.given_up[way]


def fastest(works: Mapping[str, Callable[[], object]], is_replayed: bool) -> str:
    """Times them in turn on the current GPU. Each has run before, and the first is the usual way."""
    rounds = [{name: device_seconds(work, is_replayed) for name, work in works.items()} for _ in range(ROUNDS)]
    seconds = {name: min(each[name] for each in rounds) for name in works}
    seconds[next(iter(works))] /= MARGIN
    return min(seconds, key=seconds.__getitem__)


def device_seconds(work: Callable[[], object], is_replayed: bool) -> float:
    """If a graph will replay it, the time in which the device would wait for the host is left out."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    if is_replayed:
        torch.cuda._sleep(HEAD_START)  # meanwhile the host queues the work
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000
