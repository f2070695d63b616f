"""A rank's entries as the nodes of a trace, which refer to each other by position."""

from collections.abc import Mapping

from traces.capture.merge.rank_file import RankFile
from traces.capture.records.entries import (
    CollectiveOperation,
    Compute,
    Entry,
    Message,
    Repeat,
    Wait,
)
from traces.graph import Node


def rank_nodes(rank: RankFile, group_positions: Mapping[str, int]) -> tuple[Node, ...]:
    nodes: list[Node] = []
    kept: dict[int, int] = {}  # positions by id
    inherited: dict[int, tuple[int, ...]] = {}  # an entry with no node stands for what it follows
    for iteration in rank.iterations:
        for entry in iteration.entries:
            after = tuple(sorted({at for id_ in entry.after for at in inherited.get(id_, ())}))
            if entry is iteration.entries[-1]:
                nodes.append(Node("iteration_end", after))
            elif node := _node(entry, after, kept, group_positions):
                kept[entry.id] = len(nodes)
                inherited[entry.id] = (len(nodes),)
                nodes.append(node)
            else:
                inherited[entry.id] = after
    return tuple(nodes)


def _node(
    entry: Entry,
    after: tuple[int, ...],
    kept: Mapping[int, int],
    group_positions: Mapping[str, int],
) -> Node | None:
    """None for a mark, and for a wait or repeat that has nothing left to watch."""
    watched_ids = entry.watch if isinstance(entry, Wait | Repeat) else ()
    watch = tuple(kept[id_] for id_ in watched_ids if id_ in kept)
    match entry:
        case Compute():
            return Node("compute", after, entry.duration_ns)
        case CollectiveOperation():
            return Node(
                entry.op,
                after,
                size_bytes=entry.size_bytes,
                group=group_positions[entry.group],
                root=entry.root,
                split_bytes=tuple(entry.split_bytes or ()),
                name=entry.name,
            )
        case Message(peer=int(peer)):
            return Node(
                entry.op,
                after,
                size_bytes=entry.size_bytes,
                peer=peer,
                tag=entry.tag,
                name=entry.name,
            )
        case Wait() if watch:
            need = min(entry.need, len(watch))
            return Node("wait", after, watch=watch, need=need, deadline_ns=entry.deadline_ns)
        case Repeat() if watch:
            return Node(
                "repeat", after, entry.duration_ns, watch=watch, max_passes=entry.max_passes
            )
    return None
