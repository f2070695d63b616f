"""A stream's ACKs, a round trip after their packets, and the sending between them.

The controller is called at the ACK where packets would make it act: one that ends a round trip,
carries a mark or follows its timer. ACKs in between go with that one, as a batch.
"""

import math

from ccalgos import batches
from testbed.jit.compiler import compiled, inlined
from testbed.jit.controllers import make_jitable
from testbed.model.fluid.departures import between, departure_row, position_at
from testbed.model.fluid.packet_effects import noise
from testbed.model.fluid.sending import paced_speed, repace, send_until, window_bytes
from testbed.model.fluid.tables import CRUMB_BYTES, Departure, Stream
from testbed.model.host.cnp import cnp_time_ps, note_cnp_sent
from testbed.model.host.controller import blank_feedback, catch_up, deliver_feedback
from testbed.model.randomness import uniform
from testbed.model.tables import NEVER, QueuePair, World
from testbed.units import PS_PER_US

STEADY_CHANGE = 0.002  # of the rate and window, in one call

make_jitable(batches)


@inlined
def _note_sent(w: World, stream: Stream, qp: QueuePair, at_ps: float) -> None:
    """Controllers count in packets, and a packet is sent once its first byte is."""
    sent = stream.sent - stream.speed * max(0.0, min(stream.clock_ps, stream.end_ps) - at_ps)
    if at_ps > stream.clock_ps:
        sent = min(
            sent + paced_speed(stream, qp) * (at_ps - stream.clock_ps),
            stream.heard - w.run.payload_bytes + window_bytes(qp),
        )
    packets = math.ceil((sent - stream.heard - CRUMB_BYTES) / w.run.payload_bytes)
    sent_bytes = min(
        qp.sender.posted_bytes, int(stream.heard) + max(0, packets) * w.run.payload_bytes
    )
    qp.flow.sent_bytes = max(qp.flow.sent_bytes, sent_bytes)


@inlined
def _add_telemetry(w: World, stream: Stream, qp: QueuePair) -> None:
    """The busiest hop stands for the path, as one hop at the NIC's rate."""
    feedback = w.feedback
    feedback.hops = 1
    feedback.hop_time_us[0] = (stream.heard_ps - stream.round_trip_ps) * (1 / PS_PER_US)
    feedback.hop_sent_bytes[0] = stream.heard_count_ticks * stream.line_bytes
    feedback.hop_queue_bytes[0] = stream.heard_queue_ticks * stream.line_bytes
    feedback.hop_rate_gbps[0] = qp.flow.line_rate_gbps


@compiled
def _report(w: World, stream: Stream, qp: QueuePair) -> None:
    """Tell the controller of the ACKs heard since it was last told."""
    flow, feedback = qp.flow, w.feedback
    _note_sent(w, stream, qp, stream.heard_ps)
    blank_feedback(w)
    feedback.acked_bytes = int(stream.heard) - flow.acked_bytes
    feedback.marked_bytes = min(feedback.acked_bytes, stream.marks * w.run.payload_bytes)
    stream.marks = 0
    wait_ps = stream.heard_wait_ps + stream.round_trip_noise_ps * noise(stream)
    feedback.rtt_us = max(stream.idle_round_trip_ps, stream.round_trip_ps + wait_ps) * (
        1 / PS_PER_US
    )
    if stream.telemetry:
        _add_telemetry(w, stream, qp)
    rate_gbps, window, speed = flow.rate_gbps, flow.window_bytes, paced_speed(stream, qp)
    deliver_feedback(w, stream.qp, max(qp.last_feedback_ps, int(stream.heard_ps)))
    repace(w, stream, qp, speed)
    rounds = batches.finish_rounds(flow, stream, feedback)
    moved = abs(flow.rate_gbps - rate_gbps) > STEADY_CHANGE * rate_gbps
    if moved or abs(flow.window_bytes - window) > STEADY_CHANGE * window:
        stream.quiet_ps = 0.0
    elif rounds:
        stream.quiet_ps = min(stream.longest_quiet_ps, stream.quiet_ps + stream.round_trip_ps)
    is_at_rest = stream.quiet_ps > 2 * stream.round_trip_ps
    stream.quiet_until_ps = stream.heard_ps + stream.quiet_ps if is_at_rest else 0.0


@compiled
def _receive_cnp(w: World, stream: Stream, qp: QueuePair, acked: float) -> None:
    at_ps = max(qp.cnp.due_ps, qp.last_feedback_ps)
    send_until(w, stream, qp, float(at_ps), acked)
    _note_sent(w, stream, qp, float(at_ps))
    note_cnp_sent(w, qp, at_ps)
    blank_feedback(w)
    w.feedback.cnps = 1
    speed = paced_speed(stream, qp)
    deliver_feedback(w, stream.qp, at_ps)
    repace(w, stream, qp, speed)
    stream.quiet_ps = stream.quiet_until_ps = 0.0


@inlined
def _mark(w: World, stream: Stream, qp: QueuePair, at_ps: float) -> None:
    stream.marks += 1
    qp.counters.marks += 1
    w.ports[stream.marking_port].marks += 1
    stream.mark_random += 1
    stream.hazard_to_mark = -math.log(1.0 - uniform(0, stream.mark_random))
    if w.controllers[qp.controller].cnp and qp.cnp.due_ps == NEVER:
        qp.cnp.due_ps = cnp_time_ps(qp, int(at_ps))


