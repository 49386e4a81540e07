"""`python -m bench.auto`: accuracy against time. docs/results.md has the figures."""
