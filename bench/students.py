"""`python -m bench.students RUN [key=value …] --out DIR`: how near small models come to a run, on its target.

Half of the target's images are given without their labels, and every model is measured on the other half.
"""

import argparse
from pathlib import Path

import numpy as np

import fastdg
from fastdg.api import student_keys
from fastdg.config.loading import parse_arguments
from fastdg.data.split import all_rows
from fastdg.model.labelled import labelled
from fastdg.runtime.allocator import keep_freed_memory

ARMS = "alone", "taught", "unlabelled"


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.students", description=__doc__)
    parser.add_argument("run", metavar="RUN", type=Path)
    parser.add_argument("settings", metavar="key=value", nargs="*")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--out", metavar="DIR", type=Path, required=True)
    arguments = parser.parse_args()
    keep_freed_memory()
    with labelled(teacher := fastdg.load(arguments.run), {}, "bench") as data:
        index, rows = data.evaluator.index, all_rows(data.evaluator.split.target)
    given, measured = np.array_split(np.random.default_rng(0).permutation(rows), 2)
    files, truth = list(map(index.path, measured)), np.array(index.classes)[index.label[measured]]
    print(f"teacher: {(teacher.predict(files).labels == truth).mean():.1%} of {len(files)}")
    for arm in arguments.arms:
        keys = student_keys(arguments.run, list(map(index.path, given)) if arm == "unlabelled" else ())
        keys |= {"distill.teacher": None} if arm == "alone" else {}
        run = fastdg.fit("distill", keys | parse_arguments(arguments.settings), out=arguments.out / arm, progress=False)
        accuracy = (run.model.predict(files).labels == truth).mean()
        print(f"{arm}: {accuracy:.1%}, with {run.result.val_accuracy:.1%} on validation after {run.result.steps} steps")


if __name__ == "__main__":
    main()
