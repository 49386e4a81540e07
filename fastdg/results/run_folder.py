"""A run's folder. result.json is written last, and a folder that has one is never changed."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fastdg.config import Config, load_config, to_yaml
from fastdg.config.checks import flatten
from fastdg.errors import TrainingError, UserError
from fastdg.results.atomic import write_atomically

log = logging.getLogger(__name__)

FORMAT = 1
MODEL_FILE = "model.safetensors"
CONFIG_HEADER = b"# Every key of a fastdg run. Training from this file repeats it.\n"  # also marks the folder as ours


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.metrics = path / "config.yaml", path / "metrics.jsonl"
        self.model, self.result = path / MODEL_FILE, path / "result.json"
        self.trace = path / "trace.json"

    def finished_result(self, config: Config) -> dict[str, Any] | None:
        """The result, if this very run has finished here. Refuses a folder where training would destroy a file."""
        try:
            files = self.config, self.metrics, self.model, self.trace, self.result
            present = [file for file in files if file.exists()]
            ours = self.config.is_file() and self.config.read_bytes().startswith(CONFIG_HEADER)
        except OSError as error:
            raise UserError(f"cannot use out={self.path}: {error.strerror}. Choose another `out`.") from None
        if present and not ours:
            raise UserError(f"{present[0]} was not written by fastdg and would be overwritten. Choose another `out`.")

        if self.result in present or self.model in present:
            old, new = flatten(asdict(load_config(self.config))), flatten(asdict(config))
            if changed := [key for key in new if key != "out" and old[key] != new[key]]:
                raise self._taken("; ".join(f"{key}={old[key]} there, {new[key]} here" for key in changed))
        if self.result not in present:
            return None
        try:
            result = dict(json.loads(self.result.read_bytes()))
        except (ValueError, TypeError):
            result = {}
        if "data_fingerprint" not in result:
            raise self._taken("its result.json is damaged")
        return result

    def check_same_data(self, result: dict[str, Any], fingerprint: str) -> None:
        if result["data_fingerprint"] != fingerprint:
            raise self._taken("the images in data.root have changed since")

    @contextmanager
    def claim(self, config: Config) -> Iterator[None]:
        """Starts the run's files, and keeps other jobs out until the block ends."""
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UserError(f"another job is training in {self.path}. Choose another `out`.") from None
        except OSError as error:
            raise UserError(f"cannot write to out={self.path}: {error.strerror}. Choose another `out`.") from None
        try:
            if self.result.exists():
                raise self._taken("it finished while this one was starting")
            if self.config.exists():
                log.warning("%s holds a run that did not finish. Starting again from step 1", self.path)
            self.model.unlink(missing_ok=True)
            self.trace.unlink(missing_ok=True)
            write_atomically(self.config, CONFIG_HEADER + to_yaml(config).encode())
            write_atomically(self.metrics, b"")
            yield
        finally:
            lock.release()

    def add_metrics(self, line: dict[str, Any]) -> None:
        try:
            with self.metrics.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")
        except OSError as error:
            raise TrainingError(f"cannot write {self.metrics}: {error.strerror}.") from None

    def finish(self, result: dict[str, Any]) -> dict[str, Any]:
        result = {"format": FORMAT, **result}
        write_atomically(self.result, json.dumps(result, indent=2).encode() + b"\n")
        return result

    def _taken(self, why: str) -> UserError:
        what = "a finished run" if self.result.exists() else "the model of a run that did not finish"
        return UserError(f"{self.path} holds {what} ({why}). Choose another `out`, or delete that folder.")
