"""From a benchmark's published files to the folders that DomainBed makes of them."""

import json
from collections import defaultdict
from collections.abc import Collection
from itertools import chain
from pathlib import Path, PurePosixPath

from fastdg.common.atomic import writing
from fastdg.common.errors import UserError
from fastdg.data.benchmarks import BENCHMARKS
from fastdg.data.download.archives import files_in

TERRA_CLASSES = {"bird", "bobcat", "cat", "coyote", "dog", "empty", "opossum", "rabbit", "raccoon", "squirrel"}


def prepare(name: str, files: list[Path], folder: Path) -> None:
    """`files` are in the order of `Benchmark.files`."""
    domains, archives = BENCHMARKS[name].images, iter(files)
    annotated = _places_by_annotation(next(archives), domains) if name == "terraincognita" else None
    duplicates = set(next(archives).read_text("utf-8", "replace").splitlines()) if name == "domainnet" else set()
    for member, content in chain.from_iterable(map(files_in, archives)):
        places = _from_the_domain_down(member, domains) if annotated is None else annotated[member.name]
        for path in (folder / place for place in places - duplicates):
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)


def _from_the_domain_down(member: PurePosixPath, domains: Collection[str]) -> set[str]:
    """Drops the folder that wraps an archive, whatever it is called, and all that is not in a domain."""
    start = next((depth for depth, name in enumerate(member.parts[:-2]) if name in domains), None)
    return set() if start is None or "__MACOSX" in member.parts else {"/".join(member.parts[start:])}


def _places_by_annotation(archive: Path, domains: Collection[str]) -> dict[str, set[str]]:
    """By the file's name. An image with two kinds of animal in it goes into both classes."""
    texts = [content for member, content in files_in(archive) if member.match("[!.]*_annotations.json")]
    places: dict[str, set[str]] = defaultdict(set)
    try:
        tables = list(map(json.loads, texts))
        images, kinds = ({row["id"]: row for each in tables for row in each[key]} for key in ("images", "categories"))
        for annotation in (row for each in tables for row in each["annotations"]):
            image, kind = images.get(annotation["image_id"]), kinds[annotation["category_id"]]["name"]
            if image and (domain := f"location_{image['location']}") in domains and kind in TERRA_CLASSES:
                places[image["file_name"]].add(f"{domain}/{kind}/{image['file_name']}")
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{archive} does not hold TerraIncognita's annotations ({error!r}).") from None
    return places
