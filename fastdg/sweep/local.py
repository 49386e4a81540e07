"""Runs a sweep on this machine: it hands the schedule's tasks to a few workers on each GPU, or on the CPU."""

import logging
import signal
from contextlib import ExitStack, suppress
from queue import Empty
from typing import NamedTuple

from fastdg.common.errors import Stopped, counted
from fastdg.common.processes import handling, signals_among
from fastdg.common.tracking import PERCENT, WHOLE, tracked
from fastdg.run.stop import delete_checkpoints, read_stop
from fastdg.sweep.claims import claim, mark
from fastdg.sweep.jobs import LOG, Job
from fastdg.sweep.schedule import Schedule, Task
from fastdg.sweep.workers import Answers, Slot, Worker

log = logging.getLogger(__name__)

SIGNALS = signals_among("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")
POLL = 0.25  # seconds


class Running(NamedTuple):
    task: Task
    claims: ExitStack


class Pool:
    def __init__(self, schedule: Schedule, slots: list[Slot]) -> None:
        self.schedule, self._slots = schedule, slots
        self._workers: dict[int, Worker] = {}  # by slot
        self._running: dict[Worker, Running] = {}
        self._answers = Answers()
        self._has_waited = False
        self._done = 0.0  # the work of the tasks that have ended
        self._left = self._work_left()
        self._count = sum(not schedule.halved(schedule.jobs[name]) for name in schedule.last_steps(larger_batches))
        self._ended = 0
        self._retried: set[str] = set()

    def run(self) -> None:
        """A job that fails does not stop the others. A signal stops them all, saved, and raises `Stopped`."""
        received: list[int] = []
        wanted = [number for number in SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # nohup ignores SIGHUP
        with handling(wanted, lambda number, _: received.append(number)), ExitStack() as stack:
            stack.callback(self.stop)
            advance, shown = stack.enter_context(tracked("training", WHOLE, PERCENT)), 0
            while not received and self._start_tasks():
                with suppress(Empty):
                    worker, status = self._answers.get(timeout=POLL)
                    if not received:
                        self._hear(worker, status)
                advance(more := max(0, int(WHOLE * self._share_done()) - shown))
                shown += more
        if received:
            log.info("stopped, with every run saved. Run the same command again to go on")
            raise Stopped(signal.Signals(received[0]))

    def stop(self) -> None:
        for worker in self._workers.values():
            worker.dismiss()
        for worker in self._workers.values():
            worker.wait()
        for running in self._running.values():
            running.claims.close()

    def _start_tasks(self) -> bool:
        """Whether there is anything left to wait for."""
        while free := [number for number in range(len(self._slots)) if self._workers.get(number) not in self._running]:
            busy = {job.name for running in self._running.values() for job in self._twins_of(running.task.job)}
            for task in (task for task in self.schedule.tasks() if task.job.name not in busy):
                if claims := claim([task.job, *task.twins]):
                    is_first_try = task.job.name not in self._retried  # which wants a worker that has started
                    self._start(task, claims, max(free, key=lambda slot: (slot in self._workers) == is_first_try))
                    break
                if not (self._running or self._has_waited):
                    log.info("another job is training %s, so this sweep leaves it to that one", task.job.name)
                    self._has_waited = True
            else:
                return bool(self._running) or any(self.schedule.tasks())
        return True

    def _start(self, task: Task, claims: ExitStack, slot: int) -> None:
        """Unless another sweep has changed what there is to do."""
        for job in (task.job, *task.twins):
            self.schedule.look_at(job)
        if task not in self.schedule.tasks():
            claims.close()
            self._left = self._work_left()
            self._report([task.job, *task.twins])
            return
        if slot not in self._workers:
            self._workers[slot] = Worker(self._slots[slot], task, self._answers)
        self._running[self._workers[slot]] = Running(task, claims)
        self._workers[slot].give(task)

    def _hear(self, worker: Worker, status: int | None) -> None:
        if status is not None:
            worker.dismiss()
            self._workers = {slot: each for slot, each in self._workers.items() if each is not worker}
        if worker not in self._running:
            return
        task, claims = self._running.pop(worker)
        claims.close()
        job, failure = task.job, None
        if status is not None:
            failure = f"killed by {signal.Signals(-status).name}" if status < 0 else job.last_message()
            # A crash or a full GPU may be the earlier runs' doing.
            if worker.tasks > 1 and status < 2 and job.name not in self._retried:
                self._retried.add(job.name)
                log.warning("%s is tried again in a new process, after this: %s", job.name, failure)
                return
        self._done += self._work_of(task)
        self.schedule.end(task, failure)
        self._left = self._work_left()
        self._report([job, *task.twins])

    def _report(self, jobs: list[Job]) -> None:
        """Of those that have ended, and of the rivals that they have beaten."""
        schedule = self.schedule
        for job in (job for job in jobs if not schedule.is_open(job)):
            self._ended += 1
            name = f"[{self._ended}/{max(self._ended, self._count)}] {job.name}"
            if job.name in schedule.done and (result := job.result()):
                log.info("%s: source validation %.1f%%", name, 100 * result["val_accuracy"])
            elif stop := job.name in schedule.diverged and read_stop(job.folder):
                log.warning("%s diverged at step %d", name, stop.step)
                if not job.keeps_checkpoints:
                    delete_checkpoints(job.folder)
            else:
                log.warning("%s failed: %s (%s)", name, schedule.failed.get(job.name), job.folder / LOG)
        rivals = {rival.name: rival for job in jobs for each in job.contests for rival in schedule.contests[each]}
        if fresh := [job for job in rivals.values() if (step := schedule.halved(job)) and mark(job, step)]:
            self._ended += len(fresh)
            what = counted(len(fresh), "poorer trial")
            log.info("[%d/%d] %s stopped early, such as %s", self._ended, self._count, what, fresh[0].name)

    def _twins_of(self, job: Job) -> list[Job]:
        return self.schedule.trainings[job.training or job.name]

    def _work_left(self) -> float:
        """In steps, weighted by their batches. A run that chooses its own length counts as one step."""
        schedule, left = self.schedule, dict[str, float]()
        for name, last in schedule.last_steps(larger_batches).items():
            job = schedule.jobs[name]
            own = job.batch * max(0, min(last, job.steps) - schedule.reached[name]) if job.steps else 1
            left[job.training or name] = max(left.get(job.training or name, 0), own)
        return sum(left.values())

    def _work_of(self, task: Task, is_over: bool = True) -> float:
        job = task.job
        if not job.steps:
            return is_over / len(self._twins_of(job))
        return job.batch * max(0, min(job.reached(), job.steps) - self.schedule.reached[job.name])

    def _share_done(self) -> float:
        under_way = sum(self._work_of(running.task, is_over=False) for running in self._running.values())
        return min(1, (self._done + under_way) / (self._done + self._left or 1))


def larger_batches(job: Job, step: int) -> int:
    """As a guess at which trials will go on, it errs on the long side."""
    return job.batch
