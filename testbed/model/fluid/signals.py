"""What a stream's controller hears: the same signals as from packets, many at a time."""

import math

from testbed.jit.compiler import compiled, inlined
from testbed.model.fluid.grain import queued_packets, rtt_noise_packets
from testbed.model.fluid.tables import Stream
from testbed.model.host.cnp import cnp_time_ps, note_cnp_sent
from testbed.model.host.controller import blank_feedback, catch_up, deliver_feedback
from testbed.model.randomness import poisson, uniform
from testbed.model.tables import QueuePair, World
from testbed.units import PS_PER_BYTE_AT_1_GBPS, PS_PER_US

STEADY_CHANGE = 0.002


@inlined
def _draw(stream: Stream) -> float:
    stream.random += 1
    return uniform(0, stream.random)


@inlined
def _whole_packets(w: World, qp: QueuePair, end: int) -> int:
    """Of the bytes from the last ACK up to `end`. Only a message's last packet is short."""
    count = max(0, end - qp.flow.acked_bytes)
    return count if end == qp.sender.posted_bytes else count - count % w.run.payload_bytes


@inlined
def _newly_acked(w: World, stream: Stream, qp: QueuePair) -> int:
    """Controllers count rounds in packets, which matters to flows with few of them in flight."""
    flow = qp.flow
    flow.sent_bytes = max(
        flow.sent_bytes, flow.acked_bytes + _whole_packets(w, qp, qp.sender.next_seq)
    )
    in_flight = stream.delivered_bytes * stream.flight_share - w.run.payload_bytes / 2
    return _whole_packets(w, qp, qp.receiver.received_bytes - int(max(0.0, in_flight)))


@compiled
def _draw_marks(w: World, stream: Stream, acked_bytes: int) -> int:
    # Bytes of earlier ticks were unmarked, or they would have been reported then.
    recent_bytes = max(
        stream.delivered_bytes + w.run.payload_bytes, acked_bytes * (stream.quiet_ticks == 1)
    )
    packets = min(acked_bytes, recent_bytes) / w.run.payload_bytes
    stream.random += 1
    if stream.unmarked > 0:
        marks = min(poisson(stream.random, packets * (1 - stream.unmarked)), int(packets) + 1)
    else:
        marks = math.ceil(packets)
    w.qps[stream.qp].counters.marks += marks
    w.ports[stream.marking_port].marks += marks
    return marks


@compiled
def _send_cnps(w: World, stream: Stream, marks: int) -> None:
    """As the receiver does, and each at its own time, since they race the sender's timers."""
    qp = w.qps[stream.qp]
    now_ps = w.run.now_ps
    at_ps = max(qp.last_feedback_ps, now_ps - w.fluid.tick_ps)
    while True:
        at_ps += (
            int((now_ps - at_ps) * _draw(stream) * 2 / (marks + 1)) if marks else now_ps - at_ps
        )
        if qp.cnp.due_ps <= at_ps:
            blank_feedback(w)
            w.feedback.cnps = 1
            deliver_feedback(w, stream.qp, qp.cnp.due_ps)
            note_cnp_sent(w, qp, qp.cnp.due_ps)
        if marks == 0:
            return
        qp.cnp.due_ps = cnp_time_ps(qp, at_ps)
        marks = 0 if qp.cnp.due_ps > now_ps else marks - 1


@inlined
def _rtt_us(w: World, stream: Stream, qp: QueuePair) -> float:
    """That of the bytes acknowledged now, which left their queues up to a tick ago."""
    wait_ps = stream.wait_ps + min(1.0, stream.base_ticks) * (
        stream.earlier_wait_ps - stream.wait_ps
    )
    if wait_ps > 0:
        packet_ps = w.run.payload_bytes * PS_PER_BYTE_AT_1_GBPS / qp.flow.line_rate_gbps
        wait_ps = max(0.0, wait_ps + packet_ps * rtt_noise_packets(_draw(stream)))
    return qp.flow.base_rtt_us + wait_ps * (1 / PS_PER_US)


@inlined
def _add_telemetry(w: World, stream: Stream, qp: QueuePair) -> None:
    """The busiest hop stands for the path, as one hop at the NIC's rate."""
    feedback = w.feedback
    if stream.crowd > 0:  # counted as load, which controllers average as they do these samples
        packets = feedback.acked_bytes / w.run.payload_bytes
        ticks = (w.run.now_ps - qp.last_feedback_ps) * w.fluid.ticks_per_ps
        queued = queued_packets(stream.crowd, packets, _draw(stream))
        queued_ticks = queued * w.run.payload_bytes * ticks / stream.line_bytes
        stream.telemetry_ticks += queued_ticks
        stream.stamp_ticks += queued_ticks
    feedback.hops = 1
    feedback.hop_time_us[0] = stream.stamp_ps * (1 / PS_PER_US)
    feedback.hop_sent_bytes[0] = stream.stamp_ticks * stream.line_bytes
    feedback.hop_queue_bytes[0] = stream.queue * stream.line_bytes
    feedback.hop_rate_gbps[0] = qp.flow.line_rate_gbps


@inlined
def report(w: World, stream: Stream) -> None:
    qp = w.qps[stream.qp]
    control, flow, feedback = w.controllers[qp.controller], qp.flow, w.feedback
    acked_bytes = _newly_acked(w, stream, qp)
    marks = _draw_marks(w, stream, acked_bytes) if stream.unmarked < 1 else 0
    if control.cnp and (marks or qp.cnp.due_ps <= w.run.now_ps):
        _send_cnps(w, stream, marks)
    if acked_bytes == 0:
        catch_up(w, stream.qp, w.run.now_ps)
        return
    blank_feedback(w)
    feedback.acked_bytes = acked_bytes
    feedback.marked_bytes = min(acked_bytes, marks * w.run.payload_bytes)
    feedback.rtt_us = _rtt_us(w, stream, qp)
    if stream.telemetry:
        _add_telemetry(w, stream, qp)
    rate_gbps, window_bytes = flow.rate_gbps, flow.window_bytes
    deliver_feedback(w, stream.qp, w.run.now_ps)
    stream.quiet_ticks = 0
    stream.steady = (
        abs(flow.rate_gbps - rate_gbps) <= STEADY_CHANGE * rate_gbps
        and not abs(flow.window_bytes - window_bytes) > STEADY_CHANGE * window_bytes
    )
