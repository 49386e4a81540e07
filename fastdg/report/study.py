"""Groups one data set's runs by method, and says which of a group's runs compete for a cell."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import or_
from pathlib import Path
from typing import Any, TypeVar

from fastdg.config.checks import MAPPING_KEYS, value_of, whole_key
from fastdg.config.plugin_files import split_name
from fastdg.config.presets import PRESETS, full_name
from fastdg.config.spelling import data_name, named, spelled
from fastdg.report.domainbed.rows import TheirRow
from fastdg.report.runs import Entry
from fastdg.run.differences import ROW_KEYS
from fastdg.run.images import saw_the_same
from fastdg.run.upgrade.corrections import OUTDATED
from fastdg.sweep.jobs import Draw

Item = TypeVar("Item")

SAW_UNLABELLED = ", with images of a new domain, which is not generalization"


@dataclass(frozen=True, eq=False)
class RunGroup:
    """The runs behind one line of a table: every target, seed and tuned value."""

    name: str
    row: str  # the method or the arm, with which the name begins
    split_by: dict[str, Any]  # the keys, other than the method, that set it apart
    runs: list[Entry]

    @property
    def seeds(self) -> list[int]:
        return sorted({run.keys["seed"] for run in self.runs})

    @property
    def conditions(self) -> dict[str, Any]:
        return {key: self.split_by.get(key) for key in ROW_KEYS}

    @property
    def trained_on(self) -> set[str]:
        """A domain that all its runs name as a source is never its target."""
        return set.intersection(*(set(run.keys["data.sources"] or ()) for run in self.runs))

    @property
    def draws(self) -> list[Draw]:
        return [draw for run in self.runs for draw in self.draws_of(run)]

    @property
    def drawn_keys(self) -> list[str]:
        return sorted({key for draw in self.draws for key in draw.ranges})

    @property
    def has_whole_trials(self) -> bool:
        """False if `--by` has dealt a search's trials out among several rows."""
        return not any({key, whole_key(key)} & self.split_by.keys() for key in self.drawn_keys)

    def draws_of(self, run: Entry) -> list[Draw]:
        return [draw for draw in run.draws if draw.row == self.row]

    def trial_of(self, run: Entry) -> int:
        return max((draw.trial for draw in self.draws_of(run)), default=0)

    def values_of(self, key: str) -> list[str]:
        return sorted({spelled(key, value_of(run.keys, key)) for run in self.runs})

    def tuned_keys(self) -> list[str]:
        """The keys whose listed values vary within one target. One that varies only between targets is the config's."""
        by_target = grouped((run for run in self.runs if not self.draws_of(run)), lambda run: run.target).values()
        keys = [each for key in self.runs[0].setting_keys for each in entries_of(key, self.runs)]
        drawn = self.drawn_keys
        return [key for key in keys if key not in drawn and any(_varies(key, runs) for runs in by_target)]

    def candidates(
        self, target: str, is_ready: Callable[[Entry], bool], has_lost: Callable[[Entry], object] = lambda run: run.stop
    ) -> dict[int, list[Entry]]:
        """Each seed's runs, in the order in which they win a tie. That is the last trial first, as in DomainBed.

        A seed is left out if it lacks a setting or a trial that another has, or a run is not ready: it might have won.
        """
        runs = sorted((run for run in self.runs if run.target == target), key=lambda run: run.folder, reverse=True)
        by_seed = {seed: [run for run in runs if run.keys["seed"] == seed] for seed in self.seeds}
        in_every_seed = {run.setting for run in runs if not self.draws_of(run)}
        trials = {seed: self._trials(own) for seed, own in by_seed.items()}
        wanted: Counter[str] = reduce(or_, trials.values()) if self.has_whole_trials else Counter()
        found = {}
        for seed, own in by_seed.items():
            ready = {run.setting: run for run in own if is_ready(run)}  # of two copies, the first folder counts
            decided = ready.keys() | {run.setting for run in own if has_lost(run)}
            expected = {run.setting for run in own} | (set() if any(run.follows for run in own) else in_every_seed)
            if ready and decided == expected and trials[seed] >= wanted:
                found[seed] = sorted(ready.values(), key=lambda run: (-self.trial_of(run), run.setting))
        return found

    def chosen(self, target: str, by: str = "val_score") -> dict[int, Entry]:
        """Each seed's best run."""
        return {
            seed: max(runs, key=lambda run: run.result.get(by, run.result["val_score"]))
            for seed, runs in self.candidates(target, is_ready=lambda run: bool(run.result)).items()
        }

    def without_idle_followers(self) -> "RunGroup":
        """In SWAD's protocol, a later seed has only the setting that the first chose. Until then, it is missing."""
        if not (followed := {run.follows for run in self.runs} & {run.folder for run in self.runs}):
            return self
        first = replace(self, runs=[run for run in self.runs if run.folder in followed])
        runs = [run for run in self.runs if run.follows not in followed]
        for target, own in grouped(first.runs, lambda run: run.target).items():
            chosen = {run.folder for run in first.chosen(target).values()}
            later = [run for run in self.runs if run.follows in (chosen or {own[0].folder})]
            runs += later if chosen else [replace(run, result={}) for run in later]
        return replace(self, runs=runs)

    def _trials(self, runs: list[Entry]) -> Counter[str]:
        """A trial has other values in each seed, so it is known by its number and its ranges."""
        distinct = {(run.setting, repr([draw.trial, draw.ranges])) for run in runs for draw in self.draws_of(run)}
        return Counter(trial for _, trial in distinct)


Row = RunGroup | TheirRow


