"""Bytes between the GPUs of one server, which move a slice at a time and never congest."""

from testbed.jit.compiler import compiled
from testbed.model.events import QP_TIMER, set_timer
from testbed.model.tables import NEVER, World
from testbed.units import PS_PER_BYTE_AT_1_GBPS, PS_PER_US


@compiled
def copy_next_slice(w: World, qp_id: int, after_idling: bool) -> None:
    """Slices that follow one another are pipelined, so only the first pays the delay."""
    qp = w.qps[qp_id]
    if qp.server_link.due_ps != NEVER or qp.sender.next_seq >= qp.sender.posted_bytes:
        return
    end = min(qp.sender.posted_bytes, qp.messages.next_milestone)
    time_ps = (end - qp.sender.next_seq) * PS_PER_BYTE_AT_1_GBPS / qp.flow.line_rate_gbps
    if after_idling:
        time_ps += qp.flow.base_rtt_us * PS_PER_US / 2
    qp.sender.next_seq = end
    qp.server_link.due_ps = w.run.now_ps + max(1, int(time_ps))
    set_timer(w, qp.server_link.due_ps, QP_TIMER, qp_id)
