"""Fast-forwarded traffic from one plan to the next, which may choose other streams and ticks.

A stream stops at what has arrived, keeps its controller, and goes on from there at the same
instant. What it had in the fabric is sent again, which costs its links about one round trip.
"""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.cluster.carrying.rows import RowMap
from testbed.errors import SimulationError
from testbed.jit.compiler import entry_point, in_python
from testbed.model import events
from testbed.model.fluid.tables import TO_FLUID, TO_PACKETS
from testbed.model.step import step
from testbed.model.tables import FLUID, NONE, PACKETS
from testbed.plan.world import Plan
from testbed.simulation.spells import HOLD_PS

_KEPT_FIELDS = ("link_count_offset", "mark_random", "phase_key", "hazard_to_mark")


def _change_now(plan: Plan, change: int) -> NDArray[Any]:
    """A tick in which nothing flows, for the change of mode at its end. Returns its events."""
    world = plan.world
    run, fluid = world["run"], world["fluid"]
    waiting = world["outbox"][: run["outbox_count"]].copy()
    fluid["change"], fluid["next_tick_ps"] = change, run["now_ps"]
    tick = in_python(events.event_code)(events.TICK, 0, 0)
    call = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(entry_point(step).address)
    if not call(world.address, int(run["now_ps"]), tick):
        raise SimulationError("the model failed; please report this with the scenario")
    emitted = world["outbox"][: run["outbox_count"]].copy()
    world["outbox"][: len(waiting)], run["outbox_count"] = waiting, len(waiting)
    return emitted


def stop_streams(plan: Plan) -> NDArray[Any]:
    """Leaves them as queue pairs of packets with none in flight. Returns the events of that."""
    world = plan.world
    qps, streams = world["qps"], world["streams"]
    if not len(streams):
        return world["outbox"][:0]
    is_fluid = qps["carrier"][streams["qp"]] == FLUID
    own = streams["qp"][is_fluid]
    arrived_bytes = qps["receiver"]["received_bytes"][own]
    streams["departed"][is_fluid] = qps["flow"]["sent_bytes"][own] = arrived_bytes
    world["fluid"]["live_streams"] = world["fluid"]["busy_streams"] = world["live_ports"][:] = 0
    world["switches"]["fluid_bytes"] = world["ports"]["fluid_wait_ps"] = 0
    held_ps = qps["pacer"]["last_sent_ps"]
    held_ps[:] = np.minimum(held_ps, world["run"]["now_ps"])
    return _change_now(plan, TO_PACKETS)


def resume_streams(old: Plan, new: Plan, qps: RowMap) -> None:
    """Streams with packets in flight are held, and `Spells.drain` then makes them fluid."""
    world = new.world
    rows, streams = world["qps"], world["streams"]
    carried = qps[qps != NONE]
    own = carried[rows["stream"][carried] != NONE]
    if not len(own):
        return
    rows["carrier"][own] = PACKETS
    streams["handed_over_bytes"][rows["stream"][own]] = rows["receiver"]["received_bytes"][own]
    later = qps[old.world["streams"]["qp"]]
    goes_on = (later != NONE) & (rows["stream"][later] != NONE)
    for name in _KEPT_FIELDS:
        streams[name][rows["stream"][later[goes_on]]] = old.world["streams"][name][goes_on]
    for time_ps, code in _change_now(new, TO_FLUID).tolist():
        new.post(time_ps, code >> events.KIND_SHIFT, in_python(events.subject_of)(code))
    draining = own[rows["carrier"][own] != FLUID]
    rows["pacer"]["last_sent_ps"][draining] = world["run"]["now_ps"] + HOLD_PS
