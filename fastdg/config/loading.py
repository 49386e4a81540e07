"""Reads a config. Later wins: defaults, the method's preset, the base file, the file, `key=value` arguments.

Each file's rows apply right after its own keys.
"""

import io
import logging
import math
import os
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fastdg.common.errors import UserError, first_line, suggest
from fastdg.common.paths import user_path
from fastdg.config import domainbed
from fastdg.config.checks import (
    KEYS,
    NAME_KEYS,
    SIZE_KEY,
    TEXT_KEYS,
    build,
    check_combination,
    checked,
    flatten,
    types_of,
    value_of,
    whole_key,
)
from fastdg.config.declared import BASELINES
from fastdg.config.limits import MOST_COMBINATIONS, MOST_LEVELS, check_references, read_yaml_text
from fastdg.config.names import parse_names, quote_names
from fastdg.config.plugin_files import COPIES
from fastdg.config.presets import METHOD_KEYS, Settings, is_domainbeds, preset_of
from fastdg.config.run_file import HEADER, as_config, read_run_file
from fastdg.config.schema import Config
from fastdg.config.sizing import RANGE_KEY
from fastdg.config.spelling import named

log = logging.getLogger(__name__)

SHIPPED = Path(__file__).parents[1] / "configs"
PATH_KEYS = {"data.root", "model.init", "model.pretrained", "dcaug.domain_pretrained", "distill.teacher"}
LIST_KEYS = {*NAME_KEYS, RANGE_KEY}


@dataclass
class Override:
    """Settings that apply when every key of `when` has that value."""

    settings: Settings
    when: Settings
    is_shipped: bool = False
    is_new: bool = False  # a row that the runs of earlier releases did not get
    is_stored: bool = False  # a run's config.yaml, which also has the keys that nobody set


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def load_config(source: str | Path, arguments: Sequence[str] = ()) -> Config:
    """`source` is a YAML file or the name of a shipped one; `arguments` are `key=value`."""
    path = _locate(str(source), Path())
    given = parse_arguments(arguments)
    overrides = [*_read_overrides(path), Override(given, when={})]
    settings, former = _resolve(overrides)
    began_in = stored.began_in if (stored := read_run_file(path)) else None
    paths = {key: settings.get(key) for key in PATH_KEYS - given.keys()}
    settings |= _from_where_it_began(began_in, paths)

    def built(settings: Settings) -> Config:
        config = build(settings)
        config.former = former
        config.given = frozenset(key for each in overrides if not each.is_shipped for key in each.settings)
        if (path.parent / COPIES).is_dir() and began_in:
            config.stored_in = path.parent.absolute()
        return config

    config = built(settings)
    if config.objective.is_domainbeds and not (stored and domainbed.SETTLED.isdisjoint(given)):
        config = built(settings | domainbed.keys_for(config, (each.settings.get("data.root") for each in overrides)))
    check_combination(config)
    if config.out is None:
        method = re.sub(r"[:/\\]", "-", config.method)
        config.out = f"runs/{path.stem}-{method}-{'+'.join(config.data.targets) or 'all'}-seed{config.seed}"
    return config


def load_quietly(source: str | Path, arguments: Sequence[str] = ()) -> Config:
    """As `load_config` without its log line, for code that reads many configs."""
    log.disabled = True
    try:
        return load_config(source, arguments)
    finally:
        log.disabled = False


def parse_arguments(arguments: Sequence[str]) -> Settings:
    settings: Settings = {}
    for key, value in map(_parse_argument, arguments):
        _set(settings, key, value)
    return settings


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True)


def _from_where_it_began(folder: Path | None, paths: Settings) -> Settings:
    """So that a run's config.yaml repeats it from any folder."""
    if not folder or folder == Path.cwd():
        return {}
    there = {key: folder / value for key, value in paths.items() if isinstance(value, str)}
    return {key: str(each) for key, each in there.items() if os.path.exists(each)}  # noqa: PTH110 (it never raises)


