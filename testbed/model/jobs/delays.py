"""Slices that have arrived, held for the time that software takes before anything can use them."""

from testbed.jit.compiler import compiled, inlined
from testbed.model.events import QP_TIMER, set_timer
from testbed.model.jobs.tables import DelayLine, HeldSlice
from testbed.model.tables import NEVER, World


@inlined
def _slot(w: World, line: DelayLine, age: int) -> HeldSlice:
    return w.held_slices[line.first + (line.oldest + age) % line.capacity]


@compiled
def arm_for_oldest(w: World, qp_id: int) -> None:
    line = w.qps[qp_id].delay_line
    if line.count and line.timer_ps == NEVER:
        line.timer_ps = _slot(w, line, 0).due_ps
        set_timer(w, line.timer_ps, QP_TIMER, qp_id)


@compiled
def hold(w: World, qp_id: int, transfer_id: int, done_bytes: int) -> None:
    """The line must have room."""
    line = w.qps[qp_id].delay_line
    held = _slot(w, line, line.count)
    # Fluid may learn of an arrival early, or late, when the delay has run in part.
    held.due_ps = w.run.now_ps + max(1, w.transfers[transfer_id].delay_ps - w.fluid.late_ps)
    held.transfer, held.done_bytes = transfer_id, done_bytes
    line.count += 1
    arm_for_oldest(w, qp_id)


@inlined
def is_oldest_due(w: World, line: DelayLine) -> bool:
    return line.count > 0 and _slot(w, line, 0).due_ps <= w.run.now_ps


@inlined
def take_oldest(w: World, line: DelayLine) -> HeldSlice:
    held = _slot(w, line, 0)
    line.oldest = (line.oldest + 1) % line.capacity
    line.count -= 1
    return held
