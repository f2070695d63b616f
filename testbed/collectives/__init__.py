"""Collectives as messages, after NCCL: one file for each algorithm, listed in `operations.py`."""
