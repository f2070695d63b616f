"""Packets at a port that fast-forwarded bytes use too. See `fluid.beside_packets` for their side.

Both stand in one queue, which fluid works out at each tick. A packet leaves once it has waited as
long as the bytes at the head of that queue.
"""

from testbed.jit.compiler import compiled, inlined
from testbed.model.fabric.queues import class_row
from testbed.model.fabric.tables import Packet
from testbed.model.tables import World

CLOCK_SHIFT, CLOCK_MASK = 10, (1 << 31) - 1  # a packet has room for two seconds in nanoseconds


@inlined
def note_joining_time(w: World, packet: Packet) -> None:
    packet.previous = w.run.now_ps >> CLOCK_SHIFT & CLOCK_MASK


@inlined
def waited_ps(w: World, packet: Packet) -> int:
    return ((w.run.now_ps >> CLOCK_SHIFT) - packet.previous & CLOCK_MASK) << CLOCK_SHIFT


@compiled
def turn_ps(w: World, port_id: int, traffic_class: int) -> int:
    """Now, if the packet at the head may leave. Else when to ask again."""
    head = w.packets[w.queues[class_row(w, port_id, traffic_class)].head]
    left_ps = w.ports[port_id].fluid_wait_ps - waited_ps(w, head)
    if left_ps < 1 << CLOCK_SHIFT:
        return w.run.now_ps
    return w.run.now_ps + min(left_ps, max(0, w.fluid.next_tick_ps - w.run.now_ps) + 1)


@inlined
def whole_queue_bytes(w: World, port_id: int, packet_bytes: int) -> int:
    if w.ports[port_id].fluid_wait_ps:
        return max(packet_bytes, w.shared_ports[port_id].queue_bytes)
    return packet_bytes


@inlined
def fluid_sent_bytes(w: World, port_id: int) -> float:
    shared = w.shared_ports[port_id]
    return shared.fluid_bytes + shared.fluid_speed * (w.run.now_ps - shared.since_ps)


@inlined
def all_sent_bytes(w: World, port_id: int) -> int:
    """The port's running total, as INT and hooks see it."""
    fluid_bytes = int(fluid_sent_bytes(w, port_id)) if w.fluid.has_shared_ports else 0
    return w.ports[port_id].sent_bytes + fluid_bytes
