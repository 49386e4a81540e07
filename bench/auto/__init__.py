"""`python -m bench.auto`: the recipe `auto` on several sets, with each domain left out in turn."""
