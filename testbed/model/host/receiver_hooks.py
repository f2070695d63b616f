"""Calling a controller's hooks at a receiving NIC, and sending the feedback that they ask for."""

import math

from ccalgos.packets import BasePacket
from ccalgos.receivers import BaseSender
from testbed.jit.compiler import compiled, inlined, numba_type
from testbed.jit.numba_internals import address_of, call_address, record_reader
from testbed.model.events import QP_TIMER, give_up, set_timer
from testbed.model.fabric.tables import CREDIT
from testbed.model.host.replies import new_reply, send_back
from testbed.model.host.tables import HookedNic
from testbed.model.tables import NEVER, NONE, Fault, World
from testbed.units import PS_PER_NS, PS_PER_US

SOONEST_TIMER_PS = PS_PER_NS  # so that a timer which is always due cannot stop the clock

_sender_at = record_reader(numba_type(BaseSender))


@inlined
def _sender(nic: HookedNic, index: int) -> BaseSender:
    return _sender_at(nic.shown.senders_address + index * nic.sender_bytes)


@inlined
def next_told(nic: HookedNic) -> BaseSender:
    """Take the first of the senders that the hook wants told."""
    sender = _sender(nic, nic.shown.first_told)
    sender.is_told, nic.shown.first_told = False, sender.next_told
    nic.shown.feedback_count -= 1
    return sender


@compiled
def send_credit(w: World, nic: HookedNic, sender: BaseSender) -> None:
    qp_id = w.inbound_qps[nic.first_inbound + sender.index]
    packet_id = new_reply(w, CREDIT, qp_id)
    w.packets[packet_id].seq = sender.credit_bytes
    shown = w.headers[packet_id].shown
    shown.priority, shown.stamp = sender.priority, sender.note
    send_back(w, packet_id, w.controllers[w.qps[qp_id].controller].ack_bytes)


@inlined
def _send_feedback(w: World, nic: HookedNic) -> None:
    while nic.shown.feedback_count:
        send_credit(w, nic, next_told(nic))


@compiled
def _call(w: World, qp_id: int, hook: int, packet: int, fault: int) -> None:
    nic = w.hooked_nics[w.hooked_qps[qp_id].nic]
    timer_us = nic.shown.timer_us
    nic.shown.now_us = w.run.now_ps * (1 / PS_PER_US)
    if not call_address(hook, (address_of(nic.shown), nic.state, nic.params, packet)):
        give_up(w, fault, qp_id)
        return
    if nic.shown.timer_us == timer_us or w.controllers[w.qps[qp_id].controller].on_nic_timer == 0:
        return
    nic.timer_ps = NEVER
    if nic.shown.timer_us * PS_PER_US < NEVER / 2:
        due_ps = math.ceil(max(0.0, nic.shown.timer_us) * PS_PER_US)
        nic.timer_ps = max(w.run.now_ps + SOONEST_TIMER_PS, due_ps)
        set_timer(w, nic.timer_ps, QP_TIMER, w.inbound_qps[nic.first_inbound])


@inlined
def show_data(w: World, qp_id: int, shown: BasePacket, received_bytes: int) -> None:
    """The caller must then pass on the feedback that the hook asks for."""
    hooked = w.hooked_qps[qp_id]
    shown.sender = hooked.sender
    _sender(w.hooked_nics[hooked.nic], hooked.sender).received_bytes = received_bytes
    hook = w.controllers[w.qps[qp_id].controller].on_data
    _call(w, qp_id, hook, address_of(shown), Fault.ON_DATA_RAISED.value)


@compiled
def on_data(w: World, qp_id: int, packet_id: int) -> None:
    """For a packet that was shown as it arrived, and that the transport has since taken."""
    hooked, qp = w.hooked_qps[qp_id], w.qps[qp_id]
    if hooked.nic != NONE:
        received_bytes = qp.receiver.received_bytes + qp.receiver.early_bytes
        show_data(w, qp_id, w.headers[packet_id].shown, received_bytes)
        _send_feedback(w, w.hooked_nics[hooked.nic])


@compiled
def on_timer(w: World, qp_id: int) -> None:
    """A NIC's timer is an event of its first queue pair."""
    nic_id = w.hooked_qps[qp_id].nic
    if nic_id != NONE and w.hooked_nics[nic_id].timer_ps == w.run.now_ps:
        w.hooked_nics[nic_id].timer_ps = NEVER
        w.hooked_nics[nic_id].shown.timer_us = math.inf
        hook = w.controllers[w.qps[qp_id].controller].on_nic_timer
        _call(w, qp_id, hook, 0, Fault.ON_NIC_TIMER_RAISED.value)
        _send_feedback(w, w.hooked_nics[nic_id])
