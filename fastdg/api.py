"""Training from Python. torch is imported late, so that a misspelt key is answered without waiting for it."""

import logging
import os
import shutil
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastdg.common.errors import Stopped, TrainingError, UserError, check_range, suggest
from fastdg.common.paths import CACHE_VARIABLE, user_path
from fastdg.common.tracking import tracked_by
from fastdg.config import Config, load_config
from fastdg.config.checks import as_given, flatten
from fastdg.config.loading import load_quietly
from fastdg.config.python_values import as_arguments, as_grid
from fastdg.progress import hide_progress, show_messages, show_progress, show_work
from fastdg.run import ModelCard, Run

if TYPE_CHECKING:
    from fastdg.runtime.ranks import Ranks

log = logging.getLogger(__name__)

STORED_DATA = "data"  # in `out`
OF_ONE_TRAINING = {"data.batch_per_domain", "data.sampling", "data.domains_per_step", "data.replacement"}
OF_ONE_TRAINING |= {"data.backend", "data.threads", "data.cache_gb", "data.resident"}

_one_at_a_time = threading.RLock()  # two runs in one process would draw from one generator


def fit(
    config: str | Path = "auto",
    keys: Mapping[str, Any] | None = None,
    *,
    data: Any = None,
    out: str | Path | None = None,
    progress: bool = True,
) -> Run:
    """Trains one model in this process, as `fastdg train` does.

    The same call resumes a run that was stopped, and gives a finished one back without training.

    Args:
        config: A YAML file, or the name of a shipped config.
        keys: Keys that win over the config, such as `{"optim.lr": 5e-5, "data.target": "sketch"}`.
        data: The images, in place of `data.root`. It is a path, a DataFrame or another mapping of columns, or a
            map-style Dataset of `(image, label)` or `(image, label, domain)`. An image is a path, a PIL image, an array
            or a tensor. Those that are not files are stored in the run's folder.
        out: The run's folder. The default is one in `runs`, named after the config.
        progress: Whether to show progress and notes. Warnings are always shown.

    Returns:
        The finished run.

    Raises:
        UserError: For a mistake in what was asked for.
        TrainingError: If the run began and cannot go on.
        KeyboardInterrupt: After Ctrl-C, once the run is saved.
    """
    source, arguments = _path("config", config), as_arguments(keys) + _out(out)
    asked = load_quietly(source, arguments)
    with _one_at_a_time, _called_from_a_program(progress), _stored(data, asked, str(asked.out)) as of_data:
        from fastdg.runtime.driver import has_gpu
        from fastdg.runtime.isolation import own_torch_state
        from fastdg.runtime.ranks import ALONE

        if os.environ.get("WORLD_SIZE", "1") != "1":
            log.warning("fastdg.fit trains in this process alone. For several, use `torchrun -m fastdg.train`")
        with own_torch_state(on_gpu=asked.train.device != "cpu" and has_gpu()):
            return run_config(load_config(source, arguments + as_arguments(of_data)), ALONE, progress)


def fit_many(
    config: str | Path,
    keys: Mapping[str, Any] | None = None,
    *,
    data: Any = None,
    out: str | Path | None = None,
    per_gpu: int = 1,
    trials: int | None = None,
    space: str | None = None,
    halving: bool = False,
    keep_checkpoints: bool = False,
    progress: bool = True,
) -> list[Run]:
    """Trains every combination of the lists, as `fastdg sweep` does, in other processes.

    Each domain is the target in turn, unless `data.target` is given. The same call does only what is missing.

    Args:
        config: A run's config or a sweep file, or the name of a shipped one.
        keys: Each key's value, or a list of values to try, such as `{"method": ["erm", "coral"], "seed": range(3)}`.
            A value that is itself a list stands inside another: `{"data.sources": [["photo", "cartoon"]]}`.
        data: As for `fit`.
        out: The folder for all the runs, which `fastdg report` reads. It must be given.
        per_gpu: How many runs train at once on each GPU, or on the CPU.
        trials: Makes it a random search with that many trials. A value may then be `"loguniform(1e-5,1e-3)"`.
        space: What a search draws besides your own distributions: `shipped` or `none`. With `swad`, it is SWAD's grid.
        halving: Whether to stop the poorer trials early.
        keep_checkpoints: Whether a finished run keeps them, so that it can be trained on.
        progress: As for `fit`.

    Returns:
        Every finished run, including those that were already finished. A trial that lost by diverging, or that was
        stopped early, is not among them.

    Raises:
        UserError: For a mistake in what was asked for, before any run starts.
        TrainingError: If a run has failed, once the others have finished.
        KeyboardInterrupt: After Ctrl-C, once the runs are saved.
    """
    from fastdg.sweep.plan import plan_runs
    from fastdg.sweep.prepared import prepare
    from fastdg.sweep.recipes import SPACES, load_recipe

    grid = as_grid(keys)
    folders = grid.pop("out", [])
    folders = folders if out is None else [_path("out", out)]
    if len(folders) != 1 or not folders[0]:
        raise UserError('fit_many needs one folder for its runs. Add out="runs/mine".')
    check_range("per_gpu", per_gpu, 1)
    check_range("trials", trials, 1)
    if space not in (None, *SPACES):
        raise UserError(f"unknown space '{space}'. {suggest(str(space), SPACES)}")
    recipe = load_recipe(_path("config", config))
    recipe = replace(recipe, trials=trials or recipe.trials, space=space or recipe.space)
    if len(recipe.configs) > 1 and (data is not None or "data.root" in grid):
        raise UserError(f"this sweep has {len(recipe.configs)} data sets, and the data is one. Name one config.")

    fixed = [f"{key}={values[0]}" for key, values in grid.items() if key.startswith("data.") and len(values) == 1]
    asked = load_quietly(recipe.configs[0], fixed if data is not None else [])
    with _called_from_a_program(progress), _stored(data, asked, folders[0]) as of_data:
        runs = plan_runs(recipe, grid | as_grid(of_data), None)
        sweep = prepare(runs, user_path(folders[0]), halving=halving, keep_checkpoints=keep_checkpoints)
        sweep.train(per_gpu)
    return [Run(job.folder) for job in sweep.jobs if job.name in sweep.schedule.done]


