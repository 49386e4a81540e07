"""How one of torchrun's processes ends. The job's message is printed once on each node."""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

SHOW_CURSOR = "\x1b[?25h\n"
TO_BE_ENDED = 5  # seconds


def is_first_rank() -> bool:
    return os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("RANK", "0") == "0"


def end_rank(status: int, message: str, to_print: bool) -> NoReturn:
    """Does not unwind: the main thread may be waiting for a rank that is gone."""
    _tell_torchrun(message)
    if to_print:
        print(f"{SHOW_CURSOR * sys.stderr.isatty()}error: {message}", file=sys.stderr, flush=True)
    os._exit(status)


def report_mistake(message: str) -> None:
    """For a mistake found before the processes have met, which each of them finds."""
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(TO_BE_ENDED)  # torchrun ends this process as soon as the node's first has printed the same
    _tell_torchrun(message)
    print(f"error: {message}", file=sys.stderr)


def _tell_torchrun(message: str) -> None:
    """Its summary comes last and is what people read, so the cause belongs in it."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        failure = {"message": message, "extraInfo": {"py_callstack": message, "timestamp": str(int(time.time()))}}
        with suppress(OSError):
            partial = Path(f"{path}.partial")
            partial.write_text(json.dumps({"message": failure}))
            partial.replace(path)
