"""`python -m bench.copies ROOT…`: how many of a data set's images are joined, and how many made-up copies are found."""

import io
import sys
from collections.abc import Callable

import numpy as np
from PIL import Image

from fastdg.config.schema import DataConfig
from fastdg.data.copies import copy_sets, distinct_rows, signatures_of
from fastdg.data.copies.search import near_pairs
from fastdg.data.copies.signatures import SIDE, signatures_for
from fastdg.data.index.building import build_index

COPIED = 200  # images of each data set

Change = Callable[[Image.Image, np.random.Generator], Image.Image]


def cropped(share: float) -> Change:
    def crop(image: Image.Image, rng: np.random.Generator) -> Image.Image:
        size = np.array(image.size)
        corner = share * size * rng.random(2)
        left, top, right, bottom = np.concatenate([corner, corner + (1 - share) * size]).round().tolist()
        return image.crop((left, top, right, bottom))

    return crop


CHANGES: dict[str, Change] = {
    "Saved again": lambda image, rng: image,
    "Half the size": lambda image, rng: image.reduce(2),
    **{f"Cropped by {share:.0%}": cropped(share) for share in (0.03, 0.06, 0.1)},
}


def _saved_again(image: Image.Image) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=75)
    return Image.open(file).resize((SIDE, SIDE), Image.Resampling.BILINEAR)


def row(root: str) -> list[str]:
    index, rng = build_index(root, DataConfig(min_overlap=0)), np.random.default_rng(0)
    rows, _ = distinct_rows(index, np.arange(len(index.files)))
    sizes = np.bincount(copy_sets(index, rows, "near"))
    cells = [index.root.name, f"{len(rows):,}", f"{sizes[sizes > 1].sum() / len(rows):.1%}", str(sizes.max())]
    known, originals = signatures_of(index, rows), rng.permutation(len(rows))[:COPIED]
    for change in CHANGES.values():
        copies = np.array([_saved_again(change(index.picture(rows[each]), rng)) for each in originals])
        pairs = near_pairs(known, index.label[rows], signatures_for(copies))
        cells.append(f"{np.count_nonzero(pairs[:, 0] == originals[pairs[:, 1]]) / len(originals):.0%}")
    return cells


def main(roots: list[str]) -> None:
    header = ["Data", "Different files", "Joined to another", "Largest set", *CHANGES]
    for cells in (header, ["---"] * len(header), *map(row, roots)):
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main(sys.argv[1:])
