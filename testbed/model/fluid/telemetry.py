"""INT for streams. Each keeps the figures of its busiest hop."""

from testbed.jit.compiler import inlined, untyped
from testbed.model.fluid.departures import departure_of
from testbed.model.fluid.packet_effects import idle_overlap, queued_packets
from testbed.model.fluid.pressure import TICK_MASK
from testbed.model.fluid.tables import CRUMB_BYTES, FluidPort, Stream
from testbed.model.tables import World


@untyped
def _of_all_classes(w: World, fluid: FluidPort) -> tuple[float, float, float]:
    """INT tells of the whole port: its data in the tick that has ended, in all, and in queues."""
    if not fluid.has_other_classes:
        return fluid.passing, fluid.passed_bytes, fluid.backlog
    passing = passed_bytes = backlog = 0.0
    for level in range(w.fluid.classes):
        other = w.fluid_ports[fluid.port + level * w.fluid.real_ports]
        passing += other.passing * (other.passing_tick == (w.fluid.ticks - 1) & TICK_MASK)
        passed_bytes += other.passed_bytes
        backlog += other.backlog
    return passing, passed_bytes, backlog


@inlined
def note_link_counts(w: World, stream: Stream) -> None:
    """As it falls idle."""
    stream.idle_since_ps = w.run.now_ps
    for index in range(stream.first_hop + 1, stream.first_hop + stream.hops):
        hop = w.stream_hops[index]
        hop.idle_from_bytes = _of_all_classes(w, w.fluid_ports[hop.row])[1]


@inlined
def catch_up_link_count(w: World, stream: Stream) -> None:
    """The ports' counters ran on while it was idle."""
    idle_ticks = int((w.run.now_ps - stream.idle_since_ps) * w.fluid.ticks_per_ps)
    busiest_ticks = stream.earlier_queue_ticks = 0.0
    for index in range(stream.first_hop + 1, stream.first_hop + stream.hops):
        hop = w.stream_hops[index]
        fluid = w.fluid_ports[hop.row]
        _, passed_bytes, backlog = _of_all_classes(w, fluid)
        ack_bytes = w.fluid_ports[fluid.port].ack_load * idle_ticks
        sent_bytes = passed_bytes - hop.idle_from_bytes + ack_bytes
        busiest_ticks = max(busiest_ticks, sent_bytes * fluid.per_capacity)
        stream.earlier_queue_ticks = max(stream.earlier_queue_ticks, backlog * fluid.per_capacity)
    stream.link_count_ticks += min(idle_ticks, busiest_ticks)


@untyped
def _busiest_hop(w: World, stream: Stream) -> tuple[float, float, float]:
    """Its use and the stream's own part of that, as shares of its rate, and its queue in ticks."""
    rtts_per_tick, effects = 1 / w.fluid.ticks_per_rtt, w.fluid.effects
    busiest_id, top, most, second, passing_before = 0, -1.0, 0.0, 0.0, 0.0
    for index in range(stream.first_hop + 1, stream.first_hop + stream.hops):
        hop = w.stream_hops[index]
        fluid = w.fluid_ports[hop.row]
        passing, _, backlog = _of_all_classes(w, fluid)
        load = min(1.0, (passing + w.fluid_ports[fluid.port].ack_load) * fluid.per_capacity)
        score = load + backlog * fluid.per_capacity * rtts_per_tick
        busiest_id, top = index if score > top else busiest_id, max(top, score)
        # Two ports in a row that carry the same flows are idle at the same moments.
        has_own_gaps = min(abs(fluid.passing - passing_before), fluid.passing - hop.output)
        load = min(load, has_own_gaps / CRUMB_BYTES)
        most, second = max(most, load), max(second, min(most, load))
        passing_before = fluid.passing
    hop = w.stream_hops[busiest_id]
    fluid = w.fluid_ports[hop.row]
    passing, _, backlog = _of_all_classes(w, fluid)
    own, most_queued = hop.output * fluid.per_capacity, backlog * fluid.per_capacity
    most = top - most_queued * rtts_per_tick
    if own > 0:
        most += (1 - most) * (1 - idle_overlap(effects, own, 1 - second))
    others = passing * fluid.per_capacity - own
    others_squared = fluid.passing_squares * fluid.per_capacity**2 - own**2
    packets = queued_packets(
        effects, stream, others, others_squared, stream.moving * w.fluid.packets_per_byte
    )
    return most, own, most_queued + packets * w.run.payload_bytes / stream.line_bytes


@inlined
def count_link(w: World, stream: Stream, has_departure: bool) -> None:
    """Other flows use the link all through the tick, and this one only while it departs."""
    load, own_load, queue_ticks = _busiest_hop(w, stream)
    if has_departure:
        departure = departure_of(w, stream, stream.departures - 1)
        others = (load - own_load) * w.fluid.ticks_per_ps
        before, start_ps = stream.link_count_ticks, w.fluid.tick_start_ps
        departure.start_count_ticks = before + others * (departure.start_ps - start_ps)
        departure.end_count_ticks = before + others * (departure.end_ps - start_ps) + own_load
        departure.start_queue_ticks = stream.earlier_queue_ticks
        departure.end_queue_ticks = queue_ticks
    stream.link_count_ticks += load
    stream.earlier_queue_ticks = queue_ticks
