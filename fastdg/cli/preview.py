"""`fastdg preview PATH… [--out FILE]`"""

import argparse
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from fastdg.cli.arguments import PICTURES, add_force, output_file
from fastdg.common.errors import UserError
from fastdg.common.paths import user_path
from fastdg.config.checks import build
from fastdg.config.loading import parse_arguments

MOST_LISTED, MOST_SHOWN = 20_000, 14  # files


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    about = "draw each operation over its range, on your own images"
    parser = add_parser("preview", help=about, description=f"D{about[1:]}.")
    parser.add_argument("paths", metavar="PATH", type=user_path, nargs="+", help="images, or folders of them")
    parser.add_argument("--out", metavar="FILE", type=user_path, default="preview.png", help="default: %(default)s")
    parser.add_argument("--space", default="wider", help="as augment.space (default: %(default)s)")
    parser.add_argument("--size", default="224", help="as data.image_size (default: %(default)s)")
    add_force(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    config = build(parse_arguments([f"augment.space={arguments.space}", f"data.image_size={arguments.size}"]))
    if not isinstance(side := config.data.image_size, int):
        raise UserError("a preview's pictures are square, so --size takes one number.")
    out = output_file("--out", arguments.out, PICTURES, arguments.force)
    from fastdg.augment.preview import draw_preview
    from fastdg.data.depth import STRETCHED
    from fastdg.data.images import Unreadable, open_rgb
    from fastdg.data.inspect.sheet import evenly_spaced, save_picture
    from fastdg.data.layouts.walk import image_paths

    images = []
    for path in evenly_spaced(out.without_itself(islice(image_paths(arguments.paths), MOST_LISTED)), MOST_SHOWN):
        with suppress(Unreadable):
            images.append(open_rgb(path, "viewer", STRETCHED, side))
    if not images:
        raise UserError("there is no image that can be read in those paths.")
    save_picture(draw_preview(images, config.augment.space), out)
    print(arguments.out)
