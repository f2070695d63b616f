"""A tick: NICs are shared out, senders hear their ACKs and send, and the switches serve."""

import math

from testbed.jit.compiler import compiled, inlined
from testbed.jit.numba_internals import prefetch, trailing_zeros
from testbed.model.fluid.acks import hear_and_send
from testbed.model.fluid.activity import fall_idle, relist, schedule_tick
from testbed.model.fluid.delivery import deliver, receive
from testbed.model.fluid.departures import departure_of, forget_departure, hazard_of
from testbed.model.fluid.grants import answer_arrivals, label_sent, limit_by_grants
from testbed.model.fluid.handover import hand_over
from testbed.model.fluid.losses import go_back, report_losses
from testbed.model.fluid.nic import share_nic
from testbed.model.fluid.pressure import press_nic, set_calm_pressure, set_moving
from testbed.model.fluid.queues import serve
from testbed.model.fluid.review import review
from testbed.model.fluid.sending import paced_speed
from testbed.model.fluid.tables import (
    CRUMB_BYTES,
    REVIEW_TICKS,
    STAY,
    STREAM_LINES,
    TO_FLUID,
    TO_PACKETS,
    Stream,
)
from testbed.model.fluid.takeover import take_over
from testbed.model.fluid.telemetry import count_link
from testbed.model.tables import NEVER, QP_LINES, QueuePair, World


@inlined
def _load_ahead(w: World, index: int) -> None:
    """Busy streams outgrow the fastest cache, so the next ones are asked for early."""
    last = w.fluid.busy_streams - 1
    prefetch(w.streams[w.busy_streams[min(last, index + 2)]], STREAM_LINES)
    stream = w.streams[w.busy_streams[min(last, index + 1)]]
    prefetch(w.qps[stream.qp], QP_LINES)
    prefetch(departure_of(w, stream, stream.departures - 1), 2)
    prefetch(departure_of(w, stream, stream.departures), 2)
    prefetch(w.hop_places[stream.first_hop], 1)
    prefetch(w.hop_places[stream.first_hop + stream.hops - 1], 1)


@inlined
def _send(w: World, stream: Stream) -> None:
    if stream.loss_known_ps <= w.run.now_ps:
        report_losses(w, stream)
    hear_and_send(w, stream)
    if stream.sent > stream.loss_at:
        go_back(w, stream)
    if stream.is_granted:
        label_sent(w, stream)
    stream.moving = 0.0
    moving = (stream.sent - stream.sent_before) * stream.wire_factor
    set_moving(w, stream, stream.first_hop, moving)


@inlined
def _carries_packets(w: World, place: int) -> bool:
    return w.fluid_ports[w.port_order[place]].carries_packets


@inlined
def _serve_crowded(w: World, first_word: int, end_word: int, are_nics: bool) -> None:
    """In order. Serving a port may crowd later ones."""
    for word in range(first_word, end_word):
        bits = w.live_ports[word]
        while bits:
            place = 64 * word + int(trailing_zeros(bits))
            bits &= bits - 1
            pressure = w.pressures[place]
            load, pressure.load = pressure.load, 0.0
            if load > pressure.calm or (w.fluid.packets_moved and _carries_packets(w, place)):
                if are_nics:
                    share_nic(w, w.port_order[place])
                else:
                    serve(w, w.port_order[place])
                set_calm_pressure(w, w.fluid_ports[w.port_order[place]])


@inlined
def _begin(w: World, stream: Stream, qp: QueuePair) -> None:
    """Make ready for the tick that starts now."""
    now_ps = w.run.now_ps
    stream.start_ps, stream.end_ps, stream.haste = now_ps, now_ps + w.fluid.tick_ps, 1.0
    stream.sent_before, stream.late_from, stream.phase_draws = stream.sent, math.inf, now_ps
    stream.send_limit = stream.sent + stream.limit * stream.payload_share
    stream.top_speed = stream.limit * stream.payload_share * w.fluid.ticks_per_ps
    stream.earlier_wait_ps = stream.wait_ps
    stream.wait_ps = stream.mark_hazard = 0.0
    press_nic(w, stream, paced_speed(stream, qp) * (stream.sent < qp.sender.posted_bytes))


