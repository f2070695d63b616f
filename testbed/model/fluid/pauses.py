"""What a port may send in a tick: its rate, less ACKs and packets, and less PFC's pauses."""

from testbed.jit.compiler import compiled, inlined
from testbed.model.fabric.buffer import pfc_threshold_bytes
from testbed.model.fabric.tables import LOSSY
from testbed.model.fluid.beside_packets import bypassed_bytes
from testbed.model.fluid.classes import class_capacity
from testbed.model.fluid.packet_effects import draw
from testbed.model.fluid.pressure import set_calm_pressure
from testbed.model.fluid.tables import CRUMB_BYTES, FluidPort, StreamHop
from testbed.model.tables import World
from testbed.units import PS_PER_BYTE_AT_1_GBPS

PFC_GAIN = 0.5  # of the distance to the threshold, per tick; ports share it, so 1 would overshoot
WATCHED_TICKS = (
    4  # at its rate; so far from the threshold, a port cannot be paused in the next tick
)


@inlined
def pause_threshold_bytes(w: World, fluid: FluidPort) -> float:
    switch = w.switches[fluid.far_switch]
    free, shift = switch.shared_free_bytes - switch.fluid_bytes, w.ports[fluid.port].threshold_shift
    return fluid.width * (w.run.reserve_bytes + pfc_threshold_bytes(int(free), shift))


@inlined
def hold(w: World, hop: StreamHop, change: float) -> None:
    change = -hop.backlog if hop.backlog + change < CRUMB_BYTES else change
    hop.backlog += change
    w.streams[hop.stream].backlog += change
    ingress = w.fluid_ports[hop.ingress]
    ingress.held += change
    w.switches[ingress.far_switch].fluid_bytes += change * ingress.switch_share


@inlined
def _is_near_pause(w: World, fluid: FluidPort) -> bool:
    is_shared = fluid.buffering <= LOSSY and fluid.held > CRUMB_BYTES
    return is_shared and fluid.held + WATCHED_TICKS * fluid.capacity > pause_threshold_bytes(
        w, fluid
    )


@inlined
def unwatched_bytes(w: World, egress: FluidPort) -> float:
    """What any ingress of this port's switch may hold, and be far from its threshold."""
    ingress = w.fluid_ports[w.stream_hops[w.live_hops[egress.first_hop].stream_hop].ingress]
    switch, fluid = w.switches[ingress.far_switch], w.fluid
    least = pfc_threshold_bytes(
        int(switch.shared_free_bytes - switch.fluid_bytes), fluid.most_shift
    )
    return min(least / 2, least - WATCHED_TICKS * fluid.most_capacity)


@compiled
def watch_for_pauses(w: World, hop: StreamHop) -> None:
    """From now on the port that feeds this hop may have to be served, however little it carries."""
    fluid = w.fluid_ports[hop.ingress]
    w.streams[hop.stream].is_near_pfc_threshold |= 2 * hop.backlog > pause_threshold_bytes(w, fluid)
    if fluid.live_hops and not fluid.is_near_pause and _is_near_pause(w, fluid):
        fluid.is_near_pause, fluid.held_before = True, fluid.held
        fluid.output = fluid.output if fluid.is_always_served else fluid.capacity
        set_calm_pressure(w, fluid)


@inlined
def _swing_bytes(w: World, fluid: FluidPort) -> float:
    """The far switch's share swings round its threshold, since pauses take a round trip."""
    port = w.ports[fluid.port]
    return 2 * port.delay_ps * port.rate_gbps / PS_PER_BYTE_AT_1_GBPS + w.run.resume_offset_bytes


@compiled
def _count_pauses(w: World, fluid: FluidPort, open_share: float) -> None:
    """An estimate: one pause for each swing."""
    fluid.pauses += fluid.capacity * open_share * (1 - open_share) / _swing_bytes(w, fluid)
    whole = int(fluid.pauses)
    fluid.pauses -= whole
    port = w.ports[w.pool_members[fluid.first_member + w.fluid.ticks % fluid.width].port]
    port.pauses += whole
    port.paused_ps += int((1 - open_share) * w.fluid.tick_ps * fluid.width)
    user = w.live_hops[fluid.first_hop + w.fluid.ticks % fluid.live_hops]
    w.qps[w.streams[user.stream].qp].counters.pauses += whole


@inlined
def call_for_packets(w: World) -> None:
    if not w.fluid.overflows:
        w.fluid.overflows, w.run.budget = True, 0


@compiled
def _unpaused(w: World, fluid: FluidPort, capacity: float, demand: float) -> float:
    """PFC holds what the far switch keeps near its threshold."""
    drained = fluid.output - (fluid.held - fluid.held_before)
    room = pause_threshold_bytes(w, fluid) - fluid.held
    fluid.held_before, fluid.is_near_pause = fluid.held, _is_near_pause(w, fluid)
    if not fluid.is_near_pause:
        return capacity
    if fluid.buffering == LOSSY:
        if room < 0:
            call_for_packets(w)
        return capacity
    if drained + PFC_GAIN * room < capacity:  # at any moment, it is somewhere in its swing
        user = w.streams[w.live_hops[fluid.first_hop].stream]
        room += _swing_bytes(w, fluid) * (draw(user) - 0.5)
    allowed = max(0.0, drained + PFC_GAIN * room)
    if allowed >= min(capacity, demand):
        return capacity
    _count_pauses(w, fluid, allowed / capacity)
    return allowed


@inlined
def data_capacity(w: World, fluid: FluidPort, from_ps: float, demand: float) -> float:
    """From `from_ps` to the tick's end."""
    capacity = fluid.capacity - w.fluid_ports[fluid.port].ack_load
    if fluid.carries_packets:
        capacity -= bypassed_bytes(w, fluid)
    if fluid.has_other_classes:
        capacity = class_capacity(w, fluid, capacity, demand)
    capacity = max(0.0, capacity) * (w.run.now_ps - from_ps) * w.fluid.ticks_per_ps
    return _unpaused(w, fluid, capacity, demand) if fluid.is_near_pause else capacity
