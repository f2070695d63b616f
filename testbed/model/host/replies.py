"""Packets from a queue pair's receiver to its sender."""

from testbed.jit.compiler import inlined
from testbed.model.fabric.link import send_control
from testbed.model.tables import World


@inlined
def send_back(w: World, packet_id: int, size_bytes: int) -> None:
    """It leaves the NIC before any data, whichever class it has in the switches."""
    packet = w.packets[packet_id]
    packet.size_bytes = size_bytes
    packet.hop = w.qps[packet.qp].ack_hop
    send_control(w, w.hops[packet.hop].port, packet_id)
