"""Messages on queue pairs: posted as their feeders allow, finished in order."""

from testbed.jit.compiler import compiled, inlined
from testbed.model.fluid.activity import wake_stream
from testbed.model.host.controller import start_controller
from testbed.model.host.nic import offer
from testbed.model.host.server_link import copy_next_slice
from testbed.model.jobs.delays import arm_for_oldest, hold, is_oldest_due, take_oldest
from testbed.model.jobs.tables import LOCKSTEP, MOVED, Transfer
from testbed.model.jobs.tasks import finish, poke
from testbed.model.tables import FLUID, NEVER, NONE, PACKETS, SERVER_LINK, QueuePair, World


@compiled
def _allowed_bytes(w: World, transfer: Transfer) -> int:
    this_pass = w.tasks[transfer.task].finished
    allowed_bytes = transfer.size_bytes
    for index in range(transfer.first_feeder, transfer.first_feeder + transfer.feeders):
        feeder = w.transfers[w.feeds[index]]
        if w.tasks[feeder.task].finished <= this_pass:
            allowed_bytes = min(allowed_bytes, transfer.lead_bytes + feeder.passed_on_bytes)
    return allowed_bytes


@compiled
def _post(w: World, qp_id: int) -> None:
    qp = w.qps[qp_id]
    before = qp.sender.posted_bytes
    while qp.messages.posting != NONE:
        transfer = w.transfers[qp.messages.posting]
        allowed_bytes = _allowed_bytes(w, transfer)
        qp.sender.posted_bytes = max(qp.sender.posted_bytes, transfer.base + allowed_bytes)
        if allowed_bytes < transfer.size_bytes:
            break
        qp.messages.posting = transfer.next
    if qp.sender.posted_bytes == before:
        return
    if qp.carrier == SERVER_LINK:
        copy_next_slice(w, qp_id, True)
    elif qp.carrier == FLUID:
        wake_stream(w, qp.stream, before)
    else:
        offer(w, qp_id)


@compiled
def _set_milestone(w: World, qp: QueuePair) -> None:
    qp.messages.next_milestone = NEVER
    if qp.messages.oldest != NONE:
        transfer = w.transfers[qp.messages.oldest]
        next_slice = qp.messages.arrived_bytes + transfer.slice_bytes
        qp.messages.next_milestone = transfer.base + min(next_slice, transfer.size_bytes)


@compiled
def start_transfer(w: World, transfer_id: int) -> None:
    transfer = w.transfers[transfer_id]
    qp = w.qps[transfer.qp]
    if not qp.started and qp.carrier != SERVER_LINK:
        start_controller(w, transfer.qp)
    qp.sender.buffer_bytes = transfer.buffer_bytes
    transfer.base = qp.messages.queued_bytes
    transfer.next = NONE
    qp.messages.queued_bytes += transfer.size_bytes
    if qp.messages.oldest == NONE:
        qp.messages.oldest = transfer_id
        _set_milestone(w, qp)
    else:
        w.transfers[qp.messages.newest].next = transfer_id
    qp.messages.newest = transfer_id
    if qp.messages.posting == NONE:
        qp.messages.posting = transfer_id
    _post(w, transfer.qp)


@compiled
def _release(w: World, transfer_id: int, done_bytes: int) -> None:
    """Feed later transfers, and finish a whole one."""
    transfer = w.transfers[transfer_id]
    transfer.passed_on_bytes = done_bytes
    if done_bytes == transfer.size_bytes:
        transfer.passed_on_bytes = 0
        task = w.tasks[transfer.task]
        if task.kind == LOCKSTEP:
            w.gangs[task.rank].phase = MOVED
            poke(w, transfer.task)
        else:
            finish(w, transfer.task)
    for index in range(transfer.first_fed, transfer.first_fed + transfer.fed):
        _post(w, w.transfers[w.feeds[index]].qp)


@compiled
def _release_oldest_held(w: World, qp_id: int) -> None:
    held = take_oldest(w, w.qps[qp_id].delay_line)
    _release(w, held.transfer, held.done_bytes)


@inlined
def count_progress(w: World, job: int, new_bytes: int) -> None:
    """For the audit of fast-forward."""
    progress = w.job_progress[job]
    progress.received_bytes += new_bytes
    if progress.received_bytes >= progress.watched_bytes:
        progress.watched_bytes, progress.reached_ps = NEVER, w.run.now_ps
        w.run.budget = 0


@compiled
def pass_on(w: World, qp_id: int) -> None:
    """The queue pair reached its milestone."""
    qp = w.qps[qp_id]
    if qp.carrier != SERVER_LINK:
        w.jobs[qp.job].milestone_ps = w.run.now_ps
    while qp.receiver.received_bytes >= qp.messages.next_milestone:
        transfer_id = qp.messages.oldest
        transfer = w.transfers[transfer_id]
        done_bytes = min(qp.receiver.received_bytes - transfer.base, transfer.size_bytes)
        before = qp.messages.arrived_bytes
        if done_bytes < transfer.size_bytes:
            done_bytes -= done_bytes % transfer.slice_bytes
            qp.messages.arrived_bytes = done_bytes
        elif transfer.until_acked and qp.flow.acked_bytes < transfer.base + transfer.size_bytes:
            return
        else:
            qp.messages.arrived_bytes = 0
            qp.messages.oldest = transfer.next
        _set_milestone(w, qp)
        may_meet_fluid = w.fluid.has_shared_ports and qp.carrier == PACKETS
        if may_meet_fluid and w.job_progress[qp.job].is_of_packets:
            count_progress(w, qp.job, done_bytes - before)
        if transfer.delay_ps == 0:
            _release(w, transfer_id, done_bytes)
            continue
        if qp.delay_line.count == qp.delay_line.capacity:  # one slice is early, and none is lost
            _release_oldest_held(w, qp_id)
        hold(w, qp_id, transfer_id, done_bytes)


@compiled
def on_delay_over(w: World, qp_id: int) -> None:
    line = w.qps[qp_id].delay_line
    line.timer_ps = NEVER
    while is_oldest_due(w, line):
        _release_oldest_held(w, qp_id)
    arm_for_oldest(w, qp_id)


@compiled
def on_slice_copied(w: World, qp_id: int) -> None:
    """The server link has delivered what it was given."""
    qp = w.qps[qp_id]
    qp.receiver.received_bytes = qp.flow.acked_bytes = qp.sender.next_seq
    pass_on(w, qp_id)
    qp.server_link.due_ps = NEVER
    copy_next_slice(w, qp_id, False)
