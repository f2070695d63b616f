"""What a switch writes on a data packet, ECN and INT, from the queue that it leaves behind."""

from testbed.jit.compiler import inlined
from testbed.model.fabric.beside_fluid import all_sent_bytes, whole_queue_bytes
from testbed.model.fabric.link import port_uniform
from testbed.model.fabric.tables import Marking, Packet, Port
from testbed.model.tables import NONE, World


@inlined
def mark_probability(queue_bytes: float, marking: Marking) -> float:
    if queue_bytes <= marking.kmin_bytes:
        return 0.0
    if queue_bytes > marking.kmax_bytes:
        return 1.0
    span_bytes = marking.kmax_bytes - marking.kmin_bytes
    return marking.pmax * (queue_bytes - marking.kmin_bytes) / span_bytes


@inlined
def mark(w: World, port: Port, packet: Packet, class_bytes: int) -> None:
    queue_bytes = class_bytes * port.ecn_scale
    if queue_bytes > w.run.lowest_kmin_bytes and not packet.marked:
        qp = w.qps[packet.qp]
        setup = w.controllers[qp.controller]
        is_marking = setup.ecn and (setup.marks_last_hop or port.far_switch != NONE)
        if is_marking and port_uniform(port) < mark_probability(queue_bytes, setup.marking):
            packet.marked = True
            qp.counters.marks += 1
            port.marks += 1


@inlined
def write_telemetry(w: World, port_id: int, packet_id: int) -> None:
    port, packet = w.ports[port_id], w.packets[packet_id]
    record = w.telemetry[packet_id * w.run.telemetry_stride + packet.telemetry_hops]
    record.time_ps = w.run.now_ps
    record.sent_bytes = all_sent_bytes(w, port_id)
    record.queue_bytes = whole_queue_bytes(w, port_id, port.queue_bytes)
    record.port = port_id
    packet.telemetry_hops += 1
