"""Runs a fastdg command as a user would, in a process of its own, and says what it took."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

# The process reports its own peak, because the one that wait4 gives can be its parent's.
PROGRAM = """
import re, sys
from pathlib import Path
from fastdg.cli import main
status = main(sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
sys.exit(status)
"""


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int  # of the host's memory


def cost_of(*arguments: str | Path, **environment: str) -> Cost:
    command, start = [sys.executable, "-c", PROGRAM, *arguments], time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=os.environ | environment)
    return Cost(time.perf_counter() - start, int(done.stdout.split()[-1]) * 1024)
