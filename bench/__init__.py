"""`python -m bench`: fastdg's speed beside two baselines. docs/performance.md has the method and the figures."""
