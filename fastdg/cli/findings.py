"""`fastdg data check`'s findings, as text."""

from collections.abc import Iterator
from typing import Any

from fastdg.common.errors import MOST_NAMED, listed
from fastdg.common.tables import TextTable
from fastdg.data.wilds import SET_TITLES

MOST_COLUMNS = 8  # domains side by side
MOST_DOMAINS, MOST_CLASSES = 16, 100  # that are shown


def describe(found: dict[str, Any], targets: list[str]) -> str:
    total = sum(found["images"].values())
    lines = [f"{found['root']}: {total:,} images of {len(found['classes'])} classes, laid out as {found['layout']}"]
    if wilds := found.get("wilds"):
        rows = [[SET_TITLES[name], *(f"{size:,}" for size in own.values())] for name, own in wilds["sets"].items()]
        lines += ["", *TextTable([["WILDS's set", "images", "domains", "classes"], *rows]).lines()]
    domains = list(found["domains"])[:MOST_DOMAINS]
    for start in range(0, len(domains), MOST_COLUMNS):
        lines += ["", *_table(found, domains[start : start + MOST_COLUMNS])]
    if len(found["classes"]) > MOST_CLASSES:
        lines += ["", f"These are the first {MOST_CLASSES} classes. --json lists them all."]
    if len(found["domains"]) > MOST_DOMAINS:
        sizes = sorted(found["images"].values())
        spread = f"They have from {sizes[0]:,} to {sizes[-1]:,} images, with a median of {sizes[len(sizes) // 2]:,}."
        lines += ["", f"These are the first {MOST_DOMAINS} of {len(sizes):,} domains, which --json lists. {spread}"]
        lines.append("data.min_domain_size=N pools the small ones.")
    for title, items in _remarks(found, targets):
        if items:
            lines += ["", f"{title} ({len(items):,}):", *(f"  {item}" for item in items[:MOST_NAMED])]
        if len(items) > MOST_NAMED:
            lines.append(f"  and {len(items) - MOST_NAMED:,} more, which --json lists")
    if found["ignored"]:
        lines += ["", f"Files beside the images that are not named like images: {found['ignored']:,}."]
    if known := found["benchmark"]:
        if not known["differences"]:
            lines += ["", f"The counts are those of {known['name']}."]
        elif known["note"]:
            lines.append(f"  {known['note']}")
    if not (found["skipped"] or found["duplicates"]):
        lines += ["", "No file is skipped, and no two are identical."]
    return "\n".join(lines)


def _table(found: dict[str, Any], domains: list[str]) -> list[str]:
    def row(name: str, counts: list[int]) -> list[str]:
        return [name, *(f"{count:,}" if count else "-" for count in counts)]

    counts, parts = found["domains"], found["parts"]
    classes = found["classes"][:MOST_CLASSES]
    rows = [["", *domains], *(row(name, [counts[domain].get(name) for domain in domains]) for name in classes)]
    rows.append(row("total", [found["images"][domain] for domain in domains]))
    for part in dict.fromkeys(part for by_part in parts.values() for part in by_part):
        rows.append(row(f"  in {part}", [parts.get(domain, {}).get(part) for domain in domains]))
    return TextTable(rows).lines()


def _remarks(found: dict[str, Any], targets: list[str]) -> Iterator[tuple[str, list[str]]]:
    yield "Missing classes", [f"{domain}: {listed(names)}" for domain, names in found["missing_classes"].items()]
    yield "Skipped", [f"{file['path']}: {file['reason']}" for file in found["skipped"]]
    yield "Cut short, and used as far as they go", found["truncated"]
    leaks, across, within = [], [], []
    for group in found["duplicates"]:
        domains = set(group["domains"])
        text = listed(group["paths"], " = ") + (" (labelled differently)" if len(group["classes"]) > 1 else "")
        if len(domains) == 1:
            within.append(text)
        elif domains & set(targets) and domains - set(targets):
            leaks.append(text)
        else:
            across.append(text)
    yield "Identical in a source and the target: a leak", leaks
    yield "Identical across domains: a leak if one is the target", across
    yield "Identical within a domain", within
    yield (
        "Near-copies, which auto and custom keep on one side",
        [listed(each["paths"], " ~ ") for each in found["near_copies"]],
    )
    if found["benchmark"]:
        yield f"Differences from {found['benchmark']['name']}", found["benchmark"]["differences"]
