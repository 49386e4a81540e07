"""What a saved model has seen, for a run that starts from it and for the commands that measure it."""

from collections.abc import Iterator

from fastdg.common.errors import UserError, listed
from fastdg.config.schema import Config
from fastdg.data.caveats import Caveat
from fastdg.data.copies.memory import Memory
from fastdg.data.index import Index
from fastdg.data.split import Split, all_rows
from fastdg.run.card import ModelCard, is_fastdg_model
from fastdg.run.upgrade.memory import remade_memory


def starting_model(config: Config) -> ModelCard | None:
    """The model of fastdg's own that a run starts from, in whole or with its backbone alone, or that teaches it."""
    model, teacher = config.model, config.distill.teacher
    if isinstance(model.pretrained, str) and is_fastdg_model(model.pretrained):
        if teacher:
            raise UserError("a student cannot start from another of fastdg's models. Leave model.pretrained out.")
        return ModelCard.read(model.pretrained)
    return ModelCard.read(start) if (start := model.init or teacher) else None


def memory_of(card: ModelCard, at_hand: Index) -> Memory | None:
    """The images that the model has seen, or None if they cannot be known."""
    stored = card.training.get("memory")
    return Memory.of_json(stored) if stored else remade_memory(card, at_hand)


def of_start(card: ModelCard, memory: Memory | None, index: Index, split: Split) -> Iterator[Caveat]:
    """What data.copies has not kept out of the figures, or cannot."""
    seen, target = card.domains_seen, all_rows(split.target) if split.wilds else index.rows_of(split.target)
    how = ""
    if targets := [name for name in split.target if name in seen]:
        how = f"trained on a domain called {listed(targets)}, as the target is"
    elif memory and memory.has_trained_on(index, target, None).any():
        how = "trained on images of the target, under another name"
    elif split.target and card.saw_unlabelled:
        how = "adapted to images of a new domain, which may be the target's"
    if how:
        yield Caveat("init_saw_target", f"The starting model was {how}.")

    flatters = "They flatter source validation and the calibration"
    if memory and (count := memory.has_trained_on(index, all_rows(split.validation), None).sum()):
        text = f"The starting model was trained on {count:,} validation images. {flatters}"
        yield Caveat("init_saw_validation", f"{text}. data.copies=near keeps them in training.")
    elif not memory and (shared := [name for name in split.validation if name in seen]):
        text = f"The starting model was trained on {listed(shared)}, and does not say on which images"
        yield Caveat("init_saw_validation", f"{text}. {flatters} if they are held out here.")