@dataclass(frozen=True)
class Study:
    name: str  # the data set's
    groups: list[RunGroup]
    theirs: list[TheirRow] = field(default_factory=list)  # those that DomainBed has trained
    doubts: list[str] = field(default_factory=list)  # from reading them

    @property
    def rows(self) -> list[Row]:
        return [*self.groups, *self.theirs]

    @property
    def their_targets(self) -> set[str]:
        return {target for row in self.theirs for target in row.by_target}

    @cached_property
    def targets(self) -> list[str]:
        return sorted({run.target for run in self.runs})

    @cached_property
    def runs(self) -> list[Entry]:
        return list({run.folder: run for group in self.groups for run in group.runs}.values())

    @property
    def domains(self) -> dict[str, int | None]:
        return _domains(self.runs)


def _domains(runs: list[Entry]) -> dict[str, int | None]:
    """Those that the runs name, each with its number of images if a result has it."""
    named = (name for run in runs for name in (*run.config.data.targets, *run.result.get("sources", ())))
    return dict.fromkeys(named) | {name: size for run in runs for name, size in run.result.get("images", {}).items()}


def _with_sole_sources(runs: list[Entry]) -> list[Entry]:
    """A run that holds out all the domains but one is as one that names its source."""
    several = [run for run in runs if isinstance(run.keys["data.target"], list) and not run.keys["data.sources"]]
    finished = [run for run in several if run.result]
    domains = {name for run in finished for name in (*run.keys["data.target"], *run.result.get("sources", ()))}
    left = {run.folder: run.result.get("sources", sorted(domains - {*run.keys["data.target"]})) for run in several}
    return [
        replace(run, keys=run.keys | {"data.sources": left[run.folder]}) if len(left.get(run.folder, ())) == 1 else run
        for run in runs
    ]


def saw_other_images(*groups: RunGroup) -> bool:
    finished = grouped((run for group in groups for run in group.runs if run.result), lambda run: run.target)
    return not all(saw_the_same(run.result for run in runs) for runs in finished.values())


def studies(runs: list[Entry], split_by: list[str]) -> list[Study]:
    """One study for each data set. Students that may have seen their targets get another."""
    by_data = grouped(runs, lambda run: data_name(run.keys) + SAW_UNLABELLED * _saw_unlabelled(run))
    return [_study(name, _with_sole_sources(their_runs), split_by) for name, their_runs in by_data.items()]


def _saw_unlabelled(run: Entry) -> bool:
    caveats = run.result.get("caveats", ())
    return bool(run.keys["distill.unlabelled"]) or any(caveat["kind"] == "saw_unlabelled" for caveat in caveats)


def _study(name: str, runs: list[Entry], split_by: list[str]) -> Study:
    keys = [key for key in dict.fromkeys([*ROW_KEYS, *split_by]) if key != "method" and _varies(key, runs)]
    if "data.sources" in keys and _leave_one_out_of_the_same(runs):
        keys.remove("data.sources")
    if not any(run.rows for run in runs):
        order = {method: number for number, method in enumerate(PRESETS)}
        runs = sorted(runs, key=lambda run: order.get(run.keys["method"], len(order)))
    groups: dict[str, RunGroup] = {}
    versions = _versions(runs)
    for run in runs:
        values = {key: value_of(run.keys, key) for key in keys if key in ROW_KEYS or not run.config.ignores(key)}
        for own in run.rows or [full_name(run.keys)]:
            parts = [*own.split(", "), *(text for key, value in values.items() for text in named(key, value))]
            title = ", ".join(dict.fromkeys([*parts, *versions[run.folder], *[OUTDATED] * run.is_outdated]))
            groups.setdefault(title, RunGroup(title, own, values, [])).runs.append(run)
    return Study(name, [group.without_idle_followers() for group in groups.values()])


def _versions(runs: list[Entry]) -> dict[Path, list[str]]:
    """For each run, the version of each of its plug-ins that is not the same in all. Those are other methods."""
    code = {run.folder: _plugins(run) for run in runs}
    finished = [code[run.folder] for run in runs if run.result]
    known = {source: sorted({own[source] for own in finished if source in own}) for own in finished for source in own}
    return {
        run.folder: [
            f"{source} version {version if run.result else known[source][0]}"
            for source, version in code[run.folder].items()
            if len(known.get(source, ())) > 1
        ]
        for run in runs
    }


def _plugins(run: Entry) -> dict[str, str]:
    sources = (split_name(name)[0] for name in run.config.plugins_that_train)
    return {source: run.result.get("plugins", {}).get(source, "unknown") for source in sources}


def _leave_one_out_of_the_same(runs: list[Entry]) -> bool:
    """Then their sources follow from their targets, as in a forecast that keeps a domain out of every fold."""
    domains = {frozenset([*run.keys["data.sources"], run.target]) if run.keys["data.sources"] else None for run in runs}
    return len(domains) == 1


def is_plain_erm(run: Entry) -> bool:
    return full_name(run.keys) == "erm"


def entries_of(key: str, runs: list[Entry]) -> list[str]:
    """A mapping's entries in any of the runs, as keys. Any other key stands for itself."""
    if key not in MAPPING_KEYS:
        return [key]
    return sorted({f"{key}.{name}" for run in runs for name in run.keys[key] or ()})


def _varies(key: str, runs: Iterable[Entry]) -> bool:
    return len({repr(value_of(run.keys, key)) for run in runs}) > 1


def grouped(items: Iterable[Item], name: Callable[[Item], str]) -> dict[str, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[name(item)].append(item)
    return groups
