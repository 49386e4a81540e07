"""What `fastdg audit` found, in words and as a page. audit.html and wrong_labels.html are its templates."""

from functools import partial
from os.path import commonpath
from pathlib import Path
from typing import TYPE_CHECKING

from fastdg.common.errors import counted
from fastdg.common.tables import TextTable
from fastdg.report.html import template, thumbnail
from fastdg.report.machine_paths import shortener
from fastdg.run.model_file import SavedClassifier

if TYPE_CHECKING:
    from fastdg.model.audit import Audit
    from fastdg.model.wrong_labels import LabelAudit

MOST_PICTURES = 200  # in one gallery
NO_ACCURACY = "Drift does not say whether the model is still right. Only labels can show that."


def in_words(found: "Audit") -> list[str]:
    verdict = "There are too few images, new or known, to test for drift."
    if found.drift is not None:
        verdict = f"{'The images have drifted' if found.drift else 'No drift is found'} (p = {found.p_value:.1g})."
    if found.separation is not None:
        verdict += (
            f" Their separation from the known ones is {found.separation:.2f}, where 0.5 is none and 1 is complete."
        )
    return [verdict, f"{found.unusual:.0%} of them are unlike every class, against 5% of the known images."]


def class_table(found: "Audit") -> TextTable:
    """The classes that have moved most come first."""
    shares = sorted(found.classes.items(), key=lambda each: -abs(each[1]["new"] - each[1]["known"]))
    rows = [[name, f"{own['known']:.1%}", f"{own['new']:.1%}"] for name, own in shares]
    return TextTable([["predicted class", "known images", "these images"], *rows])


def of_labels(found: "LabelAudit") -> str:
    return f"Of {counted(found.images, 'label')}, the other images contradict {found.contradicted:,}."


def page(found: "Audit", model: SavedClassifier, paths: list[Path]) -> bytes:
    values = {"sentences": in_words(found), "classes": class_table(found).rows, "no_accuracy": NO_ACCURACY}
    return _rendered("audit.html", model, paths, found=found, **values)


def labels_page(found: "LabelAudit", model: SavedClassifier) -> bytes:
    folder = Path(commonpath([Path(each.path).absolute().parent for each in found.suspects]))
    return _rendered("wrong_labels.html", model, [folder], found=found, sentence=of_labels(found))


def _rendered(name: str, model: SavedClassifier, paths: list[Path], **values: object) -> bytes:
    shorten = shortener([model.run, *((path if path.is_dir() else path.parent).absolute() for path in paths)])
    pictured = partial(thumbnail, pixels=model.pixels, pixel_range=model.pixel_range)
    page = template(name, shorten, thumbnail=pictured).render(
        title=f"Audit of {model.run}", most=MOST_PICTURES, **values
    )
    return page.encode(errors="backslashreplace")