def distill(
    run: str | Path | Run,
    unlabelled: Any = (),
    keys: Mapping[str, Any] | None = None,
    *,
    out: str | Path,
    progress: bool = True,
) -> Run:
    """Trains a small model to answer as a large one does, as `fastdg distill` does. It resumes as `fit` does.

    Args:
        run: The teacher: a run, its folder or its model file. Its data must be at hand.
        unlabelled: The path of a folder of further images, or a list of paths. The student will have seen their domain.
        keys: Keys that win over the config `distill`, such as `{"model.name": "resnet18", "train.minutes": 30}`.
        out: The student's folder.
        progress: As for `fit`.

    Returns:
        The student's finished run.
    """
    return fit("distill", student_keys(run, unlabelled) | flatten(keys or {}), out=out, progress=progress)


def student_keys(run: str | Path | Run, unlabelled: Any) -> dict[str, Any]:
    """With the teacher's data and seed, the student has the same split."""
    teacher = _path("run", run.path if isinstance(run, Run) else run)
    paths = [unlabelled] if isinstance(unlabelled, str | os.PathLike) else unlabelled
    keys = {key: value for key, value in ModelCard.read(teacher).keys.items() if key not in OF_ONE_TRAINING}
    keys["distill.unlabelled"] = [str(user_path(_path("unlabelled", path)).absolute()) for path in paths] or None
    return keys | {"distill.teacher": teacher}


def open_run(path: str | Path) -> Run:
    """Opens a run that `fit`, `fit_many` or a command has begun, without importing torch.

    Args:
        path: The run's folder.

    Raises:
        UserError: If the folder holds no run.
    """
    run = Run(user_path(_path("path", path)).absolute())
    _ = run.keys  # which says what is wrong with the folder
    return run


def run_config(config: Config, ranks: "Ranks", progress: bool) -> Run:
    """What `fit` and `fastdg train` share."""
    from fastdg.recipe.run import train

    train(config, show_progress if progress else hide_progress, ranks)
    return Run(user_path(str(config.out)).absolute())


def _path(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise UserError(f"{name} must be a name or a path, not a {type(value).__name__}. Give the images as data=….")
    return os.fsdecode(value)


def _out(out: object) -> list[str]:
    return [] if out is None else [f"out={_path('out', out)}"]


@contextmanager
def _stored(data: Any, asked: Config, out: str) -> Iterator[dict[str, Any]]:
    """Gives the keys that name `data`. If the call is refused, what it has stored is removed again."""
    if data is None:
        yield {}
        return
    from fastdg.data.in_memory import data_keys

    folder = user_path(out).absolute() / STORED_DATA
    new_folders = [each for each in (folder, *folder.parents) if not os.path.lexists(each)]
    earlier = set(folder.glob("*"))
    try:
        yield data_keys(data, folder, {key: value for key, value in as_given(asked).items() if key in asked.given})
    except UserError:
        for path in {*folder.glob("data-*.jsonl"), *folder.glob("images-*")} - earlier:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        for each in new_folders:
            with suppress(OSError):  # unless it is empty
                each.rmdir()
        raise


@contextmanager
def _called_from_a_program(progress: bool) -> Iterator[None]:
    """A signal that has stopped the work is then passed on to the program's own handler, so Ctrl-C interrupts it."""
    try:
        with ExitStack() as stack:
            stack.callback(_set_variable, CACHE_VARIABLE, os.environ.get(CACHE_VARIABLE))
            if progress:
                stack.enter_context(tracked_by(show_work))
                stack.enter_context(show_messages())
            yield
        return
    except Stopped as stop:
        received = stop.signal
    signal.raise_signal(received)
    raise TrainingError(f"stopped by {received.name}. The same call goes on from there.")


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
