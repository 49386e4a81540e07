"""What a model has seen, by content, so that it knows those images again under any name. Its file holds this."""

import base64
from dataclasses import dataclass, field

import numpy as np

from fastdg.data.copies import distinct_rows, is_among, signatures_of
from fastdg.data.copies.search import near_pairs
from fastdg.data.copies.signatures import LENGTH, Signatures
from fastdg.data.index import Index, Ints, Mask

MOST_SIGNATURES, MOST_HASHES = 100_000, 7_000_000  # a safetensors header holds 100 MB


@dataclass(frozen=True)
class Memory:
    trained: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # hashes of the files' contents
    validated: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    signatures: Signatures = field(default_factory=lambda: np.zeros((0, LENGTH), np.int8))  # of those trained on

    @staticmethod
    def of(index: Index, trained: Ints, validated: Ints, with_signatures: bool) -> "Memory":
        contents, (distinct, _) = index.headers["content"], distinct_rows(index, trained)
        signatures = signatures_of(index, distinct[:MOST_SIGNATURES]) if with_signatures else Memory().signatures
        return Memory(contents[distinct], contents[validated], signatures)

    @staticmethod
    def of_json(stored: dict[str, str]) -> "Memory":
        trained, validated = (np.frombuffer(base64.b64decode(stored[name]), "<i8") for name in ("trained", "validated"))
        signatures = np.frombuffer(base64.b64decode(stored["signatures"]), np.int8)
        return Memory(trained, validated, signatures.reshape(-1, LENGTH))

    def as_json(self) -> dict[str, str]:
        trained = self.trained[:MOST_HASHES]
        hashes = {"trained": trained, "validated": self.validated[: MOST_HASHES - len(trained)]}
        arrays = {name: each.astype("<i8") for name, each in hashes.items()} | {"signatures": self.signatures}
        return {name: base64.b64encode(each.tobytes()).decode() for name, each in arrays.items()}

    def after(self, earlier: "Memory") -> "Memory":
        """Of a model that began as the earlier one."""
        both = np.concatenate([self.signatures, earlier.signatures])
        _, first = np.unique(both.view(f"V{LENGTH}"), return_index=True)
        return Memory(np.union1d(self.trained, earlier.trained), self.validated, both[np.sort(first)[:MOST_SIGNATURES]])

    def has_trained_on(self, index: Index, rows: Ints, near: bool) -> Mask:
        """With `near`, a near-copy counts too."""
        distinct, which = distinct_rows(index, rows)
        is_known = is_among(index.headers["content"][distinct], self.trained)
        if near and len(self.signatures) and len(new := np.flatnonzero(~is_known)):
            is_known[new[near_pairs(self.signatures, others=signatures_of(index, distinct[new]))[:, 1]]] = True
        found: Mask = is_known[which]
        return found
