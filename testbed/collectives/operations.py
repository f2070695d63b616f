"""Which algorithm carries out an operation."""

from collections.abc import Callable, Sequence

from testbed.collectives import double_tree, halving_doubling, ring
from testbed.collectives.chain import chain
from testbed.collectives.direct import DIRECT, direct_messages, direct_pairs
from testbed.collectives.messages import LEAST_PIECE_BYTES, Lanes, Message

# By the name that a job's `all_reduce` key gives. Each adds its messages to the lanes.
ALL_REDUCE: dict[str, Callable[[Lanes, int], None]] = {
    "ring": ring.all_reduce,
    "tree": double_tree.all_reduce,
    "halving-doubling": halving_doubling.all_reduce,
}


def collective_messages(
    op: str,
    root: int,
    sizes: Sequence[int],
    splits: Sequence[Sequence[int]],
    servers: Sequence[int],
    *,
    all_reduce: str,
    channels: int | None,
    qps_per_peer: int,
) -> list[Message]:
    """The messages of one operation, given each member's input bytes, splits and server."""
    ranks = len(servers)
    by_server: dict[int, list[int]] = {}
    for member, server in enumerate(servers):
        by_server.setdefault(server, []).append(member)
    server_members = list(by_server.values())
    if ranks == 1:
        return []
    if op in DIRECT:
        sharers = max(map(len, server_members)) - 1
        return direct_messages(
            direct_pairs(op, root, sizes, splits), servers, qps_per_peer, sharers
        )
    total_bytes = sum(sizes) if op == "all_gather" else max(sizes)
    useful = max(1, total_bytes // (ranks * LEAST_PIECE_BYTES))
    nics = min(channels or ranks, *map(len, server_members))
    lanes = Lanes(server_members, min(useful, nics * qps_per_peer), nics)
    root_server = list(by_server).index(servers[root])
    if op == "broadcast":
        chain(lanes, total_bytes, root_server)
    elif op == "reduce":
        chain(lanes, total_bytes, root_server + 1)
    elif op in ("all_gather", "reduce_scatter"):
        ring.gather_or_scatter(lanes, total_bytes)
    elif len(server_members) == 1:
        ring.all_reduce(lanes, total_bytes)
    else:
        ALL_REDUCE[all_reduce](lanes, total_bytes)
    return lanes.messages
