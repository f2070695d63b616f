"""A stream's ACKs, a round trip after their packets, and the sending between them.

The controller is called at the ACK where packets would make it act: one that ends a round trip,
carries a mark or follows its timer. The ACKs before that one go with it, as a batch.
"""

import math

import numpy as np

from testbed.jit.compiler import compiled, inlined
from testbed.model.fluid.departures import between, departure_of, forget_departure, position_at
from testbed.model.fluid.feedback import end_rest, note_sent, report_acks, report_cnp
from testbed.model.fluid.sending import UNLIMITED_BYTES, send_until, window_bytes
from testbed.model.fluid.tables import CRUMB_BYTES, Departure, Stream
from testbed.model.host.cnp import cnp_time_ps
from testbed.model.host.controller import catch_up
from testbed.model.randomness import uniform
from testbed.model.tables import NEVER, QueuePair, World
from testbed.model.transport.window import allowed_window_bytes
from testbed.units import PS_PER_US

TINY_HAZARD = 1e-300  # stands for 0, which cannot be multiplied by infinity


@inlined
def _report_earlier_cnp(
    w: World, stream: Stream, qp: QueuePair, departure: Departure, at_ps: float
) -> None:
    if qp.cnp.due_ps <= at_ps:
        report_cnp(w, stream, qp, position_at(departure, qp.cnp.due_ps - stream.round_trip_ps))


@compiled
def _mark(w: World, stream: Stream, qp: QueuePair, departure: Departure, at_ps: float) -> None:
    stream.marks += 1
    qp.counters.marks += 1
    fluid = w.fluid_ports[stream.marking_port]
    member = qp.counters.marks % fluid.width if fluid.width > 1 else 0
    w.ports[w.pool_members[fluid.first_member + member].port].marks += 1
    stream.mark_random += 1
    stream.hazard_to_mark = -math.log(1.0 - uniform(0, stream.mark_random))
    if w.controllers[qp.controller].cnp:
        _report_earlier_cnp(w, stream, qp, departure, at_ps)
        if qp.cnp.due_ps == NEVER:
            qp.cnp.due_ps = cnp_time_ps(qp, int(at_ps))


@inlined
def _is_calm(w: World, stream: Stream, qp: QueuePair, departure: Departure) -> bool:
    """Whether its ACKs are all alike, with as much in flight at each."""
    has_bytes = qp.sender.posted_bytes - stream.sent_before >= stream.speed * w.fluid.tick_ps
    signals = departure.start_wait_ps + departure.end_wait_ps + departure.mark_hazard
    return has_bytes & (signals == 0) & (stream.alone | (not stream.telemetry))


@inlined
def _next_report(w: World, stream: Stream, qp: QueuePair, departure: Departure) -> float:
    """A position in the next packet whose ACK the controller must be told of at once."""
    position = qp.sender.posted_bytes - 1.0
    if stream.hears_each_ack:
        position = min(position, qp.flow.acked_bytes + stream.ack_stride)
    elif stream.hears_each_round & (not stream.is_at_rest):
        position = min(position, float(stream.round_end_bytes))
    timer_ps = qp.flow.timer_us * PS_PER_US - stream.round_trip_ps
    if timer_ps < departure.end_ps:
        position = min(position, position_at(departure, timer_ps) + w.run.payload_bytes - 1)
    return max(stream.heard, position)


@inlined
def _hear(w: World, stream: Stream, qp: QueuePair, departure: Departure, reached: float) -> None:
    """A packet's ACK follows its first byte. This takes those that start before `reached`."""
    payload, last = w.run.payload_bytes, reached - CRUMB_BYTES
    if stream.heard >= last:
        return
    is_calm = _is_calm(w, stream, qp, departure)
    is_disturbed = stream.is_at_rest & (not is_calm)
    stream.steady_ps *= is_calm
    size = departure.end - departure.start
    per_byte, bytes_per_hazard = 1 / size, payload / departure.mark_hazard
    while stream.heard < last:
        report_at = stream.heard if is_disturbed else _next_report(w, stream, qp, departure)
        mark_at = stream.heard + max(TINY_HAZARD, stream.hazard_to_mark) * bytes_per_hazard
        ahead = min(report_at, mark_at, last) - stream.heard
        passed = np.floor(ahead * w.fluid.packets_per_byte + 1e-9)
        position = stream.heard + passed * payload
        heard = min(position + payload, float(qp.sender.posted_bytes))
        stream.hazard_to_mark -= (passed + 1) * departure.mark_hazard
        is_marked = stream.hazard_to_mark < 0
        must_report = (report_at < heard) | (is_marked & stream.hears_each_mark)
        is_overdue = (heard >= last) & (w.run.now_ps >= stream.report_due_ps)
        if not (must_report | is_overdue | is_marked):
            stream.heard = heard
            continue

        share = max(0.0, position - departure.start) * per_byte
        at_ps = between(departure.start_ps, departure.end_ps, share) + stream.round_trip_ps
        if is_marked:
            _mark(w, stream, qp, departure, at_ps)
        _report_earlier_cnp(w, stream, qp, departure, at_ps)
        stream.heard = heard
        if must_report | is_overdue:
            # What a controller does a little at each ACK is taken as done halfway through them.
            is_gradual = stream.hears_each_tick & (stream.telemetry | (not must_report))
            early_ps = is_gradual * max(0.0, at_ps - stream.clock_ps) / 2
            early_bytes = early_ps * size / (departure.end_ps - departure.start_ps)
            send_until(w, stream, qp, at_ps - early_ps, position - early_bytes)
            report_acks(w, stream, qp, departure, share, at_ps)
            if not is_calm:
                is_disturbed = False
                end_rest(stream)


