"""The plan of fast-forward: which queue pairs become fluid, at what tick, and their tables."""