def _resolve(overrides: list[Override]) -> tuple[Settings, Settings]:
    """The settings, and the values that some of them would have without the new rows."""
    unconditional = _merge([override for override in overrides if not override.when])
    facts = {key: item.default for key, item in KEYS.items()} | unconditional
    active = [override for override in overrides if all(value_of(facts, k) == v for k, v in override.when.items())]
    settings = _merge(active)

    from_rows = _merge([override for override in active if override.when])
    if used := [text for key, value in from_rows.items() if settings.get(key) == value for text in named(key, value)]:
        log.info("from the config's rows: %s", " ".join(used))
    defaults = {key: KEYS[key].default for key in settings}
    earlier = defaults | _merge([override for override in active if not override.is_new])
    return settings, {key: earlier[key] for key in settings if earlier[key] != settings[key]}


def _merge(overrides: list[Override]) -> Settings:
    merged: Settings = {}
    unset: Settings = {}
    for override in overrides:
        if "method" in merged and (new := override.settings.get("method", merged["method"])) != merged["method"]:
            # Otherwise `train RUN/config.yaml method=erm` would train the old method under the new name.
            old = [*preset_of(merged["method"]).items(), *((key, unset[key]) for key in preset_of(new) if key in unset)]
            if is_domainbeds(merged["method"]):
                merged.pop(domainbed.OPTIONS, None)
            merged = {key: value for key, value in merged.items() if key not in METHOD_KEYS and (key, value) not in old}
        for key, value in override.settings.items():
            _set(merged, key, value)
            if override.is_stored and value == KEYS[key].default:
                unset[key] = value
            else:
                unset.pop(key, None)
    return preset_of(merged.get("method", Config.method)) | merged


def _set(settings: Settings, key: str, value: object) -> None:
    """Replaces the key's value, except that a mapping such as data.rename is merged into the earlier one."""
    before = settings.get(key)
    settings[key] = before | value if isinstance(before, dict) and isinstance(value, dict) else value


def _parse_argument(argument: str) -> tuple[str, object]:
    key, equals, text = argument.partition("=")
    if not equals:
        raise UserError(f"'{argument}' is not key=value. Write settings like optim.lr=5e-5, with no spaces around '='.")
    for mapping in NAME_KEYS:
        if key.startswith(f"{mapping}."):
            return mapping, checked(mapping, {key.removeprefix(f"{mapping}."): text})
    if (key in LIST_KEYS and text.lower() != "null") or (key == SIZE_KEY and text.startswith("[")):
        return key, checked(key, parse_names(key, text))
    # Not parsed as YAML: a domain may be called 007 or no.
    words: Settings = {"null": None, "true": True, "false": False} if bool in types_of(key) else {"null": None}
    return key, checked(key, words.get(text.lower(), _from_environment(key, text)))


def _from_environment(key: str, value: object) -> object:
    """Resolves ${oc.env:NAME} and its like, but never in a name. Any other ${…} is text: a domain may be called so."""
    if key in NAME_KEYS or not (isinstance(value, str) and "${oc." in value):
        return value
    try:
        return OmegaConf.create({"value": value}).value
    except (OmegaConfBaseException, RecursionError) as error:
        raise UserError(f"{key}={value} cannot be read: {first_line(error)}.") from None


def _locate(source: str, folder: Path) -> Path:
    path = folder / user_path(source)
    if path.is_file():
        return path
    # `configs/pacs.yaml` works outside a checkout too.
    name = source.removeprefix("configs/").removesuffix(".yaml")
    if name in shipped_names():
        return SHIPPED / f"{name}.yaml"
    raise UserError(
        f"no config '{source}': {path.absolute()} is not a file, and no shipped config has that name. "
        f"{suggest(Path(source).stem, shipped_names())}"
    )


def _read_overrides(path: Path, children: tuple[Path, ...] = ()) -> list[Override]:
    if path.resolve() in children:
        raise UserError(f"{path} is its own base. Remove one `base:` line.")
    if len(children) > MOST_LEVELS:
        raise UserError(f"{children[0]} has more than the limit of {MOST_LEVELS} bases.")
    text = read_yaml_text(path)
    parse = _parse_file.__wrapped__ if "${" in text else _parse_file  # not cached, as ${…} may read the environment
    try:
        base, overrides = parse(text)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    overrides = [replace(each, is_shipped=path.parent == SHIPPED) for each in overrides]
    if base is None:
        return overrides
    return _read_overrides(_locate(str(base), path.parent), (*children, path.resolve())) + overrides


