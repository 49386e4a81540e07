"""The search that is timed beside DomainBed's."""

import pytest

from bench.search import Shortened, evaluations, write_part, write_sweep
from fastdg.sweep.plan import plan_runs
from fastdg.sweep.recipes import load_recipe
from tests.conftest import SHARED

BATCHES = [64, 372, 126, 259, 57, 39]  # of DomainBed's first trials with seed 0


@pytest.mark.parametrize("shrink", [1, 4])
def test_it_keeps_the_ratio_of_evaluated_to_trained_images(shrink):
    short = Shortened(301, shrink)
    evaluated = short.images * sum(step % short.every == 0 or step == 300 for step in range(301))
    assert evaluated / (301 * 64 / shrink) == pytest.approx(70_000 * 51 / (5001 * 64), rel=1e-3)
    assert evaluations(5001, 100) == 51


@pytest.mark.skipif(not (SHARED / "mnist").exists(), reason="needs MNIST")
@pytest.mark.parametrize("shrink", [1, 4])
def test_its_batches_are_domainbeds(tmp_path, cache, shrink):
    write_part(SHARED / "mnist", tmp_path / "data", 140)
    runs = plan_runs(load_recipe(str(write_sweep(tmp_path, Shortened(301, shrink), len(BATCHES), 0))), {}, None)
    assert [run.keys["data.batch_per_domain"] for run in runs] == [size // shrink for size in BATCHES]
