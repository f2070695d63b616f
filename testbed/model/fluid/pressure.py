"""Finding the few ports that a tick must serve.

Each stream adds what it brings to a sum for each port that it shares. Most ports can send all of
that, and need no more work. The sums have small tables of their own, which stay in the cache.
"""

import numpy as np

from testbed.jit.compiler import inlined
from testbed.model.fluid.tables import FluidPort, Stream
from testbed.model.tables import World

TICK_MASK = (1 << 31) - 1
CALM_NIC_SHARE = 0.9  # leaves room for rates to rise within a tick
ALWAYS = -1.0  # below any pressure


@inlined
def set_calm_pressure(w: World, fluid: FluidPort) -> None:
    spare = fluid.capacity - w.fluid_ports[fluid.port].ack_load
    needs_serving = (fluid.slices > 0) | fluid.is_near_pause | fluid.is_always_served
    calm = spare * CALM_NIC_SHARE if fluid.on_nic else spare
    w.pressures[fluid.place].calm = ALWAYS if needs_serving else calm


@inlined
def press_nic(w: World, stream: Stream, speed: float) -> None:
    """For the coming tick. One stream alone cannot crowd it, since its own limit holds it."""
    pressure = w.pressures[w.hop_places[stream.first_hop].place]
    pressure.load += min(speed * stream.wire_factor * w.fluid.tick_ps, max(0.0, pressure.calm))


@inlined
def add_passing(w: World, fluid: FluidPort, change: float, squares_change: float) -> None:
    tick = w.fluid.ticks & TICK_MASK
    kept, fluid.passing_tick = fluid.passing_tick == tick, tick
    fluid.passing = fluid.passing * kept + change
    fluid.passing_squares = fluid.passing_squares * kept + squares_change
    fluid.passed_bytes += change


@inlined
def _count_passing(w: World, stream: Stream, from_hop: int, moving: float) -> None:
    """In whole bytes, so that no sum depends on the streams' order and equal ports stay equal."""
    moving, before = np.rint(moving), np.rint(stream.moving)
    for index in range(from_hop, stream.first_hop + stream.hops):
        hop = w.stream_hops[index]
        hop.output = moving
        add_passing(w, w.fluid_ports[hop.row], moving - before, moving**2 - before**2)


@inlined
def set_moving(w: World, stream: Stream, hop_id: int, moving: float) -> None:
    """So much of the stream gets through this one of its hops, and reaches the later ones."""
    if w.run.telemetry_stride:
        _count_passing(w, stream, max(hop_id, stream.first_hop + 1), moving)
    change, stream.moving = (moving - stream.moving) * stream.haste, moving
    index, end = hop_id + 1, stream.first_hop + stream.hops
    while index < end:
        w.pressures[w.hop_places[index].place].load += change
        index += 1
