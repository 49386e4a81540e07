"""What marks a run's files, for the code that reads them without torch. docs/formats.md has the rest."""

from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml

from fastdg.common.errors import UserError
from fastdg.config.checks import flatten
from fastdg.config.limits import LOADER, check_yaml
from fastdg.config.loading import RUN_HEADER
from fastdg.config.sizing import AUTO_KEYS, RANGE_KEY

CONFIG_FILE, METRICS_FILE = "config.yaml", "metrics.jsonl"
MODEL_FILE, RESULT_FILE = "model.safetensors", "result.json"
RESULT_FORMAT = 1
MODEL_FORMAT = 4
ADAPTATION_FORMAT = 1
FOLDER_FORMAT = 1  # of config.yaml, metrics.jsonl and skipped.jsonl
CONFIG_HEADER = f"{RUN_HEADER}\n".encode()  # it marks the folder as ours
CHOSEN_HEADER = "# auto chose:"  # a line of config.yaml, which goes on with those keys
BEFORE_RETRAINING = "before-retraining"  # inside a run with train.retrain=true: the run that selected its step
ADAPTATION = "adaptation.json"  # in the folder that `fastdg adapt` writes
# result.json has these for `val_` and `target_`, as far as they apply.
POOLED_FIGURES = {"balanced_accuracy": "balanced accuracy", "macro_f1": "macro F1"}
POOLED_FIGURES["mean_average_precision"] = "mean average precision"
POOLED_FIGURES |= {"present_macro_f1": "macro F1 of the classes present", "worst_region": "worst-region accuracy"}


def check_format(path: Path, found: int, newest_known: int) -> None:
    if found > newest_known:
        raise UserError(f"{path} has format {found}, which needs a newer fastdg.")


def stored_keys(folder: Path) -> dict[str, Any] | None:
    """A run's keys, or None if the folder is not a run's. They are not validated, which is slow for many runs."""
    try:
        content = (folder / "config.yaml").read_bytes()
        if not content.startswith(CONFIG_HEADER.rstrip()):
            return None
        check_yaml(content.decode(), str(folder / "config.yaml"), most_values=10**6)  # a command may have had many
        return flatten(yaml.load(content, LOADER))
    except FileNotFoundError:
        return None
    except (OSError, UnicodeError, yaml.YAMLError, AttributeError):
        raise UserError(f"{folder / 'config.yaml'} cannot be read. Mend it, or move that run away.") from None


def chosen_keys(folder: Path) -> list[str]:
    """The keys that were `auto`, and that the run settled on its own device."""
    with suppress(OSError, UnicodeError), (folder / "config.yaml").open(encoding="utf-8") as file:
        for line in takewhile(lambda line: line.startswith("#"), file):
            if line.startswith(CHOSEN_HEADER):
                return [key for key in line.removeprefix(CHOSEN_HEADER).split() if key in (*AUTO_KEYS, RANGE_KEY)]
    return []
