"""Packets that a stream loses: now and then on a link, or trimmed by a full queue."""

import math

from testbed.jit.compiler import compiled, inlined
from testbed.model.fluid.departures import between
from testbed.model.fluid.feedback import call_controller, end_rest, note_sent
from testbed.model.fluid.packet_effects import draw
from testbed.model.fluid.pressure import set_moving
from testbed.model.fluid.sending import window_bytes
from testbed.model.fluid.tables import FluidPort, Stream
from testbed.model.host.controller import blank_feedback
from testbed.model.randomness import uniform
from testbed.model.tables import World
from testbed.units import PS_PER_US


@inlined
def draw_next_loss(stream: Stream) -> None:
    stream.loss_at = math.inf
    if stream.losses_per_byte > 0:
        stream.mark_random += 1
        gap = -math.log(1.0 - uniform(0, stream.mark_random)) / stream.losses_per_byte
        stream.loss_at = stream.sent + gap


@compiled
def go_back(w: World, stream: Stream) -> None:
    """What follows a lost packet is wasted, so the stream stands still until its sender knows.

    The next packet brings a NACK. If there is none, only the timer tells.
    """
    qp, payload = w.qps[stream.qp], w.run.payload_bytes
    position = max(stream.loss_at, stream.sent_before)
    share = (position - stream.sent_before) / (stream.sent - stream.sent_before)
    stream.end_ps = max(between(stream.start_ps, stream.end_ps, share), stream.start_ps + 1)
    stream.awaits_timeout = min(qp.sender.posted_bytes - position, window_bytes(qp)) <= payload
    pause_ps = stream.round_trip_ps + stream.earlier_wait_ps + payload / stream.speed
    qp.counters.drops += 1
    qp.counters.retransmitted_bytes += int(min(window_bytes(qp), stream.speed * pause_ps))
    if stream.awaits_timeout:
        pause_ps = w.controllers[qp.controller].retransmit_ps
    stream.sent = position
    stream.clock_ps = stream.loss_known_ps = stream.end_ps + pause_ps
    draw_next_loss(stream)


@compiled
def trim(w: World, fluid: FluidPort, share: float) -> None:
    """That share of this tick's arrivals is cut, and counts as not sent."""
    is_last_hop = fluid.far_switch < 0
    for index in range(fluid.first_hop, fluid.first_hop + fluid.live_hops):
        stream = w.streams[w.live_hops[index].stream]
        cut = share * stream.moving
        if cut > 0:
            set_moving(w, stream, w.live_hops[index].stream_hop, stream.moving - cut)
            stream.sent -= cut * stream.payload_share
            stream.trimmed_packets += cut * stream.payload_share * w.fluid.packets_per_byte
            stream.loss_known_ps, stream.trimmed_on_last_hop = w.run.now_ps, is_last_hop


@inlined
def _report_trims(w: World, stream: Stream, at_ps: int) -> None:
    qp, feedback = w.qps[stream.qp], w.feedback
    for _ in range(int(stream.trimmed_packets + draw(stream))):
        blank_feedback(w)
        feedback.trimmed, feedback.last_hop = True, stream.trimmed_on_last_hop
        feedback.lost_bytes = int(w.run.payload_bytes * stream.wire_factor)
        feedback.rtt_us = stream.round_trip_ps * (1 / PS_PER_US)
        feedback.lost = at_ps > stream.last_loss_ps + stream.round_trip_ps + stream.earlier_wait_ps
        stream.last_loss_ps = at_ps if feedback.lost else stream.last_loss_ps
        qp.counters.trims += 1
        qp.counters.retransmitted_bytes += w.run.payload_bytes
        call_controller(w, stream, qp, at_ps)
    stream.trimmed_packets = 0.0


@compiled
def report_losses(w: World, stream: Stream) -> None:
    qp, at_ps = w.qps[stream.qp], int(stream.loss_known_ps)
    stream.loss_known_ps = math.inf
    note_sent(w, stream, qp, float(at_ps))
    end_rest(stream)
    if stream.trimmed_packets > 0:
        _report_trims(w, stream, at_ps)
        return
    blank_feedback(w)
    w.feedback.lost, w.feedback.timed_out = True, stream.awaits_timeout
    qp.counters.timeouts += stream.awaits_timeout
    stream.awaits_timeout = False
    call_controller(w, stream, qp, at_ps)
