"""What rate-based controllers share."""

import math
from typing import Protocol

from ccalgos.interface import BYTES_PER_US_PER_GBPS, Flow


class HasMinRate(Protocol):
    min_rate_gbps: float


def bounded(flow: Flow, params: HasMinRate, rate_gbps: float) -> float:
    return min(flow.line_rate_gbps, max(params.min_rate_gbps, rate_gbps))


def set_rate_and_window(flow: Flow, rate_gbps: float) -> None:
    """Pace at this rate, with a window of what it sends in the fabric's longest base RTT."""
    flow.rate_gbps = rate_gbps
    flow.window_bytes = rate_gbps * BYTES_PER_US_PER_GBPS * flow.max_base_rtt_us
    if flow.flight_limit_bytes < math.inf:  # else the window would hide what +mlcc-cut allows
        flow.window_bytes = flow.flight_limit_bytes * rate_gbps / flow.line_rate_gbps
