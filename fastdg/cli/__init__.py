"""The commands: the only code that exits. Results go to stdout, all else to stderr."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Callable, Sequence

from fastdg import __version__
from fastdg.cli import audit, data, derive, doctor, evaluate, explain, forecast, predict, preview, report, sweep, train
from fastdg.cli.torchrun import is_first_rank, report_mistake
from fastdg.common.errors import Drifted, Stopped, TrainingError, UserError, exit_status
from fastdg.common.tracking import tracked_by
from fastdg.progress import print_message, show_work


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if is_first_rank() or hasattr(record, "every_rank"):
            print_message(record)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("fastdg", description="Train image classifiers that work on unseen domains.")
    parser.add_argument("--version", action="version", version=f"fastdg {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (train, forecast, sweep, report, evaluate, explain, predict, audit, derive, data, preview, doctor):
        command.register(commands.add_parser)
    arguments, rest = parser.parse_known_args(argv)
    if rest and (not hasattr(arguments, "settings") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # argparse leaves over the key=value words that follow an option
        arguments.settings = [*arguments.settings, *rest]

    return status_of(lambda: arguments.run(arguments))


def status_of(work: Callable[[], None]) -> int:
    """Does the work, showing its messages and any mistake."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name need not fit the terminal's encoding
    logger = logging.getLogger("fastdg")
    handler, level = _Messages(), logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with tracked_by(show_work):
            work()
    except (UserError, TrainingError) as error:
        report_mistake(str(error))
        return exit_status(error)
    except (Stopped, Drifted) as stop:
        return exit_status(stop)
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    return 0
