"""A key's value as a user writes it: in a command, and in the name of a row or a folder."""

import json
from collections.abc import Mapping
from pathlib import Path

# The layouts that each make another data set out of the same files, with DomainBed's names for those.
COMPOSED = {"rotated_mnist": "RotatedMNIST", "colored_mnist": "ColoredMNIST"} | {
    f"spawrious_{kind.lower()}_{level}": f"Spawrious{kind}_{level}"
    for kind in ("O2O", "M2M")
    for level in ("easy", "medium", "hard")
}


def data_name(keys: Mapping[str, object]) -> str:
    """Only its folder's name counts, as its path may differ between nodes."""
    return COMPOSED.get(str(keys.get("data.layout")), Path(str(keys["data.root"])).name)


def as_argument(key: str, value: object) -> str:
    """What `fastdg train` reads back as that value."""
    if isinstance(value, list | dict):
        return f"{key}={json.dumps(value, ensure_ascii=False)}"
    return f"{key}={spelled(key, value)}"


def spelled(key: str, value: object) -> str:
    if isinstance(value, dict):
        return " ".join(f"{name}={each}" for name, each in value.items())
    if isinstance(value, list):
        return {"data.image_size": "x", "data.pixel_range": " to "}.get(key, "+").join(map(str, value))
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def named(key: str, value: object) -> list[str]:
    """`key=value`, once for each entry if it is a mapping."""
    if isinstance(value, dict):
        return [f"{key}.{name}={each}" for name, each in sorted(value.items())]
    return [f"{key}={spelled(key, value)}"]
