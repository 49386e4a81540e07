"""What a run leaves in its folder. `Run` reads it, without torch, and `run_folder.RunFolder` writes it."""

from fastdg.run.card import ModelCard
from fastdg.run.reading import Run
from fastdg.run.result import Result

__all__ = ["ModelCard", "Result", "Run"]
