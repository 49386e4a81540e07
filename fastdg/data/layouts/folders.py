"""Layouts in which folders name the classes: DomainBed's, Dassl's with a folder for each part, and a single domain."""

from collections import Counter, defaultdict
from itertools import chain

from fastdg.common.errors import listed
from fastdg.data.layouts.listing import DETECTED, ONE_DOMAIN, Listing, folder_and_size
from fastdg.data.layouts.parts import PARTS, SplitPart
from fastdg.data.layouts.survey import LIKE_LABELS, TABLES, TEXTS, Survey
from fastdg.data.layouts.walk import Folder

Tree = dict[Folder, list[str]]  # the images of each folder that has any
Roles = tuple[str, ...]  # what the folders on the way to an image stand for. Any further ones are inside the class

LIKE_A_CLASS = 5  # files in a folder
# A lone folder above the classes holds just what a data set's only domain would. Only its name can tell them apart.
NO_DOMAIN = "images"

DOMAINBED, DASSL = ("domain", "class"), ("domain", "part", "class")
SINGLE, SINGLE_IN_PARTS, PARTS_FIRST = ("class",), ("part", "class"), ("part", "domain", "class")

CODE = (".py", ".ipynb", ".sh", ".m", ".r", ".js", ".css", ".html", ".md", ".rst", ".tex", ".toml", ".cfg", ".log")
DOCUMENTS = (".pdf", ".doc", ".docx", ".ppt", ".pptx", ".odt", ".zip", ".tar", ".tgz", ".7z", ".rar", ".xmp")
NO_IMAGES = (*TABLES, *TEXTS, *CODE, *DOCUMENTS, ".pt", ".pth", ".ckpt", ".safetensors", ".onnx")


def read_folders(survey: Survey) -> tuple[Listing, bool]:
    """Also says whether there were classes only after a level had been passed over."""
    tree: Tree = {}
    ignored, layout = 0, survey.config.layout
    for folder, names in survey:
        prefix = "".join(f"{name}/" for name in folder)
        if images := [prefix + name for name in names if name.lower().endswith(survey.extensions)]:
            tree[folder] = images
        if images or len(folder) > 1:
            ignored += len(names) - len(images)
    listing = as_they_lie = (_nested if layout == "nested" else _placed)(survey, tree)
    if layout in DETECTED and len(_main_folders(tree)) > 1 and all(name[:1] == name[1:2] for name in tree):
        tree = {folder[1:]: images for folder, images in tree.items()}
        listing = _without_constant_levels(survey, _placed(survey, tree), tree)
        listing.tell("each folder holds only another of its own name, as after unpacking, so the two count as one")
    elif layout != "nested":
        listing = _without_constant_levels(survey, listing, tree)
    listing.ignored = ignored
    listing.leave_out_unlabelled()
    return listing, len(as_they_lie.class_sizes()) <= 1 < len(listing.class_sizes())


def _without_constant_levels(survey: Survey, listing: Listing, tree: Tree) -> Listing:
    """A level that is the same everywhere, such as `images`, tells no classes and no domains apart."""
    config, sizes = survey.config, listing.class_sizes()
    classes, names_domains = set(sizes), config.targets or config.sources
    if NO_DOMAIN in classes and sizes.total() - sizes[NO_DOMAIN] < LIKE_A_CLASS:
        classes = {NO_DOMAIN}  # the others are a few stray pictures
    is_exact = config.layout == "domainbed"  # the user has said what the levels are
    if len(classes) == 1 and (not is_exact or classes == {NO_DOMAIN}):
        (constant,) = classes
    elif config.layout in DETECTED and [name.lower() for name in listing.domains] == [NO_DOMAIN] and not names_domains:
        (constant,) = listing.domains
    else:
        return listing
    if constant.lower() in PARTS:
        return listing
    shorter: Tree = defaultdict(list)
    for folder, images in tree.items():
        if constant in folder:
            at = folder.index(constant)
            shorter[folder[:at] + folder[at + 1 :]] += images
    without = _without_constant_levels(survey, _placed(survey, shorter), shorter)
    if len(without.class_sizes()) < 2:
        return listing
    _warn_of_strays(without, [images for folder, images in tree.items() if constant not in folder])
    note = without.tell if constant.lower() == NO_DOMAIN else without.warn  # it may be a class, and the only one
    note(f"all the images are in folders called '{constant}', so that is taken for no domain and no class")
    return without


