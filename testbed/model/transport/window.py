"""The gate that windows, credit and the receiver's buffer put on a sender."""

import numpy as np

from testbed.jit.compiler import inlined
from testbed.model.tables import QueuePair


@inlined
def allowed_window_bytes(qp: QueuePair) -> float:
    return min(qp.flow.window_bytes, qp.flow.flight_limit_bytes, qp.sender.buffer_bytes)


@inlined
def window_is_open(qp: QueuePair, in_flight_bytes: int) -> bool:
    """A packet may leave while any of the window is free."""
    return in_flight_bytes < allowed_window_bytes(qp)


@inlined
def most_in_flight_bytes(qp: QueuePair) -> float:
    """The payload that full packets have in flight when that gate closes."""
    return np.ceil(allowed_window_bytes(qp) / qp.flow.payload_bytes) * qp.flow.payload_bytes


@inlined
def lacks_credit(qp: QueuePair) -> bool:
    """What is sent again was within the limit once, so only the credit can hold it."""
    flow = qp.flow
    return flow.credit_bytes <= 0 or (
        flow.resend_bytes == 0 and qp.sender.next_seq >= flow.limit_bytes
    )