@inlined
def _is_calm(w: World, stream: Stream, qp: QueuePair, departure: Departure) -> bool:
    """Whether its ACKs are all alike, with as much in flight at each."""
    if qp.sender.posted_bytes - stream.sent_before < stream.speed * w.fluid.tick_ps:
        return False
    signals = departure.start_wait_ps + departure.end_wait_ps + departure.mark_hazard
    return signals == 0 and (stream.alone or not stream.telemetry)


@inlined
def _hear(w: World, stream: Stream, qp: QueuePair, departure: Departure, reached: float) -> None:
    """A packet's ACK follows its first byte. This takes those up to the position `reached`."""
    flow, payload = qp.flow, w.run.payload_bytes
    if not _is_calm(w, stream, qp, departure):
        if stream.quiet_until_ps > 0 and stream.heard > flow.acked_bytes:
            _report(w, stream, qp)
        stream.quiet_ps = stream.quiet_until_ps = 0.0
    per_payload, per_byte = 1 / payload, 1 / (departure.end - departure.start)
    first_ps, span_ps = (
        departure.start_ps + stream.round_trip_ps,
        departure.end_ps - departure.start_ps,
    )
    while stream.heard < reached - CRUMB_BYTES:
        acks = math.ceil((reached - CRUMB_BYTES - stream.heard) * per_payload)
        must_report = stream.hears_each_ack
        if must_report:
            acks = 1
        elif stream.quiet_until_ps == 0:
            to_round_end = int(max(0.0, stream.round_end_bytes - stream.heard) * per_payload) + 1
            must_report, acks = to_round_end <= acks, min(acks, to_round_end)
        timer_ps = flow.timer_us * PS_PER_US
        if timer_ps < first_ps + span_ps:
            due = between(departure.start, departure.end, (timer_ps - first_ps) / span_ps)
            to_timer = math.ceil(max(0.0, due - stream.heard) * per_payload) + 1
            must_report, acks = must_report or to_timer <= acks, min(acks, to_timer)
        is_marked = acks * departure.mark_hazard > stream.hazard_to_mark
        if is_marked:
            to_mark = min(acks, int(stream.hazard_to_mark / departure.mark_hazard) + 1)
            must_report, acks = stream.hears_each_mark or (must_report and to_mark == acks), to_mark
        stream.hazard_to_mark -= acks * departure.mark_hazard

        position = stream.heard + (acks - 1) * payload
        share = max(0.0, position - departure.start) * per_byte
        at_ps = first_ps + share * span_ps
        if is_marked:
            if qp.cnp.due_ps <= at_ps:
                _receive_cnp(
                    w, stream, qp, position_at(departure, qp.cnp.due_ps - stream.round_trip_ps)
                )
            _mark(w, stream, qp, at_ps)
        if qp.cnp.due_ps <= at_ps:
            _receive_cnp(
                w, stream, qp, position_at(departure, qp.cnp.due_ps - stream.round_trip_ps)
            )
        stream.heard, stream.heard_ps = (
            min(position + payload, float(qp.sender.posted_bytes)),
            at_ps,
        )
        stream.heard_wait_ps = between(departure.start_wait_ps, departure.end_wait_ps, share)
        if stream.telemetry:
            stream.heard_count_ticks = between(
                departure.start_count_ticks, departure.end_count_ticks, share
            )
            stream.heard_queue_ticks = between(
                departure.start_queue_ticks, departure.end_queue_ticks, share
            )
        is_last = stream.heard >= min(reached - CRUMB_BYTES, float(qp.sender.posted_bytes))
        is_overdue = at_ps >= stream.quiet_until_ps
        if must_report or stream.heard >= qp.sender.posted_bytes or (is_last and is_overdue):
            # What a controller does a little at each ACK is taken as done halfway through them.
            is_gradual = stream.telemetry or not must_report
            early_ps = is_gradual * max(0.0, at_ps - stream.clock_ps) / 2
            send_until(w, stream, qp, at_ps - early_ps, position - early_ps / (span_ps * per_byte))
            _report(w, stream, qp)


@inlined
def heard_until_ps(w: World, stream: Stream) -> float:
    """This tick brings the ACKs of what left the fabric until then."""
    return min(w.run.now_ps - stream.round_trip_ps, w.fluid.tick_start_ps)


@inlined
def foreseen_acks(w: World, stream: Stream, qp: QueuePair) -> float:
    """On a path shorter than a tick, ACKs of this tick's own bytes open the window within it."""
    unknown_ps = w.run.now_ps - stream.round_trip_ps - stream.start_ps
    if unknown_ps <= 0:
        return 0.0
    return window_bytes(qp) * unknown_ps / (stream.round_trip_ps + stream.earlier_wait_ps)


@inlined
def hear_and_send(w: World, stream: Stream) -> None:
    """One tick at the sender."""
    qp = w.qps[stream.qp]
    until_ps, acked = heard_until_ps(w, stream), stream.departed
    while stream.departures_heard < stream.departures:
        departure = w.departures[departure_row(w, qp, stream.departures_heard)]
        acked = position_at(departure, until_ps)
        _hear(w, stream, qp, departure, acked)
        if until_ps < departure.end_ps:
            break
        stream.departures_heard += 1
    heard_ps = until_ps + stream.round_trip_ps
    if qp.cnp.due_ps <= heard_ps:
        _receive_cnp(w, stream, qp, acked)
    send_until(w, stream, qp, float(w.run.now_ps), acked + foreseen_acks(w, stream, qp))
    # A NIC runs a timer that is due when it next sends a packet.
    if qp.flow.timer_us * PS_PER_US <= heard_ps and stream.sent > qp.flow.sent_bytes:
        _note_sent(w, stream, qp, float(w.run.now_ps))
        catch_up(w, stream.qp, int(heard_ps))
