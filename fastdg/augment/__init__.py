"""Image augmentation in Kornia: whole batches, on the batch's device, with each sample's own draws."""

from fastdg.augment.operations import OPERATIONS
from fastdg.augment.policies import wider
from fastdg.augment.stages import apply

__all__ = ["OPERATIONS", "apply", "wider"]
