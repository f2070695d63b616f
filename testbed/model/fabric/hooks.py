"""A packet as a controller's hooks see it, and the call to its hook at a switch."""

from testbed.jit.compiler import compiled, inlined
from testbed.jit.numba_internals import address_of, call_address
from testbed.model.events import give_up
from testbed.model.fabric.beside_fluid import all_sent_bytes, whole_queue_bytes
from testbed.model.fabric.tables import DATA, TRIMMED
from testbed.model.tables import NONE, Fault, World
from testbed.units import PS_PER_US


@inlined
def show_packet(w: World, packet_id: int) -> int:
    """Bring up to date what changes on the way, and return the address that hooks are given."""
    packet, shown = w.packets[packet_id], w.headers[packet_id].shown
    shown.marked, shown.trimmed = packet.marked, packet.kind == TRIMMED
    shown.payload_bytes = packet.payload_bytes if packet.kind == DATA else 0
    shown.size_bytes = packet.size_bytes
    w.run.hooked_packet = packet_id
    return address_of(shown)


@compiled
def call_switch_hook(w: World, port_id: int, packet_id: int, class_bytes: int) -> None:
    port, packet, shown = w.ports[port_id], w.packets[packet_id], w.shown_port
    qp = w.qps[packet.qp]
    setup = w.controllers[qp.controller]
    shown.now_us, shown.rate_gbps = w.run.now_ps * (1 / PS_PER_US), port.rate_gbps
    shown.queue_bytes = class_bytes
    shown.total_queue_bytes = whole_queue_bytes(w, port_id, port.queue_bytes)
    shown.sent_bytes, shown.is_last_hop = all_sent_bytes(w, port_id), port.far_switch == NONE
    state = setup.port_states + port_id * setup.port_state_bytes
    arguments = address_of(shown), state, setup.params, show_packet(w, packet_id)
    if not call_address(setup.on_switch, arguments):
        give_up(w, Fault.ON_SWITCH_RAISED.value, packet.qp)
    was_marked, packet.marked = packet.marked, w.headers[packet_id].shown.marked
    if packet.marked and not was_marked:
        qp.counters.marks += 1
        port.marks += 1
