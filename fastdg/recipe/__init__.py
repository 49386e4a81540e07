"""A run from top to bottom. `run.py` is the place to start."""
