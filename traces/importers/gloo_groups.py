"""Work out the group of each call in gloo's profiles, which list the groups but name none.

A collective runs on one of its group's own threads. A send names its peer by its place in the
group. Each possible reading is checked against the other ranks.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from textwrap import shorten
from typing import NamedTuple

from traces.activity import GlooCall
from traces.graph import POINT_TO_POINT, TraceError
from traces.importers.assembly import EQUAL_SIZE_OPS

Members = tuple[int, ...]
Reading = dict[Members, tuple[int, ...]]  # for each group, the positions of a rank's calls in it

THREADS_PER_GROUP = 2  # gloo's default
MAX_READINGS = 2000
CLOCK_ERROR_NS = 100_000  # each process converts its own clock ticks to the time of day
# No member can finish one of these before all have started it.
SYNCHRONISING_OPS = frozenset({"all_reduce", "all_gather", "reduce_scatter", "barrier"})
FIX = "gloo's profiles do not name the sub-group of a call, so record it with `testbed capture`"
NOTE = "gloo names no groups; each call has the only one that fits its thread and the other ranks."


@dataclass(frozen=True)
class GlooRank:
    calls: Sequence[GlooCall]
    groups: Sequence[Members]  # in the order of their creation
    host: str | None  # ranks on one host share a clock


def members_of_calls(
    ranks: Mapping[int, GlooRank], world_size: int, notes: list[str]
) -> dict[int, list[Members]]:
    """For each rank, the group of each of its calls; empty where the files cannot show it."""
    members: dict[int, list[Members]] = {rank: [()] * len(ranks[rank].calls) for rank in ranks}
    world = tuple(range(world_size))
    if world_size <= 2 or all(set(own.groups) == {world} for own in ranks.values()):
        return members
    # Older profiles list no groups.
    groups = _message_groups(
        {rank: replace(own, groups=own.groups or [world]) for rank, own in ranks.items()}
    )
    for rank, own in ranks.items():
        for position, call in enumerate(own.calls):
            if call.op in POINT_TO_POINT:
                members[rank][position] = groups[_Messages.of(rank, call)]
    if not any(own.groups for own in ranks.values()):
        return members
    notes.append(NOTE)
    for rank, left in _consistent_readings(ranks).items():
        for group, positions in _only_reading(rank, ranks[rank], left).items():
            for position in positions:
                members[rank][position] = group
    return members


def _consistent_readings(ranks: Mapping[int, GlooRank]) -> dict[int, list[Reading]]:
    readings = {rank: _readings(rank, own) for rank, own in ranks.items()}
    while _drop_contradicted(readings, ranks):
        pass
    for rank, left in readings.items():
        if not left:
            raise TraceError(
                f"rank {rank}'s collectives match the other ranks' in none of its groups; give "
                f"files of the same steps of one run. If they are, {FIX}"
            )
    return readings


def _only_reading(rank: int, own: GlooRank, readings: list[Reading]) -> Reading:
    first, *others = readings
    if others:
        position, group, other = next(
            (min(shared), group, other)
            for group in first
            for other in first
            if group != other and (shared := set(first[group]) & set(others[0][other]))
        )
        raise _ambiguous(rank, own.calls[position].op, group, other)
    return first


def _ambiguous(rank: int, op: str, group: Members, other: Members) -> TraceError:
    first, second = (shorten(str(list(members)), 40) for members in (group, other))
    return TraceError(f"rank {rank}'s {op} fits both the groups {first} and {second}; {FIX}")


def _readings(rank: int, own: GlooRank) -> list[Reading]:
    """Each way to share the rank's threads among its groups."""
    by_thread: dict[int | None, list[int]] = defaultdict(list)
    for position, call in enumerate(own.calls):
        if call.op not in POINT_TO_POINT:
            by_thread[call.thread].append(position)
    fitting = {
        thread: {
            group
            for group in own.groups
            if all(own.calls[position].fits(len(group)) for position in positions)
        }
        for thread, positions in by_thread.items()
    }
    threads = sorted(thread for thread in by_thread if thread is not None)
    orders = _in_order([fitting[thread] for thread in threads], own.groups)
    if len(orders) > MAX_READINGS:
        raise TraceError(f"rank {rank} has too many groups to tell apart; {FIX}")
    readings = []
    for order in orders:
        for threadless in sorted(fitting.get(None, [()])):
            found: dict[Members, list[int]] = {group: [] for group in own.groups}
            for thread, group in zip([*threads, None], [*order, threadless], strict=True):
                if group:
                    found[group] += by_thread[thread]
            readings.append({group: tuple(sorted(found[group])) for group in found})
    return readings


def _in_order(fitting: list[set[Members]], groups: Sequence[Members]) -> list[tuple[Members, ...]]:
    """A group for each thread. Threads are numbered as they start, so in their groups' order."""
    orders: dict[tuple[Members, ...], None] = {(): None}
    for index, group in enumerate(groups):
        later_threads = THREADS_PER_GROUP * (len(groups) - index - 1)
        longer = (
            order + (group,) * count
            for order in orders
            for count in range(min(THREADS_PER_GROUP, len(fitting) - len(order)) + 1)
            if len(order) + count + later_threads >= len(fitting)
            and all(group in fits for fits in fitting[len(order) : len(order) + count])
        )
        orders = dict.fromkeys(longer)
        if len(orders) > MAX_READINGS:
            break
    return list(orders)


