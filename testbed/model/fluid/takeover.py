"""Turning queue pairs back into streams after a spell of packets, each once it has drained."""

import math

from testbed.jit.compiler import compiled
from testbed.model.fabric.beside_fluid import all_sent_bytes
from testbed.model.fluid.activity import fall_idle, wake_stream
from testbed.model.fluid.losses import draw_next_loss
from testbed.model.tables import FLUID, NEVER, World


@compiled
def _take_over(w: World, stream_id: int) -> None:
    stream = w.streams[stream_id]
    qp = w.qps[stream.qp]
    position = qp.receiver.received_bytes
    qp.carrier = FLUID
    qp.sender.next_seq = qp.sender.timer_ps = NEVER  # so that its NIC finds nothing to send
    by_packets = position - stream.handed_over_bytes
    w.fluid.received_bytes += by_packets
    w.fluid.unskipped_bytes += by_packets
    w.job_progress[qp.job].received_bytes += by_packets

    stream.sent = stream.sent_before = stream.last_packet = position
    stream.departed = stream.heard = stream.counted = position
    stream.departures_heard, stream.arrival_ps, stream.marks = stream.departures, NEVER, 0
    stream.awaits_timeout = False
    stream.wait_ps = stream.unheard_hazard = stream.mark_hazard = 0.0
    stream.clock_ps, stream.late_from, stream.loss_known_ps = w.run.now_ps, math.inf, math.inf
    draw_next_loss(stream)
    if stream.is_granted:
        grants = w.grants[stream_id]
        grants.arrived, grants.early_bytes, grants.is_followed = position, 0.0, False
        grants.unasked_from = grants.unasked_until = position
    if stream.hops > 1:
        first_switch = w.fluid_ports[w.stream_hops[stream.first_hop + 1].row].port
        link_count = all_sent_bytes(w, first_switch) + stream.link_count_offset
        stream.link_count_ticks = link_count / stream.line_bytes
    fall_idle(w, stream)
    if qp.sender.posted_bytes > position:
        wake_stream(w, stream_id, position)


@compiled
def take_over(w: World) -> None:
    """Python has stopped their NICs from sending more."""
    for stream_id in range(w.fluid.streams):
        qp = w.qps[w.streams[stream_id].qp]
        if qp.carrier != FLUID and qp.flow.acked_bytes >= qp.flow.sent_bytes:
            _take_over(w, stream_id)
