"""`fastdg explain RUN PATH… --out FILE`"""

import argparse
import logging
from itertools import islice

from fastdg.cli.arguments import PICTURES, AddParser, add_force, add_paths, model_command, output_file, pixel_range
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
    add_force(parser)


def run(arguments: argparse.Namespace) -> None:
    out = output_file("--out", arguments.out, (*PICTURES, ".pdf", ".html"), arguments.force)
    train = TrainConfig(device=checked("train.device", arguments.device), precision="fp32", compile=False)
    from fastdg.data.inspect.sheet import evenly_spaced
    from fastdg.data.layouts.walk import image_paths
    from fastdg.model.explain import explain
    from fastdg.report.heat_maps import Pictured, render, side_by_side
    from fastdg.report.machine_paths import shortener
    from fastdg.run.model_file import load
    from fastdg.runtime.device import choose_runtime

    paths = out.without_itself(islice(image_paths(arguments.paths), MOST_LISTED))
    if len(paths) > MOST_SHOWN:
        log.warning("there are more than %d images, so only that many are drawn, evenly spaced", MOST_SHOWN)
    model = load(arguments.model, choose_runtime(train).device)
    model.read_with(pixel_range(arguments))
    pictures = []
    for found in explain(model, evenly_spaced(paths, MOST_SHOWN), arguments.label, arguments.layer):
        picture = side_by_side(found.image.permute(1, 2, 0).numpy(), found.heat.numpy())
        pictures.append(Pictured(found.path, f"{found.label} ({found.confidence:.0%})", picture))
    if not pictures:
        raise UserError("there is no image that can be read in those paths.")
    shorten = shortener([arguments.model, *(path if path.is_dir() else path.parent for path in arguments.paths)])
    pictures = [each._replace(path=shorten(each.path)) for each in pictures]
    out.write(render(shorten(str(arguments.model)), pictures, out.kind))
    print(out.path)
