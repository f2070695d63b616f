"""Events. Simultaneous ones run in order of (kind, subject), never of insertion.

A code is `kind | subject | tag`. The tag is the packet, or a serial number that makes it unique.
"""

from testbed.jit.compiler import inlined
from testbed.model.tables import World

TAG_BITS = 24
SUBJECT_BITS = 25
KIND_BITS = 4
KIND_SHIFT = TAG_BITS + SUBJECT_BITS
CODE_BITS = KIND_SHIFT + KIND_BITS
TAG_MASK = (1 << TAG_BITS) - 1
SUBJECT_MASK = (1 << SUBJECT_BITS) - 1

FOREIGN = 0  # an ns-3 event that is not the model's
CHECKPOINT = 1  # return to Python
ARRIVAL = 2  # of a packet, by port; emitted for its last bit's departure, the link adds its delay
PORT_WAKE = 3
QP_TIMER = 4
TASK_TIMER = 5
TICK = 6
CORRUPTED = 7  # delivered in place of ARRIVAL
FLUID_ARRIVAL = 8  # of a message or slice, by stream


@inlined
def event_code(kind: int, subject: int, tag: int) -> int:
    return kind << KIND_SHIFT | subject << TAG_BITS | tag


@inlined
def subject_of(code: int) -> int:
    return code >> TAG_BITS & SUBJECT_MASK


@inlined
def emit(w: World, time_ps: int, kind: int, subject: int, tag: int) -> None:
    event = w.outbox[w.run.outbox_count]
    event.time_ps = time_ps
    event.code = event_code(kind, subject, tag)
    w.run.outbox_count += 1


@inlined
def set_timer(w: World, time_ps: int, kind: int, subject: int) -> None:
    """Timers are never cancelled: a handler ignores one whose time its subject no longer holds."""
    w.run.serial += 1
    emit(w, time_ps, kind, subject, w.run.serial & TAG_MASK)


@inlined
def give_up(w: World, fault: int, qp_id: int) -> None:
    if w.run.fault == 0:
        w.run.fault = fault
        w.run.fault_subject = qp_id
    w.run.budget = 0
