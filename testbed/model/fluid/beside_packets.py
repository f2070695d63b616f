"""Fluid at a port that packets use too. Their data joins its queue, as one more stream's would."""

from testbed.jit.compiler import compiled, inlined
from testbed.model.fabric.beside_fluid import fluid_sent_bytes
from testbed.model.fluid.pressure import add_passing
from testbed.model.fluid.tables import FluidPort
from testbed.model.tables import World


@inlined
def bypassed_bytes(w: World, fluid: FluidPort) -> int:
    """Since the last call: control packets, and all that a NIC sends. They go first."""
    port, shared = w.ports[fluid.port], w.shared_ports[fluid.port]
    before = shared.counted_bypass_bytes
    shared.counted_bypass_bytes = port.sent_bytes - (shared.joined_bytes - port.queue_bytes)
    return shared.counted_bypass_bytes - before


@inlined
def joined_bytes(w: World, fluid: FluidPort) -> int:
    """Of data packets, since the last call."""
    shared = w.shared_ports[fluid.port]
    before, shared.counted_bytes = shared.counted_bytes, shared.joined_bytes
    return shared.joined_bytes - before


@inlined
def _set_fluid_output(w: World, fluid: FluidPort, output: float) -> None:
    shared = w.shared_ports[fluid.port]
    shared.fluid_bytes, shared.since_ps = fluid_sent_bytes(w, fluid.port), w.run.now_ps
    shared.fluid_speed, shared.queue_bytes = output * w.fluid.ticks_per_ps, int(fluid.backlog)
    w.ports[fluid.port].fluid_wait_ps = int(fluid.wait_ps)


@compiled
def tell_each_other(w: World, fluid: FluidPort, users: int) -> None:
    """Once the port is served. Packets go by these figures until the next tick."""
    output = 0.0
    for index in range(users):
        output += w.streams[w.busy_hops[index].stream].moving
    _set_fluid_output(w, fluid, output + fluid.ack_load)
    if w.run.telemetry_stride:
        add_passing(w, fluid, float(int(max(0.0, fluid.output - output))), 0.0)


@compiled
def begin_sharing(w: World, fluid: FluidPort) -> None:
    """Of the packets that came meanwhile, only those that still wait concern fluid."""
    bypassed_bytes(w, fluid)
    shared = w.shared_ports[fluid.port]
    shared.counted_bytes = shared.joined_bytes - w.ports[fluid.port].queue_bytes


@compiled
def end_sharing(w: World, fluid: FluidPort) -> None:
    """No stream is left, so the packets' own queue is the whole."""
    fluid.backlog = fluid.wait_ps = 0.0
    fluid.slices = fluid.used_slots = 0
    _set_fluid_output(w, fluid, 0.0)
