"""What one run of the benchmark measures on: its sizes, its files and its machine."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from torch._inductor.runtime.cache_dir_utils import cache_dir

from bench import files, machine
from fastdg.config import Config, load_config
from fastdg.data.index import Index
from fastdg.data.index.building import build_index
from fastdg.data.split import Split, split_index
from fastdg.runtime.device import Runtime


@dataclass(frozen=True)
class Sizes:
    network: str  # for every method. DCAug-label and DomainNet are also run with `large`
    large: str
    image_size: int
    per_domain: int
    rounds: int
    turn: int  # timed steps of one arm in a round
    files: int = 600_000  # to index
    streamed: int = 100_000  # images to predict, evaluate and adapt to

    @property
    def few_rounds(self) -> int:
        """For what is slow to measure and has no target."""
        return min(3, self.rounds)


SIZES = {"cuda": Sizes("resnet50", "resnet50", 224, 32, 5, 15), "cpu": Sizes("resnet18", "resnet50", 96, 8, 5, 1)}


@dataclass(frozen=True)
class Case:
    data: str
    network: str
    method: str


@dataclass
class Setting:
    runtime: Runtime
    sizes: Sizes
    folder: Path
    pacs: Path | None = None  # real images, in place of the generated ones
    pretrained: bool = False
    peer: Path | None = None  # a checkout of the authors' code
    step_seconds: dict[Case, float] = field(default_factory=dict)  # fastdg's, for the parts that report a share

    def __post_init__(self) -> None:
        # The trial at start-up leaves one graph there.
        self.compile_cache = "in use" if len(list(Path(cache_dir()).glob("fxgraph/*/*"))) > 1 else "empty"

    def config(self, case: Case, *more: str) -> Config:
        """The shipped config of the case's data, resized. SFA is past its warm-up."""
        root = self.folder / case.data
        if case.data == "pacs" and self.pacs:
            root = self.pacs
        elif not root.exists():
            files.write_images(case.data, root)
        keys = {
            "method": case.method,
            "data.root": root,
            "data.image_size": self.sizes.image_size,
            "data.batch_per_domain": self.sizes.per_domain,
            "train.device": self.runtime.device.type,
            "train.precision": self.runtime.precision,
            "sfa.warmup": 0,
        }
        keys["model.name"], keys["model.pretrained"] = self._network(case.network)
        keys["dcaug.domain_model"], keys["dcaug.domain_pretrained"] = self._network("resnet18")
        return load_config(case.data, [*(f"{key}={value}" for key, value in keys.items()), *more])

    def batch_size(self, case: Case) -> int:
        return self.sizes.per_domain * (len(files.DATA_SETS[case.data][2]) - 1)

    def title(self, case: Case) -> str:
        return f"`{case.method}`, {case.network}, {case.data}, {self.batch_size(case)} a step"

    @cached_property
    def bandwidth(self) -> float:
        return machine.bandwidth(self.runtime)

    def _network(self, architecture: str) -> tuple[str, bool | Path]:
        if self.pretrained:
            return f"{architecture}.a1_in1k", True
        path = self.folder / f"{architecture}.safetensors"
        return architecture, path if path.exists() else files.write_weights(architecture, path)


def open_data(config: Config) -> tuple[Index, Split]:
    index = build_index(str(config.data.root), config.data)
    return index, split_index(index, config.data, config.seed)
