"""`fastdg predict` and `fastdg export`, which give the same answers with the same flags."""

import argparse
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from fastdg.cli.arguments import AddParser, add_paths, model_command, print_csv, served
from fastdg.common.cells import as_text_cell, csv_line, csv_record
from fastdg.common.errors import check_range
from fastdg.common.outputs import OutputFile
from fastdg.common.paths import user_path
from fastdg.common.tracking import tracked
from fastdg.config.schema import as_shape

if TYPE_CHECKING:
    from fastdg.model.decision import Options
    from fastdg.model.predictions import Predictions

log = logging.getLogger(__name__)


def register(add_parser: AddParser) -> None:
    parser = model_command(add_parser, "predict", run_predict, "label images")
    add_paths(parser)
    parser.add_argument("--out", metavar="FILE.csv", type=user_path, help="default: stdout")
    parser.add_argument("--precision", default="auto", help="as train.precision (default: the run's own)")
    parser.add_argument("--batch", metavar="N", type=int, default=64, help="images at once (default: %(default)s)")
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


def _options(arguments: argparse.Namespace) -> "Options":
    from fastdg.model.decision import Options

    given = {name: value for name, value in vars(arguments).items() if name in Options._fields}
    return Options(**given, are_flags=True)


def run_predict(arguments: argparse.Namespace) -> None:
    check_range("--batch", arguments.batch, 1)
    out = arguments.out and OutputFile(arguments.out, "csv", arguments.force)
    from fastdg.data.layouts.walk import image_paths
    from fastdg.model.serving import prepared

    paths, model = image_paths(arguments.paths), prepared(served(arguments, arguments.precision))
    batches = model.predict_batches(paths, batch_size=arguments.batch, **_options(arguments)._asdict())
    rows = (_cells(own, row, model.multilabel) for own in batches for row in range(len(own)) if not own.errors[row])
    if not out:
        print_csv(_lines(rows, lambda more: None))
        return
    with tracked("predicting", unit="files") as advance:
        out.write_parts(_lines(rows, advance))
    log.info("wrote the predictions to %s", out.path)


def _cells(found: "Predictions", row: int, multilabel: bool) -> dict[str, str]:
    path, ranked = str(found.paths[row]), [(str(name), f"{confidence:.4f}") for name, confidence in found.top[row]]
    if multilabel:
        ranked = [(csv_record((name for name, _ in ranked), ";"), ";".join(confidence for _, confidence in ranked))]
    # With ./ it is the same file, but a spreadsheet no longer takes it for a formula.
    cells = {"path": path if as_text_cell(path) == path else f"./{path}"}
    for rank, (name, confidence) in enumerate(ranked, 1):
        suffix = f"_{rank}" if rank > 1 else ""
        cells |= {f"label{suffix}": as_text_cell(name), f"confidence{suffix}": confidence}
    if found.rejected is not None:
        guess = cells["label"]
        cells["label"], cells["rejected_label"] = ("", guess) if found.rejected[row] else (guess, "")
    if found.novelty is not None:
        cells["novelty"] = f"{found.novelty[row]:.4f}"
    return cells


def _lines(rows: Iterable[dict[str, str]], advance: Callable[[int], None]) -> Iterator[bytes]:
    for number, cells in enumerate(rows):
        if not number:
            yield csv_line(cells)
        yield csv_line(cells.values())
        advance(1)


def run_export(arguments: argparse.Namespace) -> None:
    out = OutputFile(arguments.onnx, "onnx", arguments.force)
    from fastdg.model.export import export_onnx
    from fastdg.model.trained import load

    model = load(arguments.model)
    shapes, difference = export_onnx(model, out, _options(arguments))

    def shaped(name: str, sides: Iterable[int]) -> str:
        return f"{name} [{', '.join(['N', *map(str, sides)])}]"

    images, outputs = shaped("images", (3, *as_shape(model.image_size))), map(shaped, shapes, shapes.values())
    print(f"{arguments.onnx}: {images} from 0 to 1 -> {', '.join(outputs)}. onnxruntime agrees to {difference:.1e}")
