"""The gate that a controller's window puts on a sender."""

import numpy as np

from ccalgos.interface import Flow
from testbed.jit.compiler import inlined


@inlined
def window_is_open(flow: Flow, in_flight_bytes: int) -> bool:
    """A packet may leave while any of the window is free."""
    return in_flight_bytes < flow.window_bytes


@inlined
def most_in_flight_bytes(flow: Flow) -> float:
    """The payload that full packets have in flight when that gate closes."""
    return np.ceil(flow.window_bytes / flow.payload_bytes) * flow.payload_bytes
