"""Tells which WILDS data set a folder holds, and refuses one that is not the release that fastdg reads."""

from contextlib import suppress
from pathlib import Path

from fastdg.common.errors import UserError, listed
from fastdg.common.text import Texts
from fastdg.config.schema import DataConfig
from fastdg.data.layouts.table_header import header_with
from fastdg.data.wilds import WHERE_TO_GET, WILDS, WildsData

# The table that has a row for each image, and the columns of it that are read.
TABLES = {
    "camelyon17": ("metadata.csv", ("patient", "node", "x_coord", "y_coord", "tumor", "center", "split")),
    "iwildcam": ("metadata.csv", ("filename", "y", "location_remapped", "split")),
    "fmow": ("rgb_metadata.csv", ("category", "timestamp", "country_code", "split")),
    "rxrx1": ("metadata.csv", ("experiment", "plate", "well", "site", "sirna_id", "dataset")),
}


def wilds_in(root: Path, config: DataConfig) -> WildsData | None:
    """With `data.columns`, the user has chosen to read its table as any other."""
    if config.layout != "auto" or config.columns:
        return WILDS.get(config.layout)
    return _recognise(root)


def check_release(root: Path, data: WildsData) -> None:
    fetch = f"Get version {data.version} from {WHERE_TO_GET}"
    if not root.is_dir():
        if root.exists():
            raise UserError(f"{root} is a file. Set data.root to the unpacked folder {data.folder}.")
        others = [path.name for path in sorted(root.parent.glob(f"{data.name}_v*")) if path.is_dir()]
        hint = f" {root.parent} has {listed(others)}." if others else ""
        raise UserError(f"no data: {root} does not exist.{hint} {fetch}, and set data.root to its {data.folder}.")
    if (root / data.folder).is_dir():
        raise UserError(f"{root} is the folder above {data.title}. Set data.root={root / data.folder}.")
    if (found := _recognise(root)) and found != data:
        raise UserError(f"{root} holds {found.title}, not {data.title}. Use the config {found.name}, or another root.")
    versions = _versions(root)
    if versions and data.version not in versions:
        raise UserError(
            f"{root} is version {listed(versions)} of {data.title}, and fastdg reads version {data.version}. {fetch}."
        )
    require(root / TABLES[data.name][0], data)
    require(root / f"RELEASE_v{data.version}.txt", data)


def require(path: Path, data: WildsData) -> Path:
    if not path.exists():
        raise UserError(
            f"{path.parent} has no {path.name}, which is part of {data.title} v{data.version}. Check data.root, or "
            f"unpack the whole archive again. It is at {WHERE_TO_GET}."
        )
    return path


def _versions(root: Path) -> list[str]:
    return sorted(path.stem.removeprefix("RELEASE_v") for path in root.glob("RELEASE_v*.txt"))


def _recognise(root: Path) -> WildsData | None:
    """By its table's columns, or else by its name, as an older version has other tables."""
    with suppress(OSError):  # the reader that follows says what cannot be read
        if not _versions(root):
            return None
        for name, (table, columns) in TABLES.items():
            if (root / table).is_file() and None not in header_with(root / table, columns, Texts())[1]:
                return WILDS[name]
        return WILDS.get(root.name.rpartition("_v")[0])
    return None
