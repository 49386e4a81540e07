"""A result's caveats: those of its data, which are stored, and those that its accuracies show."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from fastdg.common.errors import listed
from fastdg.data.caveats import Caveat

ByClass = Mapping[str, Mapping[str, float]]  # the recall of each class, by domain first

SETS = {"source validation": "val_by_class", "target": "target_by_class"}


def of_model(classes: Sequence[str], sets: Mapping[str, ByClass]) -> list[Caveat]:
    """Chance is judged by the mean recall, which guessing the commonest class does not raise."""
    chance = 1 / max(1, len(classes))
    at_chance, one_class, missed = [], {}, {}
    for name, by_domain in sets.items():
        recalls = defaultdict(list)
        for by_class in by_domain.values():
            for label in by_class.keys() & classes:
                recalls[label].append(by_class[label])
        if len(recalls) < 2:
            continue
        right = [label for label, values in recalls.items() if any(values)]
        if len(right) == 1 and min(recalls[right[0]]) > 0.9:
            one_class[name] = right[0]
        if (mean := fmean(map(fmean, recalls.values()))) <= chance + min(chance / 2, 0.05):
            at_chance.append(f"{mean:.1%} ({name})")
        elif len(right) < len(recalls) and name not in one_class:
            missed[name] = sorted(recalls.keys() - right)
    caveats = []
    if at_chance:
        text = f"its mean recall is {' and '.join(at_chance)}, where guessing gives {chance:.1%}"
        caveats.append(Caveat("at_chance", f"The model is at chance: {text}."))
    if one_class:
        text = " and ".join(f"'{label}' ({name})" for name, label in one_class.items())
        caveats.append(Caveat("one_class", f"The model seems to predict one class: it is right only about {text}."))
    if missed:
        text = "; ".join(f"{listed(labels)} ({name})" for name, labels in missed.items())
        caveats.append(Caveat("missed_classes", f"The model is never right about some classes: {text}."))
    return caveats


def of_accuracies(result: Mapping[str, Any]) -> list[Caveat]:
    if result["multilabel"]:  # recall has no level of chance then
        return []
    return of_model(result.get("classes", ()), {name: result[field] for name, field in SETS.items()})