@inlined
def _depart(w: World, stream: Stream) -> bool:
    """Note what left the fabric in this tick, if anything did."""
    if stream.backlog < CRUMB_BYTES:
        stream.backlog = 0.0
    departed = float(int(stream.sent - stream.backlog * stream.payload_share + CRUMB_BYTES))
    if stream.is_granted:
        departed = answer_arrivals(w, stream, departed)
    stream.last_departed = departed - stream.departed
    if departed <= stream.departed:
        return False
    if stream.departures - stream.departures_heard == w.fluid.departures_kept:
        forget_departure(w, stream)  # its ACKs then come with the next departure's
    departure = departure_of(w, stream, stream.departures)
    stream.departures += 1
    departure.end_ps = stream.end_ps
    departure.start_ps = min(stream.start_ps, stream.end_ps - 1)
    departure.start, departure.end, stream.departed = stream.departed, departed, departed
    departure.start_wait_ps, departure.end_wait_ps = stream.earlier_wait_ps, stream.wait_ps
    departure.mark_hazard = stream.mark_hazard
    stream.unheard_hazard += hazard_of(w, departure)
    return True


@inlined
def _finish(w: World, stream: Stream) -> bool:
    """Returns whether it has a milestone to deliver."""
    qp = w.qps[stream.qp]
    has_departure = _depart(w, stream)
    if stream.telemetry:
        count_link(w, stream, has_departure)
    if stream.is_near_pfc_threshold and not stream.queues_everywhere:
        stream.queues_everywhere = True
        relist(w, stream)
    is_unheard = (stream.departures_heard < stream.departures) | (qp.cnp.due_ps != NEVER)
    _begin(w, stream, qp)
    if not ((min(stream.sent, stream.departed) < qp.sender.posted_bytes) | is_unheard):
        fall_idle(w, stream)
    if qp.messages.next_milestone > stream.departed:
        receive(w, qp, int(stream.departed))
        return False
    return True


@compiled
def on_tick(w: World) -> None:
    """Work out the tick that has just ended. Only now are all its messages known."""
    fluid = w.fluid
    if w.run.now_ps != fluid.next_tick_ps:
        return
    fluid.tick_start_ps = w.run.now_ps - fluid.tick_ps
    streams = fluid.busy_streams
    fluid.packets_moved = fluid.data_packet_hops != w.run.data_packet_hops
    fluid.data_packet_hops = w.run.data_packet_hops
    for index in range(streams * w.run.has_ranks):
        if w.streams[w.busy_streams[index]].is_granted:
            limit_by_grants(w, w.streams[w.busy_streams[index]])
    _serve_crowded(w, 0, fluid.nic_words, True)
    for index in range(streams):
        _load_ahead(w, index)
        _send(w, w.streams[w.busy_streams[index]])
    _serve_crowded(w, fluid.nic_words, fluid.port_words, False)
    fluid.ticks += 1
    arriving = kept = 0
    for index in range(streams):
        _load_ahead(w, index)
        stream_id = w.arriving_streams[arriving] = w.busy_streams[kept] = w.busy_streams[index]
        arriving += _finish(w, w.streams[stream_id])
        kept += w.streams[stream_id].busy
    fluid.busy_streams = kept
    if fluid.ticks % REVIEW_TICKS == 0:
        review(w)
    fluid.stream_ticks += streams
    w.run.budget -= streams
    fluid.next_tick_ps = 0
    if fluid.live_streams:
        schedule_tick(w)
    # Last, since what arrives may post bytes for the next tick, and wake more streams.
    for index in range(arriving):
        deliver(w, w.arriving_streams[index])
    if fluid.change == TO_PACKETS:
        hand_over(w)
    elif fluid.change == TO_FLUID:
        take_over(w)
    fluid.change = STAY
