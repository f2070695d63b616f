"""Turning every stream into packets, with its controller, its place and its queued bytes."""

import math

from testbed.jit.compiler import compiled
from testbed.model.events import QP_TIMER, set_timer
from testbed.model.fabric.beside_fluid import all_sent_bytes, waited_ps
from testbed.model.fabric.buffer import is_pausing
from testbed.model.fabric.link import wake_port
from testbed.model.fabric.queues import class_row, enqueue
from testbed.model.fabric.switch import forward
from testbed.model.fabric.tables import DATA, FIRST_DATA_CLASS
from testbed.model.fluid.activity import fall_idle
from testbed.model.fluid.departures import between
from testbed.model.fluid.levels import empty_levels
from testbed.model.fluid.packet_effects import draw
from testbed.model.fluid.pauses import hold
from testbed.model.fluid.queues import queue_slice, slice_share
from testbed.model.fluid.review import count_sent, retire
from testbed.model.fluid.tables import FluidPort, SliceShare, Stream
from testbed.model.host.nic import offer, pacing_gap_ps
from testbed.model.host.outgoing import new_outgoing
from testbed.model.jobs.transfers import pass_on
from testbed.model.tables import NEVER, NONE, PACKETS, World
from testbed.model.transport import kinds as transport


@compiled
def _restart(w: World, stream: Stream) -> None:
    """What has left the fabric counts as received and acknowledged."""
    qp, now_ps = w.qps[stream.qp], w.run.now_ps
    qp.carrier, stream.handed_over_bytes = PACKETS, qp.receiver.received_bytes
    qp.sender.next_seq = qp.receiver.received_bytes = int(stream.departed)
    qp.flow.acked_bytes = qp.sender.next_seq
    qp.flow.sent_bytes = max(qp.flow.sent_bytes, qp.sender.next_seq)
    qp.pacer.last_size_bytes = w.run.payload_bytes + w.controllers[qp.controller].header_bytes
    qp.pacer.last_sent_ps = min(qp.pacer.last_sent_ps, now_ps)
    transport.restart(w, stream.qp)
    if stream.busy:
        gap_ps = pacing_gap_ps(w, qp.pacer.last_size_bytes, qp.flow.rate_gbps)
        qp.pacer.last_sent_ps = now_ps - int(gap_ps * draw(stream))
    if qp.cnp.due_ps != NEVER:
        qp.cnp.due_ps = max(now_ps, qp.cnp.due_ps)
        set_timer(w, qp.cnp.due_ps, QP_TIMER, stream.qp)
    if stream.hops > 1:
        first_switch = w.fluid_ports[w.stream_hops[stream.first_hop + 1].row].port
        link_count = stream.link_count_ticks * stream.line_bytes
        stream.link_count_offset = link_count - all_sent_bytes(w, first_switch)
    stream.moving = draw(stream)  # from here on, the packets that it is owed in queues


@compiled
def _queue_packet(w: World, hop_id: int, share: SliceShare, arrived_ps: float) -> None:
    stream = w.streams[w.stream_hops[hop_id].stream]
    qp = w.qps[stream.qp]
    depth, came_by = hop_id - stream.first_hop, qp.data_hop
    for _ in range(depth - 1):
        came_by = w.hops[came_by].next + int(draw(stream) * w.hops[came_by].choices)
    # The rest is sent again. INT's queues are short, and its stamps so far cannot be made up.
    is_full = is_pausing(w, w.hops[came_by].port, qp.traffic_class)
    if is_full or stream.telemetry or qp.sender.next_seq >= qp.sender.posted_bytes:
        return
    packet_id = new_outgoing(w, DATA, qp.traffic_class, stream.qp)
    packet = w.packets[packet_id]
    transport.fill_packet(w, stream.qp, packet)
    packet.size_bytes = packet.payload_bytes + w.controllers[qp.controller].header_bytes
    packet.hop = came_by
    travelled_ps = stream.one_way_ps * depth / stream.hops
    packet.sent_ps = int(arrived_ps - share.wait_ps - travelled_ps)
    packet.marked = draw(stream) > math.exp(-share.mark_hazard)
    qp.flow.sent_bytes = max(qp.flow.sent_bytes, qp.sender.next_seq)
    forward(w, w.hops[came_by].port, packet_id)


