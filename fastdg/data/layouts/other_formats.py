"""Finds a class or a domain that a listing of folders lacks, because its files are not named like images."""

from collections import Counter, defaultdict

from fastdg.config.schema import DataConfig
from fastdg.data.layouts.folders import LIKE_A_CLASS
from fastdg.data.layouts.label_files import LIKE_LABELS, LISTS, SPREADSHEETS, TABLES, TREES
from fastdg.data.layouts.listing import Listing
from fastdg.data.layouts.survey import Survey
from fastdg.data.layouts.walk import Folder, extensions_for

CODE = (".py", ".ipynb", ".sh", ".m", ".r", ".js", ".css", ".html", ".md", ".rst", ".tex", ".toml", ".cfg", ".log")
DOCUMENTS = (".pdf", ".doc", ".docx", ".ppt", ".pptx", ".odt", ".zip", ".tar", ".tgz", ".7z", ".rar")
NO_IMAGES = (
    *TABLES,
    *LISTS,
    *TREES,
    *SPREADSHEETS,
    *CODE,
    *DOCUMENTS,
    ".pt",
    ".pth",
    ".ckpt",
    ".safetensors",
    ".onnx",
    ".xmp",
)


def doubt_other_formats(listing: Listing, survey: Survey, config: DataConfig) -> None:
    above: set[Folder] = {()}  # the folders that hold classes' folders
    for (_, name, _), paths in listing.paths.items():
        for used in {path.rpartition("/")[0] for path in paths}:
            above.update(tuple(used.split("/")[:depth]) for depth in range(used.split("/").index(name) + 1))
    extensions = extensions_for(config.pixels)
    images: Counter[Folder] = Counter()
    others: dict[Folder, list[str]] = defaultdict(list)
    for folder, names in survey:
        rest = [name for name in names if not name.lower().endswith(extensions)]
        if folder in above:
            for link in (survey.root.joinpath(*folder, name) for name in rest if "." not in name):
                if not link.exists():
                    listing.doubt_class(
                        link.name, f"the link {link} leads nowhere, as to a missing disk", config.rename
                    )
                    listing.watched.append(link)
            continue
        top = next(folder[:depth] for depth in range(len(folder) + 1) if folder[:depth] not in above)
        images[top] += len(names) - len(rest)
        if rest and not ("metrics.jsonl" in rest or LIKE_LABELS.search("/".join(folder))):
            stems = {name.partition(".")[0] for name in names if name.lower().endswith(extensions)}  # as with RAW files
            unpaired = (name for name in rest if name.partition(".")[0] not in stems)
            others[top] += ["/".join([*folder, name]) for name in unpaired if not name.lower().endswith(NO_IMAGES)]
    enough = max(2, min([LIKE_A_CLASS, *listing.class_sizes().values()]))
    for top, files in others.items():
        if len(files) >= enough and len(files) > images[top] and listing.paths:
            cause = f"{'/'.join(top)} holds {len(files):,} files that are not named like images, such as {min(files)}"
            listing.doubt_class(top[-1], f"{cause}. If they are images, convert them to PNG", config.rename)
