"""The tables of `fastdg evaluate`, which the terminal and the page share. `own` is one of its JSON's `sets`."""

from typing import Any

from fastdg.common.tables import TextTable
from fastdg.data.wilds import OTHER_REGION, SET_TITLES, WILDS
from fastdg.report import rounding
from fastdg.run.formats import POOLED_FIGURES

FIGURES = {"accuracy": "accuracy", **POOLED_FIGURES, "ece": "calibration error"}
FIGURES["calibrated_ece"] = "calibration error with the temperature"
OF_A_CLASS = {"precision": "precision", "recall": "recall", "f1": "F1", "average_precision": "average precision"}


def headline(found: dict[str, Any], name: str) -> str:
    """`found` is the whole JSON, and `name` that of a set."""
    own = found["sets"][name]
    if name == "trained":
        return f"trained: {own['accuracy']:.1%}, which is no measure of the model, since it was trained on these"
    if "wilds" not in found:
        return f"{name}: {own['accuracy']:.1%}"
    metric = WILDS[found["wilds"]["name"]].metric
    return f"{SET_TITLES[name]} ({name}): {metric.title} {own[metric.name]:.1%}"


def overall(own: dict[str, Any]) -> TextTable:
    shown = {name: words for name, words in FIGURES.items() if own.get(name) is not None}
    rows = [[words, _percent(own[name], own["intervals"][name])] for name, words in shown.items()]
    if own["unusual"] is not None:
        rows.append(["unusual images, which are 5% as a rule", _percent(own["unusual"])])
    caption = "Accuracy is the mean over the domains. The other figures take all the images together."
    if own["by_domain"].keys() != own["by_class"].keys():  # a set of WILDS's split, which is measured whole
        caption = "Each figure takes all the images together."
    if own["balanced_accuracy"] is None:
        caption += " An image counts as right only if all its labels are."
    return TextTable([["", f"of {own['images']:,} images"], *rows], "In all", caption)


def by_domain(own: dict[str, Any]) -> TextTable:
    rows = [[name, _percent(accuracy)] for name, accuracy in own["by_domain"].items()]
    return TextTable([["domain", "accuracy"], *rows], "By domain")


def by_region(own: dict[str, Any]) -> TextTable:
    rows = [[name, _percent(accuracy)] for name, accuracy in own.get("by_region", {}).items()]
    return TextTable([["region", "accuracy"], *rows], "By region", f"{OTHER_REGION} does not count as the worst.")


def by_class(own: dict[str, Any]) -> TextTable:
    """The worst come first, so that a table that is cut short still has what matters."""
    classes = {name: figures for name, figures in own["per_class"].items() if figures["f1"] is not None}
    shown = [name for name in OF_A_CLASS if any(name in figures for figures in classes.values())]
    rows = [["class", "images", "predicted", *(OF_A_CLASS[name] for name in shown)]]
    for name, figures in sorted(classes.items(), key=lambda item: item[1]["f1"]):
        shares = (_percent(figures[each], figures["intervals"].get(each)) for each in shown)
        rows.append([name, f"{own['counts'][name]:,}", f"{figures['predicted']:,}", *shares])
    caption = "Precision is how often a prediction of the class is right, and recall how many of its images are found."
    return TextTable(rows, "By class", f"{caption} The class with the lowest F1 is first.")


def confusions(own: dict[str, Any]) -> TextTable:
    rows = [[each["class"], each["predicted"], f"{each['images']:,}"] for each in own.get("confusions", ())]
    return TextTable([["class", "taken for", "images"], *rows], "The commonest confusions")


def rejection(own: dict[str, Any]) -> TextTable:
    rows = [["wanted precision", "threshold", "kept", "right"]]
    for each in own.get("rejection", ()):
        shares = _percent(each["coverage"]), _percent(each["precision"])
        rows.append([f"{each['wanted_precision']:g}", f"{each['threshold']:.4f}", *shares])
    for each in own.get("unsupported", ()):
        why = f"needs about {each['labels_lacking']:,} more labels" if each["labels_lacking"] else "out of reach"
        rows.append([f"{each['wanted_precision']:g}", why, "-", "-"])
    return TextTable(rows, "Rejecting doubtful images", "What `predict --wanted-precision` would do with these images.")


def _percent(share: float | None, interval: list[float] | None = None) -> str:
    if share is None:
        return "-"
    if not interval:
        return f"{share:.1%}"
    low, high = rounding.ends(100 * interval[0], 100 * interval[1])
    return f"{share:.1%} ({low:.1f} to {high:.1f})"
