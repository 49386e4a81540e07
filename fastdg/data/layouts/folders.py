"""Layouts in which folders name the classes: DomainBed's, Dassl's with a folder for each part, and a single domain."""

import logging
from collections import defaultdict
from pathlib import Path

from fastdg.data.layouts.listing import ONE_DOMAIN, PARTS, Listing, Part
from fastdg.data.layouts.walk import Folder, walk
from fastdg.errors import listed

log = logging.getLogger(__name__)

Tree = dict[Folder, list[str]]  # the images of each folder that has any
Shape = tuple[str, ...]  # what the folders on the way to an image stand for. Any further ones are inside the class

DOMAINBED, DASSL = ("domain", "class"), ("domain", "part", "class")
SINGLE, SINGLE_IN_PARTS, PARTS_FIRST = ("class",), ("part", "class"), ("part", "domain", "class")


def read_folders(root: Path, layout: str, extensions: tuple[str, ...]) -> Listing:
    """`layout` may be "auto"."""
    tree: Tree = {}
    listing = Listing(root, layout)
    for folder, names in walk(root):
        listing.walked.append(root.joinpath(*folder))
        prefix = "".join(f"{name}/" for name in folder)
        if images := [prefix + name for name in names if name.lower().endswith(extensions)]:
            tree[folder] = images
            listing.ignored += len(names) - len(images)
    if layout in ("auto", "dassl"):
        tree = _unwrapped(tree, root)
    listing.layout, shapes = _shapes(tree, layout)

    strays, places = [], []
    for folder, images in tree.items():
        if folder and _fits(folder, shapes[folder[0]]):
            roles = dict(zip(shapes[folder[0]], folder, strict=False))
            part = PARTS.get(roles.get("part", "").lower(), Part.NONE)
            places.append(((roles.get("domain", ONE_DOMAIN), roles["class"], part), images))
        else:
            strays.append(f"{images[0].rpartition('/')[0] or '.'} ({len(images):,})")
    in_parts = {domain for (domain, _, part), _ in places if part}
    for (domain, name, part), images in places:
        if part or domain not in in_parts:  # `full` repeats the other parts
            listing.groups[domain, name, part] += images
    if places and strays:
        log.warning("left out images that are not in a class's folder: %s", listed(sorted(strays)))
    return listing


def _shapes(tree: Tree, layout: str) -> tuple[str, dict[str, Shape]]:
    """The layout, and the shape below each folder of the root. A stray picture must not decide either."""
    branches: dict[str, Tree] = defaultdict(dict)
    for folder in filter(None, tree):
        branches[folder[0]][folder] = tree[folder]
    parts_on_top = all(name.lower() in PARTS for name in branches)
    if layout == "domainbed":
        return layout, dict.fromkeys(branches, DOMAINBED)
    if parts_on_top and layout != "single" and _most_fit(tree, PARTS_FIRST):
        return "dassl", dict.fromkeys(branches, PARTS_FIRST)
    if parts_on_top and _most_fit(tree, SINGLE_IN_PARTS):
        return "single", dict.fromkeys(branches, SINGLE_IN_PARTS)
    if layout == "single" or (layout == "auto" and not _most_fit(tree, DOMAINBED)):
        return "single", dict.fromkeys(branches, SINGLE)
    shapes: dict[str, Shape] = {
        name: DASSL if _most_fit(branch, DASSL) else DOMAINBED for name, branch in branches.items()
    }
    return "dassl" if DASSL in shapes.values() else "domainbed", shapes


def _unwrapped(tree: Tree, root: Path) -> Tree:
    """Goes into a lone folder that holds the domains, such as `images`, or `kfold` from PACS's archive."""
    tops = {folder[0] for folder in tree if folder}
    if len(tops) != 1 or tops & set(PARTS) or _most_fit(tree, DASSL) or not _most_fit(tree, ("wrapper", *DOMAINBED)):
        return tree
    root /= tops.pop()
    log.warning("the data is taken to be in %s. If that folder is a domain, set data.layout=domainbed", root)
    return _unwrapped({folder[1:]: images for folder, images in tree.items() if folder}, root)


def _most_fit(tree: Tree, shape: Shape) -> bool:
    return sum(len(images) * (1 if _fits(folder, shape) else -1) for folder, images in tree.items()) > 0


def _fits(folder: Folder, shape: Shape) -> bool:
    return len(folder) >= len(shape) and ("part" not in shape or folder[shape.index("part")].lower() in PARTS)
