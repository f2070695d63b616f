"""Swift (Kumar et al., SIGCOMM 2020): a window that holds the RTT at a target.

Hosts add no delay here, so only the fabric window exists. The path's base RTT stands for the
paper's base and per-hop terms.
"""

import math
from dataclasses import dataclass

from ccalgos.batches import flight_bytes, is_due
from ccalgos.interface import BYTES_PER_US_PER_GBPS, Feedback, Flow, Signals, after_cut
from ccalgos.parameters import OURS, Parameters, param
from ccalgos.reno import additive, raise_window, set_window

SIGNALS = Signals(timestamps=True)

CUSTOM = "customary; the paper gives no value"


class Params(Parameters):
    queue_target_us: float = param(
        10, unit="us", gt=0, source=OURS, about="target delay above the path's base RTT"
    )
    ai_packets: float = param(1, unit="packets", gt=0, source=CUSTOM, about="step per RTT")
    beta: float = param(0.8, gt=0, le=1, source=CUSTOM, about="strength of a cut")
    max_mdf: float = param(0.5, gt=0, lt=1, source=CUSTOM, about="deepest cut")
    fs_range_us: float = param(
        50, unit="us", ge=0, source=OURS, about="most extra target for a small window"
    )
    fs_min_packets: float = param(
        0.1, unit="packets", gt=0, lt=1, source=OURS, about="window that gets all of the extra"
    )
    fs_max_packets: float = param(
        100, unit="packets", ge=1, source=OURS, about="window that gets none of it"
    )
    min_window_packets: float = param(
        0.001, unit="packets", gt=0, le=1, source="Swift paper", about="smallest window"
    )
    reset_timeouts: int = param(
        5, ge=1, source=OURS, about="timeouts in a row that drop to the smallest window"
    )


@dataclass(slots=True)
class State:
    cwnd: float = 0.0
    rtt_us: float = 0.0
    last_cut_us: float = 0.0
    timeouts: int = 0
    fs_scale_us: float = 0.0
    fs_offset_us: float = 0.0


def start(flow: Flow, state: State, params: Params) -> None:
    state.rtt_us = flow.base_rtt_us
    state.last_cut_us = -math.inf
    at_min, at_max = params.fs_min_packets**-0.5, params.fs_max_packets**-0.5
    state.fs_scale_us = params.fs_range_us / (at_min - at_max)
    state.fs_offset_us = state.fs_scale_us * at_max
    path_bytes = flow.line_rate_gbps * BYTES_PER_US_PER_GBPS * flow.base_rtt_us
    set_window(flow, state, max(1.0, path_bytes / flow.payload_bytes))


def on_feedback(flow: Flow, state: State, params: Params, feedback: Feedback) -> None:
    if feedback.acked_bytes > 0:
        _on_acks(flow, state, params, feedback)
    if feedback.lost:
        state.timeouts = state.timeouts + 1 if feedback.timed_out else 0
        if state.timeouts >= params.reset_timeouts:
            set_window(flow, state, params.min_window_packets)
        elif flow.now_us >= state.last_cut_us + state.rtt_us:
            _cut(flow, state, params, params.max_mdf)
    flow.rate_gbps = flow.line_rate_gbps
    if state.cwnd < 1.0:
        paced_gbps = flow.window_bytes / (state.rtt_us * BYTES_PER_US_PER_GBPS)
        flow.rate_gbps = min(flow.line_rate_gbps, paced_gbps)


def target_us(flow: Flow, state: State, params: Params) -> float:
    extra_us = state.fs_scale_us / math.sqrt(state.cwnd) - state.fs_offset_us
    return flow.base_rtt_us + params.queue_target_us + min(params.fs_range_us, max(0.0, extra_us))


def _on_acks(flow: Flow, state: State, params: Params, feedback: Feedback) -> None:
    state.rtt_us = feedback.rtt_us
    state.timeouts = 0
    acks = feedback.acked_bytes / flow.payload_bytes
    if state.rtt_us < target_us(flow, state, params):
        step = flow.increase_gain * params.ai_packets
        cwnd = state.cwnd
        if cwnd < 1.0:
            first = min(acks, 1.0)
            cwnd += step * first
            acks -= first
        cwnd += additive(max(1.0, cwnd), step, acks) - max(1.0, cwnd)
        raise_window(flow, state, cwnd, flight_bytes(flow, feedback))
    elif is_due(state.last_cut_us + state.rtt_us, flow.now_us):
        excess_us = state.rtt_us - target_us(flow, state, params)
        _cut(flow, state, params, min(params.max_mdf, params.beta * excess_us / state.rtt_us))


def _cut(flow: Flow, state: State, params: Params, cut: float) -> None:
    cwnd = max(params.min_window_packets, state.cwnd * after_cut(flow, cut))
    # Only a real fall restarts the wait. The printed test would let a blocked cut restart it.
    if cwnd < state.cwnd:
        state.last_cut_us = flow.now_us
        set_window(flow, state, cwnd)
