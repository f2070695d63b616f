"""Which streams are flowing, and at which ports they meet. Only busy streams cost time."""

from testbed.jit.compiler import compiled, inlined
from testbed.model.events import TICK, set_timer
from testbed.model.fluid.beside_packets import begin_sharing, end_sharing
from testbed.model.fluid.feedback import end_rest
from testbed.model.fluid.grants import tell_of_post
from testbed.model.fluid.pressure import press_nic, set_calm_pressure
from testbed.model.fluid.sending import paced_speed
from testbed.model.fluid.tables import Stream
from testbed.model.fluid.telemetry import catch_up_link_count, note_link_counts
from testbed.model.host.controller import catch_up
from testbed.model.tables import World


@compiled
def schedule_tick(w: World) -> None:
    fluid = w.fluid
    fluid.next_tick_ps = (w.run.now_ps // fluid.tick_ps + 1) * fluid.tick_ps
    set_timer(w, fluid.next_tick_ps, TICK, 0)


@compiled
def set_limit(w: World, stream: Stream) -> None:
    """Ports that a stream has to itself hold no queue; ACKs on them only lower its rate."""
    stream.limit, stream.alone = stream.line_bytes, True
    for index in range(stream.first_hop, stream.first_hop + stream.hops):
        hop = w.stream_hops[index]
        fluid = w.fluid_ports[hop.row]
        stream.alone &= not hop.queues
        set_calm_pressure(w, fluid)
        if fluid.on_nic | (not hop.queues):
            spare = fluid.capacity - w.fluid_ports[fluid.port].ack_load
            stream.limit = min(stream.limit, max(1.0, spare))
    stream.top_speed = stream.limit * stream.payload_share * w.fluid.ticks_per_ps
    stream.send_limit = stream.sent + stream.limit * stream.payload_share


@compiled
def _list_hop(w: World, hop_id: int) -> None:
    """Decide whether a stream can queue at one of its ports."""
    hop = w.stream_hops[hop_id]
    stream, fluid = w.streams[hop.stream], w.fluid_ports[hop.row]
    can_queue = fluid.users > 1 or fluid.can_queue_alone or stream.queues_everywhere
    if hop.queues == (stream.live and (can_queue or hop.backlog > 0)):
        return
    hop.queues = not hop.queues
    w.hop_places[hop_id].place = fluid.place if hop.queues else 64 * w.fluid.port_words
    bit = 1 << (fluid.place & 63)
    if hop.queues:
        if fluid.live_hops == 0:
            if fluid.carries_packets:
                begin_sharing(w, fluid)
            w.live_ports[fluid.place >> 6] |= bit
            # Its first user has not pressed on it for this tick.
            w.pressures[fluid.place].load = fluid.capacity
        place, moved_id = fluid.first_hop + fluid.live_hops, hop_id
        fluid.live_hops += 1
    else:
        fluid.live_hops -= 1
        place, moved_id = hop.live_place, w.live_hops[fluid.first_hop + fluid.live_hops].stream_hop
        if fluid.live_hops == 0:
            fluid.output = fluid.demand = 0.0
            fluid.is_near_pause = False
            if fluid.carries_packets:
                end_sharing(w, fluid)
            w.live_ports[fluid.place >> 6] &= ~bit
    moved, entry = w.stream_hops[moved_id], w.live_hops[place]
    moved.live_place, entry.stream_hop, entry.stream = place, moved_id, moved.stream


@compiled
def relist(w: World, stream: Stream) -> None:
    for index in range(stream.first_hop, stream.first_hop + stream.hops):
        _list_hop(w, index)
    set_limit(w, stream)


@compiled
def set_live(w: World, stream: Stream, live: bool) -> None:
    for index in range(stream.first_hop, stream.first_hop + stream.hops):
        fluid = w.fluid_ports[w.stream_hops[index].row]
        other_id = fluid.users_xor ^ (0 if live else index)
        fluid.users += 1 if live else -1
        fluid.users_xor ^= index
        if fluid.users - live == 1:  # the other stream was alone here, or is now
            _list_hop(w, other_id)
            set_limit(w, w.streams[w.stream_hops[other_id].stream])
    stream.live, stream.reviews = live, 0
    stream.queues_everywhere = stream.is_near_pfc_threshold = False
    relist(w, stream)


@inlined
def fall_idle(w: World, stream: Stream) -> None:
    stream.busy, stream.moving = False, 0.0
    if stream.telemetry:
        note_link_counts(w, stream)


@inlined
def _make_busy(w: World, stream_id: int) -> None:
    stream = w.streams[stream_id]
    if not stream.live:
        set_live(w, stream, True)
        w.live_streams[w.fluid.live_streams] = stream_id
        w.fluid.live_streams += 1
        if w.fluid.next_tick_ps == 0:
            schedule_tick(w)
    w.busy_streams[w.fluid.busy_streams] = stream_id
    w.fluid.busy_streams += 1
    stream.busy, stream.report_due_ps, stream.earlier_wait_ps = True, 0.0, 0.0
    for index in range(stream.first_hop + 1, stream.first_hop + stream.hops):
        stream.earlier_wait_ps += w.fluid_ports[w.stream_hops[index].row].wait_ps
    if stream.telemetry:
        catch_up_link_count(w, stream)
    end_rest(stream)
    catch_up(w, stream.qp, max(w.run.now_ps, w.qps[stream.qp].last_feedback_ps))


@compiled
def wake_stream(w: World, stream_id: int, posted_before: int) -> None:
    """Its queue pair has new bytes to send."""
    stream = w.streams[stream_id]
    qp, now_ps = w.qps[stream.qp], w.run.now_ps
    if not stream.busy:
        _make_busy(w, stream_id)
    if stream.is_granted:
        tell_of_post(w, stream, posted_before)
    stream.end_ps = w.fluid.next_tick_ps
    if stream.awaits_timeout:  # these bytes bring a NACK instead
        stream.awaits_timeout = False
        stream.clock_ps = stream.loss_known_ps = min(stream.clock_ps, now_ps + stream.round_trip_ps)
    if stream.sent >= posted_before:
        stream.clock_ps, stream.last_packet = max(stream.clock_ps, now_ps), posted_before
        if stream.backlog == 0:
            stream.start_ps = min(now_ps, stream.end_ps - 1)
            stream.haste = w.fluid.tick_ps / (stream.end_ps - stream.start_ps)
        press_nic(w, stream, paced_speed(stream, qp))
    elif posted_before - paced_speed(stream, qp) * (now_ps - stream.late_ps) < stream.late_from:
        stream.late_from, stream.late_ps = posted_before, now_ps
    whole_packets = (qp.sender.posted_bytes - 1 - int(stream.last_packet)) // w.run.payload_bytes
    stream.last_packet += whole_packets * w.run.payload_bytes
