"""A sweep changes a run's folder only while it has claimed it, so that several sweeps can work side by side."""

from contextlib import ExitStack, suppress

from filelock import FileLock, Timeout

from fastdg.common.atomic import writing
from fastdg.run.formats import BEFORE_RETRAINING, LOCK
from fastdg.run.stop import HALVED, Stop, delete_checkpoints, read_stop, set_stop
from fastdg.sweep.jobs import Job

CLAIM = ".claim"


def claim(jobs: list[Job]) -> ExitStack | None:
    """None if another sweep has one of them, or if any other job is training there."""
    with ExitStack() as claims, suppress(Timeout):
        for job in jobs:
            with writing(job.folder):
                job.folder.mkdir(parents=True, exist_ok=True)
            claims.enter_context(FileLock(job.folder / CLAIM).acquire(timeout=0))
            for lock in (job.folder / LOCK, job.folder / BEFORE_RETRAINING / LOCK):
                if lock.exists():
                    FileLock(lock).acquire(timeout=0).lock.release()
        return claims.pop_all()
    return None


def mark(job: Job, halved_at: int | None) -> bool:
    """Tells a report whether to wait for this unfinished job. Returns whether that is news."""
    stop = Stop(HALVED, halved_at) if halved_at else None
    if stop == read_stop(job.folder) or not (claims := claim([job])):
        return False
    with claims:
        set_stop(job.folder, stop)
        if stop and not job.keeps_checkpoints:
            delete_checkpoints(job.folder)
    return True
