"""What a controller sees and sets.

A controller is a module with a `Params` class, a `State` class, `SIGNALS` and these hooks:

    start(flow, state, params)                  once, when the queue pair is made
    on_feedback(flow, state, params, feedback)  for one ACK, CNP or loss, or for many ACKs
    on_timer(flow, state, params)               at or after `flow.timer_us`; it must catch up
    on_post(flow, state, params)                when the job has given it more bytes to send

`packets.py` and `receivers.py` have the hooks for each packet, for switches and for receivers.
Hooks are plain Python. Tests call them directly, and the simulator compiles them.
"""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal

import numpy as np

MAX_HOPS = 8
PerHop = Annotated[list[float], (np.float64, MAX_HOPS)]

BYTES_PER_US_PER_GBPS = 125.0

PRIORITIES = 8
TOP_PRIORITY, DEFAULT_PRIORITY = PRIORITIES - 1, 3

Recovery = Literal["go-back-n", "selective"]
Queues = Literal["shared", "per-port"]
Multipath = Literal["onepath", "oblivious", "reps", "bitmap"]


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
    credit: bool = False  # the NIC obeys `flow.credit_bytes` and `flow.limit_bytes`
    priorities: bool = False  # `flow.priority`, `flow.rank` and `packet.priority` take effect
    entropy: bool = False  # switches hash `packet.entropy`


@dataclass(frozen=True)
class NetworkDefaults:
    """A file's `NETWORK`: the `[network]` keys that it runs with unless the scenario sets them."""

    recovery: Recovery | None = None
    ack_every_bytes: int | None = None
    multipath: Multipath | None = None
    repath: bool | None = None
    pfc: bool | None = None
    queues: Queues | None = None
    trimming: bool | None = None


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
    flight_limit_bytes: float = math.inf  # a second window, under +mlcc-cut; the NIC obeys both
    follows_phase: bool = False  # F now depends on how much of the phase is sent

    # With the signals that name them, the controller also sets these.
    credit_bytes: float = math.inf  # a packet leaves only while it is above 0, and uses its size
    limit_bytes: float = math.inf  # a new packet leaves only while `sent_bytes` is below it
    priority: int = DEFAULT_PRIORITY  # at the NIC, and of its packets; starts as the job's
    rank: float = 0.0  # within a priority, the NIC serves the lowest first

    # The NIC sets these too; the first two only under selective recovery.
    inflight_bytes: int = 0  # with headers; a packet that a NACK is reporting still counts
    resend_bytes: int = 0  # with headers: taken for lost, and not yet sent again
    posted_bytes: int = 0  # all that the job has given it, as `on_post` and `on_send` see it
    nic_senders: int = 1  # the flows that wait for this NIC, as `on_send` sees it
    header_bytes: int = 64
    fabric_rtt_us: float = 12.0  # longest, for a packet and its ACK, with all links at NIC rate
    timeout_us: float = 100.0
    trimming: bool = True  # full queues trim its packets
    oversubscribed: bool = False  # the fabric is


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

    # Under selective recovery. There `lost` is set only once for each flight of packets.
    received_wire_bytes: int = 0  # `acked_bytes`, with headers
    lost_bytes: int = 0  # with headers: of a trimmed packet, or of those that timed out
    trimmed: bool = False  # a NACK
    last_hop: bool = False  # the port that trimmed it leads to the receiver

    # For a file with hooks on a packet's way.
    stamp: float = 0.0  # these two are of the packet that is answered
    entropy: int = 0
    from_receiver: bool = False  # it is no ACK, but `send_feedback` with the three below
    credit_bytes: int = 0
    priority: int = 0
    note: float = 0.0


def bdp_packets(rate_gbps: float, rtt_us: float, packet_bytes: int) -> int:
    """The bandwidth-delay product, rounded up to whole packets."""
    return math.ceil(rate_gbps * BYTES_PER_US_PER_GBPS * rtt_us / packet_bytes)


def after_cut(flow: Flow, cut: float) -> float:
    """The factor left by cutting the fraction `cut`: `1 - cut`, unless MLCC steers decreases."""
    # MLCC may deepen a cut to one half, or to the controller's own cut where that is deeper.
    steered = min(cut * flow.cut_gain, max(cut, 0.5))
    return min(1.0, max(0.0, flow.keep_gain * (1.0 - steered)))
