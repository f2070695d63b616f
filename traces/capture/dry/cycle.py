"""The cycle that a job's iterations settle into."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from traces.graph import Node, Trace
from traces.transforms import split_iterations

USUAL_START_UP = 3  # iterations, at most
SAMPLE_ITERATIONS = 50  # kept of a job whose iterations all differ
ENDED_EARLY = "The dry run ended the script early."


def find_cycle(iterations: Sequence[Hashable], earliest: int) -> tuple[int, int] | None:
    """Its start and length, if the iterations from there on are two or more rounds of it.

    A late start counts only if the cycle has lasted as long as what came before it. Otherwise
    the last odd iteration may be one that recurs.
    """
    lengths = _shortest_periods(iterations[::-1])[::-1]
    for start in range(earliest, len(iterations)):
        steady = len(iterations) - start
        if steady >= 2 * lengths[start] and (
            start <= max(earliest, USUAL_START_UP) or steady >= start
        ):
            return start, lengths[start]
    return None


def _shortest_periods(items: Sequence[Hashable]) -> list[int]:
    """Of each prefix, from the failure function of Knuth, Morris and Pratt."""
    borders = [0] * len(items)
    for at in range(1, len(items)):
        border = borders[at - 1]
        while border and items[at] != items[border]:
            border = borders[border - 1]
        borders[at] = border + (items[at] == items[border])
    return [size - border for size, border in enumerate(borders, 1)]


def shortened(trace: Trace) -> Trace:
    """Without the rounds that add nothing, which only make replay slower to plan."""
    notes = [note for note in trace.notes if note != ENDED_EARLY]
    if ENDED_EARLY in trace.notes:
        notes.append(
            f"The dry run ended the script after {trace.iterations:,} iterations. If its traffic "
            "changes later than that, run more with --iterations."
        )
    if cycle := _cycle_of(trace, _traffic):
        start, length = cycle
        if start > max(trace.startup_iterations, USUAL_START_UP):
            notes.append(f"The traffic settles in iteration {start:,}, so replay starts there.")
        rounds = min((trace.iterations - start) // length, max(2, SAMPLE_ITERATIONS // length))
        trace = _cut(trace, start, rounds * length)
    elif ENDED_EARLY in trace.notes and len(set(_iterations(trace, _traffic))) >= SAMPLE_ITERATIONS:
        trace = _cut(trace, trace.startup_iterations, SAMPLE_ITERATIONS)
    if cycle := _cycle_of(trace, lambda node: replace(node, after=(), watch=())):
        start, length = cycle
        trace = _cut(trace, start + length, length)  # the first round stays, as the start-up's end
    return replace(trace, notes=tuple(notes))


def _traffic(node: Node) -> Hashable:
    return None if node.op == "compute" else (node.op, node.group, node.size_bytes, node.peer)


def _iterations(trace: Trace, key: Callable[[Node], Hashable]) -> list[Hashable]:
    """Each as the keys of its nodes on all ranks, leaving out nodes that have none."""
    return [
        tuple(filter(None, (key(node) for nodes in parts for node in nodes)))
        for parts in zip(*map(split_iterations, trace.ranks.values()), strict=True)
    ]


def _cycle_of(trace: Trace, key: Callable[[Node], Hashable]) -> tuple[int, int] | None:
    return find_cycle(_iterations(trace, key), trace.startup_iterations)


def _cut(trace: Trace, startup_iterations: int, steady_iterations: int) -> Trace:
    count = startup_iterations + steady_iterations
    ranks = {
        rank: nodes[: sum(map(len, split_iterations(nodes)[:count]))]
        for rank, nodes in trace.ranks.items()
    }
    return replace(trace, ranks=ranks, startup_iterations=startup_iterations)
