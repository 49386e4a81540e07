"""All that an object holds, as JSON and tensors, so that a checkpoint of someone else's class needs no pickle.

A class written for DomainBed keeps optimisers, counters and averages in plain attributes, which are in no `state_dict`.
So its attributes are walked. To restore them, the same walk is made over a new instance, and fills in what is there.
Functions are never stored, and always come from that instance. The file can name no function to call.
"""

import json
import logging
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import partial
from inspect import isroutine
from pathlib import PurePath
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

Node = Any  # a plain value, or a dict with its `is`

CPU = torch.device("cpu")
FIXED = (type, partial, ModuleType, logging.Logger, RemovableHandle, PurePath, range, slice, torch.memory_format)
HOOKS = {name for name in vars(nn.Module()) if "hook" in name}  # numbered by the process, so they stay as they are
# Beside the class's own, those of these kinds and packages may be made anew. No constructor of theirs is called.
OF_TORCH = (nn.Module, torch.optim.Optimizer, LRScheduler, torch.distributions.Distribution)
# The rest of torch is left out, since its traced modules hold source code.
PACKAGES = ("torch.nn.", "torch.optim.", "torch.distributions.", "torchvision.", "timm.", "fastdg.models.")
CONTAINERS = (dict, list, set, tuple, frozenset, OrderedDict, defaultdict, Counter, deque, SimpleNamespace, torch.Size)
FACTORIES = {each.__name__: each for each in (dict, list, set, int, float)}
GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.PCG64: (lambda bits: bits.state, lambda bits, state: setattr(bits, "state", state)),
    torch.Generator: (torch.Generator.get_state, lambda generator, state: generator.set_state(state.cpu())),
}


class CannotKeep(Exception):
    """The message names the attribute, and says what it is."""


def dump(root: object, device: torch.device, marks: str) -> Tensor:
    """A module that has the attribute `marks` is one that `restore` can have a new copy of."""
    writer = _Writer(device, marks)
    text = json.dumps({"device": device.type, "root": writer.node(root, "self")})
    tensors = {str(number): data for number, data in enumerate(writer.storages)}
    return _as_tensor(save(tensors | {"attributes": _as_tensor(text.encode())}))


def restore(
    root: object, state: Tensor, device: torch.device, scopes: Iterable[dict[str, Any]], new: Callable[[], nn.Module]
) -> None:
    """`scopes` are the globals of the class's own code, and `new` gives a marked module."""
    tensors = load(state.cpu().numpy().tobytes())
    stored = json.loads(tensors["attributes"].numpy().tobytes())
    own = {scope["__name__"]: scope for scope in scopes}
    _Reader(tensors, device, stored["device"] != device.type, own, new).value(stored["root"], root, "self")


