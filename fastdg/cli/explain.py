"""`fastdg explain RUN PATH… --out FILE`"""

import argparse
import logging
from itertools import islice

from fastdg.cli.arguments import AddParser, add_paths, kind_of_file, model_command
from fastdg.common.atomic import write_atomically
from fastdg.common.errors import UserError
from fastdg.common.paths import user_path
from fastdg.config.checks import checked
from fastdg.config.schema import TrainConfig

log = logging.getLogger(__name__)

MOST_LISTED, MOST_SHOWN = 20_000, 48  # files


def register(add_parser: AddParser) -> None:
    parser = model_command(add_parser, "explain", run, "draw heat maps of where a model finds its evidence")
    add_paths(parser)
    parser.add_argument("--out", metavar="FILE", type=user_path, required=True, help="a .png, .jpg, .pdf or .html")
    parser.add_argument("--class", dest="label", metavar="NAME", help="default: each image's likeliest class")
    parser.add_argument("--layer", metavar="NAME", help="a module of the backbone (default: its last stage)")


def run(arguments: argparse.Namespace) -> None:
    out, kind = arguments.out, kind_of_file("--out", arguments.out, (".png", ".jpg", ".jpeg", ".pdf", ".html"))
    train = TrainConfig(device=checked("train.device", arguments.device), precision="fp32", compile=False)
    from fastdg.data.inspect.sheet import evenly_spaced
    from fastdg.data.layouts.walk import image_paths
    from fastdg.inference.explain import explain
    from fastdg.report.heat_maps import Pictured, render, side_by_side
    from fastdg.results.model_file import load
    from fastdg.runtime.device import choose_runtime

    paths = list(islice(image_paths(arguments.paths), MOST_LISTED))
    if out.exists() and any(out.resolve() == user_path(path).resolve() for path in paths):
        raise UserError(f"--out {out} is one of the images. Choose another name.")
    if len(paths) > MOST_SHOWN:
        log.warning("there are more than %d images, so only that many are drawn, evenly spaced", MOST_SHOWN)
    model = load(arguments.model, choose_runtime(train).device)
    pictures = []
    for found in explain(model, evenly_spaced(paths, MOST_SHOWN), arguments.label, arguments.layer):
        picture = side_by_side(found.image.permute(1, 2, 0).numpy(), found.heat.numpy())
        pictures.append(Pictured(found.path, f"{found.label} ({found.confidence:.0%})", picture))
    if not pictures:
        raise UserError("there is no image that can be read in those paths.")
    write_atomically(out, render(str(arguments.model), pictures, kind))
    print(out)
