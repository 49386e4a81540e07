"""`fastdg explain RUN PATH… --out FILE`"""

import argparse
import logging
from itertools import islice

from fastdg.cli.arguments import PICTURES, AddParser, add_paths, model_command, output_file, served
from fastdg.common.paths import user_path

log = logging.getLogger(__name__)

MOST_LISTED, MOST_SHOWN = 20_000, 48  # files


def register(add_parser: AddParser) -> None:
    parser = model_command(add_parser, "explain", run, "draw heat maps of where a model finds its evidence")
    add_paths(parser)
    parser.add_argument("--out", metavar="FILE", type=user_path, required=True, help="a .png, .jpg, .pdf or .html")
    parser.add_argument("--class", dest="label", metavar="NAME", help="default: each image's likeliest class")
    parser.add_argument("--layer", metavar="NAME", help="a module of the backbone (default: its last stage)")


def run(arguments: argparse.Namespace) -> None:
    out = output_file("--out", arguments.out, (*PICTURES, ".pdf", ".html"), arguments.force)
    from fastdg.data.inspect.sheet import evenly_spaced
    from fastdg.data.layouts.walk import image_paths
    from fastdg.model.explain import explain
    from fastdg.report.heat_maps import Pictured, render, side_by_side
    from fastdg.report.machine_paths import shortener

    paths = out.without_itself(islice(image_paths(arguments.paths), MOST_LISTED))
    if len(paths) > MOST_SHOWN:
        log.warning("there are more than %d images, so only that many are drawn, evenly spaced", MOST_SHOWN)
    model = served(arguments, "fp32")
    shorten = shortener([arguments.model, *(path if path.is_dir() else path.parent for path in arguments.paths)])
    pictures = []
    for found in explain(model, evenly_spaced(paths, MOST_SHOWN), arguments.label, arguments.layer):
        picture = side_by_side(found.image.permute(1, 2, 0).numpy(), found.heat.numpy())
        pictures.append(Pictured(shorten(found.path), f"{found.label} ({found.confidence:.0%})", picture))
    out.write(render(shorten(str(arguments.model)), pictures, out.kind))
    print(out.path)
