"""The models that score DCAug's two views."""

import logging
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from fastdg.config import Config
from fastdg.engine.frozen import FrozenPart
from fastdg.engine.learner import Learner
from fastdg.methods.dcaug import SCORERS, DCAug, Reward, Scorer, Subject
from fastdg.models.inference import Plain, for_inference
from fastdg.models.low_bits import in_fewer_bits
from fastdg.runtime.device import Runtime

log = logging.getLogger(__name__)


def scores_first_only(config: Config) -> bool:
    """A user's reward may look at the whole batch, even for its first image."""
    return not (config.dcaug.per_sample or config.hooks.reward)


def build_scorers(
    config: Config, learners: Mapping[Subject, Learner], frozen: FrozenPart | None, runtime: Runtime, batch_size: int
) -> dict[Scorer, Plain]:
    """One for each term of the reward. `batch_size` is how many views one call takes if all are scored."""
    is_fast = config.dcaug.scoring == "fast"
    if scores_first_only(config):
        if is_fast:
            log.warning("dcaug.scoring=fast has no effect: dcaug.per_sample=false scores one image, and that exactly")
        is_fast, batch_size = False, 2
    scorers: dict[Scorer, Plain] = {}
    in_fewer: dict[Subject, bool] = dict.fromkeys(learners, is_fast)
    for scorer in SCORERS.get(config.dcaug.reward, ()):
        model = learners[scorer.subject].for_inference(scorer.averaged)
        if frozen and scorer.subject == "label":
            model = frozen.above(model)
        fast = in_fewer_bits(model, runtime, batch_size) if in_fewer[scorer.subject] else None
        in_fewer[scorer.subject] = fast is not None  # what a student cannot have, its teacher is not offered
        scorers[scorer] = fast or for_inference(model, runtime, batch_size, f"{scorer.subject} scoring")
    return scorers


def build_dcaug(
    config: Config, scorers: Mapping[Scorer, Plain], micro_batches: int, own_reward: Reward | None
) -> DCAug | None:
    """With micro-batches, a GPU scores one at a time. A CPU's fused models take a few images at a time anyway."""
    scored = 1 if scores_first_only(config) else None

    def in_parts(model: Plain) -> Callable[[Tensor], Tensor]:
        if micro_batches == 1 or scored or model.takes_chunks:
            return model
        return lambda both: torch.cat([model(part) for part in both.tensor_split(micro_batches)])

    models = {scorer: in_parts(model) for scorer, model in scorers.items()}
    return DCAug(models, config.dcaug.lam, config.dcaug.per_sample, own_reward, scored) if models else None
