"""Pages and figures are passed on, so they do not show where things lie on the machine that made them."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path, PurePath

from fastdg.common.paths import cache_folder


def shortener(values: Iterable[object]) -> Callable[[str], str]:
    """Cuts each absolute path among `values` to its name, wherever a text has it. Two alike keep what parts them."""
    values = [each for value in values for each in (value.values() if isinstance(value, dict) else [value])]
    paths = {PurePath(value) for value in (*values, Path.cwd(), cache_folder()) if isinstance(value, str | PurePath)}
    paths = {path for path in paths if path.is_absolute() and path.name}
    ends = Counter(path.parts[start:] for path in paths for start in range(len(path.parts)))

    def shortest(path: PurePath) -> str:
        own = (path.parts[start:] for start in reversed(range(len(path.parts))))
        return str(PurePath(*next(end for end in own if ends[end] == 1)))

    short = {str(path): shortest(path) for path in sorted(paths, key=lambda path: -len(str(path)))}
    pattern = re.compile(rf"(?<![\w/.])(?:{'|'.join(map(re.escape, short))})(?!\w)")
    return lambda text: pattern.sub(lambda found: short[found[0]], text) if short else text
