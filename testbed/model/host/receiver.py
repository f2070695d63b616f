"""The receiving end of a queue pair: first the hooks, then the transport.

A hook, such as `cnp`, gives the sender's controller feedback of its own with `send_back`. It sees
each data packet as it arrived, and each of the queue pair's timers.
"""

from testbed.jit.compiler import inlined
from testbed.model.fabric.packets import free_packet
from testbed.model.fabric.tables import CONTROL_CLASS
from testbed.model.host import cnp
from testbed.model.host.replies import send_back
from testbed.model.tables import World
from testbed.model.transport import kinds as transport


@inlined
def receive_data(w: World, packet_id: int) -> None:
    """The packet becomes its own ACK, which so echoes its mark, time stamp and INT."""
    packet = w.packets[packet_id]
    qp_id = packet.qp
    cnp.on_data(w, qp_id, packet)
    if not transport.on_data(w, qp_id, packet):
        free_packet(w, packet_id)
        return
    if w.run.ack_priority:
        packet.traffic_class = CONTROL_CLASS
    send_back(w, packet_id, w.controllers[w.qps[qp_id].controller].ack_bytes)


@inlined
def on_receiver_timer(w: World, qp_id: int) -> None:
    cnp.on_timer(w, qp_id)
