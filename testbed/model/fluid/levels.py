"""One tick at a port whose streams set their own priorities, and the highest goes first.

Each priority counts the bytes that have joined its queue, and those that have left. A stream's
parcel lies between two such counts, and leaves as the second count passes through it.
"""

from ccalgos.interface import PRIORITIES
from testbed.jit.compiler import compiled, inlined
from testbed.model.fluid.pauses import hold, unwatched_bytes, watch_for_pauses
from testbed.model.fluid.pressure import set_moving
from testbed.model.fluid.tables import CRUMB_BYTES, HOP_PARCELS, FluidPort, Level, Parcel
from testbed.model.tables import World


@inlined
def _level(w: World, fluid: FluidPort, priority: int) -> Level:
    return w.levels[fluid.port * PRIORITIES + priority]


@inlined
def _parcel(w: World, hop_id: int, slot: int) -> Parcel:
    return w.parcels[slot * w.fluid.stream_hops + hop_id]


@inlined
def _count_arrivals(w: World, fluid: FluidPort, users: int) -> None:
    for priority in range(PRIORITIES):
        level = _level(w, fluid, priority)
        level.joined_before = level.joined
    for index in range(users):
        grants, stream = w.grants[w.busy_hops[index].stream], w.streams[w.busy_hops[index].stream]
        _level(w, fluid, grants.unasked_priority).joined += grants.unasked_moving
        _level(w, fluid, grants.priority).joined += max(0.0, stream.moving - grants.unasked_moving)


@inlined
def _share_out(w: World, fluid: FluidPort, capacity: float) -> None:
    for priority in range(PRIORITIES - 1, -1, -1):
        level = _level(w, fluid, priority)
        level.reach = level.left + capacity
        capacity = max(0.0, level.reach - level.joined)
        level.left = min(level.joined, level.reach)


@inlined
def _pack(w: World, fluid: FluidPort, hop_id: int, size: float, is_unasked: bool) -> None:
    """In a long queue, one parcel takes the arrivals of several ticks."""
    hop = w.stream_hops[hop_id]
    grants = w.grants[hop.stream]
    priority = grants.unasked_priority if is_unasked else grants.priority
    level, last = _level(w, fluid, priority), _parcel(w, hop_id, max(0, hop.parcels - 1))
    is_short = (last.end - last.start) * HOP_PARCELS < 2 * (level.joined - level.left)
    goes_on = (last.priority == priority) & (last.end == level.joined_before) & (hop.parcels > 0)
    if not ((goes_on & is_short) | (hop.parcels == HOP_PARCELS)):
        last = _parcel(w, hop_id, hop.parcels)
        last.size, last.start = 0.0, level.joined_before
        last.priority, last.is_unasked = priority, is_unasked
        hop.parcels += 1
    last.size += size
    last.end = _level(w, fluid, last.priority).joined


@inlined
def _unpack(w: World, fluid: FluidPort, hop_id: int, ps_per_byte: float) -> float:
    """Returns what leaves."""
    hop = w.stream_hops[hop_id]
    stream, grants = w.streams[hop.stream], w.grants[hop.stream]
    leaving = grants.unasked_moving = last_ps = 0.0
    kept = 0
    for slot in range(hop.parcels):
        parcel = _parcel(w, hop_id, slot)
        level = _level(w, fluid, parcel.priority)
        gone = parcel.size
        if level.reach + CRUMB_BYTES < parcel.end:
            gone *= max(0.0, level.reach - parcel.start) / max(
                CRUMB_BYTES, parcel.end - parcel.start
            )
            rest, kept = _parcel(w, hop_id, kept), kept + 1
            rest.size, rest.start = parcel.size - gone, max(parcel.start, level.reach)
            rest.end, rest.priority, rest.is_unasked = (
                parcel.end,
                parcel.priority,
                parcel.is_unasked,
            )
        last_ps = max(last_ps, w.run.now_ps - max(0.0, level.reach - parcel.end) * ps_per_byte)
        leaving += gone
        grants.unasked_moving += gone * parcel.is_unasked
    hop.parcels = kept
    stream.end_ps = max(stream.end_ps * (stream.moving > 0), last_ps, w.fluid.tick_start_ps + 1)
    return leaving


@inlined
def empty_levels(w: World, fluid: FluidPort) -> None:
    for priority in range(PRIORITIES):
        _level(w, fluid, priority).joined = _level(w, fluid, priority).left = 0.0


@compiled
def pass_levels(
    w: World, fluid: FluidPort, users: int, capacity: float, busy_from_ps: float
) -> None:
    _count_arrivals(w, fluid, users)
    _share_out(w, fluid, capacity)
    ps_per_byte = (w.run.now_ps - busy_from_ps) / max(1.0, capacity)
    safe_bytes, backlog = unwatched_bytes(w, fluid), 0.0
    for index in range(users):
        hop_id = w.busy_hops[index].stream_hop
        hop = w.stream_hops[hop_id]
        stream, unasked = w.streams[hop.stream], w.grants[hop.stream].unasked_moving
        if unasked > 0:
            _pack(w, fluid, hop_id, unasked, True)
        if stream.moving > unasked + CRUMB_BYTES:
            _pack(w, fluid, hop_id, stream.moving - unasked, False)
        if hop.parcels == 0:
            continue
        leaving = _unpack(w, fluid, hop_id, ps_per_byte)
        hold(w, hop, stream.moving - leaving if hop.parcels else -hop.backlog)
        if w.fluid_ports[hop.ingress].held > safe_bytes:
            watch_for_pauses(w, hop)
        hop.parcels *= hop.backlog > 0
        backlog += hop.backlog
        stream.wait_ps += w.fluid.tick_ps * hop.backlog / max(1.0, leaving)
        set_moving(w, stream, hop_id, leaving)
    fluid.backlog, fluid.slices = backlog, backlog > 0
    if backlog == 0:
        empty_levels(w, fluid)
    port = w.ports[fluid.port]
    port.peak_queue_bytes = max(port.peak_queue_bytes, int(backlog / fluid.width))
