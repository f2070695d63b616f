"""Remedies for contention. Each module here that defines a `Remedy` is found by `registry`."""
