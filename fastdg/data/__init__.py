"""From a user's images to batches on the device. Nothing here knows a method."""

from fastdg.data.images import load_image

__all__ = ["load_image"]
