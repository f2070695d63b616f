"""A packet's way through a switch: the choice of port, its queue, and its turn to leave."""

from testbed.jit.compiler import compiled, inlined
from testbed.jit.numba_internals import prefetch
from testbed.model.fabric.beside_fluid import note_joining_time, turn_ps, whole_queue_bytes
from testbed.model.fabric.buffer import admit, release, send_pause_frame
from testbed.model.fabric.hooks import call_switch_hook
from testbed.model.fabric.link import port_uniform, transmit, wake_port
from testbed.model.fabric.packets import drop_for_room
from testbed.model.fabric.queues import (
    class_row,
    dequeue,
    enqueue_data,
    first_class,
    is_paused,
    ready_classes,
)
from testbed.model.fabric.signals import mark, write_telemetry
from testbed.model.fabric.tables import (
    AT_NIC,
    BOUNDED,
    CONTROL_CLASS,
    DATA,
    ECMP,
    PACKET_LINES,
    SPRAY,
    Hop,
    Port,
)
from testbed.model.fabric.trimming import enqueue_bounded, forward_control
from testbed.model.fabric.turns import take_turn
from testbed.model.tables import NONE, World

HASH_FACTOR = 0x2545F4914F6CDD1D  # odd, with well-mixed bits


@inlined
def has_frames_to_send(port: Port) -> bool:
    return ready_classes(port) != 0 or port.pause_sent != port.pause_wanted


@inlined
def _send_data(w: World, port_id: int, packet_id: int, class_bytes: int) -> None:
    port, packet = w.ports[port_id], w.packets[packet_id]
    is_marked_later = w.run.holds_until_sent and port.delay_ps > 0  # it must still be on the link
    if packet.kind == DATA:
        class_bytes = whole_queue_bytes(w, port_id, class_bytes)
        if class_bytes and not is_marked_later:
            mark(w, port, packet, class_bytes)
        if packet.telemetry_hops != NONE:
            write_telemetry(w, port_id, packet_id)
        if packet.has_switch_hook:
            call_switch_hook(w, port_id, packet_id, class_bytes)
    transmit(w, port_id, packet_id)
    if is_marked_later and packet.kind == DATA:
        port.leaving, port.leaving_until_ps = packet_id, port.busy_until_ps


@inlined
def _mark_at_last_bit(w: World, port_id: int) -> None:
    port = w.ports[port_id]
    if port.queue_bytes > 0 and port.leaving_until_ps == w.run.now_ps:
        packet = w.packets[port.leaving]
        mark(w, port, packet, w.queues[class_row(w, port_id, packet.traffic_class)].size_bytes)


@inlined
def _send_queued(w: World, port_id: int, traffic_class: int) -> None:
    port, queue = w.ports[port_id], w.queues[class_row(w, port_id, traffic_class)]
    packet_id = dequeue(w, port, queue, traffic_class)
    if traffic_class == CONTROL_CLASS:
        transmit(w, port_id, packet_id)
        return
    packet = w.packets[packet_id]
    prefetch(w.packets[max(0, packet.next)], PACKET_LINES)
    port.queue_bytes -= packet.size_bytes
    if packet.ingress >= 0:
        release(w, packet)
    elif packet.ingress == AT_NIC:
        transmit(w, port_id, packet_id)
        return
    _send_data(w, port_id, packet_id, queue.size_bytes)


@inlined
def send_next_frame(w: World, port_id: int) -> int:
    """From a free port. Pause frames go first, then control packets, then the data classes.

    Returns the earliest time for the next.
    """
    port = w.ports[port_id]
    classes = ready_classes(port)
    if w.run.holds_until_sent:
        _mark_at_last_bit(w, port_id)
    if port.pause_sent != port.pause_wanted:
        send_pause_frame(w, port_id)
    elif classes:
        is_contested = classes & (classes - 1) != 0 and w.run.takes_turns
        traffic_class = take_turn(w, port_id, classes) if is_contested else first_class(classes)
        if port.fluid_wait_ps and traffic_class != CONTROL_CLASS:
            due_ps = turn_ps(w, port_id, traffic_class)
            if due_ps > w.run.now_ps:
                return due_ps
        _send_queued(w, port_id, traffic_class)
    return w.run.now_ps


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
def hashed_hop(hop: Hop, route_key: int, switch: int) -> int:
    """Also right for a single choice, and cheaper than a branch that asks."""
    bits = (route_key ^ switch * HASH_FACTOR) * HASH_FACTOR >> 32 & 0xFFFFFFFF
    return hop.next + (bits * hop.choices >> 32)


@inlined
def forward(w: World, ingress_id: int, packet_id: int) -> None:
    packet = w.packets[packet_id]
    hop = w.hops[packet.hop]
    if w.run.routing == ECMP or hop.choices == 1:
        packet.hop = hashed_hop(hop, packet.route_key, w.ports[ingress_id].far_switch)
    else:
        packet.hop = _choose_hop(w, hop)
    port_id = w.hops[packet.hop].port
    port = w.ports[port_id]
    traffic_class = packet.traffic_class
    if traffic_class == CONTROL_CLASS:
        forward_control(w, port_id, packet_id)
        return
    if w.fluid.has_shared_ports:
        w.shared_ports[port_id].joined_bytes += packet.size_bytes
    may_send = not is_paused(port, traffic_class)
    is_free = port.busy_until_ps <= w.run.now_ps and not port.fluid_wait_ps
    if is_free and may_send and not has_frames_to_send(port):
        _send_data(w, port_id, packet_id, 0)
        return
    if packet.buffering >= BOUNDED:
        enqueue_bounded(w, port_id, packet_id)
    elif admit(w, ingress_id, packet):
        note_joining_time(w, packet)
        enqueue_data(w, port_id, packet_id)
    else:
        drop_for_room(w, packet_id)
        return
    if may_send:
        wake_port(w, port_id, w.run.now_ps)
