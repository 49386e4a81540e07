"""Classes and domains match by name, however each folder or row spells it."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from fastdg.common.errors import UserError, listed
from fastdg.config.names import NULL
from fastdg.data.layouts.listing import Listing
from fastdg.data.spelling import fold

POOLED = "pooled"


def domain_names(listing: Listing) -> dict[str, str]:
    """The domain that each one becomes. One that is dropped is absent."""
    sizes: Counter[str] = Counter()
    for (name, _, _), paths in listing.paths.items():
        sizes[name] += len(paths)
    spelling_of = _merge_spellings(listing, sorted(sizes, key=lambda name: (-sizes[name], name)), "domain")
    merged: Counter[str] = Counter()
    for name, size in sizes.items():
        merged[spelling_of[name]] += size
    pooled = _after_pooling(listing, merged)
    return {name: pooled[spelling] for name, spelling in spelling_of.items() if spelling in pooled}


def class_names(listing: Listing, names: list[str]) -> dict[str, str]:
    """The class that each one becomes. One that data.rename makes null is absent.

    That key goes by exact spelling, so that it can also keep apart two names that would be merged.
    """
    wanted = {_composed(old): new for old, new in (listing.config.rename or {}).items()}
    if unused := sorted({old for old, new in wanted.items() if new != NULL} - set(map(_composed, names))):
        listing.warn(f"data.rename names classes that the data does not have: {listed(unused)}")
    renamed = {name: wanted.get(_composed(name), name) for name in names if wanted.get(_composed(name)) != NULL}
    spelling_of = _merge_spellings(listing, renamed.values(), "class")
    # 'Dog' is 'dog', but among handwritten letters 'A' is not 'a'.
    capitals = [name for name in spelling_of if len(name) == 1 and name.isupper()]
    if letters := sorted(name for name in capitals if name.lower() in spelling_of):
        first = letters[0]
        listing.doubts.append(
            f"the classes {listed(letters)} would be merged with their small letters. Keep each apart, as with "
            f"data.rename.{first}=capital_{first}, or join it, as with data.rename.{first}={first.lower()}."
        )
    return {old: spelling_of[new] for old, new in renamed.items()}


def _merge_spellings(listing: Listing, names: Iterable[str], kind: str) -> dict[str, str]:
    """Maps each name to the first of those that fold alike."""
    spellings: dict[str, list[str]] = defaultdict(list)
    for name in dict.fromkeys(names):
        spellings[fold(name)].append(name)
    merged = []
    for same in (same for same in spellings.values() if len(same) > 1):
        look_alike = len(set(map(_composed, same))) < len(same)  # only escapes can show how these differ
        merged.append(" = ".join(map(ascii if look_alike else repr, same)))
    if merged:
        listing.warn(
            f"{kind} names that differ only by case, spacing or Unicode form are merged: {listed(merged, '; ')}"
        )
    return {name: same[0] for same in spellings.values() for name in same}


def _after_pooling(listing: Listing, sizes: Mapping[str, int]) -> dict[str, str]:
    """Each domain fills its share of every batch, which a camera with ten images cannot do well."""
    config = listing.config
    named, least = {*config.targets, *(config.sources or ())}, config.min_domain_size or 0
    kept = {name: name for name, size in sizes.items() if size >= least or name in named}
    if not (small := sorted(set(sizes) - set(kept))):
        return kept
    images = sum(sizes[name] for name in small)
    which = f"{len(small):,} domains with fewer than {least:,} images each, and {images:,} in all"
    if config.small_domains == "drop":
        if not kept:
            raise UserError(
                f"data.min_domain_size={least} drops every domain. The largest has {max(sizes.values()):,}."
            )
        listing.tell(f"dropped {which}: {listed(small)}")
        return kept
    if POOLED in kept:
        raise UserError(f"the small domains would be pooled as '{POOLED}', which is already a domain. Rename that one.")
    listing.tell(f"{which}, are now the domain '{POOLED}': {listed(small)}")
    return kept | dict.fromkeys(small, POOLED)


def check_overlap(classes: Mapping[str, set[str]], least: float) -> None:
    """Refuses domains that fall into separate groups. Two are linked if `least` of the smaller's classes match."""
    linked, apart = list(classes)[:1], list(classes)[1:]
    for domain in linked:
        ours = classes[domain]
        near = [other for other in apart if len(ours & classes[other]) >= least * min(len(ours), len(classes[other]))]
        linked += near
        apart = [other for other in apart if other not in near]
    if not apart:
        return
    first, second = (set().union(*(classes[domain] for domain in group)) for group in (linked, apart))
    only_first, only_second = sorted(first - second), sorted(second - first)
    raise UserError(
        f"the domains' class names hardly overlap. Only in {listed(apart)}: {listed(only_second) or 'none'}. "
        f"Only in {listed(linked)}: {listed(only_first) or 'none'}. Map one name to another with "
        f"data.rename.{next(iter(only_second), 'OLD')}=NAME, and so on. If these folders are classes and not domains, "
        "set data.layout=single; if the domains do have different classes, set data.min_overlap=0."
    )


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)
