"""Finds what really runs on this machine, whether its values are right, and how fast it is.

Each part runs in a process of its own, because a crash, a hang or an error of CUDA's spoils all that would follow it.
"""

import json
import logging
import platform
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path
from tempfile import TemporaryDirectory

from fastdg.common.processes import kill_with_children
from fastdg.doctor.findings import Finding, anonymous

log = logging.getLogger(__name__)

FORMAT = 1
SECONDS = 285  # for all the parts
PARTS = {"device": 0.2, "decoders": 0.25, "resnet": 0.7, "vit": 1.0}  # the most that each takes of the time left
LIBRARIES = ("fastdg", "torch", "triton", "timm", "kornia", "pillow", "nvidia-dali", "nvidia-nvimgcodec")
FINDINGS, OUTPUT = "findings.jsonl", "output"  # in a part's folder. The second has all that its process prints


def examine() -> Iterator[Finding]:
    deadline = time.monotonic() + SECONDS
    for part, share in PARTS.items():
        log.info("checking: %s", part)
        with TemporaryDirectory(prefix="fastdg-doctor-") as folder:
            found = _run(part, Path(folder), share * (deadline - time.monotonic()))
        yield from (replace(finding, text=anonymous(finding.text)) for finding in found)


def versions() -> dict[str, str]:
    installed = {each.name: each.version for each in distributions() if each.name.lower().startswith(LIBRARIES)}
    system = f"{platform.system()} {platform.machine()}"
    return {"system": system, "python": platform.python_version(), **dict(sorted(installed.items()))}


def _run(part: str, folder: Path, seconds: float) -> list[Finding]:
    """What the part has found stands, however it ends."""
    (findings := folder / FINDINGS).touch()
    command = [sys.executable, "-P", "-m", __name__, part, str(folder)]
    with (folder / OUTPUT).open("w+", errors="replace") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            kill_with_children(process)  # such as the compiler's workers
        output.seek(0)
        last_line = output.read().strip().rpartition("\n")[2]
    found = [Finding(**json.loads(line)) for line in findings.read_text().splitlines()]
    if status is None:
        why = f"it did not end within {seconds:.0f} s. Compiled code is kept, so a second try may get further"
    else:
        why = f"its process was killed by {signal.Signals(-status).name}" if status < 0 else last_line
    return found if status == 0 else [*found, Finding(part, "failed", why)]
