"""One training run: the step, the loop around it, and the state that it changes."""
