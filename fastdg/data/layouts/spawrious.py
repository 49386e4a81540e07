"""Spawrious (Lynch et al., 2023): dogs in <0 or 1>/<background>/<breed>, which DomainBed deals into six benchmarks.

In the two sources a breed goes with certain backgrounds, and in `Test` with others.
"""

from collections.abc import Iterator
from pathlib import Path

from fastdg.common.errors import UserError
from fastdg.config.schema import DataConfig
from fastdg.data.layouts.listing import Listing
from fastdg.data.layouts.parts import SplitPart
from fastdg.data.layouts.walk import contents, is_image

BREEDS = ("bulldog", "dachshund", "labrador", "corgi")
SOURCES, TEST = ("SC_group_1", "SC_group_2"), "Test"
PER_BREED = 3168  # in a source
ON_OWN_BACKGROUND = (0.97, 0.87)  # one to one: the share in each source. The rest are on a background that all share

# Each breed's background in the sources and in the test, and the shared one.
BACKGROUNDS = {
    "o2o_easy": ("desert jungle dirt snow", "dirt snow desert jungle", "beach"),
    "o2o_medium": ("mountain beach dirt jungle", "jungle dirt beach snow", "desert"),
    "o2o_hard": ("jungle mountain snow desert", "mountain snow desert jungle", "beach"),
    "m2m_easy": ("desert mountain dirt jungle", "dirt jungle mountain desert", None),
    "m2m_medium": ("beach snow mountain desert", "desert mountain beach snow", None),
    "m2m_hard": ("dirt jungle snow beach", "snow beach dirt jungle", None),
}


def read_spawrious(root: Path, config: DataConfig) -> Listing:
    """Of a folder's images it takes the first by name, where DomainBed takes those that the system lists first."""
    listing = Listing(root, config.layout, config)
    for domain, breed, place, most in _portions(*BACKGROUNDS[config.layout.removeprefix("spawrious_")]):
        if not (folder := root / place / breed).is_dir():
            raise UserError(f"no data: {folder} does not exist. Set data.root to the folder that holds 0 and 1.")
        names = sorted(filter(is_image, contents(folder)[0]))
        if len(names) < (most or 1):
            raise UserError(f"{folder} has {len(names):,} images, and needs {most or 1:,}. Unpack Spawrious again.")
        listing.paths[domain, breed, SplitPart.NONE] += [f"{place}/{breed}/{name}" for name in names[:most]]
        listing.watched.append(folder)
    return listing


def _portions(trained: str, tested: str, shared: str | None) -> Iterator[tuple[str, str, str, int | None]]:
    """Each is a domain, a breed, the folder that they come from, and how many."""
    for half, source in enumerate(SOURCES):
        for number, breed in enumerate(BREEDS):
            if shared:
                own = int(ON_OWN_BACKGROUND[half] * PER_BREED)
                yield source, breed, f"{half}/{trained.split()[number]}", own
                yield source, breed, f"{half}/{shared}", PER_BREED - own
                yield TEST, breed, f"{half}/{tested.split()[number]}", None
            else:  # many to many: in the second half, each pair of breeds swaps its backgrounds
                yield source, breed, f"0/{trained.split()[number ^ half]}", PER_BREED
                yield TEST, breed, f"0/{tested.split()[number ^ half]}", None
