"""The facts about a trace that `testbed inspect` shows."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from traces.graph import COLLECTIVES, POINT_TO_POINT, Node, Trace

WAITING = frozenset({"wait", "repeat"})


def summarise(trace: Trace) -> dict[str, Any]:
    """A JSON-serialisable summary.

    Counts and bytes are the lowest captured rank's, over all iterations. Compute per iteration is
    that rank's mean time after start-up if communication took none, so overlap counts once.
    """
    nodes = trace.first_rank
    operations: dict[str, dict[str, int]] = {}
    for node in nodes:
        if node.op in COLLECTIVES or node.op in POINT_TO_POINT:
            totals = operations.setdefault(node.op, {"count": 0, "bytes": 0})
            totals["count"] += 1
            totals["bytes"] += node.size_bytes
    collectives = [totals for op, totals in operations.items() if op in COLLECTIVES]
    messages = [totals for op, totals in operations.items() if op in POINT_TO_POINT]
    compute_ns = critical_path_ns(nodes, {})[trace.startup_iterations :]
    # Ranks differ in how they wait: often only a server has a deadline.
    distinct = {id(own): own for own in trace.ranks.values()}
    kinds = {key: [_wait_kind(n) for n in own if n.op in WAITING] for key, own in distinct.items()}
    waits = Counter(kind for own in trace.ranks.values() for kind in kinds[id(own)])
    return {
        "ranks": trace.world_size,
        "iterations": trace.iterations,
        "collectives": sum(totals["count"] for totals in collectives),
        "collective_bytes": sum(totals["bytes"] for totals in collectives),
        "point_to_point": sum(totals["count"] for totals in messages),
        "point_to_point_bytes": sum(totals["bytes"] for totals in messages),
        "captured_ranks": sorted(trace.ranks),
        "startup_iterations": trace.startup_iterations,
        "operations": dict(sorted(operations.items())),
        "compute_s_per_iteration": fmean(compute_ns) / 1e9,
        "waits": dict(waits),
        "metrics": sorted(trace.metrics),
        "origin": dict(trace.origin),
        "notes": list(trace.notes),
        "transforms": list(trace.transforms),
    }


def critical_path_ns(nodes: Sequence[Node], communication_ns: Mapping[int, int]) -> list[int]:
    """Each iteration's length if the operations at the given positions take the given times."""
    ends: list[int] = []
    lengths: list[int] = []
    iteration_start_ns = 0
    for position, node in enumerate(nodes):
        end_ns = max([iteration_start_ns, *(ends[earlier] for earlier in node.after)])
        if node.watch:
            arrivals = sorted(ends[earlier] for earlier in node.watch)
            waited_ns = max(0, arrivals[node.need - 1] - end_ns)
            end_ns += waited_ns if node.deadline_ns is None else min(waited_ns, node.deadline_ns)
        elif node.op == "compute":
            end_ns += node.duration_ns
        ends.append(end_ns + communication_ns.get(position, 0))
        if node.op == "iteration_end":
            lengths.append(end_ns - iteration_start_ns)
            iteration_start_ns = end_ns
    return lengths


def _wait_kind(node: Node) -> str:
    if node.op == "repeat":
        return "repeat"
    if node.deadline_ns is not None:
        return "deadline"
    return "first-k" if 0 < node.need < len(node.watch) else "all"
