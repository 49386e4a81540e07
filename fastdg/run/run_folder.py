"""A run's folder. result.json is written last, and a folder that has one changes only to train for more steps."""

import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from torch import Tensor

from fastdg.common.atomic import write_atomically, writing
from fastdg.common.errors import Damaged, UserError, listed
from fastdg.config import Config, load_config
from fastdg.config.checks import flatten
from fastdg.config.loading import PATH_KEYS
from fastdg.config.plugin_files import COPIES, Files
from fastdg.config.presets import Settings
from fastdg.config.run_file import RunFile, is_run_file, read_run_file, run_file_text
from fastdg.config.sizing import FROM_STEPS
from fastdg.methods.dcaug import SCORERS
from fastdg.run import Run, formats, upgrade
from fastdg.run.checkpoints import Checkpoint, Checkpoints
from fastdg.run.differences import changed_keys, edited_plugins
from fastdg.run.images import Images
from fastdg.run.stop import delete_checkpoints, set_stop
from fastdg.run.upgrade import corrections, first_release

log = logging.getLogger(__name__)


class Begun(NamedTuple):
    keys: Settings
    choices: Settings  # those of them that the run chose itself
    split: dict[str, Any] | None  # as `Split.record`


def of_the_scorers(config: Config, state: dict[str, Tensor]) -> dict[str, Tensor]:
    names = tuple(f"{scorer.subject}/{scorer.part}/" for scorer in SCORERS.get(config.dcaug.reward, ()))
    return {name: value for name, value in state.items() if name.startswith(names)}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.metrics = path / formats.CONFIG_FILE, path / formats.METRICS_FILE
        self.model, self.result = path / formats.MODEL_FILE, path / formats.RESULT_FILE
        self.skipped, self.trace, self.previous = path / formats.SKIPPED_FILE, path / "trace.json", path / "previous"
        self.checkpoints = Checkpoints(path / formats.CHECKPOINTS)
        self.scorers = Checkpoints(path / "scorers")

    def finished_result(self, config: Config, images: Images | None = None) -> dict[str, Any] | None:
        """The result, if this very run has finished here. Refuses a folder that holds anything but this run."""
        self._check_ours()
        saved = self._saved()
        if not (saved or self.model.exists() or self.result.exists()):
            if config.train.retrain:
                self._refuse_if_outdated(self.path / formats.BEFORE_RETRAINING)
            return None
        # A checkpoint's keys come first: config.yaml may be the very file that was edited to start this job.
        keys: dict[str, Any] = saved["config"] if saved else flatten(asdict(load_config(self.config)))
        keys |= self._same_files(keys, flatten(asdict(config)))
        if changes := changed_keys(keys, flatten(asdict(config))):
            unsized = {key: value for key, value in flatten(asdict(config)).items() if key not in FROM_STEPS}
            if config.train.steps > keys["train.steps"] and not changed_keys(keys, unsized):
                more = f"fastdg train {self.config} train.steps={config.train.steps}"
                raise UserError(f"{self.path} holds a shorter run ({changes}). To train it on as it began: {more}")
            raise self._taken(changes)
        if keys["train.steps"] != config.train.steps and (key := config.tied_to_length):
            raise self._taken(f"with {key}, all its steps depend on train.steps={keys['train.steps']}")
        result = self._read_result()
        if (stored := saved or result) and (edited := edited_plugins(stored, config)):
            again = f"`fastdg train {self.config}` uses the run's own copy"
            raise self._taken(f"{listed(edited)} has changed since it began. {again}")
        if images:
            self._check_images(images, saved, result)
        done = result["steps"] if result else saved["step"] if saved else 0
        if config.train.steps < done:
            raise self._taken(f"it has trained {done} steps, more than train.steps={config.train.steps}")
        if result and config.train.steps == done:
            return result
        self._refuse_if_outdated(self.path)
        return None

    def begun(self, config: Config) -> "Begun | None":
        """What the run in this folder has settled, unless it is to start afresh."""
        self._check_ours()
        saved = self._saved()
        if not (saved or self.model.exists()):
            first_run = RunFolder(self.path / formats.BEFORE_RETRAINING)
            return first_run.begun(config) if config.train.retrain and first_run.path.is_dir() else None
        if saved:
            chosen = [*saved["for_auto"], *self._record().auto_chose]
            return Begun(saved["config"], {key: saved["config"][key] for key in chosen}, saved["split"])
        run, split = Run(self.path), None
        with suppress(UserError):
            split = run.card.split
        return Begun(run.keys, run.for_auto, split)

    def check_bank(self, digest: str) -> None:
        """Refuses a student that began with other lessons."""
        if (self._saved() or self._read_result() or {}).get("bank", digest) != digest:
            raise self._taken("its teacher or its unlabelled images have changed")

    def precision(self) -> str | None:
        """The precision that the run in this folder began in."""
        return saved["precision"] if (saved := self._saved()) else None

    def ways(self) -> dict[str, str]:
        """The ways that the run in this folder has taken."""
        return saved["ways"] if (saved := self._saved()) else {}

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other jobs out. The system lets go of the lock when a process dies."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held = FileLock(self.path / formats.LOCK).acquire(timeout=0)
        except Timeout:
            raise UserError(f"another job is training in {self.path}. Choose another `out`.") from None
        except OSError as error:
            raise UserError(f"cannot write to out={self.path}: {error.strerror}. Choose another `out`.") from None
        with held:
            yield

    def resume_point(self, config: Config, images: Images) -> Checkpoint | None:
        """Call it with the lock held: another job may have run here since the first look."""
        if self.finished_result(config, images):
            raise self._taken("it finished while this job was starting")
        if checkpoint := self.checkpoints.newest():
            log.info("resuming %s after step %d", self.path, checkpoint.values["step"])
            first_release.warn_if_unsure(images.index, checkpoint.values)
            return replace(checkpoint, values=upgrade.checkpoint(checkpoint.values, Run(self.path)))
        if self.config.exists():
            log.warning("%s holds no checkpoint to resume from. Starting again from step 1", self.path)
        return None

    def begin(self, config: Config, plugins: Files, metrics: bytes, model: bytes | None) -> None:
        """Puts the files as they were at the checkpoint. What came after is done again, perhaps not bit for bit."""
        with writing(self.path):
            for leftover in (*self.path.glob(".*.partial"), *self.checkpoints.folder.glob(".*.partial")):
                leftover.unlink()
            if self.result.exists() or (model is None and self.model.exists() and not self.previous.exists()):
                self._set_aside()
            self.result.unlink(missing_ok=True)
            shutil.rmtree(self.scorers.folder, ignore_errors=True)
            set_stop(self.path, None)
            if model is None:
                self.model.unlink(missing_ok=True)
        # A resume from config.yaml itself has no `auto` left, and is still the run that chose.
        chosen = list(config.chosen or (self._record().auto_chose if metrics or model else ()))
        self.write_config(config, chosen)
        for name, content in plugins.items():
            write_atomically(self.path / COPIES / name, content)
        write_atomically(self.metrics, metrics)
        if model is not None:
            write_atomically(self.model, model)

    def write_config(self, config: Config, chosen: list[str]) -> None:
        write_atomically(self.config, run_file_text(config, chosen, self.path).encode())

    def add_metrics(self, line: bytes) -> None:
        with writing(self.metrics), self.metrics.open("ab") as file:
            file.write(line)

    def finish(self, result: dict[str, Any]) -> dict[str, Any]:
        result = {"format": formats.RESULT_FORMAT, **result}
        write_atomically(self.result, json.dumps(result, indent=2).encode() + b"\n")
        if not (self.previous / self.result.name).exists():
            shutil.rmtree(self.previous, ignore_errors=True)  # this run has gone past what was set aside
        return result

    def drop_checkpoints(self, config: Config) -> None:
        """Of a finished run. A report's figures need the models with which DCAug scored its views."""
        if config.dcaug.reward in SCORERS and (last := self.checkpoints.newest()):
            values: dict[str, Any] = {name: last.values[name] for name in ("step", "pretrained") if name in last.values}
            self.scorers.save(Checkpoint(values, of_the_scorers(config, last.tensors)))
        delete_checkpoints(self.path)

    def _saved(self) -> dict[str, Any] | None:
        """The newest checkpoint's values."""
        values = self.checkpoints.newest_values()
        return values and upgrade.checkpoint(values, Run(self.path))

    def _record(self) -> RunFile:
        """What config.yaml says of how the run began. A checkpoint can do without it."""
        with suppress(Damaged):
            if record := read_run_file(self.config):
                return record
        return RunFile({}, [], None)

    def _same_files(self, stored: Settings, now: Settings) -> Settings:
        """The keys that name the same weights as before, from another working folder."""
        then = self._record().began_in or Path()
        paths = {key: (stored.get(key), now[key]) for key in PATH_KEYS}
        return {
            key: new
            for key, (old, new) in paths.items()
            if isinstance(old, str) and isinstance(new, str) and os.path.realpath(then / old) == os.path.realpath(new)
        }

    def _check_images(self, images: Images, saved: dict[str, Any] | None, result: dict[str, Any] | None) -> None:
        changes = images.changes_since(saved) if saved else ""
        if changes or (result and not images.match(result)):
            raise self._taken("the images in data.root have changed" + (f": {changes}" if changes else ""))
        if (stored := saved or result) and (change := first_release.misreading(images.index, stored)):
            raise self._taken(change)

    def _refuse_if_outdated(self, path: Path) -> None:
        if (run := Run(path)).is_outdated:
            name = run.keys["objective.name"]
            raise UserError(
                f"{self.path} holds a run of {name} from before it was corrected to be DomainBed's algorithm, so "
                f"this fastdg cannot train it on. fastdg at commit {corrections.COMMIT} can finish it. "
                f"For today's {name}, choose another `out`."
            )

    def _set_aside(self) -> None:
        """Copies the run to `previous`, to keep a result or a model that no checkpoint could bring back."""
        (self.previous / self.result.name).unlink(missing_ok=True)
        for file in (self.config, self.metrics, self.model, self.result):
            if file.exists():
                write_atomically(self.previous / file.name, file.read_bytes())
        log.info("what the folder held is kept in %s", self.previous)

    def _check_ours(self) -> None:
        try:
            files = self.config, self.metrics, self.model, self.trace, self.skipped, self.previous, self.result
            present = [file for file in files if file.exists()]
            config = self.config.read_bytes() if self.config.is_file() else b""
        except OSError as error:
            raise UserError(f"cannot use out={self.path}: {error.strerror}. Choose another `out`.") from None
        is_ours = is_run_file(self.config, config) or self.checkpoints.newest_values()
        if not is_ours and (foreign := [*present, *self.checkpoints.paths()]):
            raise UserError(f"{foreign[0]} was not written by fastdg and would be overwritten. Choose another `out`.")

    def _read_result(self) -> dict[str, Any] | None:
        if not self.result.exists():
            return None
        with suppress(Damaged):
            if "data_fingerprint" in (result := Run(self.path).result):
                return dict(result)
        how = "writes it again" if self.checkpoints.paths() else "trains again from step 1"
        raise UserError(f"{self.result} is damaged. Delete it, and the same command {how}.")

    def _taken(self, why: str) -> UserError:
        what = "a finished run" if self.result.exists() else "an unfinished run"
        return UserError(f"{self.path} holds {what} ({why}). Choose another `out`, or delete that folder.")
