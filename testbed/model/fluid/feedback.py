"""Telling a stream's controller of ACKs and CNPs."""

import numpy as np

from ccalgos import batches
from testbed.jit.compiler import compiled, inlined
from testbed.jit.controllers import make_jitable
from testbed.model.fluid.departures import between
from testbed.model.fluid.packet_effects import noise
from testbed.model.fluid.sending import (
    UNLIMITED_BYTES,
    paced_speed,
    repace,
    send_until,
    window_bytes,
)
from testbed.model.fluid.tables import CRUMB_BYTES, Departure, Stream
from testbed.model.host.cnp import note_cnp_sent
from testbed.model.host.controller import blank_feedback, deliver_feedback
from testbed.model.tables import QueuePair, World
from testbed.units import PS_PER_US

STEADY_CHANGE = 0.002  # of the rate and window, in one call
STEADY_ROUNDS = 2.5  # so many without more change mean that the controller is at rest

make_jitable(batches)


@inlined
def note_sent(w: World, stream: Stream, qp: QueuePair, at_ps: float) -> None:
    """What had been sent at that time. A packet counts once its first byte has left."""
    payload = w.run.payload_bytes
    in_flight = stream.sent - stream.heard
    if at_ps > stream.clock_ps:
        in_flight += paced_speed(stream, qp) * (at_ps - stream.clock_ps)
        in_flight = min(in_flight, window_bytes(qp) - payload)
    else:
        in_flight -= stream.speed * max(0.0, min(stream.clock_ps, stream.end_ps) - at_ps)
    packets = max(0.0, np.ceil((in_flight - CRUMB_BYTES) * w.fluid.packets_per_byte))
    sent_bytes = min(qp.sender.posted_bytes, int(stream.heard + packets * payload))
    qp.flow.sent_bytes = max(qp.flow.sent_bytes, sent_bytes)


@inlined
def call_controller(w: World, stream: Stream, qp: QueuePair, at_ps: int) -> None:
    speed = paced_speed(stream, qp)
    deliver_feedback(w, stream.qp, max(qp.last_feedback_ps, at_ps))
    repace(w, stream, qp, speed)


@inlined
def _add_telemetry(
    w: World, stream: Stream, qp: QueuePair, departure: Departure, share: float
) -> None:
    """The busiest hop stands for the path, as one hop at the NIC's rate."""
    feedback = w.feedback
    count_ticks = between(departure.start_count_ticks, departure.end_count_ticks, share)
    queue_ticks = between(departure.start_queue_ticks, departure.end_queue_ticks, share)
    feedback.hops = 1
    feedback.hop_time_us[0] = between(departure.start_ps, departure.end_ps, share) * (1 / PS_PER_US)
    feedback.hop_sent_bytes[0] = count_ticks * stream.line_bytes
    feedback.hop_queue_bytes[0] = queue_ticks * stream.line_bytes
    feedback.hop_rate_gbps[0] = qp.flow.line_rate_gbps


@inlined
def end_rest(stream: Stream) -> None:
    stream.steady_ps, stream.is_at_rest = 0.0, False


@inlined
def report_acks(
    w: World, stream: Stream, qp: QueuePair, departure: Departure, share: float, at_ps: float
) -> None:
    """Those heard since the last report. The newest is for the packet at `share` of `departure`."""
    flow, feedback = qp.flow, w.feedback
    note_sent(w, stream, qp, at_ps)
    blank_feedback(w)
    feedback.acked_bytes = int(stream.heard) - flow.acked_bytes
    feedback.marked_bytes = min(feedback.acked_bytes, stream.marks * w.run.payload_bytes)
    feedback.received_wire_bytes = int(feedback.acked_bytes * stream.wire_factor)
    flow.inflight_bytes = int((flow.sent_bytes - stream.heard) * stream.wire_factor)
    stream.marks = 0
    wait_ps = between(departure.start_wait_ps, departure.end_wait_ps, share)
    noise_ps = stream.queued_noise_ps if wait_ps > 0 else stream.round_trip_noise_ps
    rtt_ps = stream.round_trip_ps + wait_ps + noise_ps * noise(stream)
    feedback.rtt_us = max(stream.idle_round_trip_ps, rtt_ps) * (1 / PS_PER_US)
    if stream.telemetry:
        _add_telemetry(w, stream, qp, departure, share)
    rate_gbps, window = flow.rate_gbps, min(UNLIMITED_BYTES, flow.window_bytes)
    call_controller(w, stream, qp, int(at_ps))
    if stream.hears_each_ack:  # it never rests
        stream.report_due_ps = at_ps + stream.longest_batch_ps
        return
    has_moved = abs(flow.rate_gbps - rate_gbps) > STEADY_CHANGE * rate_gbps
    has_moved |= abs(min(UNLIMITED_BYTES, flow.window_bytes) - window) > STEADY_CHANGE * window
    ends_round = batches.finish_rounds(flow, stream, feedback) > 0
    steady_ps = (stream.steady_ps + ends_round * stream.round_trip_ps) * (not has_moved)
    stream.steady_ps = min(stream.longest_batch_ps, steady_ps)
    stream.is_at_rest = stream.steady_ps > STEADY_ROUNDS * stream.round_trip_ps
    batch_ps = (
        stream.steady_ps * stream.is_at_rest if stream.hears_each_tick else stream.longest_batch_ps
    )
    stream.report_due_ps = at_ps + batch_ps


@compiled
def report_cnp(w: World, stream: Stream, qp: QueuePair, acked: float) -> None:
    """The one that is due. `acked` is the position acknowledged at that time."""
    at_ps = max(qp.cnp.due_ps, qp.last_feedback_ps)
    send_until(w, stream, qp, float(at_ps), acked)
    note_sent(w, stream, qp, float(at_ps))
    note_cnp_sent(w, qp, at_ps)
    blank_feedback(w)
    w.feedback.cnps = 1
    call_controller(w, stream, qp, at_ps)
    end_rest(stream)
