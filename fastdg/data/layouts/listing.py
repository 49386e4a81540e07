"""What every layout's reader gives: paths, by domain, class and official part, as the data spells them."""

import logging
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fastdg.common.errors import UserError
from fastdg.common.text import Texts
from fastdg.config.names import NULL
from fastdg.data.layouts.parts import PARTS, SplitPart, names_a_part

ONE_DOMAIN = "all"  # its name, where the data has no domains

Place = tuple[str, str, SplitPart]  # the domain, the class and the part


@dataclass
class Listing:
    root: Path  # what the paths are relative to
    layout: str
    annotations: list[Path] = field(default_factory=list)  # the lists or tables that were read
    containers: list[Path] = field(default_factory=list)  # the parquet files or shards that were read
    legend: Path | None = None
    watched: list[Path] = field(default_factory=list)  # other folders and files whose change would change the listing
    paths: dict[Place, list[str]] = field(default_factory=lambda: defaultdict(list))
    group_of: dict[str, str] = field(default_factory=dict)  # by path, from `data.columns.group`
    split_names: set[str] = field(default_factory=set)  # the values of the split's column
    ignored: int = 0  # files beside the images that are not named like images
    doubts: list[str] = field(default_factory=list)  # why the labels may be misread, with the keys that settle it
    notes: list[tuple[int, str]] = field(default_factory=list)  # to log, if this reading is the one that is kept
    region_of: dict[str, str] = field(default_factory=dict)  # by path, in FMoW
    texts: Texts = field(default_factory=Texts)

    @property
    def is_from_folders(self) -> bool:
        return not (self.annotations or self.containers)

    def tell(self, message: str) -> None:
        self.notes.append((logging.INFO, message))

    def warn(self, message: str) -> None:
        self.notes.append((logging.WARNING, message))

    def doubt_class(self, name: str, cause: str, rename: Mapping[str, str] | None) -> None:
        """For a class, or a folder that may be one, which is not in the listing."""
        if (rename or {}).get(name) != NULL:
            self.doubts.append(f"{cause}. To go on without '{name}', set {rename_key(name, NULL)}.")

    def class_sizes(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for (_, name, _), paths in self.paths.items():
            sizes[name] += len(paths)
        return sizes

    def part_named(self, name: str, chosen: Mapping[str, str] | None, source: str) -> SplitPart | None:
        """For a cell of the split's column. `chosen` is `data.parts`, which may leave a row out: that gives None."""
        self.split_names.add(name)
        usual = (chosen or {}).get(name) or re.sub(r"^(id|ood)[-_ ]", "", name.lower())  # as WILDS has `id_val`
        if name in (chosen or {}) and usual == NULL:
            return None
        if name and usual not in PARTS:
            key = shlex.quote(f"data.parts.{name}=train")
            raise UserError(
                f"{source}: the split is '{name}'. Say which part that is, as in {key}. It may be train, val, test, "
                "or null to leave those rows out. To ignore the column, set data.columns.split=null."
            )
        return PARTS.get(usual, SplitPart.NONE)

    def where(self, path: str) -> str:
        """The lines that name this file, for a message. They are looked up again, as keeping them all costs memory."""
        ending = "/".join(path.split("/")[-3:])
        places = []
        for file in self.annotations:
            with self.texts.open(file) as text:
                lines = [str(number) for number, line in enumerate(text, 1) if ending in line.replace("\\", "/")]
            if lines:
                places.append(f"{file.name}, line {' and '.join(lines[:3])}")
        return f" ({'; '.join(places[:3])})" if places else ""


def rename_key(old: str, new: str) -> str:
    return shlex.quote(f"data.rename.{old}={new}")


def domains_by_folder(root: Path, files: list[Path]) -> dict[Path, str]:
    """For files that name no domain. Hugging Face, for one, gives each configuration a folder of its own."""
    folders = {
        file: next((name for name in file.relative_to(root).parts[-2::-1] if not names_a_part(name)), ONE_DOMAIN)
        for file in files
    }
    return folders if len(set(folders.values())) > 1 else dict.fromkeys(files, ONE_DOMAIN)


def folder_and_size(paths: list[str]) -> str:
    return f"{paths[0].rpartition('/')[0] or '.'} ({len(paths):,})"


def common_folder(paths: list[str]) -> str | None:
    """The folder that directly holds all the paths, with its last slash. This usual case saves looking at each."""
    folder = paths[0][: paths[0].rfind("/") + 1]
    together = "\0" + "\0".join(paths)
    alike = together.count("\0" + folder) == len(paths) and together.count("/") == len(paths) * folder.count("/")
    return folder if alike else None
