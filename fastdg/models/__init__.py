"""Backbones, the classifier around them, and what is done to a network as a whole."""

from fastdg.common.imports import deferring

with deferring("wandb"):  # timm imports it wherever it is installed, for a function of its own training script
    import timm  # noqa: F401
