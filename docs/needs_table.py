"""`python docs/needs_table.py`: writes the table of needs into baselines.md, from the methods' own declarations."""

import re
from collections.abc import Callable
from pathlib import Path

from fastdg.config.declared import METHODS
from fastdg.config.fields import Needs

PAGE = Path(__file__).with_name("baselines.md")
HEADER = "| Methods | What they need |\n|---|---|\n"
SHARED: dict[str, Callable[[Needs], bool]] = {
    "They need at least two source domains.": lambda needs: needs.domains > 1,
    "They need at least two images of each domain in a step.": lambda needs: needs.images_per_domain > 1,
    "They need a step's images by domain, so `data.sampling=images` is refused.": lambda needs: needs.sampling != "any",
    "They need every source in each step, so `data.domains_per_step` is refused.": lambda needs: (
        needs.sampling == "every_source"
    ),
    "They need one class for each image, so `data.multilabel` is refused.": lambda needs: needs.one_label,
    "They run some sources at a time, so a run warns unless batch norm is frozen.": lambda needs: needs.sources_apart,
    "Their draws decide what work a step does, so it is not captured as a CUDA graph.": lambda needs: (
        not needs.same_work
    ),
}


def table() -> str:
    rows = [([name for name in METHODS if holds(METHODS[name].needs)], text) for text, holds in SHARED.items()]
    for name, method in METHODS.items():
        for what in method.needs.also:
            with_keys_as_code = re.sub(r"\w+\.\w+(=\w+)?", r"`\g<0>`", what)
            rows.append(([name], f"It needs {with_keys_as_code}."))
    return HEADER + "".join(f"| {', '.join(f'`{name}`' for name in names)} | {text} |\n" for names, text in rows)


def with_table(page: str) -> str:
    before, after = page.split(HEADER)
    return before + table() + after[after.index("\n\n") + 1 :]


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
