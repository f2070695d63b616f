"""A tick: every stream sends, the ports serve, and the controllers hear what came of it."""

import math

from testbed.jit.compiler import compiled, inlined
from testbed.jit.numba_internals import trailing_zeros
from testbed.model.fluid.queues import CRUMB_BYTES, serve
from testbed.model.fluid.roster import bytes_per_tick, close_window, relist, schedule_tick
from testbed.model.fluid.signals import report
from testbed.model.fluid.tables import WINDOW_TICKS, Stream
from testbed.model.jobs.transfers import pass_on
from testbed.model.tables import NEVER, World
from testbed.model.transport.window import most_in_flight_bytes


@inlined
def _send(w: World, stream: Stream) -> None:
    stream.earlier_wait_ps = stream.wait_ps
    stream.wait_ps = stream.load = stream.queue = stream.crowd = wanted = 0.0
    stream.unmarked = 1.0
    if stream.busy:
        qp = w.qps[stream.qp]
        # ACKs that come back within the tick open the window again.
        acked_in_tick = stream.delivered_bytes * (1 - stream.flight_share)
        room = most_in_flight_bytes(qp.flow) + acked_in_tick
        room = room * stream.wire_factor - stream.backlog
        paced = min(bytes_per_tick(w, qp.flow.rate_gbps), stream.limit)
        allowed = paced * min(1.0, (w.run.now_ps - stream.since_ps) * w.fluid.ticks_per_ps)
        posted = (qp.sender.posted_bytes - qp.sender.next_seq) * stream.wire_factor
        wanted = max(0.0, min(posted, room, allowed))
        stream.idle_share = (allowed - posted) / paced if posted < min(room, allowed) else 0.0
    stream.moving = stream.sending = wanted


@inlined
def _count_load(w: World, stream: Stream) -> None:
    """INT tells of the links only up to the stream's last packet, not of their idling after it."""
    own_load = stream.sending * stream.own_share + stream.ack_share
    if own_load > stream.load + stream.queue:
        stream.load, stream.queue, stream.crowd = own_load, 0.0, 0.0
    stream.telemetry_ticks += stream.load
    if stream.moving > 0:
        idle_share = stream.idle_share if stream.wait_ps == stream.earlier_wait_ps == 0 else 0.0
        others_load = max(0.0, stream.load - stream.moving / stream.line_bytes)
        stream.stamp_ps = w.run.now_ps - int(idle_share * w.fluid.tick_ps)
        stream.stamp_ticks = stream.telemetry_ticks - idle_share * others_load


@inlined
def _may_report_later(stream: Stream) -> bool:
    is_calm = stream.alone if stream.telemetry else stream.wait_ps == 0 and stream.unmarked == 1
    is_recent = stream.quiet_ticks < stream.quiet_limit
    return stream.steady and is_calm and is_recent and stream.delivered_bytes > 0


@inlined
def _deliver(w: World, stream: Stream) -> None:
    qp = w.qps[stream.qp]
    sent_bytes = math.ceil(stream.sending * stream.payload_share - CRUMB_BYTES)
    qp.sender.next_seq = min(qp.sender.posted_bytes, qp.sender.next_seq + sent_bytes)
    received_bytes = qp.sender.next_seq - math.ceil(
        stream.backlog * stream.payload_share - CRUMB_BYTES
    )
    stream.delivered_bytes = max(0, received_bytes - qp.receiver.received_bytes)
    qp.receiver.received_bytes += stream.delivered_bytes
    stream.window_bytes += stream.delivered_bytes
    if stream.near_threshold and not stream.deep:
        stream.deep = True
        relist(w, stream)
    stream.quiet_ticks += 1
    if qp.cnp.due_ps != NEVER or not _may_report_later(stream):
        report(w, stream)
        stream.busy = qp.flow.acked_bytes < qp.sender.posted_bytes or qp.cnp.due_ps != NEVER
    if qp.receiver.received_bytes >= qp.messages.next_milestone:
        pass_on(w, stream.qp)


@compiled
def on_tick(w: World) -> None:
    """Account for the tick that has just passed.

    Bytes arrive at its end, which on average is as late as a path of half a tick makes them.
    """
    fluid = w.fluid
    streams = fluid.live_streams  # deliveries may wake more, which send from the next tick
    for index in range(streams):
        _send(w, w.streams[w.live_streams[index]])
    for word in range(fluid.port_words):
        bits = w.live_ports[word]
        while bits:
            serve(w, w.port_order[64 * word + int(trailing_zeros(bits))])
            bits &= bits - 1
    for index in range(streams):
        stream = w.streams[w.live_streams[index]]
        if stream.telemetry:
            _count_load(w, stream)
        if stream.busy:
            _deliver(w, stream)
    fluid.ticks += 1
    if fluid.ticks % WINDOW_TICKS == 0:
        close_window(w)
    w.run.budget -= streams
    fluid.next_tick_ps = 0
    if fluid.live_streams:
        schedule_tick(w)
