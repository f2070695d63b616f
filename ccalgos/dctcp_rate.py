"""The HPCC simulator's DCTCP: a paced rate with no slow start and no reaction to loss."""

import math
from dataclasses import dataclass

from ccalgos import dctcp
from ccalgos.batches import finish_rounds, flight_bytes
from ccalgos.dctcp import MarkingParams
from ccalgos.interface import Feedback, Flow, after_cut
from ccalgos.parameters import HPCC_SIMULATOR, min_rate, param, per_100g
from ccalgos.rates import bounded, set_rate_and_window

SIGNALS = dctcp.SIGNALS


class Params(MarkingParams):
    # The simulator's 615 Mb/s at every rate, lowered for links slower than its slowest, 25 Gb/s.
    rate_ai_mbps: float = param(
        per_100g(2460, at_most=615), unit="Mb/s", gt=0, source=HPCC_SIMULATOR, about="additive step"
    )
    min_rate_gbps: float = min_rate()


@dataclass(slots=True)
class State:
    alpha: float = 0.0
    round_end_bytes: int = 0
    round_packets: int = 0  # expected in this round; 0 before the first ACK
    marked_packets: int = 0
    recovery_end_bytes: int = 0


def start(flow: Flow, state: State, params: Params) -> None:
    state.alpha = 1.0
    set_rate_and_window(flow, flow.line_rate_gbps)


def on_feedback(flow: Flow, state: State, params: Params, feedback: Feedback) -> None:
    if feedback.acked_bytes == 0:
        return
    state.marked_packets += math.ceil(feedback.marked_bytes / flow.payload_bytes)
    rounds = finish_rounds(flow, state, feedback)
    for _ in range(rounds):
        _update_alpha(flow, state, params, flight_bytes(flow, feedback))
    if flow.acked_bytes <= state.recovery_end_bytes:
        return
    rate_gbps = flow.rate_gbps + rounds * flow.increase_gain * params.rate_ai_mbps / 1000
    if feedback.marked_bytes > 0:
        rate_gbps = flow.rate_gbps * after_cut(flow, state.alpha / 2)
        state.recovery_end_bytes = flow.sent_bytes
    set_rate_and_window(flow, bounded(flow, params, rate_gbps))


def _update_alpha(flow: Flow, state: State, params: Params, in_flight: int) -> None:
    if state.round_packets == 0:
        state.round_packets = flow.sent_bytes // flow.payload_bytes + 1
        return
    state.alpha += params.g * (min(1.0, state.marked_packets / state.round_packets) - state.alpha)
    state.marked_packets = 0
    state.round_packets = in_flight // flow.payload_bytes + 1
