"""A `method` is a preset of other keys. Training reads those keys, never the method's name."""

from collections.abc import Mapping

from fastdg.config.declared import ADDONS, BASELINES, SWITCHES
from fastdg.config.spelling import named

Settings = dict[str, object]

DOMAINBED = "domainbed"  # its package, and what `method=domainbed:NAME` begins with

_WIDER: Settings = {"augment.policy": "trivial", "augment.space": "wider"}
_TEACH_DCAUG: Settings = {**_WIDER, "dcaug.reward": "label", "teacher.final": True}
_SFA_A: Settings = {"sfa.enabled": True, "sfa.adaptive": True}

PRESETS: dict[str, Settings] = {
    "erm": {},
    "randaugment": {"augment.policy": "randaugment", "augment.space": "default"},
    "autoaugment": {"augment.policy": "autoaugment", "augment.space": "default"},
    "trivial_wide": {"augment.policy": "trivial", "augment.space": "wide"},
    "trivial_wider": _WIDER,
    "dcaug_label": {**_WIDER, "dcaug.reward": "label"},
    "dcaug_domain": {**_WIDER, "dcaug.reward": "domain"},
    "teach_dcaug": _TEACH_DCAUG,
    "sfa_s": {"sfa.enabled": True},
    "sfa_a": _SFA_A,
    "teach_dcaug_sfa": {**_TEACH_DCAUG, **_SFA_A},
    **{name: {"objective.name": name, **method.presets.get(name, {})} for name, method in BASELINES.items()},
    **{name: keys for addon in ADDONS.values() for name, keys in addon.presets.items()},
}

# Choosing another method drops a file's values for these. The others that presets set belong to the recipe too.
_OF_RECIPES = ("optim.", "train.", "data.", "model.freeze_bn")
METHOD_KEYS = frozenset(key for preset in PRESETS.values() for key in preset if not key.startswith(_OF_RECIPES))

# What makes a method, as ERM has it. Other keys only tune one.
METHOD_PARTS: Settings = {
    "augment.policy": "none",
    "dcaug.reward": "none",
    "sfa.enabled": False,
    "objective.name": "erm",
}
METHOD_PARTS |= {"teacher.final": False, "train.retrain": False}
METHOD_PARTS |= {f"{name}.{switch.name}": switch.default for name, switch in SWITCHES.items()}
METHOD_PARTS |= {"model.backbones": 1}
METHOD_PARTS |= dict.fromkeys(["hooks.operations", "hooks.reward", "hooks.loss"])


def is_domainbeds(name: object) -> bool:
    return str(name).startswith(f"{DOMAINBED}:")


def preset_of(method: object) -> Settings:
    return {"objective.name": method} if is_domainbeds(method) else PRESETS.get(str(method), {})


def full_name(keys: Mapping[str, object]) -> str:
    """A run's method, with each part that is not its preset's."""
    preset = METHOD_PARTS | preset_of(keys["method"])
    parts = [str(keys["method"])]
    for key in METHOD_PARTS:
        value = keys.get(key, METHOD_PARTS[key])
        if value != preset[key]:
            parts += named(key, value)
    return ", ".join(parts)
