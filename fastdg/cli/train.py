"""`fastdg train CONFIG [key=value …]`"""

import argparse
import math
from collections.abc import Callable
from textwrap import fill
from typing import Any

from fastdg.api import run_config, student_keys
from fastdg.cli.arguments import paths_and_keys
from fastdg.cli.torchrun import end_rank
from fastdg.common.errors import counted, listed
from fastdg.config import Config, load_config
from fastdg.config.loading import shipped_names
from fastdg.config.presets import PRESETS
from fastdg.config.python_values import as_arguments
from fastdg.data.wilds import ACCURACY, SET_TITLES, WILDS

NO_FORECAST = "Source validation is no forecast: a new domain may do far worse. `fastdg forecast` shows what to expect."
SHORT_NAMES = {"balanced_accuracy": "balanced accuracy", "macro_f1": "macro F1", "mean_average_precision": "mAP"}
SHORT_NAMES |= {"present_macro_f1": "macro F1", "worst_region": "worst region"}
SELECTING_NAMES = SHORT_NAMES | {"worst_domain": "the worst domain", "loss": "the loss"}
SELECTING_NAMES["accuracy"] = "the accuracy as training weighs it"


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    lists = {"shipped configs": shipped_names(), "methods": [*PRESETS, "domainbed:NAME"]}
    parser = add_parser(
        "train",
        help="train one model",
        description="Train one model, select a step by source validation, and measure it on the target domain.",
        epilog="\n".join(fill(f"{title}: {', '.join(names)}", subsequent_indent="  ") for title, names in lists.items())
        + "\n\nexamples:\n  fastdg train auto data.root=my_images train.minutes=10"
        + "\n  fastdg train pacs data.root=data/PACS data.target=sketch out=runs/first"
        + "\n  torchrun --nproc-per-node 8 -m fastdg.train domainnet data.batch_per_domain=256"
        + "\n\nThe same command resumes a run that was stopped or killed.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, or the name of a shipped config")
    parser.add_argument("settings", metavar="key=value", nargs="*", default=[], help="keys that win over the config")
    parser.set_defaults(run=lambda arguments: run(load_config(arguments.config, arguments.settings)))

    about = "train a small model to answer as a large one does"
    more = " PATH names unlabelled images to learn from too. The keys are those of `train`, such as model.name."
    parser = add_parser("distill", help=about, description=f"{about.capitalize()}.{more}")
    parser.add_argument("model", metavar="RUN", help="the teacher's folder, or its model.safetensors")
    parser.add_argument("settings", metavar="PATH|key=value", nargs="*", default=[])
    parser.add_argument("--out", metavar="RUN2", required=True, help="the student's folder")
    parser.set_defaults(run=run_distill)


def run_distill(arguments: argparse.Namespace) -> None:
    paths, keys = paths_and_keys(arguments.settings)
    run(load_config("distill", [*as_arguments(student_keys(arguments.model, paths)), *keys, f"out={arguments.out}"]))


def run(config: Config) -> None:
    # Imported late, so that --help and a misspelt key are answered without waiting for torch.
    from fastdg.runtime.allocator import keep_freed_memory
    from fastdg.runtime.driver import has_gpu
    from fastdg.runtime.processes import joined

    with joined(end_rank) as ranks:
        if config.train.device == "cpu" or not has_gpu():
            keep_freed_memory()
        finished = run_config(config, ranks, progress=ranks.first)
        if ranks.first:
            print(summary(dict(finished.result), str(config.out)), flush=True)


