"""The arguments that several commands have in common."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from fastdg.common.errors import UserError
from fastdg.common.outputs import OutputFile
from fastdg.common.paths import user_path
from fastdg.config.loading import parse_arguments

if TYPE_CHECKING:
    from fastdg.model.trained import Model

AddParser = Callable[..., argparse.ArgumentParser]
Handler = Callable[[argparse.Namespace], None]

SELECTION_RULES = ("source", "leave_one_out", "oracle")
PICTURES = (".png", ".jpg", ".jpeg")


def command(add_parser: AddParser, name: str, run: Handler, about: str, more: str = "") -> argparse.ArgumentParser:
    parser = add_parser(name, help=about, description=f"{about[0].upper()}{about[1:]}.{more}")
    parser.set_defaults(run=run)
    add_force(parser)
    return parser


def model_command(add_parser: AddParser, name: str, run: Handler, about: str) -> argparse.ArgumentParser:
    parser = command(add_parser, name, run, about)
    parser.add_argument("model", metavar="RUN", type=user_path, help="a run's folder, or its model.safetensors")
    return parser


def add_paths(parser: argparse.ArgumentParser, nargs: str = "+") -> None:
    parser.add_argument("paths", metavar="PATH", type=user_path, nargs=nargs, help="images, or folders of them")
    add_reading(parser)


def add_reading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="as train.device")
    about = "as data.pixel_range, for images of more than 8 bits (default: the model's own)"
    parser.add_argument("--pixel-range", metavar="BLACK,WHITE", help=about)


def served(arguments: argparse.Namespace, precision: str) -> "Model":
    """The model, as the flags of `add_reading` ask for it."""
    keys = [f"train.device={arguments.device}", f"train.precision={precision}"]
    given = parse_arguments([*keys, f"data.pixel_range={arguments.pixel_range or 'null'}"])
    from fastdg.model.trained import serve

    model = serve(arguments.model, given)
    model.read_with(given["data.pixel_range"])
    return model


def paths_and_keys(words: list[str]) -> tuple[list[Path], list[str]]:
    """A word with = in it is a key, unless there is such a file."""
    keys = [word for word in words if "=" in word and not os.path.lexists(user_path(word))]
    return [user_path(word) for word in words if word not in keys], keys


def add_force(parser: argparse.ArgumentParser) -> None:
    about = "replace a file that fastdg did not write, or that has been changed since"
    parser.add_argument("--force", action="store_true", help=about)


def output_file(flag: str, path: Path, endings: tuple[str, ...], force: bool) -> OutputFile:
    """Of the kind that its ending names."""
    if path.suffix.lower() not in endings:
        raise UserError(f"{flag} {path} must be a file that ends in {' or '.join(endings)}.")
    return OutputFile(path, path.suffix.lower()[1:], force)


def print_csv(lines: Iterable[bytes]) -> None:
    """It is for a program to read, so the terminal's encoding has no say."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape", newline="")
    for line in lines:
        sys.stdout.write(line.decode(errors="surrogateescape"))
