"""Homa's hooks for a stream. One packet stands for all that it sends in a tick.

A grant is applied as soon as its packet has left the fabric. The delay is added when sending: a
stream stays within the receiver's usual lead of the ACKs that it has heard.
"""

import math

from testbed.jit.compiler import compiled, inlined
from testbed.jit.numba_internals import address_of
from testbed.model.fluid.acks import heard_until_ps
from testbed.model.fluid.departures import between, departed_by
from testbed.model.fluid.tables import CRUMB_BYTES, REVIEW_TICKS, Grants, Stream
from testbed.model.host import receiver_hooks, sender_hooks
from testbed.model.host.controller import blank_feedback, call_hook, deliver_feedback
from testbed.model.tables import FLUID, Fault, QueuePair, World


@compiled
def tell_of_post(w: World, stream: Stream, posted_before: int) -> None:
    """Within a tick, what has been sent so far is only an estimate."""
    qp = w.qps[stream.qp]
    grants, flow = w.grants[qp.stream], qp.flow
    sent = stream.sent + stream.speed * max(0.0, w.run.now_ps - stream.clock_ps)
    flow.sent_bytes = max(flow.sent_bytes, int(min(sent, flow.limit_bytes, float(posted_before))))
    limit_bytes = flow.limit_bytes
    sender_hooks.tell_of_post(w, stream.qp)
    if flow.limit_bytes > limit_bytes:
        grants.unasked_from, grants.unasked_until = flow.sent_bytes, flow.limit_bytes
        grants.lead_bytes = max(grants.lead_bytes, flow.limit_bytes - flow.sent_bytes)


@inlined
def limit_by_grants(w: World, stream: Stream) -> None:
    """To what the grants of this tick allow."""
    qp = w.qps[stream.qp]
    grants = w.grants[qp.stream]
    if stream.sent >= qp.sender.posted_bytes:
        return
    # On a path shorter than a tick, this tick's own bytes bring grants within it.
    unknown_ps = max(0.0, w.run.now_ps - stream.round_trip_ps - stream.start_ps)
    foreseen = grants.lead_bytes * unknown_ps / (stream.round_trip_ps + stream.earlier_wait_ps)
    foreseen *= grants.is_followed
    acked = departed_by(w, stream, heard_until_ps(w, stream)) + grants.early_bytes
    paced_until = max(grants.unasked_until, acked + foreseen + grants.lead_bytes)
    stream.send_limit = min(stream.send_limit, paced_until, qp.flow.limit_bytes + foreseen)
    if paced_until > grants.unasked_until:
        sending_ps = max(1.0, w.run.now_ps - stream.clock_ps)
        stream.top_speed = min(stream.top_speed, max(1.0, paced_until - stream.sent) / sending_ps)


@inlined
def _priority_at(w: World, stream: Stream, grants: Grants, position: float) -> int:
    qp, shown = w.qps[stream.qp], grants.header.shown
    shown.offset_bytes, shown.priority = int(position), qp.flow.priority
    on_send = w.controllers[qp.controller].on_send
    call_hook(w, stream.qp, on_send, address_of(shown), Fault.ON_SEND_RAISED.value)
    return shown.priority


@compiled
def label_sent(w: World, stream: Stream) -> None:
    """Give this tick's bytes their priorities. Those that needed no grant may have another."""
    qp = w.qps[stream.qp]
    grants = w.grants[qp.stream]
    unasked, granted, grants.first_queued = grants.unasked, grants.granted, math.inf
    unasked.first = max(stream.sent_before, grants.unasked_from)
    unasked.size = max(0.0, min(stream.sent, grants.unasked_until) - unasked.first)
    granted.size = (stream.sent - stream.sent_before - unasked.size) * stream.wire_factor
    granted.first = stream.sent_before + unasked.size * (unasked.first == stream.sent_before)
    unasked.size *= stream.wire_factor
    qp.flow.sent_bytes = max(qp.flow.sent_bytes, int(stream.sent))
    if unasked.size > 0:
        unasked.priority = _priority_at(w, stream, grants, grants.unasked_until - 1)
    if granted.size > CRUMB_BYTES:
        granted.priority = _priority_at(w, stream, grants, max(stream.sent, grants.unasked_until))


@inlined
def _take_grant(w: World, qp: QueuePair, qp_id: int, due_ps: float) -> None:
    stream, grants = w.streams[qp.stream], w.grants[qp.stream]
    if stream.sent + CRUMB_BYTES >= qp.flow.limit_bytes and not grants.is_followed:
        stream.clock_ps = max(stream.clock_ps, due_ps)
    deliver_feedback(w, qp_id, max(qp.last_feedback_ps, w.run.now_ps))
    grants.is_followed = qp.flow.limit_bytes + CRUMB_BYTES >= grants.arrived + grants.lead_bytes


@inlined
def _show_receiver(w: World, stream: Stream, due_ps: float) -> None:
    qp = w.qps[stream.qp]
    nic, shown = w.hooked_nics[w.hooked_qps[stream.qp].nic], w.grants[qp.stream].header.shown
    shown.payload_bytes = w.run.payload_bytes
    receiver_hooks.show_data(w, stream.qp, shown, int(w.grants[qp.stream].arrived))
    while nic.shown.feedback_count:
        sender = receiver_hooks.next_told(nic)
        qp_id = w.inbound_qps[nic.first_inbound + sender.index]
        if w.qps[qp_id].carrier != FLUID:
            receiver_hooks.send_credit(w, nic, sender)
            continue
        blank_feedback(w)
        w.feedback.from_receiver, w.feedback.credit_bytes = True, sender.credit_bytes
        w.feedback.priority, w.feedback.note = sender.priority, sender.note
        _take_grant(w, w.qps[qp_id], qp_id, due_ps)


@compiled
def answer_arrivals(w: World, stream: Stream, arrived: float) -> float:
    """The receiver sees what has left the fabric, and grants. Returns how much is in order."""
    qp = w.qps[stream.qp]
    grants, limit_bytes = w.grants[qp.stream], qp.flow.limit_bytes
    new_bytes = arrived - stream.departed - grants.early_bytes
    grants.arrived = arrived
    if new_bytes > 0:
        _show_receiver(w, stream, stream.start_ps + stream.round_trip_ps)
        granted = min(new_bytes, qp.flow.limit_bytes - limit_bytes)
        grants.uncounted_bytes += granted
        grants.is_followed &= granted > 0
        if not grants.is_followed:  # its last grant may have made room for another message's
            room_ps = between(stream.start_ps, stream.end_ps, granted / new_bytes)
            _show_receiver(w, stream, room_ps + stream.round_trip_ps)
    elif w.fluid.ticks % REVIEW_TICKS == 0 and arrived >= limit_bytes:
        # No other arrival may come to make the receiver look again, so it asks, as a NIC would.
        _show_receiver(w, stream, w.run.now_ps + stream.round_trip_ps)
    in_order = float(int(min(arrived, max(stream.departed, grants.first_queued))))
    grants.early_bytes = arrived - in_order
    return in_order
