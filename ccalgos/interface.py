"""What a controller sees and sets.

A controller is a module with a `Params` class, a `State` class, `SIGNALS` and up to three hooks:

    start(flow, state, params)                  once, when the queue pair is made
    on_feedback(flow, state, params, feedback)  for one ACK, CNP or loss, or for many ACKs
    on_timer(flow, state, params)               at or after `flow.timer_us`; it must catch up

Hooks are plain Python. Tests call them directly, and the simulator compiles them.
"""

import math
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np

MAX_HOPS = 8
PerHop = Annotated[list[float], (np.float64, MAX_HOPS)]

BYTES_PER_US_PER_GBPS = 125.0


def per_hop() -> PerHop:
    """The default of a `PerHop` field."""
    return field(default_factory=lambda: [0.0] * MAX_HOPS)


@dataclass(frozen=True)
class Signals:
    """What the network must provide. Round-trip times and losses are always reported."""

    ecn_echo: bool = False  # ACKs report marked bytes
    cnp: bool = False  # marked packets make the receiver send CNPs
    timestamps: bool = False  # packets carry a time stamp, which costs header bytes
    telemetry: bool = False  # switches write INT, which costs header bytes


@dataclass(slots=True)
class Flow:
    """One queue pair. It and its `State` last for the whole job, idle periods included."""

    # The controller sets these.
    rate_gbps: float = 100.0  # pacing, headers included; starts at the line rate
    window_bytes: float = math.inf  # a packet leaves only while less payload is in flight
    timer_us: float = math.inf

    # The NIC sets these.
    now_us: float = 0.0
    sent_bytes: int = 0
    acked_bytes: int = 0  # includes the feedback being handled
    line_rate_gbps: float = 100.0
    base_rtt_us: float = 12.0  # of this path, with empty queues
    max_base_rtt_us: float = 12.0  # of the fabric's longest path
    payload_bytes: int = 1000  # of a full packet

    # MLCC sets these; without it they are 1.
    increase_gain: float = 1.0  # multiply every additive step by this
    keep_gain: float = 1.0  # applied by `after_cut`
    cut_gain: float = 1.0  # applied by `after_cut`
    # Under +mlcc-cut, a flow that has long seen no congestion may use this as its increase gain.
    reclaim_gain: float = 0.0


@dataclass(slots=True)
class Feedback:
    """What came back since the previous call. One ACK is the smallest case."""

    acked_bytes: int = 0  # 0 for a lone CNP, NACK or timeout
    marked_bytes: int = 0
    cnps: int = 0  # 1 for a CNP, which comes by itself and at its own time
    lost: bool = False  # a NACK or a timeout
    timed_out: bool = False
    elapsed_us: float = 0.0  # since the previous feedback
    rtt_us: float = 0.0  # of the newest acknowledged packet
    hops: int = 0  # switches that wrote INT on that packet
    hop_time_us: PerHop = per_hop()
    hop_sent_bytes: PerHop = per_hop()  # the port's running total
    hop_queue_bytes: PerHop = per_hop()
    hop_rate_gbps: PerHop = per_hop()


def after_cut(flow: Flow, cut: float) -> float:
    """The factor left by cutting the fraction `cut`: `1 - cut`, unless MLCC steers decreases."""
    # MLCC may deepen a cut to one half, or to the controller's own cut where that is deeper.
    steered = min(cut * flow.cut_gain, max(cut, 0.5))
    return min(1.0, max(0.0, flow.keep_gain * (1.0 - steered)))