class _Writer:
    def __init__(self, device: torch.device, marks: str) -> None:
        self.device, self.marks = device, marks
        self.storages: list[Tensor] = []
        self._numbers: dict[object, int] = {}  # of the storages
        self._seen: dict[int, tuple[int, object]] = {}  # it keeps them alive, so that no id is used twice

    def node(self, value: Any, path: str) -> Node:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if _is_fixed(value):
            return {"is": "fixed", "name": _fixed_name(value)}
        if isinstance(value, torch.dtype | torch.device):
            return {"is": type(value).__name__, "name": str(value).removeprefix("torch.")}
        if isinstance(value, Enum):
            return {"is": "enum", "class": _name(type(value)), "name": value.name}
        if isinstance(value, tuple | frozenset):
            return {"is": "tuple", "class": _name(type(value)), "items": self._items(value, path)}
        if id(value) in self._seen:
            return {"is": "again", "id": self._seen[id(value)][0]}
        self._seen[id(value)] = (number := len(self._seen)), value
        return {"id": number, "class": _name(type(value)), **self._contents(value, path)}

    def _contents(self, value: Any, path: str) -> Node:
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            data = self._storage(_as_tensor(value.tobytes()))
            return {"is": "array", "dtype": value.dtype.str, "shape": value.shape, "storage": data}
        if isinstance(value, np.random.Generator):
            return {"is": "numpy generator", "bits": self.node(value.bit_generator, path)}
        if type(value) in GENERATORS:
            return {"is": "generator", "state": self.node(GENERATORS[type(value)][0](value), path)}
        node: Node = {"is": "object"}
        if isinstance(value, Tensor) and value.layout == torch.strided:
            node = {"is": "tensor", "storage": self._storage(value), "dtype": self.node(value.dtype, path)}
            node["view"] = value.storage_offset(), value.shape, value.stride()
            node["on_device"] = value.device.type == self.device.type and bool(value.ndim or not value.is_cpu)
            node["trains"] = value.requires_grad and value.is_leaf
            node["grad"] = self.node(value.grad if value.is_leaf else None, f"{path}.grad")
        elif isinstance(value, dict):
            node["pairs"] = [[self.node(key, path), self.node(each, _at(path, key))] for key, each in value.items()]
            node["factory"] = self.node(getattr(value, "default_factory", None), path)
        elif isinstance(value, list | set | deque):
            node |= {"items": self._items(value, path), "most": getattr(value, "maxlen", None)}
        elif isinstance(value, Tensor) or not hasattr(value, "__dict__") or getattr(value, "__slots__", None):
            raise CannotKeep(f"{path} is a {type(value).__name__}")
        if isinstance(value, nn.Module) and self.marks in vars(value):
            node["marked"] = True
        return node | {"vars": {name: self.node(each, f"{path}.{name}") for name, each in _vars(value).items()}}

    def _items(self, values: Iterable[object], path: str) -> list[Node]:
        return [self.node(each, f"{path}[{number}]") for number, each in enumerate(values)]

    def _storage(self, tensor: Tensor) -> int:
        """Whole, so that tensors which share memory do so again."""
        storage = tensor.untyped_storage()
        self._seen.setdefault(id(tensor), (len(self._seen), tensor))
        if (place := (storage.device, storage.data_ptr())) not in self._numbers:
            self._numbers[place] = len(self.storages)
            self.storages.append(torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage).cpu())
        return self._numbers[place]


