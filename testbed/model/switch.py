"""A shared-buffer switch with ECN, PFC and INT. The buffer is charged to the ingress port."""

from testbed.jit.bundles import prefetch
from testbed.jit.compiler import compiled, inlined
from testbed.model.link import send_control, transmit, wake_port
from testbed.model.loss import drop
from testbed.model.packets import queue_data
from testbed.model.randomness import port_uniform
from testbed.model.tables import (
    DATA,
    NACK,
    NONE,
    PACKET_LINES,
    SPRAY,
    Control,
    Hop,
    Packet,
    Port,
    World,
)


def mark_probability(queue_bytes: float, control: Control) -> float:
    if queue_bytes <= control.kmin_bytes:
        return 0.0
    if queue_bytes > control.kmax_bytes:
        return 1.0
    span_bytes = control.kmax_bytes - control.kmin_bytes
    return control.pmax * (queue_bytes - control.kmin_bytes) / span_bytes


marking = inlined(mark_probability)


@inlined
def pfc_threshold_bytes(w: World, ingress: Port) -> int:
    return w.switches[ingress.far_switch].shared_free_bytes >> ingress.threshold_shift


@compiled
def _set_pause(w: World, ingress_id: int, wanted: bool) -> None:
    w.ports[ingress_id ^ 1].pause_wanted = wanted
    wake_port(w, ingress_id ^ 1, w.run.now_ps)


@inlined
def _admit(w: World, ingress_id: int, packet: Packet) -> bool:
    """Charge the reserve, then the shared pool, then the headroom."""
    ingress = w.ports[ingress_id]
    packet.ingress = ingress_id
    shared_bytes = ingress.held_bytes + packet.size_bytes - w.run.reserve_bytes
    if shared_bytes <= 0:
        ingress.held_bytes += packet.size_bytes
        return True
    if shared_bytes <= pfc_threshold_bytes(w, ingress):
        ingress.held_bytes += packet.size_bytes
        w.switches[ingress.far_switch].shared_free_bytes -= min(packet.size_bytes, shared_bytes)
        if shared_bytes < pfc_threshold_bytes(w, ingress):
            return True
    elif packet.kind != DATA and w.ports[ingress_id ^ 1].pause_wanted:
        packet.ingress = NONE  # a paused NIC still sends ACKs, which no headroom could cover
    elif ingress.headroom_used_bytes + packet.size_bytes <= ingress.headroom_bytes:
        ingress.headroom_used_bytes += packet.size_bytes
    else:
        return False
    if w.run.pfc and not w.ports[ingress_id ^ 1].pause_wanted:
        w.qps[packet.qp].pauses += 1
        _set_pause(w, ingress_id, True)
    return True


@inlined
def _release(w: World, packet: Packet) -> None:
    ingress = w.ports[packet.ingress]
    from_headroom = min(ingress.headroom_used_bytes, packet.size_bytes)
    ingress.headroom_used_bytes -= from_headroom
    shared_before = max(0, ingress.held_bytes - w.run.reserve_bytes)
    ingress.held_bytes -= packet.size_bytes - from_headroom
    shared_bytes = max(0, ingress.held_bytes - w.run.reserve_bytes)
    w.switches[ingress.far_switch].shared_free_bytes += shared_before - shared_bytes
    if w.ports[packet.ingress ^ 1].pause_wanted and ingress.headroom_used_bytes == 0:
        resume_bytes = pfc_threshold_bytes(w, ingress) - w.run.resume_offset_bytes
        if shared_bytes <= max(0, resume_bytes):
            _set_pause(w, packet.ingress, False)


@inlined
def _send_data(w: World, port_id: int, packet_id: int) -> None:
    """Marks and INT describe the queue that the packet leaves behind."""
    port = w.ports[port_id]
    packet = w.packets[packet_id]
    if packet.kind == DATA:
        fluid_bytes = port.fluid_wait_ps / port.clocks_per_byte if port.fluid_wait_ps else 0.0
        queue_bytes = (port.queue_bytes + fluid_bytes) * port.ecn_scale
        if queue_bytes > w.run.lowest_kmin_bytes and not packet.marked:
            qp = w.qps[packet.qp]
            control = w.controls[qp.control]
            if control.ecn and port_uniform(port) < marking(queue_bytes, control):
                packet.marked = True
                qp.marks += 1
                port.marks += 1
        if packet.telemetry_hops != NONE:
            record = w.telemetry[packet_id * w.run.telemetry_stride + packet.telemetry_hops]
            record.time_ps = w.run.now_ps
            record.sent_bytes = port.sent_bytes
            record.queue_bytes = port.queue_bytes
            record.port = port_id
            packet.telemetry_hops += 1
    transmit(w, port_id, packet_id)


@inlined
def send_queued_data(w: World, port_id: int) -> None:
    port = w.ports[port_id]
    packet_id = port.data_head
    packet = w.packets[packet_id]
    port.data_head = packet.next
    prefetch(w.packets[max(0, packet.next)], PACKET_LINES)
    port.queue_bytes -= packet.size_bytes
    if packet.ingress != NONE:
        _release(w, packet)
    _send_data(w, port_id, packet_id)


@compiled
def _choose_hop(w: World, hop: Hop) -> int:
    """Spraying picks at random; adaptive routing takes the shortest queue, ties at random."""
    offset = int(port_uniform(w.ports[hop.port]) * hop.choices)
    best = hop.next + offset
    if w.run.routing == SPRAY:
        return best
    for step in range(1, hop.choices):
        other = hop.next + (offset + step) % hop.choices
        if w.ports[w.hops[other].port].queue_bytes < w.ports[w.hops[best].port].queue_bytes:
            best = other
    return best


@inlined
def forward(w: World, ingress_id: int, packet_id: int) -> None:
    packet = w.packets[packet_id]
    hop = w.hops[packet.hop]
    packet.hop = hop.next if hop.choices == 1 else _choose_hop(w, hop)
    port_id = w.hops[packet.hop].port
    port = w.ports[port_id]
    if packet.kind != DATA and (w.run.ack_priority or packet.kind > NACK):
        send_control(w, port_id, packet_id)
        return
    if port.fluid_wait_ps and port.data_head == NONE:
        port.busy_until_ps = max(port.busy_until_ps, w.run.now_ps + port.fluid_wait_ps)
    if (
        port.busy_until_ps <= w.run.now_ps
        and port.data_head == NONE
        and port.control_head == NONE
        and port.pause_sent == port.pause_wanted
        and not port.paused
    ):
        _send_data(w, port_id, packet_id)
    elif _admit(w, ingress_id, packet):
        queue_data(w, port, packet_id)
        if not port.paused:
            wake_port(w, port_id, w.run.now_ps)
    else:
        w.qps[packet.qp].crowded_out = True
        drop(w, packet_id)
