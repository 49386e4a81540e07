"""`fastdg adapt`, `calibrate` and `average`, each of which writes a new model from trained ones."""

import argparse
import logging

from fastdg.cli.arguments import AddParser, add_paths, command, model_command, served
from fastdg.common.errors import UserError, check_range, counted
from fastdg.common.paths import user_path
from fastdg.config.checks import KEYS
from fastdg.config.loading import parse_arguments

log = logging.getLogger(__name__)

MOST_AT_ONCE = 4096  # images
VERDICTS = {"better": "The new model is better", "worse": "The new model is worse, so keep the original"}
VERDICTS["unclear"] = "These images cannot show which model is better"


def register(add_parser: AddParser) -> None:
    parser = model_command(
        add_parser, "adapt", run_adapt, "fit a model to a new domain, by unlabelled images or a few labels"
    )
    add_paths(parser, "*")
    parser.set_defaults(settings=[])  # for the paths that follow an option
    parser.add_argument("--labels", metavar="FILE", type=user_path, help="the to_label.csv of `audit`, filled in")
    parser.add_argument("--out", metavar="RUN2", type=user_path, required=True, help="the new model's folder")
    about = "the default is made for any mix of classes. The others follow their papers, and need an even mix"
    parser.add_argument("--method", choices=("auto", "bn", "tent", "t3a"), default="auto", help=about)
    parser.add_argument("--batch", metavar="N", type=int, default=32, help="images at once (default: %(default)s)")
    parser.add_argument("--precision", default="auto", help="as train.precision (default: the run's own)")
    parser.add_argument("--seed", type=int, default=0, help="of the images' order (default: %(default)s)")
    parser.add_argument("--lr", type=float, help="Tent's learning rate")
    parser.add_argument("--supports", metavar="M", type=int, help="the features that make each class's prototype")

    about = "fit a model's temperature and thresholds anew, on its source validation or on other labelled images"
    parser = model_command(add_parser, "calibrate", run_calibrate, about)
    parser.add_argument("settings", metavar="key=value", nargs="*", default=[], help="such as data.root=OTHER")
    parser.add_argument("--out", metavar="DIR", type=user_path, required=True, help="the new model's folder")

    about = "average the weights of runs that share an initialisation (DiWA)"
    parser = command(add_parser, "average", run_average, about)
    parser.add_argument("runs", metavar="RUN", nargs="+", help="runs' folders or model files, and keys as for evaluate")
    parser.add_argument("--out", metavar="DIR", type=user_path, default="runs/average", help="default: %(default)s")
    parser.add_argument("--greedy", action="store_true", help="leave out a run that lowers source validation accuracy")
    parser.set_defaults(settings=[])


def run_adapt(arguments: argparse.Namespace) -> None:
    arguments.paths += map(user_path, arguments.settings)
    if bool(arguments.paths) == bool(arguments.labels):
        raise UserError("adapt takes either a PATH of unlabelled images, or --labels FILE. Give one of them.")
    if arguments.labels:
        return _adapt_to_labels(arguments)
    check_range("--batch", arguments.batch, 2, MOST_AT_ONCE)
    check_range("--seed", arguments.seed, 0)
    check_range("--lr", arguments.lr, 1e-12)
    check_range("--supports", arguments.supports, 1)
    from fastdg.model.adapt import Recipe, adapt
    from fastdg.run.derived import derived_folder

    with derived_folder(arguments.out, "adapt", [arguments.model], arguments.force) as out:
        model = served(arguments, arguments.precision)
        record = adapt(model, arguments.paths, out, Recipe(*(getattr(arguments, name) for name in Recipe._fields)))
    print(f"{arguments.out}: adapted to {record['images']:,} images with {record['method']}")
    if own := record["on_target"]:
        figure = own["figure"].replace("_", " ")
        print(f"{figure} on {own['target']}: {own['before']:.1%} before, and {own['after']:.1%} now")
    print("The model has seen these images, so its accuracy on their domain does not show generalization.")
    print(
        "Adapting can also do harm. Check it on some labelled images, with which `fastdg calibrate` can calibrate it."
    )


def _adapt_to_labels(arguments: argparse.Namespace) -> None:
    if arguments.method != "auto" or arguments.lr or arguments.supports:
        raise UserError("--method, --lr and --supports are for unlabelled images. Leave them out with --labels.")
    from fastdg.deploy import adapt

    record = adapt(served(arguments, arguments.precision), arguments.labels, out=arguments.out, force=arguments.force)
    print(f"{arguments.out}: taught with {counted(record['images'], 'labelled image')}")
    if not (measured := record["measured"]):
        print("No image could be measured, so it is not known whether the new model is better.")
        return
    print(f"The accuracy on {counted(measured['images'], 'other image')}, with its 95% interval:")
    for name in ("before", "after"):
        (low, high), accuracy = measured[name]["interval"], measured[name]["accuracy"]
        print(f"  {name:<7}{accuracy:6.1%} ({100 * low:.1f} to {100 * high:.1f})")
    changes = f"It corrects {measured['gained']} of them and spoils {measured['lost']} (p = {measured['p_value']:.2g})"
    print(f"{VERDICTS[measured['verdict']]}. {changes}.")


def run_calibrate(arguments: argparse.Namespace) -> None:
    settings = parse_arguments(arguments.settings)
    from fastdg.model.calibrate import calibrate_run
    from fastdg.model.trained import serve
    from fastdg.run.derived import derived_folder

    with derived_folder(arguments.out, "calibrate", [arguments.model], arguments.force) as out:
        found = calibrate_run(serve(arguments.model, settings), out, settings)
    print(f"{arguments.out}: temperature {found.temperature:.3f}, fitted on {found.fitted_on} ({found.images:,})")


def run_average(arguments: argparse.Namespace) -> None:
    words = [*arguments.runs, *arguments.settings]
    keys = [word for word in words if word.partition("=")[0] in KEYS]
    settings = parse_arguments(keys)
    from fastdg.model.average import average
    from fastdg.run.derived import derived_folder

    runs = [user_path(word) for word in words if word not in keys]
    with derived_folder(arguments.out, "average", runs, arguments.force) as out:
        members = average(runs, out, arguments.greedy, settings)
    print(f"{arguments.out}: the mean of {len(members)} of {len(runs)} runs")
    for run in members:
        print(f"  {run}")
    log.info("`fastdg evaluate %s` measures it", arguments.out)
