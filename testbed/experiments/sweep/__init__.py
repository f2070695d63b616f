"""A grid of experiments of one run each, with one table and figure."""
