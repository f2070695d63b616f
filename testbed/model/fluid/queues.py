"""One tick at a switch's port where streams meet: first in, first out."""

import math

from testbed.jit.compiler import compiled, inlined
from testbed.jit.numba_internals import prefetch, trailing_zeros
from testbed.model.fabric.signals import mark_probability
from testbed.model.fabric.tables import TRIMMABLE
from testbed.model.fluid.beside_packets import joined_bytes, tell_each_other
from testbed.model.fluid.departures import between
from testbed.model.fluid.levels import pass_levels
from testbed.model.fluid.losses import trim
from testbed.model.fluid.packet_effects import draw
from testbed.model.fluid.pauses import (
    call_for_packets,
    data_capacity,
    hold,
    unwatched_bytes,
    watch_for_pauses,
)
from testbed.model.fluid.pools import mark_chance, serve_members
from testbed.model.fluid.pressure import set_moving
from testbed.model.fluid.tables import CRUMB_BYTES, QUEUE_SLICES, QueueSlice, SliceShare
from testbed.model.tables import World

SURE_MARK_HAZARD = 50.0


@inlined
def queue_slice(w: World, row: int, slot: int) -> QueueSlice:
    return w.queue_slices[slot * w.fluid.rows + row]


@inlined
def slice_share(w: World, hop_id: int, slot: int) -> SliceShare:
    return w.slice_shares[slot * w.fluid.stream_hops + hop_id]


@inlined
def _join_queue(w: World, row: int, arrived: float, from_ps: float, until_ps: float) -> None:
    """Put this tick's arrivals in the newest slice, or a new one. A long queue has longer ones."""
    fluid = w.fluid_ports[row]
    newest = queue_slice(w, row, fluid.newest_slot)
    is_long = newest.size * QUEUE_SLICES > 2 * fluid.backlog
    # A message's last bytes must not wait for those that came after them.
    is_closed = is_long | (fluid.message_ended & (4 * fluid.slices < 3 * QUEUE_SLICES))
    fluid.message_ended = False
    if (fluid.slices < 2) | (is_closed & (fluid.slices < QUEUE_SLICES)):
        slot = newest.next_slot = fluid.newest_slot = int(trailing_zeros(~fluid.used_slots))
        fluid.oldest_slot = fluid.oldest_slot if fluid.slices else slot
        fluid.used_slots |= 1 << slot
        fluid.slices += 1
        newest = queue_slice(w, row, slot)
        newest.size, newest.left, newest.start_ps = 0.0, 0.0, from_ps
    newest.size += arrived
    newest.left += arrived
    newest.end_ps = max(from_ps, until_ps)


@inlined
def _hazard(chance: float) -> float:
    if chance < 0.02:
        return chance * (1 + chance / 2)
    return -math.log(1 - chance) if chance < 1 else SURE_MARK_HAZARD


