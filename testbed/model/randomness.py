"""Counter-based random numbers (SplitMix64), so that no draw depends on the order of others."""

import math

import numpy as np

from testbed.jit.compiler import compiled, inlined


@inlined
def mix(key: int, value: int) -> int:
    """A new key from a key and a number."""
    bits = np.uint64(key) + np.uint64(value + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return int(np.int64(bits ^ (bits >> np.uint64(31))))


@inlined
def uniform(key: int, draw: int) -> float:
    """Draw number `draw` of the stream `key`, in [0, 1)."""
    return (mix(key, draw) & ((1 << 53) - 1)) / (1 << 53)


@compiled
def normal(key: int) -> float:
    radius = math.sqrt(-2.0 * math.log(1.0 - uniform(key, 0)))
    return radius * math.cos(2.0 * math.pi * uniform(key, 1))
