"""The four WILDS data sets that are image classification (Koh et al., ICML 2021): what each should hold."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

TRAIN, ID_VAL, VAL, ID_TEST, TEST = "train", "id_val", "val", "id_test", "test"
SET_TITLES = {TRAIN: "train", ID_VAL: "ID validation", VAL: "OOD validation", ID_TEST: "ID test", TEST: "OOD test"}
OTHER_REGION = "Other"  # FMoW's, for a country with no region. It is never the worst region
WHERE_TO_GET = "https://wilds.stanford.edu/downloads"


class Metric(NamedTuple):
    name: str  # as in train.select_by
    title: str


ACCURACY = Metric("accuracy", "average accuracy")


@dataclass(frozen=True)
class WildsData:
    name: str  # of its layout and its config
    title: str
    version: str
    metric: Metric  # the headline, by which WILDS also selects
    images: dict[str, int]  # by set

    @property
    def folder(self) -> str:
        return f"{self.name}_v{self.version}"

    def described(self) -> dict[str, Any]:
        """For the field `wilds` of what is stored or printed."""
        return {"name": self.name, "version": self.version, "metric": self.metric.name}

    def differences(self, images: Mapping[str, int]) -> list[str]:
        return [
            f"{name} has {images.get(name, 0):,} images, not {count:,}"
            for name, count in self.images.items()
            if images.get(name) != count
        ]


WILDS = {
    each.name: each
    for each in (
        WildsData(
            "camelyon17", "Camelyon17", "1.0", ACCURACY, {TRAIN: 302_436, ID_VAL: 33_560, VAL: 34_904, TEST: 85_054}
        ),
        WildsData(
            "iwildcam",
            "iWildCam",
            "2.0",
            Metric("present_macro_f1", "macro F1"),
            {TRAIN: 129_809, ID_VAL: 7_314, VAL: 14_961, ID_TEST: 8_154, TEST: 42_791},
        ),
        WildsData(
            "fmow",
            "FMoW",
            "1.1",
            Metric("worst_region", "worst-region accuracy"),
            {TRAIN: 76_863, ID_VAL: 11_483, VAL: 19_915, ID_TEST: 11_327, TEST: 22_108},
        ),
        WildsData("rxrx1", "RxRx1", "1.0", ACCURACY, {TRAIN: 40_612, VAL: 9_854, ID_TEST: 40_612, TEST: 34_432}),
    )
}
