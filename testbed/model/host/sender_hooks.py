"""Calling a controller's hooks for new bytes and for each packet, and asking for credit.

A sender with bytes to send and no credit has no packet to tell the receiver so. The NIC then sends
a request, which is a packet without payload: at once for new bytes, and otherwise after a timeout
that doubles each time.
"""

from ccalgos.packets import OWN_FIELDS
from testbed.jit.compiler import compiled, inlined
from testbed.jit.numba_internals import address_of
from testbed.model.events import QP_TIMER, give_up, set_timer
from testbed.model.fabric.hooks import show_packet
from testbed.model.fabric.link import send_control
from testbed.model.fabric.tables import CONTROL_CLASS, REQUEST
from testbed.model.host.controller import call_hook, catch_up
from testbed.model.host.outgoing import new_outgoing
from testbed.model.tables import NEVER, Fault, World
from testbed.model.transport.entropy import set_route_key
from testbed.model.transport.window import lacks_credit
from testbed.units import PS_PER_S, PS_PER_US

LONGEST_SILENCE_PS = PS_PER_S  # with no data on any link, no credit will come any more


@compiled
def on_send(w: World, packet_id: int) -> None:
    packet, header = w.packets[packet_id], w.headers[packet_id]
    qp, shown = w.qps[packet.qp], header.shown
    setup = w.controllers[qp.controller]
    packet.has_switch_hook = setup.on_switch != 0
    shown.priority, shown.entropy, shown.stamp = qp.flow.priority, packet.entropy, 0.0
    shown.offset_bytes, shown.sent_us = packet.seq, w.run.now_ps * (1 / PS_PER_US)
    for field in range(OWN_FIELDS):
        header.own[field] = 0
    if setup.on_send == 0:
        return
    qp.flow.nic_senders = w.ports[w.hops[qp.data_hop].port].senders
    call_hook(w, packet.qp, setup.on_send, show_packet(w, packet_id), Fault.ON_SEND_RAISED.value)
    if shown.entropy != packet.entropy and setup.sets_entropy:
        set_route_key(w, packet, shown.entropy)


@compiled
def _send_request(w: World, qp_id: int) -> None:
    qp = w.qps[qp_id]
    catch_up(w, qp_id, w.run.now_ps)
    packet_id = new_outgoing(w, REQUEST, CONTROL_CLASS, qp_id)
    packet = w.packets[packet_id]
    packet.seq, packet.psn, packet.payload_bytes = qp.sender.next_seq, 0, 0
    packet.size_bytes = max(1, qp.flow.header_bytes)
    on_send(w, packet_id)
    send_control(w, w.hops[packet.hop].port, packet_id)


@inlined
def _waits_for_credit(w: World, qp_id: int) -> bool:
    qp = w.qps[qp_id]
    has_backlog = qp.sender.next_seq < qp.sender.posted_bytes or qp.flow.resend_bytes > 0
    return has_backlog and lacks_credit(qp)


@inlined
def _plan_request(w: World, qp_id: int) -> None:
    qp, hooked = w.qps[qp_id], w.hooked_qps[qp_id]
    quiet_since_ps = max(qp.pacer.last_sent_ps, hooked.requested_ps)
    if quiet_since_ps == qp.pacer.last_sent_ps:
        hooked.requests = 0
    wait_ps = w.controllers[qp.controller].retransmit_ps << hooked.requests
    due_ps = max(w.run.now_ps + 1, quiet_since_ps + wait_ps)
    hooked.request_due_ps = due_ps
    if due_ps < hooked.timer_ps:
        hooked.timer_ps = due_ps
        set_timer(w, due_ps, QP_TIMER, qp_id)


@inlined
def tell_of_post(w: World, qp_id: int) -> None:
    qp = w.qps[qp_id]
    qp.flow.posted_bytes = qp.sender.posted_bytes
    hook = w.controllers[qp.controller].on_post
    if hook != 0:
        call_hook(w, qp_id, hook, address_of(w.feedback), Fault.ON_POST_RAISED.value)


@compiled
def on_offer(w: World, qp_id: int) -> None:
    """The queue pair has new bytes, or has had feedback."""
    qp = w.qps[qp_id]
    if qp.flow.posted_bytes != qp.sender.posted_bytes:
        had_sent_all = qp.flow.posted_bytes == qp.sender.next_seq
        catch_up(w, qp_id, w.run.now_ps)
        tell_of_post(w, qp_id)
        if had_sent_all and _waits_for_credit(w, qp_id):
            w.hooked_qps[qp_id].requested_ps = w.run.now_ps
            _send_request(w, qp_id)
    if _waits_for_credit(w, qp_id):
        _plan_request(w, qp_id)


@compiled
def on_timer(w: World, qp_id: int) -> None:
    hooked, now_ps = w.hooked_qps[qp_id], w.run.now_ps
    if hooked.timer_ps != now_ps:
        return
    hooked.timer_ps = NEVER
    if not _waits_for_credit(w, qp_id):
        return
    if hooked.request_due_ps <= now_ps:
        is_silent = hooked.requests > 0 and hooked.hops_at_request == w.run.data_packet_hops
        if is_silent and now_ps - hooked.requested_ps > LONGEST_SILENCE_PS:
            give_up(w, Fault.NO_CREDIT.value, qp_id)
        hooked.requested_ps, hooked.hops_at_request = now_ps, w.run.data_packet_hops
        hooked.requests += 1
        _send_request(w, qp_id)
    _plan_request(w, qp_id)
