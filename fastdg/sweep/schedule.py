"""What a sweep should train next. It follows from what the runs' folders hold, so a sweep has no state to save."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from fastdg.common.errors import UserError
from fastdg.run import Run
from fastdg.run.formats import BEFORE_RETRAINING
from fastdg.run.stop import DIVERGED, read_stop
from fastdg.sweep.halving import END, Merit, Standing, standing
from fastdg.sweep.jobs import Job


class Task(NamedTuple):
    job: Job
    twins: list[Job]  # which its training may serve too
    pause_at: float


class Schedule:
    def __init__(self, jobs: Iterable[Job], done: Iterable[str] = ()) -> None:
        """Any other job that has a result is still handed to `fastdg train`, which knows if it is that very run."""
        self.jobs, self.done = {job.name: job for job in jobs}, set(done)
        self.failed: dict[str, str] = {}  # with the reasons
        self.contests: dict[str, list[Job]] = defaultdict(list)
        self.trainings: dict[str, list[Job]] = defaultdict(list)
        for job in self.jobs.values():
            self.trainings[job.training or job.name].append(job)
            for contest in job.contests:
                self.contests[contest].append(job)
        for rivals in self.contests.values():
            rivals.sort(key=lambda job: job.precedence)
        for twins in self.trainings.values():
            twins.sort(key=lambda job: not job.saves_teacher)

        others = [job for job in self.jobs.values() if job.name not in self.done]
        self._doubted = {job.name for job in others if job.result()}
        self.diverged = {job.name for job in others if _has_diverged(job)}
        self.reached = {job.name: job.reached() for job in others}
        self._apart: set[str] = set()  # those that a twin's training has failed to move
        self._curves: dict[str, list[tuple[int, float, float]]] = {}
        self._standings: dict[str, Standing] = {}
        self._winners: dict[str, str | None] = {}

    def is_open(self, job: Job) -> bool:
        return not (job.name in self.done or job.name in self.failed or job.name in self.diverged)

    def goal(self, job: Job) -> float:
        """The step to which it should train now. It is 0 if it has to wait, or is not wanted."""
        if not self.is_open(job):
            return 0
        if job.follows:
            return END if job.follows in map(self._winner, self.jobs[job.follows].contests) else 0
        if not (job.rungs and job.contests) or job.name in self._doubted:
            return END
        return max(self._standing(contest).goals.get(job.name, 0) for contest in job.contests)

    def tasks(self) -> Iterator[Task]:
        """At most one for each training."""
        for every in self.trainings.values():
            twins = [job for job in every if self.is_open(job) and not self._is_cut(job)]
            goals = [self.goal(job) for job in twins]
            pause_at = min(filter(None, goals), default=0)
            awaits_its_round = any(not (goal or job.follows) for job, goal in zip(twins, goals, strict=True))
            if not pause_at or (pause_at == END and awaits_its_round):
                continue
            wanted = twins[goals.index(pause_at)]
            level = [job for job in twins if self.reached[job.name] == self.reached[wanted.name]]
            level = [job for job in level if job.name not in self._apart and (self.goal(job) or not job.follows)]
            first, *others = [wanted] if wanted.name in self._apart else level
            yield Task(first, others, pause_at)

    def look_at(self, job: Job) -> None:
        """Reads its folder again."""
        if job.name not in self._doubted and job.result():
            self.done.add(job.name)
        elif _has_diverged(job):
            self.diverged.add(job.name)
        self.reached[job.name] = job.reached()
        self._curves.pop(job.name, None)
        for contest in job.contests:
            self._standings.pop(contest, None)
            self._winners.pop(contest, None)

    def end(self, task: Task, failure: str | None) -> None:
        if failure:
            self.failed[task.job.name] = failure
        else:
            self._doubted.discard(task.job.name)
        for job in (task.job, *task.twins):
            self.look_at(job)
        if not self.is_open(task.job):
            return
        if task.twins:
            self._apart |= {job.name for job in (task.job, *task.twins) if self.goal(job) == task.pause_at}
        elif self.goal(task.job) == task.pause_at:
            self.failed[task.job.name] = "its metrics.jsonl does not show the steps that it has trained"

    def halved(self, job: Job) -> int | None:
        """The step at which it was stopped, once that is final: each of its contests has its winner."""
        if not (self.is_open(job) and self._is_cut(job) and all(map(self._winner, job.contests))):
            return None
        return max(self._standing(contest).cut[job.name] for contest in job.contests)

    def hopeless(self) -> list[Job]:
        """Those that have diverged and left a cell without any run. The others have merely lost."""
        served: dict[str, list[str]] = defaultdict(list)
        for job in self.jobs.values():
            for name in {job.name, *job.folds} & self.diverged:
                served[name] += job.contests

        def has_a_run(contest: str) -> bool:
            return any(self.diverged.isdisjoint([job.name, *job.folds]) for job in self.contests[contest])

        return [self.jobs[name] for name, own in served.items() if not (own and all(map(has_a_run, own)))]

    def try_again(self, job: Job) -> None:
        self.diverged.remove(job.name)
        self._standings.clear()

    def failures(self) -> dict[str, str]:
        """Why each job failed. A twin's log may be empty, since another run's training served it."""
        return self.failed | {job.name: job.last_message() or "its loss is not finite" for job in self.hopeless()}

    def last_steps(self, guess: Merit) -> dict[str, float]:
        """For each open job that is wanted, where it will end if `guess` says which trials go on and which win."""
        ends = {name: standing(self._entrants(name), self._merit, guess) for name in self.contests}
        winners = {self._winner(name) or self._likeliest(ends[name], guess) for name in self._followed()}
        found: dict[str, float] = {}
        for job in filter(self.is_open, self.jobs.values()):
            if not job.follows or job.follows in winners:
                found[job.name] = max((ends[name].cut.get(job.name, END) for name in job.contests), default=END)
        return found

    def _is_cut(self, job: Job) -> bool:
        is_judged = job.rungs and job.contests and not self.goal(job)
        return bool(is_judged) and all(job.name in self._standing(contest).cut for contest in job.contests)

    def _followed(self) -> set[str]:
        return {contest for job in self.jobs.values() if job.follows for contest in self.jobs[job.follows].contests}

    def _likeliest(self, end: Standing, guess: Merit) -> str | None:
        return max(end.goals, key=lambda name: guess(self.jobs[name], 0), default=None)

    def _entrants(self, contest: str) -> list[Job]:
        return [job for job in self.contests[contest] if job.name in self.done or self.is_open(job)]

    def _standing(self, contest: str) -> Standing:
        if contest not in self._standings:
            self._standings[contest] = standing(self._entrants(contest), self._merit)
        return self._standings[contest]

    def _winner(self, contest: str) -> str | None:
        """None while a run that might win is unfinished or has failed."""
        if contest not in self._winners:
            rivals, cut = self.contests[contest], self._standing(contest).cut
            is_over = all(job.name in self.done or job.name in self.diverged or job.name in cut for job in rivals)
            results = {job.name: job.result() for job in rivals if is_over and job.name in self.done}
            scores = {name: result.val_score for name, result in results.items() if result}
            self._winners[contest] = max(scores, key=scores.__getitem__, default=None)
        return self._winners[contest]

    def _merit(self, job: Job, step: int) -> tuple[float, float] | None:
        """The best source validation so far. The loss breaks a tie."""
        if job.name not in self._curves:
            self._curves[job.name] = _curve(job)
        curve = self._curves[job.name]
        if job.name not in self.done and not (curve and curve[-1][0] >= step):
            return None
        return max(((score, -loss) for at, score, loss in curve if at <= step), default=(-END, -END))


def _has_diverged(job: Job) -> bool:
    return (stop := read_stop(job.folder)) is not None and stop.why == DIVERGED


def _curve(job: Job) -> list[tuple[int, float, float]]:
    """Step 0 is left out, since trials share their probe."""
    first, lines = job.folder / BEFORE_RETRAINING, []
    with suppress(UserError):
        lines = [line for line in Run(first if first.is_dir() else job.folder).metrics if "val_loss" in line]
    return [
        (line["step"], line.get("val_score", line["val_accuracy"]), line["val_loss"]) for line in lines if line["step"]
    ]
