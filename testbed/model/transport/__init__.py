"""Reliable delivery: one file for each kind of recovery from loss, listed in `kinds.py`."""
