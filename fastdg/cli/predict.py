"""`fastdg predict` and `fastdg export`, which give the same answers with the same flags."""

import argparse
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import starmap
from typing import TYPE_CHECKING

from fastdg.cli.arguments import AddParser, add_paths, model_command, output_file, print_csv, served
from fastdg.common.cells import as_text_cell, csv_line, csv_record
from fastdg.common.errors import check_range
from fastdg.common.outputs import OutputFile
from fastdg.common.paths import user_path
from fastdg.common.tracking import tracked
from fastdg.config.loading import parse_arguments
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
    parser.add_argument("--embed", metavar="FILE.npy", type=user_path, help="write each row's features too")
    _add_options(parser)

    parser = model_command(add_parser, "export", run_export, "write a model as ONNX, with its model card")
    parser.add_argument("--onnx", metavar="FILE", type=user_path, required=True)
    parser.add_argument("--int8", action="store_true", help="quantise it, as far as that loses at most a point")
    parser.add_argument("--embed", action="store_true", help="add the output `features`")
    about = "with --int8, such as data.root=OTHER to check it on other images than the run's validation"
    parser.add_argument("settings", metavar="key=value", nargs="*", default=[], help=about)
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
    embed = arguments.embed and output_file("--embed", arguments.embed, (".npy",), arguments.force)
    from fastdg.common.array_file import ArrayFile
    from fastdg.data.layouts.walk import image_paths
    from fastdg.model.predictions import answers, ranked
    from fastdg.model.serving import prepared

    paths, model = image_paths(arguments.paths), prepared(served(arguments, arguments.precision))
    batches = answers(model, paths, options := _options(arguments), arguments.batch, None, with_features=bool(embed))
    with closing(ArrayFile(model.head.pooled)) as features:

        def rows() -> Iterator[dict[str, str]]:
            for columns in batches:
                found = ranked(columns, model, options.top or 1)
                read = [row for row, error in enumerate(found.errors) if not error]
                yield from (_cells(found, row, model.multilabel) for row in read)
                if embed:
                    features.add(columns["features"][read])

        if out:
            with tracked("predicting", unit="files") as advance:
                out.write_parts(_lines(rows(), advance))
            log.info("wrote the predictions to %s", out.path)
        else:
            print_csv(_lines(rows(), lambda more: None))
        if embed:
            embed.write_parts(features.parts())
            log.info("wrote the features of those rows to %s", embed.path)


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
    keys = parse_arguments(arguments.settings)
    from fastdg.deploy import export
    from fastdg.model.trained import load
    from fastdg.report.model_card import int8_notes, int8_table

    flags = {name: getattr(arguments, name) for name in ("int8", "embed", "force")} | _options(arguments)._asdict()
    found = export(model := load(arguments.model, "cpu"), arguments.onnx, keys, **flags)

    def shaped(name: str, sides: Iterable[int]) -> str:
        return f"{name} [{', '.join(['N', *map(str, sides)])}]"

    images, outputs = shaped("images", (3, *as_shape(model.image_size))), starmap(shaped, found.outputs.items())
    agrees = "" if found.int8 else f" onnxruntime agrees to {found.difference:.1e}"
    print(f"{found.path}: {images} from 0 to 1 -> {', '.join(outputs)}.{agrees}")
    if found.int8:
        print(*int8_table(found.int8).lines(), *int8_notes(found.int8), sep="\n")
    log.info("wrote its model card to %s", found.card)
