"""A rate that follows queueing delay, updated once a round trip."""

from dataclasses import dataclass

from ccalgos.batches import finish_rounds
from ccalgos.interface import BYTES_PER_US_PER_GBPS, Signals, after_cut
from ccalgos.parameters import Parameters, param, per_100g

SIGNALS = Signals(timestamps=True)


class Params(Parameters):
    step_gbps: float = param(per_100g(0.5), unit="Gb/s", gt=0, about="added every round trip")
    target_us: float = param(2, unit="us", gt=0, about="queueing delay that brings no cut")
    beta: float = param(0.2, gt=0, lt=1, about="strength of a cut")


@dataclass
class State:
    round_end_bytes: int = 0  # kept by finish_rounds


def start(flow, state, params):
    # Two round trips of data at most, which bounds the queue before the first cut.
    flow.window_bytes = 2 * flow.line_rate_gbps * BYTES_PER_US_PER_GBPS * flow.base_rtt_us


def on_feedback(flow, state, params, feedback):
    # One ACK finishes at most one round trip; a batch of them may finish several.
    for _ in range(finish_rounds(flow, state, feedback)):
        rate_gbps = flow.rate_gbps
        excess_us = feedback.rtt_us - flow.base_rtt_us - params.target_us
        if excess_us > 0:
            rate_gbps *= after_cut(flow, params.beta * excess_us / feedback.rtt_us)
        rate_gbps += flow.increase_gain * params.step_gbps
        flow.rate_gbps = min(rate_gbps, flow.line_rate_gbps)
