"""The data as one table of images, the same whatever its layout."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fastdg.data.depth import PixelRange
from fastdg.data.images import open_rgb
from fastdg.data.index.files import Files
from fastdg.data.index.headers import HEADER, Encoding, Header, Headers
from fastdg.data.label_sets import members
from fastdg.data.spelling import as_label

Ints = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]
Names = NDArray[np.str_]

NO_GROUP = 0


class Skipped(NamedTuple):
    path: str  # as in `Index.files`
    reason: str
    domain: str
    label: str = ""  # what it was listed as


@dataclass(frozen=True, kw_only=True)
class Index:
    """A row for each image, in ImageFolder's order: by domain, class and file name."""

    root: Path
    layout: str
    annotations: list[str] = field(default_factory=list)  # this and the next two are as in `Listing`
    ignored: int = 0
    doubts: list[str] = field(default_factory=list)
    domains: list[str]  # also those that are not in use, and have no rows: their positions seed the split
    classes: list[str]
    files: Files
    domain: Ints  # [N]
    label: Ints  # [N]
    part: Ints  # [N], the flags of `SplitPart`
    group: Ints  # [N], a hash of the name of the image's group, such as its patient
    region: Names | None = None  # [N], in FMoW
    headers: Headers = field(default_factory=lambda: np.zeros(0, HEADER))  # [N], once the files have been opened
    skipped: list[Skipped] = field(default_factory=list)
    reading: str = "viewer"  # this and the next are data.pixels and data.pixel_range
    pixel_range: PixelRange = None
    multilabel: bool = False  # then each of `classes` is a combination, as `label_sets` writes it
    integer_labels: bool = False

    @property
    def plain(self) -> bool:
        return self.reading == "plain"

    @property
    def size(self) -> Ints:
        """[N, 2]: width and height, upright."""
        sizes: Ints = self.headers["size"]
        return sizes

    def pixels(self, rows: Ints) -> Ints:
        counts: Ints = self.size[rows].prod(axis=1, dtype=np.int64)
        return counts

    def path(self, row: int) -> str:
        return self.files.path(self.root, row)

    def picture(self, row: int, side: int | None = None) -> Image.Image:
        """As `open_rgb`."""
        return open_rgb(self.path(row), self.reading, self.pixel_range, side)

    def rows_of(self, domains: Iterable[str]) -> Ints:
        return np.flatnonzero(np.isin(self.domains, list(domains))[self.domain])

    def classes_in(self, label: str) -> list[str]:
        """What one of `classes` stands for."""
        return members(label) if self.multilabel else [label]

    def classes_of(self, rows: Ints | slice = slice(None)) -> list[str]:
        """The single classes that these images have, in order."""
        labels = (self.classes[number] for number in np.unique(self.label[rows]))
        names = {as_label(name, self.integer_labels) for label in labels for name in self.classes_in(label)}
        return list(map(str, sorted(names, key=lambda name: (isinstance(name, str), name))))

    def rarest_class(self, rows: Ints) -> Ints:
        """A number for each image's class. Of several, it is the one that the fewest of these images have."""
        if not self.multilabel:
            return self.label[rows]
        labels, which, sizes = np.unique(self.label[rows], return_inverse=True, return_counts=True)
        combinations = [members(self.classes[label]) or [""] for label in labels]
        totals: Counter[str] = Counter()
        for names, size in zip(combinations, sizes.tolist(), strict=True):
            totals.update(dict.fromkeys(names, size))
        rarest = [min(names, key=totals.__getitem__) for names in combinations]
        numbers: Ints = np.unique(rarest, return_inverse=True)[1][which]
        return numbers

    def counts(self) -> dict[str, dict[str, int]]:
        """By domain in use, and single class."""
        counts: dict[str, dict[str, int]] = {}
        for domain, label, rows in self.class_spans():
            by_class = counts.setdefault(domain, {})
            for name in self.classes_in(label):
                by_class[name] = by_class.get(name, 0) + rows.stop - rows.start
        return counts

    def readable(self) -> Counter[str]:
        """The number of images in each domain."""
        return +Counter(dict(zip(self.domains, np.bincount(self.domain).tolist(), strict=False)))

    def sizes(self) -> Counter[str]:
        """The number of files in each domain, the skipped ones included."""
        return self.readable() + Counter(file.domain for file in self.skipped)

    def class_spans(self) -> list[tuple[str, str, slice]]:
        """(domain, class, rows) for each class of each domain."""
        starts = np.flatnonzero(np.diff(self.domain, prepend=-1) | np.diff(self.label, prepend=-1)).tolist()
        spans = map(slice, starts, [*starts[1:], len(self.files)])
        return [(self.domains[self.domain[s.start]], self.classes[self.label[s.start]], s) for s in spans]

    def digests(self, of: str, with_parts: bool, with_groups: bool = False) -> dict[str, tuple[int, str]]:
        """For each "domain/class", how many images it has and a digest of one field `of` their headers."""
        digests = {f"{domain}/": (0, "not in use") for domain in set(self.domains) - set(self.counts())}
        for domain, name, rows in self.class_spans():
            digest = hashlib.sha256(self.headers[of][rows].tobytes())
            for column, is_wanted in ((self.part, with_parts), (self.group, with_groups)):
                if is_wanted and column[rows].any():
                    digest.update(column[rows].tobytes())
            if self.region is not None:
                digest.update("\0".join(self.region[rows].tolist()).encode())
            digests[f"{domain}/{name}"] = rows.stop - rows.start, digest.hexdigest()[:16]
        return digests

    def without(self, reasons: dict[int, str]) -> "Index":
        """With these rows moved to `skipped`, and without the classes that had no others."""
        if not reasons:
            return self
        skipped = [
            Skipped(self.files[row], reasons[row], self.domains[self.domain[row]], self.classes[self.label[row]])
            for row in sorted(reasons)
        ]
        kept = np.ones(len(self.files), bool)
        kept[list(reasons)] = False
        present = np.bincount(self.label[kept], minlength=len(self.classes)) > 0
        return replace(
            self,
            classes=list(compress(self.classes, present)),
            files=Files.of(compress(self.files, kept)),
            domain=self.domain[kept],
            label=(present.cumsum(dtype=np.int32) - 1)[self.label[kept]],
            part=self.part[kept],
            group=self.group[kept],
            region=None if self.region is None else self.region[kept],
            headers=self.headers[kept],
            skipped=self.skipped + skipped,
        )

    def with_unlabelled(self, paths: list[str], headers: Headers) -> "Index":
        """As one more domain, after the other rows. Their label means nothing."""
        zeros = np.zeros(len(paths), np.int32)
        return replace(
            self,
            domains=[*self.domains, "the unlabelled images"],
            files=Files.of([*self.files, *paths]),
            domain=np.append(self.domain, zeros + len(self.domains)),
            label=np.append(self.label, zeros),
            part=np.append(self.part, zeros),
            group=np.append(self.group, zeros),
            region=None,
            headers=np.concatenate([self.headers, headers]),
        )

    def place_of(self, row: int) -> dict[str, Any]:
        """All that `with_places` needs to keep this row when its file has gone."""
        names = {"domain": self.domains[self.domain[row]], "class": self.classes[self.label[row]]}
        if self.region is not None:
            names["region"] = str(self.region[row])
        digests = {name: int(self.headers[name][row]) for name in ("digest", "content")}
        return names | {"row": row, "part": int(self.part[row]), "group": int(self.group[row])} | digests

    def with_places(self, places: dict[str, dict[str, Any]]) -> "Index":
        """Puts back the rows of files that went bad during a run, so that its split and batches do not shift."""
        gone = {path: at for path, at in places.items() if at["domain"] in self.domains and at["class"] in self.classes}
        if not gone or not (paths := sorted(gone.keys() - self.files, key=lambda path: gone[path]["row"])):
            return self
        lost = [gone[path] for path in paths]
        before = [min(at["row"] - earlier, len(self.files)) for earlier, at in enumerate(lost)]
        headers = [Header((1, 1), Encoding.OTHER, 1, False, 1, at["digest"], at["content"]) for at in lost]
        region = self.region
        if region is not None:  # as objects, or a name that is longer than the others would be cut
            region = np.insert(region.astype(object), before, [at.get("region", "") for at in lost]).astype(str)
        return replace(
            self,
            region=region,
            files=Files.of(np.insert(np.fromiter(self.files, object), before, paths)),
            domain=np.insert(self.domain, before, [self.domains.index(at["domain"]) for at in lost]),
            label=np.insert(self.label, before, [self.classes.index(at["class"]) for at in lost]),
            part=np.insert(self.part, before, [at["part"] for at in lost]),
            group=np.insert(self.group, before, [at["group"] for at in lost]),
            headers=np.insert(self.headers, before, np.array(headers, HEADER)),
            skipped=[file for file in self.skipped if file.path not in gone],
        )