def _placed(survey: Survey, tree: Tree) -> Listing:
    listing = Listing(survey.root, survey.config.layout, survey.config)
    if listing.layout in (*DETECTED, "dassl"):
        tree = _unwrapped(tree, listing, ())
    listing.layout, roles_below = _roles(tree, listing.layout)

    strays, places = [], []
    below: dict[str, set[str]] = defaultdict(set)
    for folder, images in tree.items():
        if folder and _fits(folder, roles_below[folder[0]]):
            names = dict(zip(roles_below[folder[0]], folder, strict=False))
            part = PARTS.get(names.get("part", "").lower(), SplitPart.NONE)
            places.append(((names.get("domain", ONE_DOMAIN), names["class"], part), images))
            below[names["class"]].update(name for name in folder[len(names) :][-1:] if name.lower() not in PARTS)
        else:
            strays.append(images)
    parts_of: dict[str, set[SplitPart]] = defaultdict(set)
    for (domain, _, part), _ in places:
        parts_of[domain].add(part)
    for (domain, name, part), images in places:
        if not part and any(parts_of[domain]):  # a folder such as `full`, beside the parts
            if SplitPart.TRAIN in parts_of[domain]:
                continue  # it only repeats them
            part = SplitPart.TRAIN
        listing.paths[domain, name, part] += images
    if places:
        _warn_of_strays(listing, strays)
    if survey.config.layout == "auto":
        _doubt_deeper_classes(listing, below)
    return listing


def _warn_of_strays(listing: Listing, strays: list[list[str]]) -> None:
    if strays:
        folders = listed(sorted(map(folder_and_size, strays)))
        listing.warn(f"left out images that are not in a class's folder: {folders}")


def _doubt_deeper_classes(listing: Listing, below: dict[str, set[str]]) -> None:
    """`below` has the folders in each class's. If most classes have the same ones, those may be the classes."""
    shared = [name for name, count in Counter(chain(*below.values())).items() if 2 * count > max(2, len(below))]
    if len(shared) > 1 and 2 * len(shared) > len(set(chain(*below.values()))):
        listing.doubts.append(
            f"the classes may be {listed(sorted(below))}, or {listed(sorted(shared))}, which lie a level below them. "
            "For the first, set data.layout=folders. For the images' own folders, set data.layout=nested."
        )


def _nested(survey: Survey, tree: Tree) -> Listing:
    """An image's own folder is its class, and the folders above that are its domain and its part."""
    listing = Listing(survey.root, "nested", survey.config)
    for folder, images in tree.items():
        if folder:
            part = next((PARTS[name.lower()] for name in folder[:-1] if name.lower() in PARTS), SplitPart.NONE)
            domain = "_".join(name for name in folder[:-1] if name.lower() not in PARTS)
            listing.paths[domain or ONE_DOMAIN, folder[-1], part] += images
    _warn_of_strays(listing, [tree[()]] if () in tree else [])
    return listing


def _main_folders(tree: Tree) -> set[str]:
    """The root's folders that hold the data, and not just a logo or a plot."""
    sizes: Counter[str] = Counter()
    for folder, images in tree.items():
        if len(folder) > 1:
            sizes[folder[0]] += len(images)
    return {name for name, size in sizes.items() if size >= min(LIKE_A_CLASS, sizes.total() / 50)}


