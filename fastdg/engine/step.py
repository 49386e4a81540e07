"""One training step, as the device sees it:

    weak view → wider view → score both → select → backbone, with SFA at one layer → objective → optimiser → average

If the backbone's lower part is frozen, it runs once, and scoring and training both begin above it.

It never reads from the device, and a CUDA graph replays it without Python. So whatever changes from one step to the
next reaches it as a tensor in the plan.
"""

from collections.abc import Iterable

from torch import Tensor
from torch.amp import GradScaler

from fastdg.augment.views import Views
from fastdg.common.tracking import tracked
from fastdg.engine.frozen import FrozenPart
from fastdg.engine.learner import Learner
from fastdg.engine.metrics import Totals, add_up
from fastdg.engine.plan import Plan
from fastdg.engine.update import Images, Losses, update
from fastdg.methods.dcaug import DCAug, select_views


def step(
    images: Tensor,
    plan: Plan,
    views: Views,
    frozen: FrozenPart | None,
    dcaug: DCAug | None,
    learners: Iterable[Learner],
    scaler: GradScaler,
) -> Totals:
    with tracked("weak view"):
        weak = views.apply(images, plan.weak)
    with tracked("wider view"):
        wider = views.apply(weak, plan.wider)

    chosen, chose_wider, shared = wider, None, None
    if dcaug:
        rows = slice(dcaug.scored)
        scored = weak[rows], wider[rows], plan.labels[rows], plan.domains[rows]
        if frozen and dcaug.scores_labels:
            shared = frozen.of_both_views(*scored[:2])
        with tracked("scoring"):
            features = shared.at_end if shared else None
            student, teacher = dcaug.score(*scored, plan.teacher_is_copy, features)
        with tracked("selection"):
            chosen, chose_wider = select_views(
                *(weak, wider, student.logits, teacher.logits, student.labels, dcaug.lam),
                teacher_labels=teacher.labels,
                per_sample=dcaug.per_sample,
                own_reward=dcaug.own_reward,
                shard=plan.shard,
            )
    start = frozen.for_training(chosen, chose_wider, shared) if frozen else None

    losses: Losses = {}
    for learner in learners:
        losses |= update(learner, Images(chosen, start, weak, wider), plan, scaler)  # SFA, objective and optimiser
        if learner.teacher:
            with tracked("EMA"):
                learner.update_teacher(chosen, plan.drawn)
    scaler.update()
    return add_up(losses, chose_wider, plan.shard)
