"""The methods' own declarations: their keys, what they need, and the keys that `method=NAME` sets.

A method's file imports torch, and reading a config must not wait for that. So the file is parsed, and only the
declarations in its class are run. They can use the names of `fastdg.config.fields`, and no others.
"""

import ast
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from fastdg.config import fields
from fastdg.config.fields import Needs


@dataclass(frozen=True)
class Method:
    module: str
    title: str  # the name of its class
    defines: set[str]  # every name in that class
    Keys: Any
    needs: Needs = field(default_factory=Needs)
    presets: dict[str, dict[str, object]] = field(default_factory=dict)  # by the value of `method`
    order: int = 0  # the lowest comes first, and then the alphabet decides

    def load(self) -> Any:
        return getattr(import_module(self.module), self.title)


def _declared_in(package: str) -> dict[str, Method]:
    methods = {}
    for file in sorted((Path(__file__).parents[1] / "methods" / package).glob("*.py")):
        for owner in ast.parse(file.read_bytes()).body:
            if isinstance(owner, ast.ClassDef) and "Keys" in (names := set(map(_name_of, owner.body))):
                lines = [line for line in owner.body if _name_of(line) in ("Keys", "needs", "presets", "order")]
                found: dict[str, Any] = {}
                exec(compile(ast.Module(lines, []), file, "exec"), vars(fields), found)
                found.pop("__annotations__", None)
                found["Keys"] = _named(dataclass(found["Keys"]), f"{owner.name}Keys")
                methods[file.stem] = Method(f"fastdg.methods.{package}.{file.stem}", owner.name, names, **found)
    return dict(sorted(methods.items(), key=lambda item: item[1].order))


def _named(keys: type, name: str) -> type:
    """So that a config can be sent to another process, which finds a class by its name."""
    keys.__module__, keys.__qualname__ = __name__, name
    globals()[name] = keys
    return keys


def _name_of(line: ast.stmt) -> str:
    if isinstance(line, ast.AnnAssign) and line.value:
        return ast.unparse(line.target)
    return ast.unparse(line.targets[0]) if isinstance(line, ast.Assign) else getattr(line, "name", "")


BASELINES, ADDONS = _declared_in("baselines"), _declared_in("addons")
METHODS = BASELINES | ADDONS
# An add-on's first key turns it on, with any value but its default.
SWITCHES = {name: next(iter(addon.Keys.__dataclass_fields__.values())) for name, addon in ADDONS.items()}
