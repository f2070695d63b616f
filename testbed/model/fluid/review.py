"""What changes slowly, and is worked out every few ticks: counters, ACKs' load and round trips."""

import math

from testbed.jit.compiler import compiled, inlined
from testbed.model.fabric.link import count_data
from testbed.model.fluid.activity import set_limit, set_live
from testbed.model.fluid.packet_effects import bunching, draw, wait_variance
from testbed.model.fluid.pools import review_pool
from testbed.model.fluid.tables import REVIEW_TICKS, FluidPort, Stream
from testbed.model.tables import NONE, World

TIMING_REVIEWS = 4  # a path is timed at each of a stream's first so many, and then once in so many


@inlined
def _ack_port(w: World, hop_id: int) -> FluidPort:
    return w.fluid_ports[w.fluid_ports[w.hops[hop_id].port].port]


@compiled
def count_sent(w: World, stream: Stream) -> None:
    qp = w.qps[stream.qp]
    payload_bytes, stream.counted = stream.departed - stream.counted, stream.departed
    wire_bytes = int(payload_bytes * stream.wire_factor)
    load = wire_bytes / REVIEW_TICKS
    if wire_bytes or stream.data_load:
        hop = w.hops[w.stream_hops[stream.first_hop].hop]
        for index in range(stream.first_hop, stream.first_hop + stream.hops):
            fluid = w.fluid_ports[w.fluid_ports[w.stream_hops[index].row].port]
            fluid.data_load += load - stream.data_load
            fluid.sent_bytes += wire_bytes
            if wire_bytes:
                count_data(hop, w.ports[hop.port], qp.job, wire_bytes)
            if hop.choices:  # in a pool, one member stands for all until the next review
                hop = w.hops[hop.next + (int(draw(stream) * hop.choices) if hop.choices > 1 else 0)]
    if stream.is_granted:  # a grant is as large as an ACK
        grants = w.grants[qp.stream]
        payload_bytes, grants.uncounted_bytes = payload_bytes + grants.uncounted_bytes, 0.0
    ack_bytes = int(payload_bytes * w.controllers[qp.controller].ack_bytes / w.run.payload_bytes)
    ack_load = ack_bytes / REVIEW_TICKS
    hop_id = qp.ack_hop
    while hop_id != NONE:
        fluid = _ack_port(w, hop_id)
        hop_id = w.hops[hop_id].next
        fluid.ack_load += ack_load - stream.ack_load
        fluid.sent_bytes += ack_bytes
    stream.data_load, stream.ack_load = load, ack_load


@compiled
def retire(w: World, stream: Stream) -> None:
    """Once its bytes are counted."""
    if stream.data_load > 0:
        count_sent(w, stream)  # which finds nothing more, and so takes its load off the ports
    set_live(w, stream, False)


@inlined
def _time_path(w: World, stream: Stream) -> None:
    """Where nothing queues, a packet or an ACK still waits for the packet under way."""
    wait_ticks = variance = queued_variance = busy_before = straggle_ticks = pool_variance = 0.0
    for index in range(stream.first_hop + 1, stream.first_hop + stream.hops):
        fluid = w.fluid_ports[w.stream_hops[index].row]
        others_load = w.fluid_ports[fluid.port].data_load - stream.data_load
        busy = min(1.0, max(0.0, others_load) * fluid.per_capacity)
        packet_ticks = w.run.payload_bytes * fluid.width * fluid.per_capacity
        pool_variance += fluid.wait_variance
        straggle_ticks += fluid.straggle_ticks
        joining = max(0.0, busy - busy_before)  # those that came by the same link are in line
        queued_variance = max(
            queued_variance, (fluid.users - 1) / fluid.width * wait_variance(1.0) * packet_ticks**2
        )
        packet_ticks *= bunching(joining, fluid.users - 1)
        wait_ticks += joining * packet_ticks / 2
        variance += wait_variance(joining) * packet_ticks**2
        busy_before = busy
    queued_variance = max(0.0, queued_variance - variance)
    hop_id, busy_before = w.qps[stream.qp].ack_hop, 0.0
    while hop_id != NONE:
        fluid = _ack_port(w, hop_id)
        hop_id = w.hops[hop_id].next
        busy = min(1.0, max(0.0, fluid.data_load) * fluid.per_capacity)
        packet_ticks = w.run.payload_bytes * fluid.width * fluid.per_capacity
        # An ACK that has waited for a packet finds all of it ahead on the next link.
        wait_ticks += (busy + min(busy, busy_before)) * packet_ticks / 2
        variance += wait_variance(busy) * packet_ticks**2
        busy_before = busy
    stream.straggle_ps = straggle_ticks * w.fluid.tick_ps
    wait_ticks += stream.straggle_share * straggle_ticks
    queued_variance += (1 - stream.straggle_share) * pool_variance
    stream.round_trip_ps = stream.idle_round_trip_ps + wait_ticks * w.fluid.tick_ps
    stream.round_trip_noise_ps = math.sqrt(variance) * w.fluid.tick_ps
    stream.queued_noise_ps = math.sqrt(variance + queued_variance) * w.fluid.tick_ps


@compiled
def review(w: World) -> None:
    """Update the counters and the load of ACKs, and retire the streams that have gone quiet."""
    fluid = w.fluid
    for index in range(fluid.live_streams):
        count_sent(w, w.streams[w.live_streams[index]])
    kept = 0
    for index in range(fluid.live_streams):
        stream = w.streams[w.live_streams[index]]
        if stream.busy or stream.data_load > 0:
            w.live_streams[kept] = w.live_streams[index]
            kept += 1
        else:
            retire(w, stream)
    fluid.live_streams = kept
    for index in range(fluid.uneven_pools):
        review_pool(w, w.fluid_ports[w.uneven_pools[index]])
    for index in range(kept):
        stream = w.streams[w.live_streams[index]]
        if stream.reviews < TIMING_REVIEWS or stream.reviews % TIMING_REVIEWS == 0:
            set_limit(w, stream)
            _time_path(w, stream)
        stream.reviews += 1
