"""Longest paths in a graph with millions of vertices, which SciPy does not offer."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.jit.bundles import Bundle, Storage, Table
from testbed.jit.compiler import entry_point


class _Walk(Bundle):
    first_edge: Table[int]
    targets: Table[int]
    unvisited_inputs: Table[int]
    ready: Table[int]
    weights: Table[float]
    lengths: Table[float]


def _walk(g: _Walk, ready: int) -> int:
    while ready:
        ready -= 1
        vertex = g.ready[ready]
        g.lengths[vertex] += g.weights[vertex]
        for edge in range(g.first_edge[vertex], g.first_edge[vertex + 1]):
            target = g.targets[edge]
            g.lengths[target] = max(g.lengths[target], g.lengths[vertex])
            g.unvisited_inputs[target] -= 1
            if g.unvisited_inputs[target] == 0:
                g.ready[ready] = target
                ready += 1
    return 1


def load_walk() -> Any:
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(entry_point(_walk).address)


def longest_paths(sources: NDArray[Any], targets: NDArray[Any], weights: NDArray[Any]) -> Any:
    """Per vertex, the heaviest path that ends there. Paths stop where they meet a cycle."""
    count, graph = len(weights), Storage(_Walk)
    graph["first_edge"] = np.append(0, np.bincount(sources, minlength=count).cumsum())
    graph["targets"] = targets[np.argsort(sources, kind="stable")]
    graph["unvisited_inputs"] = np.bincount(targets, minlength=count)
    graph["weights"] = weights
    starts = np.flatnonzero(graph["unvisited_inputs"] == 0)
    graph.allocate("ready", count)[: len(starts)] = starts
    lengths = graph.allocate("lengths", count)
    load_walk()(graph.address, len(starts))
    return lengths