def summary(result: dict[str, Any], folder: str, is_forecast: bool = False) -> str:
    from fastdg.data.sides import LEFT_OUT

    targets = _by_domain(result["target_by_domain"]) if isinstance(result["target"], list) else result["target"]
    target = "none held out" if result["target"] is None else f"{result['target_accuracy']:.1%} ({targets})"
    how = f"{result['device_name']}, {result['precision']}, {result['backend']} loader"
    if result["world_size"] > 1:
        how += f", {result['world_size']} processes"
    method = result["method"]
    if "bank" in result:
        method = f"distillation into {result['model']}"
    elif result["tune"] != "all":
        method += f" on {result['model']} ({result['tune'] if result['steps'] else 'frozen'})"
    if result["objective"] not in ("erm", method):
        method += f" with {result['objective']}"
    span = result["averaged_steps"]
    probe = result["probe_val_accuracy"]
    skipped = result["skipped_files"]
    left_out = [LEFT_OUT[why].format(counted(count, "image")) for why, count in result["left_out"].items()]
    validation = f"{result['val_accuracy']:.1%} ({_by_domain(result['val_by_domain'])})"
    start = (
        "0, the probe" if probe is not None else "0, the model that it began from" if result["init"] else "0, zero-shot"
    )
    step = f"the mean of {span[0]} to {span[1]}" if span else str(result["selected_step"] or start)
    selected_by = result["selected_by"]
    shown = "mean_average_precision" if result["multilabel"] and selected_by not in SHORT_NAMES else selected_by
    figures = {
        "source validation": f"{validation}, before retraining" if result["retrained"] else validation,
        **_what_selected(result),
        "target accuracy": target,
        SHORT_NAMES.get(shown, ""): _pooled(result, shown),
    }
    rows = {
        "method": f"{method}, seed {result['seed']}" + (", on synthetic data" if result["synthetic_data"] else ""),
        "selected step": step if selected_by == "accuracy" or span else f"{step}, by {selected_by}",
        **(_wilds_sets(result["wilds"]) | _what_selected(result) if "wilds" in result else figures),
        "a plain probe": _plain_probe(result),
        "speed": f"{result['images_per_second']:,.1f} images/s ({how})" if result["images_per_second"] else how,
        "skipped files": f"{skipped:,}, named in skipped.jsonl" if skipped else None,
        "left out": "; ".join(left_out),
        "saved in": folder,
        "note": None if is_forecast or "wilds" in result else NO_FORECAST,
    }
    caveats = [("caveat", caveat["text"]) for caveat in result["caveats"]]
    return "\n".join(f"{name:<19}{value}" for name, value in (*rows.items(), *caveats) if value)


def _what_selected(result: dict[str, Any]) -> dict[str, str | None]:
    """The figure that selected the step, for that step and for step 0."""
    by, score = result["selected_by"], result["val_score"]
    probe, start = result["probe_val_accuracy"], result["start_score"]
    is_accuracy = by == "accuracy" and math.isclose(score, result["val_accuracy"])
    name = "the probe's" if probe is not None else "model.init's" if result["init"] else "the text head's"

    def shown(value: float) -> str:
        return f"{-value:.4f}" if by == "loss" else f"{value:.1%}"

    rows = {name: shown(start) if start is not None and result["selected_step"] else None}
    if is_accuracy or ("wilds" in result and start is None):
        return rows
    return {"selected by": f"{shown(score)} ({SELECTING_NAMES[by]})", **rows}


def _plain_probe(result: dict[str, Any]) -> str:
    sets, figures = {"validation": "source validation", "target": "the target"}, result["plain_probe"] or {}
    unit = " mAP" if result["multilabel"] else ""
    return ", ".join(f"{figure:.1%}{unit} on {sets[name]}" for name, figure in figures.items() if figure is not None)


def _wilds_sets(wilds: dict[str, Any]) -> dict[str, str | None]:
    metrics = dict([WILDS[wilds["name"]].metric, ACCURACY])
    return {
        SET_TITLES[name]: ", ".join(f"{title} {own[metric]:.1%}" for metric, title in metrics.items())
        for name, own in wilds["sets"].items()
    }


def _pooled(result: dict[str, Any], figure: str) -> str:
    sets = {"source validation": f"val_{figure}", "the target": f"target_{figure}"} if figure in SHORT_NAMES else {}
    return ", ".join(f"{result[field]:.1%} on {name}" for name, field in sets.items() if field in result)


def _by_domain(accuracies: dict[str, float]) -> str:
    return listed([f"{name} {accuracy:.1%}" for name, accuracy in accuracies.items()])