def _drop_contradicted(readings: dict[int, list[Reading]], ranks: Mapping[int, GlooRank]) -> bool:
    """Remove the readings that some other member of a group cannot agree with."""
    # By group, then by the operations and sizes in it, then by rank: the calls that could be those.
    options: dict[Members, dict[object, dict[int, list[tuple[int, ...]]]]] = defaultdict(dict)
    for rank, left in readings.items():
        for group, positions in {item for reading in left for item in reading.items()}:
            calls = map(ranks[rank].calls.__getitem__, positions)
            sequence = tuple((c.op, c.size_bytes if c.op in EQUAL_SIZE_OPS else 0) for c in calls)
            options[group].setdefault(sequence, {}).setdefault(rank, []).append(positions)
    agreed = {
        (rank, group, positions)
        for group, by_sequence in options.items()
        for by_rank in by_sequence.values()
        if all(member in by_rank or member not in ranks for member in group)
        for rank, positions in _simultaneous(by_rank, ranks)
    }
    count = sum(map(len, readings.values()))
    for rank, left in readings.items():
        left[:] = [one for one in left if all((rank, *item) in agreed for item in one.items())]
    return sum(map(len, readings.values())) < count


def _simultaneous(
    by_rank: dict[int, list[tuple[int, ...]]], ranks: Mapping[int, GlooRank]
) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The lists of calls that ran together with a list of each other member on the same host."""
    by_host: dict[str | None, list[int]] = defaultdict(list)
    for rank in by_rank:
        by_host[ranks[rank].host].append(rank)
    for rank, choices in by_rank.items():
        own = ranks[rank]
        for positions in choices:
            if all(
                any(_overlap(own, positions, ranks[other], theirs) for theirs in by_rank[other])
                for other in (by_host[own.host] if own.host else ())
            ):
                yield rank, positions


def _overlap(
    own: GlooRank, positions: tuple[int, ...], other: GlooRank, theirs: tuple[int, ...]
) -> bool:
    pairs = zip(
        map(own.calls.__getitem__, positions), map(other.calls.__getitem__, theirs), strict=True
    )
    return all(
        max(first.start_ns, second.start_ns) <= min(first.end_ns, second.end_ns) + CLOCK_ERROR_NS
        for first, second in pairs
        if first.op in SYNCHRONISING_OPS and (first.size_bytes or first.op == "barrier")
    )


class _Messages(NamedTuple):
    """A rank's sends, or its receives, that look alike."""

    rank: int
    op: str
    place: int | None  # of the peer in the group; None for a receive from any rank
    tag: int
    size_bytes: int | None

    @staticmethod
    def of(rank: int, call: GlooCall) -> "_Messages":
        return _Messages(rank, call.op, call.place, call.tag, call.size_bytes)


def _message_groups(ranks: Mapping[int, GlooRank]) -> dict[_Messages, Members]:
    """For each kind of message, a group that gives it the one peer that has its other end."""
    unpaired = Counter(
        _Messages.of(rank, call)
        for rank, own in ranks.items()
        for call in own.calls
        if call.op in POINT_TO_POINT
    )
    ends = {kind: dict(_other_ends(kind, ranks, unpaired)) for kind in unpaired}
    paired: dict[_Messages, dict[int, Members]] = defaultdict(dict)  # by peer

    def open_ends(kind: _Messages) -> list[_Messages]:
        return [end for end in ends[kind] if unpaired[end] or end.rank not in ranks]

    # A kind with one possible other end uses that end up, which may leave another kind only one.
    progressed = True
    while progressed:
        progressed = False
        for kind in ends:
            if unpaired[kind] and len(left := open_ends(kind)) == 1:
                (end,) = left
                count = min(unpaired[kind], unpaired[end] or unpaired[kind])
                for one, other in ((kind, end), (end, kind)):
                    if one in ends:
                        unpaired[one] -= count
                        paired[one][other.rank] = ends[one][other]
                progressed = True
    for kind in ends:
        if unpaired[kind]:
            paired[kind] |= {end.rank: ends[kind][end] for end in open_ends(kind)}
        if len(paired[kind]) > 1:
            raise _ambiguous(kind.rank, kind.op, *islice(paired[kind].values(), 2))
        if not paired[kind]:
            raise TraceError(
                f"rank {kind.rank}'s {kind.op} has no other end in any of its groups; give files "
                f"of the same steps of one run. If they are, {FIX}"
            )
    return {kind: group for kind in ends for group in paired[kind].values()}


def _other_ends(
    kind: _Messages, ranks: Mapping[int, GlooRank], known: Counter[_Messages]
) -> Iterator[tuple[_Messages, Members]]:
    other_op = "recv" if kind.op == "send" else "send"
    for group in ranks[kind.rank].groups:
        for peer in group if kind.place is None else group[kind.place : kind.place + 1]:
            end = kind._replace(rank=peer, op=other_op, place=group.index(kind.rank))
            if peer == kind.rank:
                continue
            if end in known or peer not in ranks:
                # A receive from any rank takes the other member of a pair.
                yield end, (kind.rank, peer) if kind.place is None else group
            if kind.op == "send" and (from_any := end._replace(place=None)) in known:
                yield from_any, group
