"""Each algorithm against what DomainBed's own code gave: at 7df6f06, and for ERM++ at b93c22a."""

import json

import pytest

from tests.support import parity

VALUES = json.loads(parity.VALUES.read_text())


@pytest.mark.parametrize("norm", ["frozen", pytest.param("live", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", parity.CASES)
def test_the_model_moves_as_domainbeds_does(name, norm):
    with parity.in_fp64():
        moves, steps = parity.our_moves(parity.CASES[name], is_live=norm == "live")
    expected = VALUES[f"{name} {norm}"]
    assert steps == expected["steps"]
    for part, move in moves.items():
        assert parity.digest(move) == pytest.approx(expected[part], abs=1e-5 * expected[part][0] + 1e-12), part


@pytest.mark.parametrize(
    ("name", "keys"),
    [("CORAL", "coral.follows=wilds"), ("GroupDRO", "data.layout=fmow"), ("MLDG", "mldg.updates_bn=true")],
)
def test_batch_norm_can_be_as_in_wilds(name, keys):
    with parity.in_fp64():
        trainer = parity.our_trainer(f"{parity.CASES[name].keys} model.freeze_bn=false {keys}")
        trainer.train_step(parity.batch_of(1))
    assert trainer.final_model.backbone.bn1.num_batches_tracked == (3 if name == "MLDG" else 1)