@compiled
def _pass_queue(
    w: World, row: int, users: int, capacity: float, arrived: float, busy_from_ps: float
) -> None:
    fluid = w.fluid_ports[row]
    port, each = w.ports[fluid.port], 1 / fluid.width
    now_ps, before, oldest = w.run.now_ps, fluid.backlog, fluid.oldest_slot
    ps_per_byte = (now_ps - busy_from_ps) / max(1.0, capacity)
    whole, part, done, wait_ps = 0, 0.0, 0.0, 0.0
    while whole < fluid.slices:
        head = queue_slice(w, row, fluid.oldest_slot)
        if head.left > capacity + CRUMB_BYTES:
            part = capacity / head.left
            head.left -= capacity
            done = 1 - head.left / head.size
            wait_ps = now_ps - between(head.start_ps, head.end_ps, done)
            break
        capacity = max(0.0, capacity - head.left)
        head.left_ps = max(busy_from_ps, now_ps - capacity * ps_per_byte)
        fluid.used_slots ^= 1 << fluid.oldest_slot
        fluid.oldest_slot = head.next_slot
        whole += 1
    fluid.slices -= whole
    after = before + arrived - fluid.output if fluid.slices else 0.0
    fluid.wait_ps = wait_ps
    port.peak_queue_bytes = max(port.peak_queue_bytes, int(after * each))
    # A packet is marked by the whole packets behind it.
    marking_bytes = ((before + after) * each - w.run.payload_bytes) / 2 * port.ecn_scale
    swing_bytes = (abs(after - before) * each + w.run.payload_bytes) / 2 * port.ecn_scale
    if fluid.is_uneven:
        marking_bytes, swing_bytes = fluid.longest_queue_bytes * port.ecn_scale, 0.0
    safe_bytes = unwatched_bytes(w, fluid)
    controller, hazard, backlog = -1, 0.0, 0.0
    for index in range(users):
        hop_id = w.busy_hops[index].stream_hop
        hop, stream = w.stream_hops[hop_id], w.streams[w.busy_hops[index].stream]
        if (stream.moving == 0) & (hop.backlog == 0):
            stream.wait_ps += wait_ps
            continue
        hop.upstream_wait_ps = stream.wait_ps if hop.backlog == 0 else hop.upstream_wait_ps
        if stream.moving > 0:
            share = slice_share(w, hop_id, fluid.newest_slot)
            share.size += stream.moving
            share.end_ps, share.wait_ps = stream.end_ps, stream.wait_ps
            share.mark_hazard = stream.mark_hazard
            fluid.message_ended |= stream.end_ps < now_ps
        leaving = marked = surely_marked = last_ps = last_wait_ps = 0.0
        slot = oldest
        for _ in range(whole):
            share, passed = slice_share(w, hop_id, slot), queue_slice(w, row, slot)
            slot = passed.next_slot
            if share.size > 0:
                last_wait_ps = max(0.0, passed.left_ps - passed.end_ps)
                last_ps = share.end_ps + last_wait_ps
                leaving += share.size
                marked += share.size * share.mark_hazard
                surely_marked += share.size * (share.mark_hazard >= SURE_MARK_HAZARD)
                share.size, hop.upstream_wait_ps = 0.0, share.wait_ps
        stream.wait_ps = hop.upstream_wait_ps
        share = slice_share(w, hop_id, slot)
        if part * share.size > 0:
            leaving += part * share.size
            marked += part * share.size * share.mark_hazard
            surely_marked += part * share.size * (share.mark_hazard >= SURE_MARK_HAZARD)
            share.size -= part * share.size
            stream.wait_ps = between(hop.upstream_wait_ps, share.wait_ps, done)
        hold(w, hop, stream.moving - leaving)
        if w.fluid_ports[hop.ingress].held > safe_bytes:
            watch_for_pauses(w, hop)
        backlog += hop.backlog
        if hop.backlog > 0:
            stream.end_ps, last_wait_ps = now_ps, wait_ps
        elif leaving > 0:
            stream.end_ps = max(last_ps, w.fluid.tick_start_ps + 1)
        stream.wait_ps += last_wait_ps
        set_moving(w, stream, hop_id, leaving)
        stream.mark_hazard = marked / leaving if marked > 0 else 0.0
        if surely_marked > 0:  # an average would bring the first of these marks forward
            is_sure = draw(stream) * leaving < surely_marked
            stream.mark_hazard = SURE_MARK_HAZARD if is_sure else 0.0
        if marking_bytes + swing_bytes > w.run.lowest_kmin_bytes:
            marking = w.controllers[stream.controller].marking
            if abs(marking_bytes - marking.kmax_bytes) < swing_bytes:
                # At the step to certain marking, it matters when in the tick its packets left.
                seen_bytes = marking_bytes + swing_bytes * (2 * draw(stream) - 1)
                controller, hazard = -1, _hazard(mark_probability(seen_bytes, marking))
            elif stream.controller != controller:
                controller = stream.controller
                if fluid.is_uneven:
                    hazard = _hazard(mark_chance(w, fluid, marking))
                else:
                    hazard = _hazard(mark_probability(marking_bytes, marking))
            if hazard > stream.mark_hazard:
                stream.marking_port = row
            stream.mark_hazard += hazard
    fluid.backlog = after if fluid.carries_packets else backlog


@inlined
def serve(w: World, row: int) -> None:
    """Turn each stream's `moving` from what arrives into what leaves, and add to its signals."""
    fluid = w.fluid_ports[row]
    prefetch(w.ports[fluid.port], 3)
    free_slot = min(QUEUE_SLICES - 1, int(trailing_zeros(~fluid.used_slots)))
    prefetch(queue_slice(w, row, free_slot), 1)
    prefetch(queue_slice(w, row, fluid.oldest_slot), 1)
    users, arrived, from_ps, until_ps = 0, 0.0, float(w.run.now_ps), 0.0
    for index in range(fluid.first_hop, fluid.first_hop + fluid.live_hops):
        live, busy = w.live_hops[index], w.busy_hops[users]
        stream = w.streams[live.stream]
        busy.stream, busy.stream_hop = live.stream, live.stream_hop
        prefetch(w.stream_hops[live.stream_hop * stream.busy], 1)
        prefetch(slice_share(w, live.stream_hop * stream.busy, fluid.oldest_slot), 1)
        prefetch(slice_share(w, live.stream_hop * stream.busy, free_slot), 1)
        users += stream.busy
        arrived += stream.moving
        from_ps = min(from_ps, stream.start_ps if stream.moving > 0 else math.inf)
        until_ps = max(until_ps, stream.end_ps * (stream.moving > 0))
    packet_bytes = joined_bytes(w, fluid) if fluid.carries_packets else 0
    if packet_bytes:
        arrived += packet_bytes
        from_ps, until_ps = w.fluid.tick_start_ps, float(w.run.now_ps)
    busy_from_ps = w.fluid.tick_start_ps if fluid.slices else from_ps
    capacity = data_capacity(w, fluid, busy_from_ps, fluid.backlog + arrived)
    excess = fluid.backlog + arrived - capacity - fluid.limit_bytes
    if fluid.is_uneven:
        capacity = serve_members(w, fluid, arrived, capacity)
        excess = fluid.excess
    if excess > CRUMB_BYTES and arrived > 0:
        if fluid.buffering == TRIMMABLE:
            trim(w, fluid, min(1.0, excess / arrived))
            arrived = max(0.0, arrived - excess)
        else:
            call_for_packets(w)
    fluid.output = min(capacity, fluid.backlog + arrived)
    has_queue = fluid.slices > 0 or arrived > capacity + CRUMB_BYTES
    if has_queue and fluid.has_levels:
        pass_levels(w, fluid, users, capacity, busy_from_ps)
    elif has_queue:
        if arrived > 0:
            _join_queue(w, row, arrived, from_ps, until_ps)
        _pass_queue(w, row, users, capacity, arrived, busy_from_ps)
    if fluid.carries_packets:
        tell_each_other(w, fluid, users)
