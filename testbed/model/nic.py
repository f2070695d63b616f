"""A NIC's sending side: round robin over the queue pairs that pacing and windows allow."""

from typing import Any

from ccalgos.interface import BYTES_PER_US_PER_GBPS
from testbed.jit.compiler import inlined
from testbed.model.control import catch_up
from testbed.model.link import transmit, wake_port, whole_clocks_ps
from testbed.model.packets import new_packet
from testbed.model.tables import DATA, NEVER, NONE, PS_PER_US, QueuePair, World

PSN_MASK = (1 << 24) - 1
PS_PER_BYTE_AT_1_GBPS = PS_PER_US / BYTES_PER_US_PER_GBPS


def bytes_in(time_ps: Any, rate_gbps: Any) -> Any:
    """What a rate carries in a time. Either may be an array."""
    return rate_gbps * time_ps / PS_PER_BYTE_AT_1_GBPS


@inlined
def _ready_ps(w: World, qp: QueuePair) -> int:
    """When the queue pair may next send; NEVER while it waits for bytes or for its window."""
    if qp.next_seq >= qp.posted_bytes or qp.next_seq - qp.flow.acked_bytes >= qp.flow.window_bytes:
        return NEVER
    clocks = qp.last_size_bytes * PS_PER_BYTE_AT_1_GBPS / (qp.flow.rate_gbps * w.run.clock_ps)
    return qp.last_sent_ps + whole_clocks_ps(w, clocks)


@inlined
def offer(w: World, qp_id: int) -> None:
    """Tell the NIC that the queue pair has new bytes, a wider window or another rate."""
    qp = w.qps[qp_id]
    ready_ps = _ready_ps(w, qp)
    if ready_ps == NEVER:
        return
    port_id = w.hops[qp.data_hop].port
    port = w.ports[port_id]
    if qp.next_sender == NONE:
        if port.sender_tail == NONE:
            qp.next_sender = qp_id
        else:
            qp.next_sender = w.qps[port.sender_tail].next_sender
            w.qps[port.sender_tail].next_sender = qp_id
        port.sender_tail = qp_id
    if not port.paused:
        wake_port(w, port_id, max(w.run.now_ps, ready_ps))


@inlined
def _send_packet(w: World, port_id: int, qp_id: int) -> None:
    qp = w.qps[qp_id]
    control = w.controls[qp.control]
    payload_bytes = min(w.run.payload_bytes, qp.posted_bytes - qp.next_seq)
    packet_id = new_packet(w, DATA, qp_id, payload_bytes + control.header_bytes)
    packet = w.packets[packet_id]
    packet.payload_bytes = payload_bytes
    packet.job = qp.job
    packet.seq = qp.next_seq
    packet.psn = qp.next_psn
    packet.hop = qp.data_hop
    packet.sent_ps = w.run.now_ps
    if control.telemetry:
        packet.telemetry_hops = 0
    if qp.next_seq == qp.flow.acked_bytes:
        qp.progress_ps = w.run.now_ps
    if qp.next_seq < qp.flow.sent_bytes:
        qp.retransmitted_bytes += min(payload_bytes, qp.flow.sent_bytes - qp.next_seq)
    qp.next_seq += payload_bytes
    qp.next_psn = (qp.next_psn + 1) & PSN_MASK
    qp.flow.sent_bytes = max(qp.flow.sent_bytes, qp.next_seq)
    qp.last_sent_ps = w.run.now_ps
    qp.last_size_bytes = packet.size_bytes
    transmit(w, port_id, packet_id)


@inlined
def send_next_data(w: World, port_id: int) -> None:
    """Send one packet if the port is free and a queue pair is ready, and plan the next look."""
    port = w.ports[port_id]
    now_ps = w.run.now_ps
    soonest_ps = NEVER
    previous = last = port.sender_tail
    while True:
        qp_id = w.qps[previous].next_sender
        qp = w.qps[qp_id]
        catch_up(w, qp_id, now_ps)
        ready_ps = _ready_ps(w, qp)
        if ready_ps <= now_ps and port.busy_until_ps <= now_ps:
            _send_packet(w, port_id, qp_id)
            port.sender_tail = qp_id
            ready_ps = _ready_ps(w, qp)
        soonest_ps = min(soonest_ps, ready_ps)
        if ready_ps == NEVER:  # it leaves the ring until it is offered again
            w.qps[previous].next_sender = qp.next_sender
            qp.next_sender = NONE
            if port.sender_tail == qp_id:
                port.sender_tail = NONE if previous == qp_id else previous
        else:
            previous = qp_id
        if qp_id == last or soonest_ps <= max(now_ps, port.busy_until_ps):
            break
    if soonest_ps != NEVER:
        wake_port(w, port_id, max(now_ps, soonest_ps))
