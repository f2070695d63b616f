"""A ring per lane, pipelined in slices.

A ring's steps on one connection form one message, which may run a chunk ahead of the message
that feeds it. A ring's way through a server's GPUs is one message on the server link.
"""

from testbed.collectives.messages import SLICE_BYTES, Lanes, part_bytes_of

CHUNK_BYTES = 2 << 20


def _ring(lanes: Lanes, total_bytes: int, laps: int) -> None:
    ranks = sum(map(len, lanes.servers))
    steps = laps * (ranks - 1)
    piece_bytes = part_bytes_of(total_bytes, ranks * lanes.count)
    size_bytes, chunk_bytes = steps * piece_bytes, min(piece_bytes, CHUNK_BYTES)
    slice_bytes = min(chunk_bytes, SLICE_BYTES)
    servers = len(lanes.servers)
    for lane in range(lanes.count):
        if servers == 1:
            lanes.within(lane, 0, (size_bytes, size_bytes, 0), (), hops=steps)
            continue
        # The lane's first message is fed by its last, which closes the ring.
        length = servers + sum(len(members) > 1 for members in lanes.servers)
        last = [len(lanes.messages) + length - 1]
        for server in range(servers):
            hops = lanes.hops(server)
            last = lanes.within(
                lane, server, (size_bytes, slice_bytes, hops * chunk_bytes), last, hops
            )
            sizes = size_bytes, slice_bytes, chunk_bytes
            last = lanes.between(lane, server, (server + 1) % servers, sizes, last)


def all_reduce(lanes: Lanes, total_bytes: int) -> None:
    _ring(lanes, total_bytes, laps=2)


def gather_or_scatter(lanes: Lanes, total_bytes: int) -> None:
    """All-gather and reduce-scatter, the two halves of an all-reduce, send the same bytes."""
    _ring(lanes, total_bytes, laps=1)
