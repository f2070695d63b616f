"""The receiving end of a stream: a message ends at its own time, not at a tick's."""

from testbed.jit.compiler import compiled, inlined
from testbed.model.events import FLUID_ARRIVAL, set_timer
from testbed.model.fluid.departures import departure_ps
from testbed.model.fluid.tables import Stream
from testbed.model.jobs.transfers import count_progress, pass_on
from testbed.model.tables import FLUID, NEVER, QueuePair, World


@inlined
def _due_ps(w: World, stream: Stream, qp: QueuePair) -> int:
    """When the next milestone is reached. A ring with bytes to spare need not know exactly."""
    transfer = w.transfers[qp.messages.oldest]
    spare_bytes = transfer.lead_bytes - transfer.slice_bytes
    is_last = qp.messages.next_milestone == transfer.base + transfer.size_bytes
    is_timed = is_last or transfer.delay_ps > 0  # its hops' costs can use up the spare bytes
    if not is_timed and spare_bytes > 2 * stream.line_bytes * w.fluid.ticks_per_rtt:
        return 0
    delay_ps = stream.round_trip_ps if transfer.until_acked else stream.one_way_ps
    left_ps = departure_ps(w, stream, float(qp.messages.next_milestone))
    return int(left_ps + delay_ps + stream.straggle_ps) if left_ps else 0


@inlined
def receive(w: World, qp: QueuePair, position: int) -> None:
    new_bytes = position - qp.receiver.received_bytes
    qp.receiver.received_bytes = position
    w.fluid.received_bytes += new_bytes
    if w.fluid.received_bytes >= w.fluid.stop_at_bytes:
        w.run.budget = 0
    count_progress(w, qp.job, new_bytes)


@compiled
def deliver(w: World, stream_id: int) -> None:
    """Pass on the milestones that have arrived, and set a timer for one that is on its way."""
    stream = w.streams[stream_id]
    qp = w.qps[stream.qp]
    if qp.carrier != FLUID:  # it was handed over to packets meanwhile
        return
    while qp.messages.next_milestone <= stream.departed:
        due_ps = _due_ps(w, stream, qp) if stream.arrival_ps == NEVER else stream.arrival_ps
        # A slice that software then holds needs no timer for its arrival, only for its release.
        has_room = qp.delay_line.count < qp.delay_line.capacity
        if due_ps > w.run.now_ps and not (has_room and w.transfers[qp.messages.oldest].delay_ps):
            if stream.arrival_ps == NEVER:
                stream.arrival_ps = due_ps
                set_timer(w, due_ps, FLUID_ARRIVAL, stream_id)
            return
        stream.arrival_ps = NEVER
        receive(w, qp, qp.messages.next_milestone)
        # A plain flow is then over, and its controller with it.
        if w.transfers[qp.messages.oldest].until_acked:
            qp.flow.acked_bytes = qp.receiver.received_bytes
            stream.heard = stream.departed
        w.fluid.late_ps = w.run.now_ps - due_ps if due_ps else 0
        pass_on(w, stream.qp)
        w.fluid.late_ps = 0
    receive(w, qp, int(stream.departed))
