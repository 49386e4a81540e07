"""`fastdg predict` and `fastdg export`, which give the same answers with the same flags."""

import argparse
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from fastdg.cli.arguments import AddParser, add_force, add_paths, check_range, model_command, pixel_range, print_csv
from fastdg.common.cells import csv_line, csv_record
from fastdg.common.errors import UserError
from fastdg.common.outputs import OutputFile
from fastdg.common.paths import user_path
from fastdg.common.text import as_text_cell
from fastdg.common.tracking import tracked
from fastdg.config.checks import build
from fastdg.config.loading import parse_arguments
from fastdg.config.schema import as_shape

if TYPE_CHECKING:
    from fastdg.model.decision import Decider
    from fastdg.model.predict import Prediction

log = logging.getLogger(__name__)


def register(add_parser: AddParser) -> None:
    parser = model_command(add_parser, "predict", run_predict, "label images")
    add_paths(parser)
    parser.add_argument("--out", metavar="FILE.csv", type=user_path, help="default: stdout")
    parser.add_argument("--precision", default="auto", help="as train.precision (default: the run's own)")
    parser.add_argument("--batch", metavar="N", default="64", help="images at once (default: %(default)s)")
    _add_options(parser)

    parser = model_command(add_parser, "export", run_export, "write a model as ONNX")
    parser.add_argument("--onnx", metavar="FILE", type=user_path, required=True)
    _add_options(parser)


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--calibrated", action="store_true", help="give the confidence after the model's temperature")
    parser.add_argument("--top", metavar="K", type=int, help="give the K likeliest classes")
    rejecting = parser.add_mutually_exclusive_group()
    rejecting.add_argument("--reject-below", metavar="P", type=float, help="give no label below this confidence")
    about = "reject so that at least this share of the labels is right, with 95%% confidence. It implies --calibrated"
    rejecting.add_argument("--wanted-precision", metavar="P", type=float, help=about)
    parser.add_argument("--novelty", action="store_true", help="score how unlike its training an image is, from 0 to 1")
    add_force(parser)


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    check_range("--top", arguments.top, 1)
    check_range("--reject-below", arguments.reject_below, 0, 1)
    check_range("--wanted-precision", arguments.wanted_precision, 0, 1)
    names = "calibrated", "top", "reject_below", "wanted_precision", "novelty"
    return {name: value for name in names if (value := getattr(arguments, name)) is not None and value is not False}


def run_predict(arguments: argparse.Namespace) -> None:
    keys = {"device": arguments.device, "precision": arguments.precision, "micro_batch": arguments.batch}
    train = build(parse_arguments([f"train.{key}={value}" for key, value in keys.items()])).train
    options = _options(arguments)
    out = arguments.out and OutputFile(arguments.out, "csv", arguments.force)
    from fastdg.data.layouts.walk import image_paths
    from fastdg.model.decision import Options, build_decider
    from fastdg.model.predict import predict, serve

    paths = image_paths(arguments.paths)
    model, runtime = serve(arguments.model, train)
    model.read_with(pixel_range(arguments))
    decider = build_decider(arguments.model, model, Options(**options))
    rows = (_cells(prediction, decider) for prediction in predict(decider, runtime, paths, train.micro_batch or 64))
    if not out:
        print_csv(_lines(rows, lambda more: None))
        return
    with tracked("predicting", unit="files") as advance:
        out.write_parts(_lines(rows, advance))
    log.info("wrote the predictions to %s", out.path)


def _cells(prediction: "Prediction", decider: "Decider") -> dict[str, str]:
    path, ranked = prediction.path, [(name, f"{confidence:.4f}") for name, confidence in prediction.ranked]
    if decider.model.multilabel:
        ranked = [(csv_record((name for name, _ in ranked), ";"), ";".join(confidence for _, confidence in ranked))]
    # With ./ it is the same file, but a spreadsheet no longer takes it for a formula.
    cells = {"path": path if as_text_cell(path) == path else f"./{path}"}
    for rank, (name, confidence) in enumerate(ranked, 1):
        suffix = f"_{rank}" if rank > 1 else ""
        cells |= {f"label{suffix}": as_text_cell(name), f"confidence{suffix}": confidence}
    if decider.reject_below is not None:
        guess = cells["label"]
        cells["label"], cells["rejected_label"] = ("", guess) if prediction.is_rejected else (guess, "")
    if prediction.novelty is not None:
        cells["novelty"] = f"{prediction.novelty:.4f}"
    return cells


def _lines(rows: Iterable[dict[str, str]], advance: Callable[[int], None]) -> Iterator[bytes]:
    count = 0
    for count, cells in enumerate(rows, 1):
        if count == 1:
            yield csv_line(cells)
        yield csv_line(cells.values())
        advance(1)
    if not count:
        raise UserError("there is no image that can be read in those paths.")


def run_export(arguments: argparse.Namespace) -> None:
    options = _options(arguments)
    out = OutputFile(arguments.onnx, "onnx", arguments.force)
    from fastdg.model.decision import Options, build_decider
    from fastdg.model.export import export_onnx
    from fastdg.run.model_file import load

    model = load(arguments.model)
    decider = build_decider(arguments.model, model, Options(**options))
    shapes, difference = export_onnx(decider, out, only_logits=not (options or model.multilabel))

    def shaped(name: str, sides: Iterable[int]) -> str:
        return f"{name} [{', '.join(['N', *map(str, sides)])}]"

    images, outputs = shaped("images", (3, *as_shape(model.image_size))), map(shaped, shapes, shapes.values())
    print(f"{arguments.onnx}: {images} -> {', '.join(outputs)}. onnxruntime agrees to {difference:.1e}")
