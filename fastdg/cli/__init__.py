"""The commands: the only code that prints or exits. Results go to stdout, all else to stderr."""

import argparse
import logging
import sys
from collections.abc import Sequence

from fastdg import __version__
from fastdg.cli import train
from fastdg.cli.job import is_first_rank, report
from fastdg.errors import Stopped, TrainingError, UserError, exit_status


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if is_first_rank() or hasattr(record, "every_rank"):
            # sys.stderr is looked up each time: a progress bar replaces it, to keep lines above itself.
            print(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("fastdg", description="Train image classifiers that work on unseen domains.")
    parser.add_argument("--version", action="version", version=f"fastdg {__version__}")
    train.register(parser.add_subparsers(title="commands", metavar="COMMAND", required=True).add_parser)
    arguments = parser.parse_args(argv)

    logger, handler = logging.getLogger("fastdg"), _Messages()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        arguments.run(arguments)
    except (UserError, TrainingError) as error:
        report(str(error))
        return exit_status(error)
    except Stopped as stop:
        return exit_status(stop)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)
    return 0
