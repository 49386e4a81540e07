"""What a table says of the rows that DomainBed has trained."""

from collections import Counter
from collections.abc import Iterator

from fastdg.common.errors import counted, listed
from fastdg.report.domainbed.records import TheirRun
from fastdg.report.domainbed.rows import ADAPTING, MARK, TheirRow
from fastdg.report.rules import LEAVE_ONE_OUT


def explanations(rows: list[TheirRow]) -> Iterator[str]:
    yield f"A row that is marked {MARK} is read from DomainBed's own records, and follows DomainBed's rule."
    targets = {target for row in rows for target in row.by_target}
    if len(targets) > 1 and (never := [name for name in rows[0].domains if name not in targets]):
        yield f"No run of DomainBed's has {listed(never, ' or ')} as its target, so this is not the usual average."
    by_count: dict[str, list[str]] = {}
    for row in rows:
        if max(counts := settings_counts(row), default=0) > 1:
            words = " to ".join(map(str, sorted({min(counts), max(counts)})))
            by_count.setdefault(words, []).append(row.name)
    for words, names in by_count.items():
        yield f"{listed(names, '; ')}: the rule chooses among {words} settings for each target and seed."
    if again := [run for row in rows for run in (*row.runs, *row.folds) if run.is_restart]:
        yield (
            f"{counted(len(again), 'run')} began more than once, as in {again[0].path}. "
            "Only the last attempt that finished counts, where DomainBed's own tables mix them."
        )


def settings_counts(row: TheirRow) -> set[int]:
    return {len({run.setting for run in runs}) for runs in row.by_target.values()}


def warnings(rows: list[TheirRow], rule: str) -> Iterator[str]:
    runs = [run for row in rows for run in row.needed_runs(rule)]
    partial = any(row.partial for row in rows)
    if faulty := [run for run in runs if run.fault]:
        first = f"such as {faulty[0].path}, where {faulty[0].fault}"
        effect = "They count as far as they got." if partial else "With --partial, they count as far as they got."
        yield f"some of DomainBed's runs are unfinished or damaged ({len(faulty)} of {len(runs)}), {first}. {effect}"
    if absent := [f"{row.name}, {cell}" for row in rows for cell in _absent(row, rule)]:
        effect = "The rule chooses" if partial else "With --partial, the rule chooses"
        yield f"DomainBed has no record of {counted(len(absent), 'run')}, such as {absent[0]}. {effect} among the rest."
    if twice := [row.name for row in rows if _differ_only_in_seed(row.runs)]:
        yield (
            f"{listed(twice, '; ')}: some runs differ only in DomainBed's --seed, so they compete as in its own "
            "tables. Only its --trial_seed counts as a seed."
        )
    if adapted := [row.name for row in rows if row.split_by.get("task") == ADAPTING]:
        yield f"{listed(adapted, '; ')}: these runs were given unlabelled images of the target."


def _absent(row: TheirRow, rule: str) -> list[str]:
    """The runs that the row's others imply. One that dies before its first evaluation leaves no record."""
    present = {(run.seed, run.setting, run.held_out) for run in row.needed_runs(rule)}
    shapes = {(run.setting, run.held_out) for run in row.runs if not (row.is_dealt_out and run.trial)}
    wanted = {(seed, *shape) for seed in row.seeds for shape in shapes}
    if rule == LEAVE_ONE_OUT:
        wanted |= {(run.seed, run.setting, run.held_out | {source}) for run in row.runs for source in run.sources}
    return sorted(
        f"trial_seed {seed}, hparams_seed {trial}, test_envs {' '.join(map(str, sorted(held_out)))}"
        for seed, (trial, _), held_out in wanted - present
    )


def _differ_only_in_seed(runs: list[TheirRun]) -> bool:
    distinct = {(run.seed, run.setting, run.held_out, repr(run.args.get("seed"))) for run in runs}
    return any(count > 1 for count in Counter(each[:3] for each in distinct).values())