@compiled
def _take_packets(w: World, fluid: FluidPort) -> int:
    """Those that share its queue, as a chain. They still count in the port and its buffer."""
    traffic_class = FIRST_DATA_CLASS + fluid.level
    queue = w.queues[class_row(w, fluid.port, traffic_class)]
    if queue.head == NONE or not fluid.carries_packets:
        return NONE
    first, queue.head, queue.size_bytes = queue.head, NONE, 0
    w.ports[fluid.port].queued ^= 1 << traffic_class
    return first


@compiled
def _put_back(w: World, fluid: FluidPort, chain: int, until_ps: float) -> int:
    """Those that came until then. Returns the rest."""
    while chain != NONE and w.run.now_ps - waited_ps(w, w.packets[chain]) <= until_ps:
        packet_id, chain = chain, w.packets[chain].next
        enqueue(w, fluid.port, FIRST_DATA_CLASS + fluid.level, packet_id)
        wake_port(w, fluid.port, w.run.now_ps)
    return chain


@compiled
def _fill_queue(w: World, row: int) -> None:
    """Slice by slice, with the streams of each taking turns, and any packets in their places."""
    fluid = w.fluid_ports[row]
    fluid.wait_ps = w.ports[fluid.port].fluid_wait_ps = 0
    slot, chain = fluid.oldest_slot, _take_packets(w, fluid)
    for _ in range(fluid.slices):
        waiting = queue_slice(w, row, slot)
        turns = math.ceil(waiting.left / w.run.payload_bytes)
        for turn in range(turns):
            place = 1 - waiting.left / waiting.size * (1 - turn / turns)
            arrived_ps = between(waiting.start_ps, waiting.end_ps, place)
            chain = _put_back(w, fluid, chain, arrived_ps)
            for index in range(fluid.first_hop, fluid.first_hop + fluid.live_hops):
                live = w.live_hops[index]
                stream = w.streams[live.stream]
                share = slice_share(w, live.stream_hop, slot)
                stream.moving += share.size * stream.payload_share / (turns * w.run.payload_bytes)
                if stream.moving >= 1:
                    stream.moving -= 1
                    _queue_packet(w, live.stream_hop, share, arrived_ps)
        slot = waiting.next_slot
    _put_back(w, fluid, chain, math.inf)


@compiled
def _empty_queue(w: World, row: int) -> None:
    fluid = w.fluid_ports[row]
    for index in range(fluid.first_hop, fluid.first_hop + fluid.live_hops):
        hop_id = w.live_hops[index].stream_hop
        hold(w, w.stream_hops[hop_id], -w.stream_hops[hop_id].backlog)
        slot, w.stream_hops[hop_id].parcels = fluid.oldest_slot, 0
        for _ in range(fluid.slices):
            slice_share(w, hop_id, slot).size = 0.0
            slot = queue_slice(w, row, slot).next_slot
    fluid.backlog = fluid.slices = fluid.used_slots = 0
    if fluid.has_levels:
        empty_levels(w, fluid)


@compiled
def hand_over(w: World) -> None:
    """It leaves no stream live and no fluid queued, so that they can start again."""
    fluid = w.fluid
    for stream_id in range(fluid.streams):
        if w.qps[w.streams[stream_id].qp].carrier != PACKETS:
            _restart(w, w.streams[stream_id])
    # A stream's earliest bytes are at the last of its ports.
    for place in range(64 * fluid.port_words - 1, 64 * fluid.nic_words - 1, -1):
        if w.live_ports[place >> 6] >> (place & 63) & 1:
            _fill_queue(w, w.port_order[place])
            _empty_queue(w, w.port_order[place])
    for index in range(fluid.live_streams):
        stream = w.streams[w.live_streams[index]]
        count_sent(w, stream)
        stream.sent = stream.departed
        fall_idle(w, stream)
        retire(w, stream)
    fluid.live_streams, fluid.busy_streams, fluid.overflows = 0, 0, False
    for stream_id in range(fluid.streams):
        qp_id = w.streams[stream_id].qp
        offer(w, qp_id)
        if w.qps[qp_id].receiver.received_bytes >= w.qps[qp_id].messages.next_milestone:
            pass_on(w, qp_id)
