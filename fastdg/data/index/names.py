"""Classes and domains match by name, however each folder or row spells it."""

import logging
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping

from fastdg.common.errors import UserError, listed
from fastdg.config.names import NULL
from fastdg.data.spelling import fold

log = logging.getLogger(__name__)


def merge_spellings(names: Iterable[str], kind: str) -> dict[str, str]:
    """Maps each name to the first of those that fold alike."""
    spellings: dict[str, list[str]] = defaultdict(list)
    for name in dict.fromkeys(names):
        spellings[fold(name)].append(name)
    merged = []
    for same in spellings.values():
        if len(same) > 1:
            look_alike = len(set(map(_composed, same))) < len(same)  # only escapes can show how these differ
            merged.append(" = ".join(map(ascii if look_alike else repr, same)))
    if merged:
        message = "%s names that differ only by case, spacing or Unicode form are merged: %s"
        log.warning(message, kind, listed(merged, "; "))
    return {name: same[0] for same in spellings.values() for name in same}


def renamed(names: Iterable[str], rename: Mapping[str, str]) -> dict[str, str]:
    """Applies data.rename by exact spelling, so that it can also keep apart two names that would be merged.

    A class that is renamed to null is left out.
    """
    wanted = {_composed(old): new for old, new in rename.items()}
    result = {name: wanted.get(_composed(name), name) for name in names}
    if unused := sorted({old for old, new in wanted.items() if new != NULL} - set(map(_composed, result))):
        log.warning("data.rename names classes that the data does not have: %s", listed(unused))
    return {old: new for old, new in result.items() if wanted.get(_composed(old)) != NULL}


def doubts_of_case(new_name: Mapping[str, str]) -> list[str]:
    """'Dog' is 'dog', but among handwritten letters 'A' is not 'a'."""
    names = set(new_name.values())
    if not (pairs := sorted(name for name in names if len(name) == 1 and name.isupper() and name.lower() in names)):
        return []
    letter = pairs[0]
    return [
        f"the classes {listed(pairs)} would be merged with their small letters. Keep each apart, as with "
        f"data.rename.{letter}=capital_{letter}, or join it, as with data.rename.{letter}={letter.lower()}."
    ]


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
