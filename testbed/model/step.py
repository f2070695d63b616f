"""The model's one entry point."""

from testbed.jit.compiler import compiled, inlined
from testbed.model import events
from testbed.model.fabric.buffer import receive_pause_frame
from testbed.model.fabric.link import port_uniform, wake_port
from testbed.model.fabric.packets import drop
from testbed.model.fabric.switch import forward, has_frames_to_send, send_next_frame
from testbed.model.fabric.tables import DATA, PAUSE_FRAME, REQUEST, TRIMMED
from testbed.model.fluid.delivery import deliver
from testbed.model.fluid.tick import on_tick
from testbed.model.host.nic import send_next_data
from testbed.model.host.receiver import on_receiver_timer, receive_data
from testbed.model.host.sender import on_sender_timer, receive_feedback
from testbed.model.jobs.executor import on_task_timer, run_poked_tasks
from testbed.model.jobs.transfers import on_delay_over, on_slice_copied, pass_on
from testbed.model.tables import NEVER, NONE, World


@inlined
def _on_arrival(w: World, port_id: int, packet_id: int, corrupted: bool) -> None:
    packet = w.packets[packet_id]
    port = w.ports[port_id]
    if packet.kind == PAUSE_FRAME:  # real pauses are repeated, so losing one changes nothing
        receive_pause_frame(w, port_id ^ 1, packet_id)
    elif corrupted or (port.loss_rate > 0 and port_uniform(port) < port.loss_rate):
        drop(w, packet_id)
    elif port.far_switch != NONE:
        forward(w, port_id, packet_id)
    else:
        qp_id = packet.qp
        if packet.kind in (DATA, TRIMMED, REQUEST):
            receive_data(w, packet_id)
        else:
            receive_feedback(w, packet_id)
        if w.qps[qp_id].receiver.received_bytes >= w.qps[qp_id].messages.next_milestone:
            pass_on(w, qp_id)


@inlined
def _on_port_wake(w: World, port_id: int) -> None:
    """A NIC makes data packets only when nothing is queued."""
    port = w.ports[port_id]
    now_ps = w.run.now_ps
    if port.wake_ps != now_ps:
        return
    port.wake_ps = NEVER
    next_ps = send_next_frame(w, port_id) if port.busy_until_ps <= now_ps else now_ps
    if has_frames_to_send(port):
        wake_port(w, port_id, next_ps)
    else:
        send_next_data(w, port_id)


@compiled
def _on_qp_timer(w: World, qp_id: int) -> None:
    on_receiver_timer(w, qp_id)
    on_sender_timer(w, qp_id)
    if w.qps[qp_id].server_link.due_ps == w.run.now_ps:
        on_slice_copied(w, qp_id)
    if w.qps[qp_id].delay_line.timer_ps == w.run.now_ps:
        on_delay_over(w, qp_id)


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
    elif kind == events.FLUID_ARRIVAL:
        deliver(w, subject)
    else:
        run.checkpoints += 1
        run.budget = 0
    if run.poked_task != NONE:
        run_poked_tasks(w)
    run.budget -= max(1, run.outbox_count)
    return run.outbox_count + 1 if run.budget > 0 else -run.outbox_count - 1
