"""What combines with any objective, a paper to a file. Each is an `Addon`."""