class _Reader:
    def __init__(
        self,
        storages: dict[str, Tensor],
        device: torch.device,
        has_moved: bool,
        scopes: dict[str, dict[str, Any]],
        new: Callable[[], nn.Module],
    ) -> None:
        self.storages, self.device, self.has_moved, self.scopes, self.new = storages, device, has_moved, scopes, new
        self._made: dict[int, Any] = {}
        self._taken: set[int] = set()  # the ids of the instance's objects that have been filled in
        self._placed: dict[tuple[int, torch.device], Tensor] = {}

    def value(self, node: Node, live: Any, path: str) -> Any:
        """`live` is what the instance has in the same place."""
        match node["is"] if isinstance(node, dict) else None:
            case None:
                return node
            case "again":
                return self._made[node["id"]]
            case "fixed":
                if _fixed_name(live) != node["name"]:
                    raise CannotKeep(f"{path} was set to {node['name']} after __init__")
                return live
            case "dtype":
                return next(each for name, each in vars(torch).items() if name == node["name"] and _is_dtype(each))
            case "device":
                return (live if isinstance(live, torch.device) else self.device) if self.has_moved else _device(node)
            case "enum":
                return self._class(node, live, path)[node["name"]]
            case "tuple":
                kind, items = self._class(node, live, path), self._items(node, live, path)
                return kind(items) if kind in CONTAINERS else tuple.__new__(kind, items)
        is_free = _name(type(live)) == node["class"] and id(live) not in self._taken and not _is_fixed(live)
        made = self._made[node["id"]] = self._start(node, live if is_free else None, path)
        self._taken.add(id(made))
        self._fill(made, node, path)
        return made

    def _start(self, node: Node, live: Any, path: str) -> Any:
        match node["is"]:
            case "array":
                data = np.frombuffer(self.storages[str(node["storage"])].numpy().tobytes(), node["dtype"])
                array = data.reshape(node["shape"]).copy()
                return array if node["class"] == _name(np.ndarray) else array[()]
            case "numpy generator":
                bits = self.value(node["bits"], getattr(live, "bit_generator", None), path)
                return live or np.random.Generator(bits)
            case "generator":
                made = live or next(kind for kind in GENERATORS if _name(kind) == node["class"])()
                GENERATORS[type(made)][1](made, self.value(node["state"], None, path))
                return made
            case "tensor":
                return self._tensor(node, live, path)
        if live is not None:
            return live
        if node.get("marked"):
            return self.new().to(self.device)
        kind = self._class(node, None, path)
        made = deque(maxlen=node["most"]) if kind is deque else kind.__new__(kind)
        if isinstance(made, nn.Module):
            nn.Module.__init__(made)
        return made

    def _tensor(self, node: Node, live: Tensor | None, path: str) -> Tensor:
        device = self.device if node["on_device"] else CPU
        device = live.device if self.has_moved and live is not None else device
        if (place := (node["storage"], device)) not in self._placed:
            self._placed[place] = self.storages[str(node["storage"])].to(device, copy=True)
        data = torch.empty(0, dtype=self.value(node["dtype"], None, path), device=device)
        data.set_(self._placed[place].untyped_storage(), *node["view"])
        if live is None or not live.is_leaf or (live.dtype, live.device) != (data.dtype, data.device):
            live = nn.Parameter(data, requires_grad=False) if node["class"] == _name(nn.Parameter) else data
        live.grad, live.data = None, data
        return live.requires_grad_(node["trains"])

    def _fill(self, made: Any, node: Node, path: str) -> None:
        if "grad" in node:
            grad = self.value(node["grad"], None, f"{path}.grad")
            made.grad = None if grad is None else grad.to(made.device)
        if "pairs" in node:
            before = dict(made)
            made.clear()
            for stored_key, each in node["pairs"]:
                key = self.value(stored_key, None, path)
                made[key] = self.value(each, before.get(key), _at(path, key))
            if factory := node["factory"]:
                made.default_factory = FACTORIES.get(factory["name"]) or self.value(factory, made.default_factory, path)
        if "items" in node:
            items = self._items(node, made, path)
            made.clear()
            (made.update if isinstance(made, set) else made.extend)(items)
        if "vars" in node and hasattr(made, "__dict__"):
            before = {name: vars(made).pop(name) for name in _vars(made)}
            for name, each in node["vars"].items():
                vars(made)[name] = self.value(each, before.get(name), f"{path}.{name}")

    def _items(self, node: Node, live: Any, path: str) -> list[Any]:
        before = dict(enumerate(live)) if isinstance(live, list | tuple | deque) else {}
        return [self.value(each, before.get(n), f"{path}[{n}]") for n, each in enumerate(node["items"])]

    def _class(self, node: Node, live: object, path: str) -> Any:
        """Nothing is imported for it, as `getattr` on a module might do."""
        if known := next((kind for kind in (type(live), *CONTAINERS) if _name(kind) == node["class"]), None):
            return known
        module, _, name = node["class"].partition(":")
        scope: Mapping[str, Any] = self.scopes.get(module) or getattr(sys.modules.get(module), "__dict__", {})
        kind = None
        for part in name.split("."):
            kind = scope.get(part)
            scope = vars(kind) if isinstance(kind, type) else {}
        if isinstance(kind, type) and _name(kind) == node["class"]:
            is_plain = node["is"] in ("tuple", "enum") and issubclass(kind, tuple | Enum)
            if is_plain or module in self.scopes or (issubclass(kind, OF_TORCH) and module.startswith(PACKAGES)):
                return kind
        raise CannotKeep(f"{path} is a {name} that was made after __init__")


def _vars(value: object) -> dict[str, Any]:
    left_out = HOOKS if isinstance(value, nn.Module) else ()
    return {name: each for name, each in getattr(value, "__dict__", {}).items() if name not in left_out}


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _is_fixed(value: object) -> bool:
    return isroutine(value) or isinstance(value, FIXED)


def _fixed_name(value: object) -> str:
    return repr(value) if isinstance(value, range | slice) else getattr(value, "__qualname__", type(value).__name__)


def _is_dtype(value: object) -> bool:
    return isinstance(value, torch.dtype)


def _device(node: Node) -> torch.device:
    return torch.device(node["name"])


def _at(path: str, key: object) -> str:
    return f"{path}[{key!r}]" if isinstance(key, str | int) else f"{path}[…]"


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)