def _roles(tree: Tree, layout: str) -> tuple[str, dict[str, Roles]]:
    """The layout, and the roles below each folder of the root. A stray picture must not decide either."""
    branches: dict[str, Tree] = defaultdict(dict)
    for folder in filter(None, tree):
        branches[folder[0]][folder] = tree[folder]
    parts_on_top = all(name.lower() in PARTS for name in _main_folders(tree))
    if layout == "domainbed":
        return layout, dict.fromkeys(branches, DOMAINBED)
    if parts_on_top:  # `test` may hold images with no class, and more of them than `train`
        training = {name for name in branches if PARTS.get(name.lower()) == SplitPart.TRAIN}
        tree = {folder: images for name in training for folder, images in branches[name].items() if folder[1:]} or tree
    if parts_on_top and layout != "single" and _most_fit(tree, PARTS_FIRST):
        return "dassl", dict.fromkeys(branches, PARTS_FIRST)
    if parts_on_top and _most_fit(tree, SINGLE_IN_PARTS):
        return "single", dict.fromkeys(branches, SINGLE_IN_PARTS)
    if layout == "single" or (layout in DETECTED and not _most_fit(tree, DOMAINBED)):
        return "single", dict.fromkeys(branches, SINGLE)
    roles: dict[str, Roles] = {name: DASSL if _in_parts(branch) else DOMAINBED for name, branch in branches.items()}
    return "dassl" if DASSL in roles.values() else "domainbed", roles


def _in_parts(branch: Tree) -> bool:
    """`test` may hold images with no class, and more of them than `train`."""
    only_parts = all(folder[1].lower() in PARTS for folder in branch if len(folder) > 1)
    return _most_fit(branch, DASSL) or (only_parts and any(_fits(folder, DASSL) for folder in branch))


def _unwrapped(tree: Tree, listing: Listing, above: Folder) -> Tree:
    """Goes into a lone folder that holds the domains, such as `images`, or `kfold` from PACS's archive."""
    tops = _main_folders(tree)
    if len(tops) != 1 or tops & set(PARTS) or _most_fit(tree, DASSL) or not _most_fit(tree, ("wrapper", *DOMAINBED)):
        return tree
    top = tops.pop()
    inside = listing.root.joinpath(*above, top)
    listing.warn(f"the data is taken to be in {inside}. If that folder is a domain, set data.layout=domainbed")
    tree = {folder[1:]: images for folder, images in tree.items() if folder[:1] == (top,)}
    return _unwrapped(tree, listing, (*above, top))


def _most_fit(tree: Tree, roles: Roles) -> bool:
    fitting = sum(len(images) for folder, images in tree.items() if _fits(folder, roles))
    return 2 * fitting > sum(map(len, tree.values()))


def _fits(folder: Folder, roles: Roles) -> bool:
    return len(folder) >= len(roles) and ("part" not in roles or folder[roles.index("part")].lower() in PARTS)


def doubt_other_formats(listing: Listing, survey: Survey) -> None:
    """Finds a class or a domain that the listing lacks, because its files are not named like images."""
    above: set[Folder] = {()}  # the folders that hold classes' folders
    for (_, name, _), paths in listing.paths.items():
        for used in {path.rpartition("/")[0] for path in paths}:
            above.update(tuple(used.split("/")[:depth]) for depth in range(used.split("/").index(name) + 1))
    images: Counter[Folder] = Counter()
    others: dict[Folder, list[str]] = defaultdict(list)
    for folder, names in survey:
        rest = [name for name in names if not name.lower().endswith(survey.extensions)]
        if folder in above:
            for link in (survey.root.joinpath(*folder, name) for name in rest if "." not in name):
                if not link.exists():
                    listing.doubt_class(link.name, f"the link {link} leads nowhere, as to a missing disk")
                    listing.watched.append(link)
            continue
        top = next(folder[:depth] for depth in range(len(folder) + 1) if folder[:depth] not in above)
        images[top] += len(names) - len(rest)
        if rest and not ("metrics.jsonl" in rest or LIKE_LABELS.search("/".join(folder))):
            stems = {name.partition(".")[0] for name in set(names) - set(rest)}  # a RAW file lies beside its JPEG
            unpaired = (name for name in rest if name.partition(".")[0] not in stems)
            others[top] += ["/".join([*folder, name]) for name in unpaired if not name.lower().endswith(NO_IMAGES)]
    enough = max(2, min([LIKE_A_CLASS, *listing.class_sizes().values()]))
    for top, files in others.items():
        if len(files) >= enough and len(files) > images[top] and listing.paths:
            cause = f"{'/'.join(top)} holds {len(files):,} files that are not named like images, such as {min(files)}"
            listing.doubt_class(top[-1], f"{cause}. If they are images, convert them to PNG")
