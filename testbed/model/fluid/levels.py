"""One tick at a port whose streams set their own priorities, and the highest goes first.

Each priority counts the bytes that have joined its queue, and those that have left. A stream's
parcel lies between two such counts, and leaves as the second count passes through it.
"""

import math

from ccalgos.interface import PRIORITIES
from testbed.jit.compiler import compiled, inlined
from testbed.jit.numba_internals import restore, saved_copy
from testbed.model.fluid.pauses import hold, unwatched_bytes, watch_for_pauses
from testbed.model.fluid.pressure import set_moving
from testbed.model.fluid.tables import CRUMB_BYTES, HOP_PARCELS, FluidPort, Level, Parcel, Portion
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
        grants = w.grants[w.busy_hops[index].stream]
        _level(w, fluid, grants.unasked.priority).joined += grants.unasked.size
        _level(w, fluid, grants.granted.priority).joined += max(0.0, grants.granted.size)


@inlined
def _share_out(w: World, fluid: FluidPort, capacity: float) -> None:
    for priority in range(PRIORITIES - 1, -1, -1):
        level = _level(w, fluid, priority)
        level.reach = level.left + capacity
        capacity = max(0.0, level.reach - level.joined)
        level.left = min(level.joined, level.reach)


@inlined
def _pack(w: World, fluid: FluidPort, hop_id: int, portion: Portion, is_unasked: bool) -> None:
    """In a long queue, one parcel takes the arrivals of several ticks."""
    hop, level = w.stream_hops[hop_id], _level(w, fluid, portion.priority)
    size, portion.size = portion.size, 0.0
    if size <= CRUMB_BYTES:
        return
    last = _parcel(w, hop_id, max(0, hop.parcels - 1))
    is_short = (last.end - last.start) * HOP_PARCELS < 2 * (level.joined - level.left)
    goes_on = (last.priority == portion.priority) & (last.end == level.joined_before)
    if not ((goes_on & is_short & (hop.parcels > 0)) | (hop.parcels == HOP_PARCELS)):
        last = _parcel(w, hop_id, hop.parcels)
        last.size, last.start, last.first = 0.0, level.joined_before, portion.first
        last.priority, last.is_unasked = portion.priority, is_unasked
        hop.parcels += 1
    last.size += size
    last.end = _level(w, fluid, last.priority).joined


@inlined
def _pass_on(portion: Portion, parcel: Parcel, size: float) -> None:
    """Several parcels go on together, with the priority of the larger part."""
    if size > 0:
        portion.first = min(parcel.first, portion.first if portion.size else math.inf)
        portion.priority = parcel.priority if size > portion.size else portion.priority
        portion.size += size


@inlined
def _unpack(w: World, fluid: FluidPort, hop_id: int, ps_per_byte: float) -> None:
    """What leaves becomes the stream's portions."""
    hop = w.stream_hops[hop_id]
    stream, grants = w.streams[hop.stream], w.grants[hop.stream]
    kept, last_ps = 0, w.fluid.tick_start_ps + 1
    for slot in range(hop.parcels):
        parcel = _parcel(w, hop_id, slot)
        reach = _level(w, fluid, parcel.priority).reach
        last_ps = max(last_ps, w.run.now_ps - max(0.0, reach - parcel.end) * ps_per_byte)
        stays = reach + CRUMB_BYTES < parcel.end
        share = max(0.0, reach - parcel.start) / (parcel.end - parcel.start) if stays else 1.0
        gone = share * parcel.size
        _pass_on(grants.unasked if parcel.is_unasked else grants.granted, parcel, gone)
        if stays:
            parcel.size, parcel.start = parcel.size - gone, max(parcel.start, reach)
            parcel.first += gone * stream.payload_share
            grants.first_queued = min(grants.first_queued, parcel.first)
            restore(_parcel(w, hop_id, kept), saved_copy(parcel))
            kept += 1
    hop.parcels = kept
    stream.end_ps = max(stream.end_ps * (stream.moving > 0), last_ps)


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
        stream, grants = w.streams[hop.stream], w.grants[hop.stream]
        _pack(w, fluid, hop_id, grants.unasked, True)
        _pack(w, fluid, hop_id, grants.granted, False)
        if hop.parcels == 0:
            continue
        _unpack(w, fluid, hop_id, ps_per_byte)
        leaving = grants.unasked.size + grants.granted.size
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