@inlined
def heard_until_ps(w: World, stream: Stream) -> float:
    """This tick brings the ACKs of what left the fabric until then."""
    return min(w.run.now_ps - stream.round_trip_ps, w.fluid.tick_start_ps)


@inlined
def foreseen_acks(w: World, stream: Stream, qp: QueuePair) -> float:
    """On a path shorter than a tick, ACKs of this tick's own bytes open the window within it."""
    if allowed_window_bytes(qp) > UNLIMITED_BYTES:
        return 0.0
    unknown_ps = max(0.0, w.run.now_ps - stream.round_trip_ps - stream.start_ps)
    if stream.earlier_wait_ps > w.fluid.tick_ps:  # those bytes are in the queue already
        return stream.last_departed * unknown_ps * w.fluid.ticks_per_ps
    return window_bytes(qp) * unknown_ps / (stream.round_trip_ps + stream.earlier_wait_ps)


@inlined
def _is_uneventful(w: World, stream: Stream, qp: QueuePair) -> bool:
    """Whether no ACK of this tick can concern its controller, or open its window."""
    most_in_flight = stream.send_limit - stream.heard
    first_due_ps = min(
        min(stream.report_due_ps, float(qp.cnp.due_ps)), qp.flow.timer_us * PS_PER_US
    )
    has_news = (stream.unheard_hazard >= stream.hazard_to_mark) | (first_due_ps <= w.run.now_ps)
    has_news |= stream.departed + w.run.payload_bytes >= qp.sender.posted_bytes
    is_listening = stream.hears_each_round | stream.is_at_rest
    return not (has_news | is_listening | (most_in_flight >= allowed_window_bytes(qp)))


@inlined
def _pass_over(w: World, stream: Stream) -> None:
    """Hear the departures whose ACKs have all come, none of which is of interest."""
    until_ps = heard_until_ps(w, stream)
    while stream.departures_heard < stream.departures:
        departure = departure_of(w, stream, stream.departures_heard)
        if until_ps < departure.end_ps:
            break
        packets = np.ceil((departure.end - CRUMB_BYTES - stream.heard) * w.fluid.packets_per_byte)
        stream.heard += max(0.0, packets) * w.run.payload_bytes
        stream.hazard_to_mark -= max(0.0, packets) * departure.mark_hazard
        stream.steady_ps *= departure.start_wait_ps + departure.end_wait_ps == 0
        forget_departure(w, stream)


@inlined
def hear_and_send(w: World, stream: Stream) -> None:
    """One tick at the sender."""
    qp = w.qps[stream.qp]
    if _is_uneventful(w, stream, qp):
        _pass_over(w, stream)
        send_until(w, stream, qp, float(w.run.now_ps), math.inf)
        return
    until_ps, acked = heard_until_ps(w, stream), stream.departed
    while stream.departures_heard < stream.departures:
        departure = departure_of(w, stream, stream.departures_heard)
        acked = position_at(departure, until_ps)
        _hear(w, stream, qp, departure, acked)
        if until_ps < departure.end_ps:
            break
        forget_departure(w, stream)
    heard_ps = until_ps + stream.round_trip_ps
    if qp.cnp.due_ps <= heard_ps:
        report_cnp(w, stream, qp, acked)
    send_until(w, stream, qp, float(w.run.now_ps), acked + foreseen_acks(w, stream, qp))
    # A NIC runs a timer that is due when it next sends a packet.
    if qp.flow.timer_us * PS_PER_US <= heard_ps and stream.sent > qp.flow.sent_bytes:
        note_sent(w, stream, qp, float(w.run.now_ps))
        catch_up(w, stream.qp, int(heard_ps))
