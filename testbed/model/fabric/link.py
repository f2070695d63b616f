"""Putting packets on a link."""

from testbed.jit.compiler import inlined
from testbed.model.events import ARRIVAL, PORT_WAKE, emit, set_timer
from testbed.model.fabric.queues import enqueue
from testbed.model.fabric.tables import CONTROL_CLASS, DATA, Hop, Port
from testbed.model.randomness import uniform
from testbed.model.tables import World

_ROUNDING_SLACK = 1e-6  # keeps a product that should be whole from rounding down


@inlined
def port_uniform(port: Port) -> float:
    port.random += 1
    return uniform(0, port.random)


@inlined
def whole_clocks_ps(w: World, clocks: float) -> int:
    return max(1, int(clocks + _ROUNDING_SLACK) * w.run.clock_ps)


@inlined
def wake_port(w: World, port_id: int, time_ps: int) -> None:
    """Have the port look for something to send at `time_ps`, or as soon after as it is free."""
    port = w.ports[port_id]
    time_ps = max(time_ps, port.busy_until_ps)
    if time_ps < port.wake_ps:
        port.wake_ps = time_ps
        set_timer(w, time_ps, PORT_WAKE, port_id)


@inlined
def count_data(hop: Hop, port: Port, job: int, size_bytes: int) -> None:
    hop.sent_bytes += size_bytes
    if port.last_job != job:
        hop.shared_bytes += size_bytes
        hop.rival_job = port.last_job
        port.last_job = job


@inlined
def transmit(w: World, port_id: int, packet_id: int) -> None:
    port = w.ports[port_id]
    packet = w.packets[packet_id]
    port.busy_until_ps = w.run.now_ps + whole_clocks_ps(w, packet.size_bytes * port.clocks_per_byte)
    port.sent_bytes += packet.size_bytes
    if packet.kind == DATA:
        w.run.data_packet_hops += 1
        count_data(w.hops[packet.hop], port, packet.job, packet.size_bytes)
    emit(w, port.busy_until_ps, ARRIVAL, port_id, packet_id)


@inlined
def send_control(w: World, port_id: int, packet_id: int) -> None:
    """Control packets go before data, and are neither paused nor charged to the buffer."""
    port = w.ports[port_id]
    is_next = not port.queued & 1 << CONTROL_CLASS and port.pause_sent == port.pause_wanted
    if is_next and port.busy_until_ps <= w.run.now_ps:
        transmit(w, port_id, packet_id)
    else:
        enqueue(w, port_id, CONTROL_CLASS, packet_id)
        wake_port(w, port_id, w.run.now_ps)
