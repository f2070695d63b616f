"""Messages on queue pairs: posted as their feeders allow, finished in order."""

from testbed.jit.compiler import compiled
from testbed.model.control import start_controller
from testbed.model.fluid.activity import wake_stream
from testbed.model.nic import offer
from testbed.model.server_link import copy_next_slice
from testbed.model.tables import FLUID, NEVER, NONE, SERVER_LINK, QueuePair, Transfer, World
from testbed.model.tasks import finish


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
    before = qp.posted_bytes
    while qp.posting != NONE:
        transfer = w.transfers[qp.posting]
        allowed_bytes = _allowed_bytes(w, transfer)
        qp.posted_bytes = max(qp.posted_bytes, transfer.base + allowed_bytes)
        if allowed_bytes < transfer.size_bytes:
            break
        qp.posting = transfer.next
    if qp.posted_bytes == before:
        return
    if qp.transport == SERVER_LINK:
        copy_next_slice(w, qp_id, True)
    elif qp.transport == FLUID:
        wake_stream(w, qp.stream, before)
    else:
        offer(w, qp_id)


@compiled
def _set_milestone(w: World, qp: QueuePair) -> None:
    qp.next_milestone = NEVER
    if qp.oldest != NONE:
        transfer = w.transfers[qp.oldest]
        next_slice = transfer.passed_on_bytes + transfer.slice_bytes
        qp.next_milestone = transfer.base + min(next_slice, transfer.size_bytes)


@compiled
def start_transfer(w: World, transfer_id: int) -> None:
    transfer = w.transfers[transfer_id]
    qp = w.qps[transfer.qp]
    if not qp.started and qp.transport != SERVER_LINK:
        start_controller(w, transfer.qp)
    transfer.base = qp.queued_bytes
    transfer.next = NONE
    qp.queued_bytes += transfer.size_bytes
    if qp.oldest == NONE:
        qp.oldest = transfer_id
        _set_milestone(w, qp)
    else:
        w.transfers[qp.newest].next = transfer_id
    qp.newest = transfer_id
    if qp.posting == NONE:
        qp.posting = transfer_id
    _post(w, transfer.qp)


@compiled
def pass_on(w: World, qp_id: int) -> None:
    """The queue pair reached its milestone: feed later transfers, and finish whole ones."""
    qp = w.qps[qp_id]
    while qp.received_bytes >= qp.next_milestone:
        transfer = w.transfers[qp.oldest]
        done_bytes = qp.received_bytes - transfer.base
        if done_bytes < transfer.size_bytes:
            transfer.passed_on_bytes = done_bytes - done_bytes % transfer.slice_bytes
        elif transfer.until_acked and qp.flow.acked_bytes < transfer.base + transfer.size_bytes:
            return
        else:
            transfer.passed_on_bytes = 0
            qp.oldest = transfer.next
            finish(w, transfer.task)
        _set_milestone(w, qp)
        for index in range(transfer.first_fed, transfer.first_fed + transfer.fed):
            _post(w, w.transfers[w.feeds[index]].qp)
