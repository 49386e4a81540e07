"""Puts DomainBed's rows into the studies of our runs on the same data, or into studies of their own."""

from collections import defaultdict
from dataclasses import replace

from fastdg.report.domainbed.data_sets import domains_of, in_our_names, is_known
from fastdg.report.domainbed.records import TheirRun
from fastdg.report.domainbed.rows import MARK, rows_of
from fastdg.report.study import Study


def with_theirs(studies: list[Study], runs: list[TheirRun], by: list[str], partial: bool) -> list[Study]:
    by_data, studies = defaultdict(list), list(studies)
    for run in runs:
        by_data[run.args["dataset"], run.domains].append(run)
    for (data, count), own in sorted(by_data.items()):
        for number, study in enumerate(studies):
            if not study.theirs and (domains := in_our_names(data, count, study.name, study.domains)):
                order = ", ".join(f"env{number} is {name}" for number, name in enumerate(domains))
                doubts = [] if is_known(data, count) else [f"DomainBed names no domain, so it is assumed that {order}."]
                studies[number] = replace(study, theirs=rows_of(own, domains, by, partial), doubts=doubts)
                break
        else:
            names = (data, f"{data} {MARK}", f"{data} with {count} domains {MARK}")
            name = next(name for name in names if all(study.name != name for study in studies))
            studies.append(Study(name, [], rows_of(own, domains_of(data, count), by, partial)))
    return studies
