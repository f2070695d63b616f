"""Which streams are flowing, and at which ports they meet. Only those ports cost time."""

import math

from testbed.jit.compiler import compiled, inlined
from testbed.model.events import TICK, set_timer
from testbed.model.fabric.link import count_data
from testbed.model.fluid.tables import WINDOW_TICKS, Stream
from testbed.model.host.controller import catch_up
from testbed.model.tables import NONE, World
from testbed.units import PS_PER_BYTE_AT_1_GBPS


@inlined
def bytes_per_tick(w: World, rate_gbps: float) -> float:
    return rate_gbps * w.fluid.tick_ps * (1 / PS_PER_BYTE_AT_1_GBPS)


@compiled
def schedule_tick(w: World) -> None:
    fluid = w.fluid
    fluid.next_tick_ps = (w.run.now_ps // fluid.tick_ps + 1) * fluid.tick_ps
    set_timer(w, fluid.next_tick_ps, TICK, 0)


@compiled
def _set_limit(w: World, stream: Stream) -> None:
    """Ports that a stream has to itself hold no queue; ACKs on them only lower its rate."""
    stream.limit = math.inf
    stream.own_share = stream.ack_share = 0.0
    stream.alone = True
    for index in range(stream.first_leg, stream.first_leg + stream.legs):
        leg = w.legs[index]
        pool = w.pools[leg.port]
        if leg.queues:
            stream.alone = False
            continue
        stream.limit = min(stream.limit, max(0.0, pool.capacity - pool.ack_load))
        busiest = stream.line_bytes * stream.own_share + stream.ack_share
        if not pool.on_nic and stream.line_bytes + pool.ack_load > busiest * pool.capacity:
            stream.own_share = 1 / pool.capacity
            stream.ack_share = pool.ack_load * stream.own_share


@compiled
def _list_legs(w: World, port_id: int) -> None:
    pool = w.pools[port_id]
    if pool.live_legs == 0:  # packets that passed meanwhile took nothing from fluid
        pool.packet_bytes = w.ports[port_id].sent_bytes
    pool.live_legs = 0
    for index in range(pool.first_leg, pool.first_leg + pool.legs):
        leg = w.legs[w.leg_order[index]]
        stream = w.streams[leg.stream]
        queued_before = leg.queues
        can_queue = pool.users > 1 or pool.narrow or stream.deep or leg.backlog > 0
        leg.queues = stream.live and can_queue
        if leg.queues:
            entry = w.live_legs[pool.first_leg + pool.live_legs]
            entry.leg, entry.stream = w.leg_order[index], leg.stream
            pool.live_legs += 1
        if stream.live and leg.queues != queued_before:
            _set_limit(w, stream)
    bit = 1 << (pool.place & 63)
    others = w.live_ports[pool.place >> 6] & ~bit
    w.live_ports[pool.place >> 6] = others | bit if pool.live_legs else others


@compiled
def relist(w: World, stream: Stream) -> None:
    """Decide again at which of its ports a stream, and those that it meets, can queue."""
    for index in range(stream.first_leg, stream.first_leg + stream.legs):
        _list_legs(w, w.legs[index].port)
    _set_limit(w, stream)


@compiled
def _set_live(w: World, stream: Stream, live: bool) -> None:
    """INT's counter ran on while the stream was retired, so it is brought up to date."""
    busiest_ticks = 0.0
    for index in range(stream.first_leg, stream.first_leg + stream.legs):
        leg = w.legs[index]
        pool = w.pools[leg.port]
        pool.users += 1 if live else -1
        if live and not pool.on_nic:
            busiest_ticks = max(
                busiest_ticks, (pool.sent_bytes - leg.retired_bytes) / pool.capacity
            )
        leg.retired_bytes = pool.sent_bytes
    stream.telemetry_ticks += busiest_ticks
    stream.live = live
    stream.steady = stream.deep = stream.near_threshold = False
    relist(w, stream)


@compiled
def wake_stream(w: World, stream_id: int, posted_before: int) -> None:
    """Its queue pair has new bytes to send."""
    stream = w.streams[stream_id]
    qp = w.qps[stream.qp]
    if qp.sender.next_seq == posted_before:
        stream.since_ps = w.run.now_ps
    if not stream.busy:
        stream.busy = True
        catch_up(w, stream.qp, w.run.now_ps)
        if not stream.telemetry:
            qp.last_feedback_ps = w.run.now_ps  # a batch's signals are spread over its span
    if not stream.live:
        _set_live(w, stream, True)
        w.live_streams[w.fluid.live_streams] = stream_id
        w.fluid.live_streams += 1
        if w.fluid.next_tick_ps == 0:
            schedule_tick(w)


@compiled
def _close_window(w: World, stream: Stream) -> None:
    qp = w.qps[stream.qp]
    wire_bytes = int(stream.window_bytes * stream.wire_factor)
    load = wire_bytes / WINDOW_TICKS
    if wire_bytes or stream.data_load:
        for index in range(stream.first_leg, stream.first_leg + stream.legs):
            leg = w.legs[index]
            if wire_bytes:
                count_data(w.hops[leg.hop], w.ports[leg.port], qp.job, wire_bytes)
            w.pools[leg.port].data_load += load - stream.data_load
            w.pools[leg.port].sent_bytes += wire_bytes
    ack_bytes = stream.window_bytes * w.controllers[qp.controller].ack_bytes // w.run.payload_bytes
    ack_load = ack_bytes / WINDOW_TICKS
    hop, ack_wait_ticks = qp.ack_hop, 0.0
    while hop != NONE:
        pool = w.pools[w.hops[hop].port]
        hop = w.hops[hop].next
        pool.ack_load += ack_load - stream.ack_load
        pool.sent_bytes += ack_bytes
        # An ACK waits for the data packet under way, which a window-limited flow notices.
        ack_wait_ticks += pool.data_load * w.run.payload_bytes / (2 * pool.capacity**2)
    stream.data_load, stream.ack_load = load, ack_load
    stream.flight_share = stream.base_ticks + ack_wait_ticks


@compiled
def close_window(w: World) -> None:
    """Update the counters and the load of ACKs, and retire the streams that have gone quiet."""
    fluid = w.fluid
    kept = 0
    for index in range(fluid.live_streams):
        stream = w.streams[w.live_streams[index]]
        _close_window(w, stream)
        if stream.window_bytes or stream.busy:
            w.live_streams[kept] = w.live_streams[index]
            kept += 1
        else:
            _set_live(w, stream, False)
        stream.window_bytes = 0
    fluid.live_streams = kept
    for index in range(kept):
        _set_limit(w, w.streams[w.live_streams[index]])
