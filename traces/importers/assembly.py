"""Join ranks that were read one by one into a job that can be replayed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from traces.activity import ProcessGroup
from traces.checks import MAX_WORLD_SIZE
from traces.graph import COLLECTIVES, POINT_TO_POINT, Group, Node, Trace, TraceError
from traces.matching import calls_by_route, collective_mismatch

MAX_NODES = 20_000_000
EQUAL_SIZE_OPS = frozenset({"all_reduce", "broadcast", "reduce", "reduce_scatter"})


@dataclass(frozen=True)
class RankGraph:
    nodes: Sequence[Node]  # a collective's `group` is a position in `groups`
    groups: Sequence[ProcessGroup]


def checked_world_size(world_size: object) -> int:
    if not isinstance(world_size, int) or not 1 <= world_size <= MAX_WORLD_SIZE:
        raise TraceError(f"the job has {world_size} ranks; it must have 1 to {MAX_WORLD_SIZE}")
    return world_size


def assemble(graphs: dict[int, RankGraph], world_size: int, notes: Iterable[str]) -> Trace:
    """Keep every rank if all are there; otherwise let the lowest stand for the job."""
    ops = {node.op for graph in graphs.values() for node in graph.nodes}
    if not ops & (COLLECTIVES | POINT_TO_POINT):
        raise TraceError("it holds no communication; record a job that runs on several ranks")
    notes = tuple(dict.fromkeys(notes))
    held = f"only {len(graphs)} of the {world_size} ranks"
    if len(graphs) < world_size and ops & POINT_TO_POINT:
        graphs = _repeat_pipeline(graphs, world_size, held)
        notes += (f"The files hold {held}; the others repeat the same pipeline beside them.",)
    if len(graphs) == world_size:
        if fault := _disagreement(graphs):
            raise TraceError(
                f"{fault}; give files of the same steps of one run, "
                "or one file alone to let it stand for the job"
            )
        return _whole_job(graphs, notes)
    rank = min(graphs)
    groups = tuple(tile(group.members, range(world_size)) for group in graphs[rank].groups)
    note = f"The files hold {held}, so every rank replays rank {rank} and none straggles."
    return Trace(world_size, groups, {rank: tuple(graphs[rank].nodes)}, notes=(*notes, note))


def _repeat_pipeline(
    graphs: dict[int, RankGraph], world_size: int, held: str
) -> dict[int, RankGraph]:
    """Fill the job with shifted copies of ranks that exchange messages only with each other."""
    nodes = [node for graph in graphs.values() for node in graph.nodes]
    if any(node.op in POINT_TO_POINT and node.peer not in graphs for node in nodes):
        raise TraceError(
            f"send/recv needs both ends, but it has {held}; give a file for every rank, "
            "or for every stage of one pipeline"
        )
    if len(nodes) * world_size > MAX_NODES * len(graphs):
        raise TraceError(f"more than {MAX_NODES:,} operations on all ranks; record fewer steps")
    given = sorted(graphs)
    copies = [dict(zip(given, ranks, strict=True)) for ranks in tile(given, range(world_size)).sets]
    users: dict[ProcessGroup, list[int]] = defaultdict(list)
    for rank, graph in graphs.items():
        for group in graph.groups:
            users[group] += [copy[rank] for copy in copies]
    copy_of = {
        (group, rank): ProcessGroup(group.name, members)
        for group, ranks in users.items()
        for members in tile(group.members, ranks).sets
        for rank in members
    }
    return {
        copy[rank]: RankGraph(
            [replace(n, peer=copy[n.peer]) if n.op in POINT_TO_POINT else n for n in graph.nodes],
            [copy_of[group, copy[rank]] for group in graph.groups],
        )
        for copy in copies
        for rank, graph in graphs.items()
    }


def tile(members: Sequence[int], ranks: Sequence[int]) -> Group:
    """Split `ranks` into sets that are all shifted copies of `members`."""
    lowest = min(members)
    offsets = [rank - lowest for rank in members]
    free = set(ranks)
    sets = []
    for first in sorted(ranks):
        if first in free:
            sets.append(tuple(first + offset for offset in offsets))
            if not free.issuperset(sets[-1]):
                raise TraceError(
                    f"a group of {len(members)} ranks does not repeat evenly over {len(ranks)}, "
                    "so one rank cannot stand for the job; give a file for every rank"
                )
            free.difference_update(sets[-1])
    return Group(tuple(sets))


def _whole_job(graphs: dict[int, RankGraph], notes: tuple[str, ...]) -> Trace:
    positions: dict[ProcessGroup, int] = {}
    ranks = {}
    for rank, graph in sorted(graphs.items()):
        moved = [positions.setdefault(group, len(positions)) for group in graph.groups]
        ranks[rank] = tuple(
            replace(node, group=moved[node.group]) if node.op in COLLECTIVES else node
            for node in graph.nodes
        )
    groups = tuple(Group((group.members,)) for group in positions)
    return Trace(len(graphs), groups, ranks, notes=notes)


def _disagreement(graphs: dict[int, RankGraph]) -> str | None:
    """Why these ranks would wait for each other forever, if they would."""
    calls: dict[ProcessGroup, dict[int, list[tuple[int, Node]]]] = defaultdict(dict)
    iteration_counts = set()
    for rank, graph in graphs.items():
        iteration = 0
        lists = [calls[group].setdefault(rank, []) for group in graph.groups]
        for node in graph.nodes:
            iteration += node.op == "iteration_end"
            if node.op in COLLECTIVES:
                lists[node.group].append((iteration, node))
        iteration_counts.add(iteration)
    if len(iteration_counts) > 1:
        return "the ranks hold different numbers of steps"
    for group, by_rank in calls.items():
        if mismatch := collective_mismatch(group.members, by_rank, _signature):
            return f"ranks {group.members[0]} and {mismatch.rank} list different collectives"
    return unpaired_message({rank: graph.nodes for rank, graph in graphs.items()})


def _signature(call: tuple[int, Node]) -> object:
    """What the members of a collective have in common if their files are of the same steps."""
    iteration, node = call
    return iteration, node.op, node.root, node.size_bytes if node.op in EQUAL_SIZE_OPS else None


def unpaired_message(ranks: Mapping[int, Sequence[Node]]) -> str | None:
    routes = calls_by_route(
        (rank, node, node)
        for rank, nodes in ranks.items()
        for node in nodes
        if node.op in POINT_TO_POINT
    )
    for (sender, receiver, _), calls in routes.items():
        if calls.unmatched:
            return f"rank {sender}'s sends and rank {receiver}'s receives differ in number"
    return None
