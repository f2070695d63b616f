"""Collectives as messages, after NCCL: a ring or tree per NIC, pipelined in slices.

A ring's steps on one connection form one message, which may run a chunk ahead of the message
that feeds it. A ring's way through a server's GPUs is one message on the server link.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from testbed.scenario.schema import Job

CHUNK_BYTES = 2 << 20
SLICE_BYTES = 512 << 10
LEAST_PIECE_BYTES = 1024  # small collectives use fewer channels

DIRECT = frozenset({"gather", "scatter", "all_to_all"})


@dataclass(frozen=True, slots=True)
class Message:
    src: int  # positions in the group
    dst: int
    lane: int  # messages with the same ends and lane share a queue pair
    size_bytes: int
    slice_bytes: int
    lead_bytes: int = 0
    feeders: tuple[int, ...] = ()
    server_hops: int = 0  # on the server link, the GPU-to-GPU steps; 0 on the fabric
    sharers: int = 1  # on the server link, the messages that divide its rate


def _ceil_div(amount: int, parts: int) -> int:
    return max(1, -(-amount // parts))


@dataclass
class _Lanes:
    """Builds one collective's messages, lane by lane. A stop is a server's members."""

    stops: list[list[int]]
    count: int
    nics: int
    messages: list[Message] = field(default_factory=list)

    def across(
        self,
        lane: int,
        src: int,
        dst: int,
        sizes: tuple[int, int, int],
        feeders: Iterable[int],
    ) -> list[int]:
        """A message between stops; `sizes` are its size, slice and lead."""
        nic = lane % self.nics
        ends = self.stops[src][nic], self.stops[dst][nic]
        self.messages.append(Message(*ends, lane, *sizes, tuple(feeders)))
        return [len(self.messages) - 1]

    def within(
        self, lane: int, stop: int, sizes: tuple[int, int, int], feeders: Iterable[int], hops: int
    ) -> list[int]:
        """A message through a stop's GPUs, or just its feeders if there is no step to take."""
        if hops == 0:
            return list(feeders)
        ends = self.stops[stop][0], self.stops[stop][-1]
        self.messages.append(Message(*ends, lane, *sizes, tuple(feeders), hops, self.count))
        return [len(self.messages) - 1]

    def hops(self, stop: int) -> int:
        return len(self.stops[stop]) - 1


def _ring(lanes: _Lanes, total_bytes: int, steps: int) -> None:
    ranks = sum(map(len, lanes.stops))
    piece_bytes = _ceil_div(total_bytes, ranks * lanes.count)
    size_bytes, chunk_bytes = steps * piece_bytes, min(piece_bytes, CHUNK_BYTES)
    slice_bytes = min(chunk_bytes, SLICE_BYTES)
    stops = len(lanes.stops)
    for lane in range(lanes.count):
        if stops == 1:
            lanes.within(lane, 0, (size_bytes, size_bytes, 0), (), hops=steps)
            continue
        # The lane's first message is fed by its last, which closes the ring.
        length = stops + sum(len(members) > 1 for members in lanes.stops)
        last = [len(lanes.messages) + length - 1]
        for stop in range(stops):
            hops = lanes.hops(stop)
            last = lanes.within(
                lane, stop, (size_bytes, slice_bytes, hops * chunk_bytes), last, hops
            )
            sizes = size_bytes, slice_bytes, chunk_bytes
            last = lanes.across(lane, stop, (stop + 1) % stops, sizes, last)


