"""The one way to read a run. Whichever release stored it, it comes in today's form."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastdg.common.errors import Damaged, UserError, check_format
from fastdg.common.paths import user_path
from fastdg.common.text import parse_json
from fastdg.config.run_file import RunFile, read_run_file
from fastdg.run import upgrade
from fastdg.run.card import ModelCard
from fastdg.run.formats import CONFIG_FILE, METRICS_FILE, RESULT_FILE, RESULT_FORMAT, SKIPPED_FILE
from fastdg.run.result import Result
from fastdg.run.upgrade.corrections import has_corrected_method

if TYPE_CHECKING:
    from fastdg.model.trained import Model


class Run:
    """A run's folder, finished or not.

    Each part is read when it is first asked for, and is then kept. Only `is_finished`, `metrics` and `skipped`
    follow a run that is still training.

    Attributes:
        path: The folder.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = user_path(path)

    @property
    def exists(self) -> bool:
        """Whether a run has begun in the folder. The folder of an averaged or adapted model holds no run."""
        return self._file is not None

    @property
    def is_finished(self) -> bool:
        """Whether the run has its result."""
        return (self.path / RESULT_FILE).exists()

    @cached_property
    def is_outdated(self) -> bool:
        """Whether an earlier fastdg trained it with a baseline that has been corrected since."""
        with suppress(UserError, OSError):  # whatever needs a damaged run's contents says so itself
            return self.exists and has_corrected_method(self._config.keys, self)
        return False

    @cached_property
    def keys(self) -> dict[str, Any]:
        """Every key of the run, by its dotted name, such as `optim.lr`. Where `auto` chose, it has the choice."""
        return upgrade.keys(self._config.keys)

    @cached_property
    def chosen(self) -> dict[str, Any]:
        """Those of the keys that `auto` chose."""
        return {key: self.keys[key] for key in self._config.auto_chose}

    @cached_property
    def for_auto(self) -> dict[str, Any]:
        # What `auto` means in a command that resumes this run.
        return {key: self.keys[key] for key in upgrade.standing_for_auto(self._config.keys)} | self.chosen

    @cached_property
    def result(self) -> Result:
        """What the run measured. It raises a `UserError` if the run has not finished."""
        path = self.path / RESULT_FILE
        try:
            stored = parse_json(path.read_bytes())
            check_format(path, stored["format"], RESULT_FORMAT)
            return _checked(Result(upgrade.result(stored, self)))
        except (FileNotFoundError, NotADirectoryError):
            cure = "The command that began it resumes it"
            raise UserError(f"{self.path} has not finished. {cure}.") if self.exists else self._no_run() from None
        except UserError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise Damaged(f"{path} is damaged.") from None

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl` so far. Each is a log line or an evaluation, and has its `step`."""
        path = self.path / METRICS_FILE
        try:
            lines = path.read_bytes().splitlines(keepends=True)
            return [parse_json(line) for line in lines if line.endswith(b"\n") or self.is_finished]
        except (OSError, ValueError):
            raise Damaged(f"{path} cannot be read.") from None

    @property
    def skipped(self) -> dict[str, dict[str, Any]]:
        """The lines of `skipped.jsonl` so far, by their `path`. Each has the `reason` why the file was left out."""
        with suppress(OSError, ValueError, KeyError, TypeError):  # without it, a resume says which images are missing
            return {line["path"]: line for line in map(parse_json, (self.path / SKIPPED_FILE).read_text().splitlines())}
        return {}

    @cached_property
    def card(self) -> ModelCard:
        """What the model's file says about the model."""
        return ModelCard.read(self.path)

    @cached_property
    def model(self) -> "Model":
        """The model, as `fastdg.load` gives it. In a run that has not finished, it is the best one so far."""
        import fastdg

        return fastdg.load(self.path)

    def __repr__(self) -> str:
        with suppress(UserError):
            about = f"{self.keys['method']} with {self.keys['model.name']}, seed {self.keys['seed']}"
            if not self.is_finished:
                return f"<Run {self.path}: {about}, not finished>"
            target = f", target {self.result.target_accuracy:.1%}" if self.result.target else ""
            return f"<Run {self.path}: {about}, source validation {self.result.val_accuracy:.1%}{target}>"
        return f"<Run {self.path}>"

    @cached_property
    def _file(self) -> RunFile | None:
        return read_run_file(self.path / CONFIG_FILE)

    @property
    def _config(self) -> RunFile:
        if self._file is None:
            raise self._no_run()
        return self._file

    def _no_run(self) -> UserError:
        is_sweep = (self.path / "sweep.json").exists()
        cure = "That is a sweep: name one of its runs" if is_sweep else "Name the `out` of `fastdg train`"
        return UserError(f"there is no run in {self.path}. {cure}.")


def _checked(result: Result) -> Result:
    """Raises unless the fields that every reader needs are whole."""
    figures = [result.val_accuracy, result.target_accuracy if result.target else 0]
    texts = [caveat[name] for caveat in result.caveats for name in ("kind", "text")]
    if not (all(isinstance(each, int | float) for each in figures) and all(isinstance(each, str) for each in texts)):
        raise TypeError
    return result
