"""The values of `model.tune`."""

import re
from typing import NamedTuple

from fastdg.common.errors import UserError

FORMS = "all, head, last:N, lora, lora:N, attention or attention:N"
PATTERN = re.compile(r"all|head|lora|attention|(last|lora|attention):[1-9][0-9]{0,3}")


class Tuning(NamedTuple):
    kind: str  # all, head, last, lora or attention
    last: int | None  # how many of the last blocks or stages it applies to. None is all of them


def parse_tuning(text: str) -> Tuning:
    if not PATTERN.fullmatch(text):
        raise UserError(f"unknown model.tune '{text}'. It may be {FORMS}, where N is a number of blocks or stages.")
    kind, _, last = text.partition(":")
    return Tuning(kind, int(last) if last else None)