@cache  # a sweep reads one file for each of its runs
def _parse_file(text: str) -> tuple[object, list[Override]]:
    tree = _read_yaml(text)
    base = tree.pop("base", None)
    rows = tree.pop("rows", None) or []
    if not isinstance(rows, list) or not all(map(_is_row, rows)):
        raise UserError("`rows` must be a list of {when: {key: value}, set: {key: value}}.")
    if sum(math.prod(map(len, _choices(row).values())) for row in rows) > MOST_COMBINATIONS:
        raise UserError(f"the lists in its rows combine in more than the limit of {MOST_COMBINATIONS:,} ways.")
    own = Override(_settings(as_config(tree, text)), when={}, is_stored=text.startswith(HEADER))
    return base, [own, *(override for row in rows for override in _row_overrides(row))]


def _row_overrides(row: dict[str, Any]) -> list[Override]:
    settings, choices = _settings(row["set"]), _choices(row)
    conditions = (dict(zip(choices, values, strict=True)) for values in product(*choices.values()))
    return [Override(settings, _condition(condition), is_new=row.get("new") is True) for condition in conditions]


def _condition(when: dict[str, Any]) -> Settings:
    """An entry of a mapping stays a key of its own, so that the mapping's other entries do not matter."""
    settings = _settings(when)
    return {key: value_of(settings, key) for key in when}


def _choices(row: dict[str, Any]) -> dict[str, list[Any]]:
    """In `when`, a list stands for any of its values, unless the key's own value is a list."""
    return {
        key: _in_full(value) if isinstance(value, list) and value and key not in LIST_KEYS else [value]
        for key, value in flatten(row["when"]).items()
    }


def _in_full(values: list[Any]) -> list[Any]:
    """So that no shipped config has to list the baselines."""
    groups = {"<baselines>": list(BASELINES)}
    for name, method in BASELINES.items():
        groups.setdefault(f"<sampling:{method.needs.sampling}>", []).append(name)
    return [each for value in values for each in groups.get(str(value), [value])]


def _is_row(row: object) -> bool:
    has_parts = isinstance(row, dict) and all(isinstance(row.get(part), dict) for part in ("when", "set"))
    return has_parts and isinstance(row, dict) and set(row) <= {"when", "set", "new"}


def _settings(tree: dict[Any, Any]) -> Settings:
    sections = {key.partition(".")[0] for key in KEYS if "." in key}
    # A section whose keys are all commented out reads as null.
    flat = {key: value for key, value in flatten(tree).items() if not (key in sections and value is None)}
    settings: Settings = {}
    for key, value in flat.items():
        mapping = whole_key(key)
        _set(settings, mapping, checked(mapping, value if mapping == key else {key.removeprefix(f"{mapping}."): value}))
    return settings


def _read_yaml(text: str) -> dict[Any, Any]:
    try:
        tree = _tree(quote_names(text, TEXT_KEYS))
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = ""
        if "cannot start any token" in str(error.problem):
            hint += " YAML is indented with spaces, not tabs."
        if "double-quoted" in str(error.context):
            hint += " Write a path with backslashes in single quotes."
        raise UserError(f"{where}{error.problem}.{hint}") from None
    except (OSError, yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
        hint = " To have ${ as text, write \\${." if "${" in text else ""
        raise UserError(f"cannot be read as YAML: {first_line(error)}.{hint}") from None
    if not isinstance(tree, dict):
        raise UserError("expected lines of `key: value`.")
    return tree


def _tree(text: str) -> object:
    if text.startswith(HEADER) and "${" in text:  # a run writes its values out, so these are its data's names
        tree = yaml.safe_load(text)
        if isinstance(tree, dict):
            return {key: _from_environment(key, value) for key, value in flatten(tree).items()}
    check_references(text)
    return OmegaConf.to_container(OmegaConf.load(io.StringIO(text)), resolve=True)
