"""A run's settings: the typed schema, the method presets, and loading. Nothing here imports torch."""

from fastdg.config.loading import load_config, to_yaml
from fastdg.config.schema import Config

__all__ = ["Config", "load_config", "to_yaml"]
