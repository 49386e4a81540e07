"""`fastdg audit RUN [PATH…] --out DIR`"""

import argparse

from fastdg.cli.arguments import AddParser, add_reading, model_command, paths_and_keys, served
from fastdg.common.errors import Drifted, UserError, counted
from fastdg.common.paths import user_path
from fastdg.config.loading import parse_arguments

SHOWN_CLASSES = 10


def register(add_parser: AddParser) -> None:
    about = "say how new images have drifted and which to label, or find wrong labels in a run's own data"
    parser = model_command(add_parser, "audit", run, about)
    about = "unlabelled images, or folders of them. Without any, it checks the labels of the run's data or of data.root"
    parser.add_argument("settings", metavar="PATH|key=value", nargs="*", default=[], help=about)
    add_reading(parser)
    parser.add_argument("--out", metavar="DIR", type=user_path, required=True, help="for the page and the tables")
    about = "list this many images to label (default: %(default)s)"
    parser.add_argument("--label", metavar="N", type=int, default=60, help=about)
    about = "draw this many of those at random, to measure on. The others teach (default: half)"
    parser.add_argument("--measure", metavar="M", type=int, help=about)
    parser.add_argument("--fail-on-drift", action="store_true", help="exit with status 3 if the images have drifted")
    parser.add_argument("--precision", default="auto", help="as train.precision (default: the run's own)")
    parser.add_argument("--seed", type=int, default=0, help="of the draws (default: %(default)s)")


def run(arguments: argparse.Namespace) -> None:
    paths, words = paths_and_keys(arguments.settings)
    keys, out = parse_arguments(words), arguments.out
    from fastdg.deploy import TO_LABEL, WRONG_LABELS, audit, checks_labels
    from fastdg.model.wrong_labels import LabelAudit
    from fastdg.report import audit as words_of

    model = served(arguments, arguments.precision)
    if arguments.fail_on_drift and checks_labels(model, paths):
        raise UserError("--fail-on-drift needs new images, and not the run's own data. Name their folder.")
    flags = {name: getattr(arguments, name) for name in ("out", "label", "measure", "seed", "force")}
    found = audit(model, paths, keys, **flags)
    if isinstance(found, LabelAudit):
        print(f"{words_of.of_labels(found)} {out / WRONG_LABELS} lists the {len(found.suspects):,} most doubtful.")
        print(f"{out / 'wrong_labels.html'} has their pictures.")
        return
    classes = words_of.class_table(found).lines(SHOWN_CLASSES, "more classes")
    print(counted(found.images, "image"), *words_of.in_words(found), "", *classes, "", words_of.NO_ACCURACY, sep="\n")
    print(f"{out / 'audit.html'} shows the most typical images and the strangest.")
    if found.teach:
        print(
            f"{out / TO_LABEL} lists {len(found.teach)} to label for teaching, and {len(found.measure)} for measuring."
        )
    if arguments.fail_on_drift and found.drift is None:
        raise UserError("--fail-on-drift has no answer for so few images. Give more, or calibrate the model on more.")
    if arguments.fail_on_drift and found.drift:
        raise Drifted
