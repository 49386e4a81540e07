"""What a model has seen, by content, so that it knows those images again under any name. Its file holds this."""

import base64
import zlib
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fastdg.data.copies import distinct_rows, is_among, signatures_of
from fastdg.data.copies.search import near_pairs
from fastdg.data.copies.signatures import LENGTH, Signatures
from fastdg.data.index import NO_GROUP, Index, Ints, Mask

MOST_SIGNATURES, MOST_HASHES = 100_000, 7_000_000  # a safetensors header holds 100 MB
TYPES = {"trained": "<i8", "validated": "<i8", "groups": "<i8", "signatures": "i1", "labels": "u1"}


@dataclass(frozen=True)
class Memory:
    trained: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # hashes of the files' contents
    validated: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    groups: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # this and the rest are of those trained on
    signatures: Signatures = field(default_factory=lambda: np.zeros((0, LENGTH), np.int8))
    labels: Ints = field(default_factory=lambda: np.zeros(0, np.uint8))  # for each signature, a hash of its class

    @staticmethod
    def of(index: Index, trained: Ints, validated: Ints, with_signatures: bool) -> "Memory":
        contents, (distinct, _) = index.headers["content"], distinct_rows(index, trained)
        groups = index.group[trained]
        memory = Memory(contents[distinct], contents[validated], np.unique(groups[groups != NO_GROUP]))
        if not with_signatures:
            return memory
        labels = np.array([zlib.crc32(ascii(name).encode()) % 256 for name in index.classes], np.uint8)
        rows = distinct[:MOST_SIGNATURES]
        return replace(memory, signatures=signatures_of(index, rows), labels=labels[index.label[rows]])

    @staticmethod
    def of_json(stored: dict[str, str]) -> "Memory":
        arrays: dict[str, Any] = {name: np.frombuffer(base64.b64decode(stored[name]), TYPES[name]) for name in TYPES}
        return Memory(**arrays | {"signatures": arrays["signatures"].reshape(-1, LENGTH)})

    def as_json(self) -> dict[str, str]:
        arrays, room = dict(vars(self)), MOST_HASHES
        for name in ("trained", "groups", "validated"):
            arrays[name] = arrays[name][:room]
            room -= len(arrays[name])
        return {name: base64.b64encode(arrays[name].astype(TYPES[name]).tobytes()).decode() for name in TYPES}

    def after(self, earlier: "Memory") -> "Memory":
        """Of a model that began as the earlier one."""
        signatures = np.concatenate([self.signatures, earlier.signatures])
        kept = np.sort(np.unique(signatures.view(f"V{LENGTH}"), return_index=True)[1])[:MOST_SIGNATURES]
        trained, groups = np.union1d(self.trained, earlier.trained), np.union1d(self.groups, earlier.groups)
        labels = np.concatenate([self.labels, earlier.labels])
        return Memory(trained, self.validated, groups, signatures[kept], labels[kept])

    def has_trained_on(self, index: Index, rows: Ints, copies: str | None) -> Mask:
        """On the very file, or with any data.copies on its group, or with `near` on a near-copy."""
        distinct, which = distinct_rows(index, rows)
        is_known = is_among(index.headers["content"][distinct], self.trained)
        if copies == "near" and len(self.signatures) and len(new := np.flatnonzero(~is_known)):
            is_known[new[near_pairs(self.signatures, self.labels, signatures_of(index, distinct[new]))[:, 1]]] = True
        found: Mask = is_known[which] | (is_among(index.group[rows], self.groups) & bool(copies))
        return found
