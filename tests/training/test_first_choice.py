"""`dcaug.per_sample=false` scores one image, and trains as if it had scored them all."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fastdg.engine import scoring
from tests.support.runs import make_batch, make_trainer

CPU = torch.device("cpu")
KEYS = "dcaug.per_sample=false dcaug.lam=0.3 teacher.decay=0.5 data.image_size=32"


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        "method=dcaug_label model.name=test_resnet",
        "method=dcaug_domain train.micro_batch=4",
        "method=teach_dcaug model.name=test_vit model.tune=last:2",
    ],
)
def test_the_choices_and_the_weights_are_those_of_scoring_every_image(keys, monkeypatch):
    _, one = make_trainer(CPU, f"{keys} {KEYS}")
    monkeypatch.setattr(scoring, "scores_first_only", lambda config: False)
    _, every = make_trainer(CPU, f"{keys} {KEYS}")
    assert (one.dcaug.scored, every.dcaug.scored) == (1, None)
    ours, theirs = (
        torch.stack([trainer.train_step(make_batch(step, 32, CPU)).chose_wider for step in range(1, 13)])
        for trainer in (one, every)
    )
    assert torch.equal(ours, theirs) and set(ours.mean(dim=1).tolist()) == {0, 1}
    tolerance = 1e-5 if "tune" in keys else 0  # a frozen part rounds otherwise in a batch of another size
    torch.testing.assert_close(one.state_dict(), every.state_dict(), atol=tolerance, rtol=tolerance)


def test_it_costs_four_passes_of_one_image_more_than_plain_training():
    def flops(work):
        with FlopCounterMode(display=False) as counter:
            work()
        return counter.get_total_flops()

    batch = make_batch(1, 32, CPU)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # the counter does not know its fused calls
        ours, plain = (make_trainer(CPU, f"method={name} {KEYS}")[1] for name in ("dcaug_label", "trivial_wider"))
        extra = flops(lambda: ours.train_step(batch)) - flops(lambda: plain.train_step(batch))
        assert extra == 4 * flops(lambda: ours.final_model(batch.images[:1]))


def test_a_users_reward_still_sees_the_whole_batch(tmp_path):
    (tmp_path / "own.py").write_text("def reward(student, teacher, lam):\n    return student.cross_entropy()\n")
    assert make_trainer(CPU, f"method=dcaug_label {KEYS} hooks.reward={tmp_path}/own.py:reward")[1].dcaug.scored is None


def test_fast_scoring_says_that_it_has_no_effect(caplog):
    _, trainer = make_trainer(CPU, f"method=dcaug_label {KEYS} dcaug.scoring=fast")
    assert [scorer.name for scorer in trainer.scorers.values()] == ["fused"] * 2 and "has no effect" in caplog.text
