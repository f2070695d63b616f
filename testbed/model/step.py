"""The model's one entry point."""

from testbed.jit.compiler import compiled, inlined
from testbed.model import events
from testbed.model.executor import on_task_timer, run_poked_tasks
from testbed.model.fluid.delivery import deliver
from testbed.model.fluid.tick import on_tick
from testbed.model.link import transmit, wake_port
from testbed.model.loss import drop
from testbed.model.nic import send_next_data
from testbed.model.packets import free_packet, new_packet
from testbed.model.randomness import port_uniform
from testbed.model.receiver import receive_data, send_cnp
from testbed.model.sender import on_retransmit_timer, receive_feedback
from testbed.model.server_link import copy_next_slice
from testbed.model.switch import forward, send_queued_data
from testbed.model.tables import DATA, FLUID, NEVER, NONE, PAUSE, RESUME, SERVER_LINK, World
from testbed.model.transfers import pass_on


@compiled
def _receive_pause(w: World, port_id: int, packet_id: int) -> None:
    port = w.ports[port_id]
    port.paused = w.packets[packet_id].kind == PAUSE
    free_packet(w, packet_id)
    if port.paused:
        port.pauses += 1
        port.paused_since_ps = w.run.now_ps
    else:
        port.paused_ps += w.run.now_ps - port.paused_since_ps
        wake_port(w, port_id, w.run.now_ps)


@inlined
def _on_arrival(w: World, port_id: int, packet_id: int, corrupted: bool) -> None:
    packet = w.packets[packet_id]
    port = w.ports[port_id]
    if packet.kind >= PAUSE:  # real pauses are repeated, so losing one changes nothing
        _receive_pause(w, port_id ^ 1, packet_id)
    elif corrupted or (port.loss_rate > 0 and port_uniform(port) < port.loss_rate):
        drop(w, packet_id)
    elif port.far_switch != NONE:
        forward(w, port_id, packet_id)
    else:
        qp_id = packet.qp
        if packet.kind == DATA:
            receive_data(w, packet_id)
        else:
            receive_feedback(w, packet_id)
        if w.qps[qp_id].received_bytes >= w.qps[qp_id].next_milestone:
            pass_on(w, qp_id)


@inlined
def _on_port_wake(w: World, port_id: int) -> None:
    """Pause frames go first, then control packets, then data."""
    port = w.ports[port_id]
    now_ps = w.run.now_ps
    if port.wake_ps != now_ps:
        return
    port.wake_ps = NEVER
    if port.busy_until_ps <= now_ps:
        if port.pause_sent != port.pause_wanted:
            port.pause_sent = port.pause_wanted
            kind = PAUSE if port.pause_sent else RESUME
            transmit(w, port_id, new_packet(w, kind, NONE, w.run.pause_bytes))
        elif port.control_head != NONE:
            packet_id = port.control_head
            port.control_head = w.packets[packet_id].next
            transmit(w, port_id, packet_id)
        elif port.data_head != NONE and not port.paused:
            send_queued_data(w, port_id)
    has_data = port.data_head != NONE and not port.paused
    if has_data or port.control_head != NONE or port.pause_sent != port.pause_wanted:
        wake_port(w, port_id, now_ps)
    elif port.sender_tail != NONE and not port.paused:
        send_next_data(w, port_id)


@compiled
def _on_qp_timer(w: World, qp_id: int) -> None:
    qp = w.qps[qp_id]
    if qp.transport == FLUID:
        deliver(w, qp.stream)
        return
    if qp.cnp_due_ps == w.run.now_ps:
        send_cnp(w, qp_id)
    if qp.timer_ps != w.run.now_ps:
        return
    if qp.transport == SERVER_LINK:
        qp.received_bytes = qp.flow.acked_bytes = qp.next_seq
        pass_on(w, qp_id)
        qp.timer_ps = NEVER
        copy_next_slice(w, qp_id, False)
    else:
        on_retransmit_timer(w, qp_id)


def step(w: World, now_ps: int, code: int) -> int:
    """Handle one event, leaving its follow-ups in the outbox.

    Returns their number plus one, negated when control must go back to Python.
    Zero is what a compiled function returns when it raises.
    """
    run = w.run
    run.now_ps = now_ps
    run.outbox_count = 0
    kind = code >> events.KIND_SHIFT
    subject = events.subject_of(code)
    if kind in (events.ARRIVAL, events.CORRUPTED):
        _on_arrival(w, subject, code & events.TAG_MASK, kind == events.CORRUPTED)
    elif kind == events.PORT_WAKE:
        _on_port_wake(w, subject)
    elif kind == events.QP_TIMER:
        _on_qp_timer(w, subject)
    elif kind == events.TASK_TIMER:
        on_task_timer(w, subject)
    elif kind == events.TICK:
        on_tick(w)
    else:
        run.checkpoints += 1
        run.budget = 0
    if run.poked_task != NONE:
        run_poked_tasks(w)
    run.budget -= max(1, run.outbox_count)
    return run.outbox_count + 1 if run.budget > 0 else -run.outbox_count - 1
