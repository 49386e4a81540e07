"""One training run: the step, the loop and evaluation."""
