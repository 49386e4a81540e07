"""result.json, as an object."""

from collections.abc import Iterator, Mapping
from typing import Any


class Result(Mapping[str, Any]):
    """The fields of a run's `result.json`, which cannot be changed.

    Each is both an item and an attribute: `result["val_accuracy"]` is `result.val_accuracy`. Accuracies are fractions
    from 0 to 1. `dict(result)` gives a plain dictionary.
    """

    __slots__ = ("_fields",)

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = dict(fields)

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._fields:
            raise AttributeError(f"this result has no field '{name}'", name=name, obj=self)
        return self._fields[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._fields]

    def __repr__(self) -> str:
        shown = ("method", "seed", "target", "selected_step", "val_accuracy", "target_accuracy")
        return f"Result({', '.join(f'{name}={self.get(name)!r}' for name in shown)}, ...)"
