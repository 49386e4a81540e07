"""What every layout's reader gives: paths, by domain, class and official part, as the data spells them."""

import logging
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from fastdg.common.errors import listed
from fastdg.common.text import Texts
from fastdg.config.names import NULL
from fastdg.config.schema import DataConfig
from fastdg.data.layouts.parts import SplitPart, names_a_part, part_in
from fastdg.data.spelling import fold

log = logging.getLogger(__name__)

ONE_DOMAIN = "all"  # its name, where the data has no domains
DETECTED = ("auto", "folders")  # the values of data.layout that do not say what the folders' levels are

Place = tuple[str, str, SplitPart]  # the domain, the class and the part
Note = tuple[int, str]  # a level of logging, and a message


@dataclass
class Listing:
    root: Path  # what the paths are relative to
    layout: str
    config: DataConfig
    annotations: list[Path] = field(default_factory=list)  # the lists or tables that were read
    containers: list[Path] = field(default_factory=list)  # the parquet files or shards that were read
    legend: Path | None = None
    watched: list[Path] = field(default_factory=list)  # other folders and files whose change would change the listing
    paths: dict[Place, list[str]] = field(default_factory=lambda: defaultdict(list))
    group_of: dict[str, str] = field(default_factory=dict)  # by path, from `data.columns.group`
    region_of: dict[str, str] = field(default_factory=dict)  # by path, in FMoW
    split_names: set[str] = field(default_factory=set)  # the values of the split's column
    ignored: int = 0  # files beside the images that are not named like images
    doubts: list[str] = field(default_factory=list)  # why the labels may be misread, with the keys that settle it
    notes: list[Note] = field(default_factory=list)  # to log, if this reading is the one that is kept

    @property
    def is_from_folders(self) -> bool:
        return not (self.annotations or self.containers)

    @property
    def domains(self) -> set[str]:
        return {domain for domain, _, _ in self.paths}

    def class_sizes(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for (_, name, _), paths in self.paths.items():
            sizes[name] += len(paths)
        return sizes

    def tell(self, message: str) -> None:
        self.notes.append((logging.INFO, message))

    def warn(self, message: str) -> None:
        self.notes.append((logging.WARNING, message))

    def doubt_class(self, name: str, cause: str) -> None:
        """For a class, or a folder that may be one, which is not in the listing."""
        if (self.config.rename or {}).get(name) != NULL:
            self.doubts.append(f"{cause}. To go on without '{name}', set {rename_key(name, NULL)}.")

    def leave_out_unlabelled(self) -> None:
        """ImageFolder needs a class's folder even for images that have no label, so people make `test/unknown`."""
        classes: dict[tuple[str, SplitPart], set[str]] = defaultdict(set)
        for domain, name, part in self.paths:
            classes[domain, part].add(fold((self.config.rename or {}).get(name, name)))

        def is_held_out(domain: str, part: SplitPart) -> bool:
            if part or self.config.layout not in DETECTED or not self.is_from_folders:
                return part in (SplitPart.VALIDATION, SplitPart.TEST)
            return names_a_part(domain) and part_in(domain) != SplitPart.TRAIN  # `test` stands among the domains

        def is_unlabelled(domain: str, part: SplitPart) -> bool:
            own, known = classes[domain, part], classes.get((domain, SplitPart.TRAIN), set())
            known = known if len(known) > 1 else trained
            return is_held_out(domain, part) and len(own) == 1 and len(known) > 1 and not own & known

        trained = set().union(*(names for key, names in classes.items() if not is_held_out(*key)))
        if places := [(domain, name, part) for domain, name, part in self.paths if is_unlabelled(domain, part)]:
            names = listed(sorted({f"'{name}'" for _, name, _ in places}))
            folders = listed([folder_and_size(self.paths.pop(place)) for place in places])
            self.warn(
                f"left out as unlabelled, since {names} is its part's only class and is not in training: {folders}"
            )


def log_notes(notes: Iterable[Note]) -> None:
    for level, message in notes:
        log.log(level, "%s", message)


def lines_of(path: str, annotations: Iterable[Path | str], config: DataConfig) -> str:
    """The lines that name an image, for a message. They are looked up again, as keeping them all costs memory."""
    ending = "/".join(path.split("/")[-3:])
    places = []
    for file in map(Path, annotations):
        with Texts(config.encoding).open(file) as text:
            if lines := [str(number) for number, line in enumerate(text, 1) if ending in line.replace("\\", "/")]:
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