def _streamed(size_bytes: int) -> tuple[int, int, int]:
    return size_bytes, min(SLICE_BYTES, max(LEAST_PIECE_BYTES * 4, size_bytes // 16)), 0


def _chain(lanes: _Lanes, total_bytes: int, first_stop: int) -> None:
    stops = len(lanes.stops)
    order = [(first_stop + step) % stops for step in range(stops)]
    sizes = _streamed(_ceil_div(total_bytes, lanes.count))
    for lane in range(lanes.count):
        last = lanes.within(lane, order[0], sizes, (), lanes.hops(order[0]))
        for src, dst in pairwise(order):
            last = lanes.across(lane, src, dst, sizes, last)
            last = lanes.within(lane, dst, sizes, last, lanes.hops(dst))


def _double_tree(lanes: _Lanes, total_bytes: int) -> None:
    """Two binary trees of servers, each with half the bytes; one's leaves are the other's trunk."""
    stops = len(lanes.stops)
    channels, lanes.count = lanes.count, 2 * lanes.count
    sizes = _streamed(_ceil_div(total_bytes, lanes.count))
    for lane in range(lanes.count):
        order = range(stops) if lane < channels else range(stops - 1, -1, -1)
        inbound: list[list[int]] = [[] for _ in order]
        for place in reversed(range(stops)):
            stop, parent = order[place], (place - 1) // 2
            reduced = lanes.within(lane, stop, sizes, inbound[place], lanes.hops(stop))
            if place:
                inbound[parent] += lanes.across(lane, stop, order[parent], sizes, reduced)
        results = [reduced]
        for place, stop in enumerate(order):
            if place:
                parent = (place - 1) // 2
                results.append(lanes.across(lane, order[parent], stop, sizes, results[parent]))
            # The way down has a queue pair of its own, or it would wait behind the way up.
            lanes.within(lane + lanes.count, stop, sizes, results[place], lanes.hops(stop))


def _halving_doubling(lanes: _Lanes, total_bytes: int) -> None:
    """Between servers. Those beyond a power of two hand their bytes to a partner first."""
    stops = len(lanes.stops)
    core = 1 << (stops.bit_length() - 1)
    distances = [core >> level for level in range(1, core.bit_length())]
    lane_bytes = _ceil_div(total_bytes, lanes.count)
    whole = lane_bytes, lane_bytes, 0
    for lane in range(lanes.count):
        ready = [lanes.within(lane, stop, whole, (), lanes.hops(stop)) for stop in range(stops)]
        for extra in range(core, stops):
            ready[extra - core] += lanes.across(lane, extra, extra - core, whole, ready[extra])
        for distance in distances + distances[::-1]:
            size_bytes = _ceil_div(lane_bytes * distance, core)
            sizes = size_bytes, size_bytes, 0
            # An exchange waits for both ends, or an early sender would collide with the last step.
            sent = [
                lanes.across(lane, s, s ^ distance, sizes, ready[s] + ready[s ^ distance])
                for s in range(core)
            ]
            ready[:core] = [sent[stop] + sent[stop ^ distance] for stop in range(core)]
        for extra in range(core, stops):
            ready[extra] = lanes.across(lane, extra - core, extra, whole, ready[extra - core])
        for stop in range(stops):
            lanes.within(lane, stop, whole, ready[stop], lanes.hops(stop))


def direct_messages(
    pairs: Iterable[tuple[int, int, int]], servers: Sequence[int], qps: int, sharers: int = 1
) -> list[Message]:
    """Independent messages from (source, destination, bytes)."""
    messages = []
    for src, dst, size_bytes in pairs:
        if servers[src] == servers[dst]:
            size_bytes = max(1, size_bytes)
            messages.append(Message(src, dst, 0, size_bytes, size_bytes, 0, (), 1, sharers))
        else:
            part_bytes = _ceil_div(size_bytes, qps)
            messages += [Message(src, dst, lane, part_bytes, part_bytes) for lane in range(qps)]
    return messages


def _direct_pairs(
    op: str, root: int, sizes: Sequence[int], splits: Sequence[Sequence[int]]
) -> list[tuple[int, int, int]]:
    ranks = range(len(sizes))
    if op == "gather":
        pairs = [(src, root, sizes[src]) for src in ranks]
    elif op == "scatter":
        pairs = [(root, dst, max(sizes) // len(sizes)) for dst in ranks]
    else:
        pairs = [
            (src, dst, splits[src][dst] if splits[src] else sizes[src] // len(sizes))
            for src in ranks
            for dst in ranks
        ]
    return [(src, dst, size_bytes) for src, dst, size_bytes in pairs if src != dst and size_bytes]


def collective_messages(
    op: str,
    root: int,
    sizes: Sequence[int],
    splits: Sequence[Sequence[int]],
    servers: Sequence[int],
    job: Job,
) -> list[Message]:
    """The messages of one operation, given each member's input bytes, splits and server."""
    ranks = len(servers)
    by_server: dict[int, list[int]] = {}
    for member, server in enumerate(servers):
        by_server.setdefault(server, []).append(member)
    stops = list(by_server.values())
    if ranks == 1:
        return []
    if op in DIRECT:
        sharers = max(map(len, stops)) - 1
        return direct_messages(
            _direct_pairs(op, root, sizes, splits), servers, job.qps_per_peer, sharers
        )
    total_bytes = sum(sizes) if op == "all_gather" else max(sizes)
    useful = max(1, total_bytes // (ranks * LEAST_PIECE_BYTES))
    nics = min(job.channels or ranks, *map(len, stops))
    lanes = _Lanes(stops, min(useful, nics * job.qps_per_peer), nics)
    root_stop = list(by_server).index(servers[root])
    if op == "broadcast":
        _chain(lanes, total_bytes, root_stop)
    elif op == "reduce":
        _chain(lanes, total_bytes, root_stop + 1)
    elif op in ("all_gather", "reduce_scatter"):
        _ring(lanes, total_bytes, ranks - 1)
    elif job.all_reduce == "ring" or len(stops) == 1:
        _ring(lanes, total_bytes, 2 * (ranks - 1))
    elif job.all_reduce == "tree":
        _double_tree(lanes, total_bytes)
    else:
        _halving_doubling(lanes, total_bytes)
    return lanes.messages
