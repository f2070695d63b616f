"""A NIC that several streams share, or that PFC may pause: round robin gives equal shares."""

import math

import numpy as np

from testbed.jit.compiler import compiled, inlined
from testbed.model.fluid.acks import foreseen_acks, heard_until_ps
from testbed.model.fluid.departures import departed_by
from testbed.model.fluid.pauses import data_capacity
from testbed.model.fluid.sending import paced_speed, window_bytes
from testbed.model.fluid.tables import CRUMB_BYTES, FluidPort, Stream
from testbed.model.tables import NONE, World
from testbed.model.transport.window import allowed_window_bytes

FILLED_SHARE = 0.95  # of a NIC; a stream that wants so much always has a packet ready


@inlined
def _demand(w: World, stream: Stream) -> float:
    """What it would send in this tick at its present rate and window."""
    qp = w.qps[stream.qp]
    if stream.sent >= qp.sender.posted_bytes:
        return 0.0
    end = stream.sent + paced_speed(stream, qp) * max(0.0, w.run.now_ps - stream.clock_ps)
    if allowed_window_bytes(qp) < end - stream.heard + w.run.payload_bytes:
        acked = departed_by(w, stream, heard_until_ps(w, stream))
        end = min(end, acked + foreseen_acks(w, stream, qp) + window_bytes(qp))
    end = qp.sender.posted_bytes if end > stream.last_packet else end
    return max(0.0, min(end, stream.send_limit) - stream.sent) * stream.wire_factor


@inlined
def _wait_for_turns(w: World, fluid: FluidPort) -> float:
    """Beside a stream that always has a packet ready, a paced one's gaps become whole packets.

    Returns the demand that this takes away.
    """
    slowed = 0.0
    for index in range(fluid.first_hop, fluid.first_hop + fluid.live_hops):
        stream = w.streams[w.live_hops[index].stream]
        flow = w.qps[stream.qp].flow
        gap_packets = np.ceil(flow.line_rate_gbps / flow.rate_gbps)
        if stream.moving > 0 and gap_packets > 2:
            speed = stream.line_bytes * stream.payload_share * w.fluid.ticks_per_ps / gap_packets
            stream.top_speed = min(stream.top_speed, speed)
            most = speed * stream.wire_factor * (w.run.now_ps - stream.start_ps)
            slowed += max(0.0, stream.moving - most)
            stream.moving = min(stream.moving, most)
    return slowed


@compiled
def _fair_share(w: World, fluid: FluidPort, capacity: float) -> float:
    """What slower streams leave goes to the others."""
    share, limited = 0.0, fluid.live_hops + 1
    while True:
        spare, wanting = capacity, 0
        for index in range(fluid.first_hop, fluid.first_hop + fluid.live_hops):
            demand = w.streams[w.live_hops[index].stream].moving
            if demand > share:
                wanting += 1
            else:
                spare -= demand
        if not 0 < wanting < limited:
            return share
        share, limited = spare / wanting, wanting


@inlined
def _allow(w: World, stream: Stream, allowed: float, is_held: bool) -> None:
    stream.send_limit = min(stream.send_limit, stream.sent + allowed * stream.payload_share)
    if is_held and allowed > 0:
        speed = allowed * stream.payload_share / (w.run.now_ps - stream.start_ps)
        stream.top_speed = min(stream.top_speed, speed)


@compiled
def _share_by_rank(w: World, fluid: FluidPort, capacity: float) -> None:
    """The lowest gets all that it wants, and so on. One packet breaks a tie, for good."""
    end = fluid.first_hop + fluid.live_hops
    while True:
        chosen, lowest_rank = NONE, math.inf
        for index in range(fluid.first_hop, end):
            stream = w.streams[w.live_hops[index].stream]
            if stream.moving > 0 and capacity <= 0:
                stream.send_limit = stream.sent
            elif stream.moving > 0 and w.qps[stream.qp].flow.rank < lowest_rank:
                chosen, lowest_rank = w.live_hops[index].stream, w.qps[stream.qp].flow.rank
        if chosen == NONE:
            return
        stream = w.streams[chosen]
        _allow(w, stream, min(capacity, stream.moving) + CRUMB_BYTES, stream.moving > capacity)
        capacity, stream.moving = capacity - stream.moving, 0.0


@inlined
def share_nic(w: World, row: int) -> None:
    """Limit each stream's sending in this tick, before any of it is known."""
    fluid = w.fluid_ports[row]
    first, end = fluid.first_hop, fluid.first_hop + fluid.live_hops
    demand, largest, senders, from_ps = 0.0, 0.0, 0, float(w.run.now_ps)
    for index in range(first, end):
        stream = w.streams[w.live_hops[index].stream]
        stream.moving = _demand(w, stream)
        demand, largest = demand + stream.moving, max(largest, stream.moving)
        if stream.sent < w.qps[stream.qp].sender.posted_bytes:
            senders += 1
            from_ps = min(from_ps, stream.start_ps)
    line_bytes = fluid.capacity * (w.run.now_ps - from_ps) * w.fluid.ticks_per_ps
    if senders > 1 and largest > FILLED_SHARE * line_bytes:
        demand -= _wait_for_turns(w, fluid)
    capacity = data_capacity(w, fluid, from_ps, demand)
    fluid.output = min(capacity, demand)
    if senders == 0:
        return
    is_full = demand > capacity
    if fluid.has_levels:
        if is_full:
            _share_by_rank(w, fluid, capacity)
        return
    share = _fair_share(w, fluid, capacity) if is_full else (capacity - demand) / senders
    for index in range(first, end):
        stream = w.streams[w.live_hops[index].stream]
        allowed = min(stream.moving, share) if is_full else stream.moving + share
        _allow(w, stream, allowed, is_full and stream.moving > share)
