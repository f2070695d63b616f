"""TIMELY (Mittal et al., SIGCOMM 2015) as the HPCC simulator runs it: one update a round trip."""

from dataclasses import dataclass

from ccalgos.batches import finish_rounds
from ccalgos.interface import Feedback, Flow, Signals, after_cut
from ccalgos.parameters import HPCC_SIMULATOR, Parameters, min_rate, param, per_100g
from ccalgos.rates import bounded

SIGNALS = Signals(timestamps=True)

PAPER = "TIMELY paper"


class GradientParams(Parameters):
    t_low_us: float = param(
        50, unit="us", gt=0, source=PAPER, about="RTT below which the rate always rises"
    )
    t_high_us: float = param(
        500, unit="us", gt=0, source=PAPER, about="RTT above which the rate always falls"
    )
    min_rtt_us: float = param(20, unit="us", gt=0, source=PAPER, about="divisor of the gradient")
    ewma_gain: float = param(
        0.875, gt=0, le=1, source=HPCC_SIMULATOR, about="weight of a new RTT difference"
    )
    beta: float = param(0.8, gt=0, le=1, source=PAPER, about="strength of a cut")
    rate_ai_mbps: float = param(
        per_100g(100), unit="Mb/s", gt=0, source=HPCC_SIMULATOR, about="additive step"
    )
    min_rate_gbps: float = min_rate()


class Params(GradientParams):
    rate_hai_mbps: float = param(
        per_100g(500), unit="Mb/s", gt=0, source=HPCC_SIMULATOR, about="hyper step"
    )
    hyper_after: int = param(
        5, ge=0, source=PAPER, about="increases in a row before hyper steps begin"
    )


@dataclass(slots=True)
class State:
    round_end_bytes: int = 0
    rtt_ns: int = 0  # whole, so that rounding in the clock cannot pose as a gradient
    rtt_diff_ns: float = 0.0
    increases: int = 0


def on_feedback(flow: Flow, state: State, params: Params, feedback: Feedback) -> None:
    for _ in range(count_updates(flow, state, feedback)):
        gradient = take_sample(state, params, feedback)
        rtt_us = state.rtt_ns / 1000
        if rtt_us < params.t_low_us or (rtt_us <= params.t_high_us and gradient <= 0.0):
            hyper = state.increases >= params.hyper_after
            step_mbps = params.rate_hai_mbps if hyper else params.rate_ai_mbps
            rate_gbps = flow.rate_gbps + flow.increase_gain * step_mbps / 1000
            state.increases += 1
        else:
            excess = 1.0 - params.t_high_us / rtt_us if rtt_us > params.t_high_us else gradient
            rate_gbps = flow.rate_gbps * after_cut(flow, params.beta * excess)
            state.increases = 0
        flow.rate_gbps = bounded(flow, params, rate_gbps)


def count_updates(flow: Flow, state: State, feedback: Feedback) -> int:
    """One for each round trip completed, except the first, which only gives an RTT to compare."""
    rounds = finish_rounds(flow, state, feedback)
    if rounds > 0 and state.rtt_ns == 0:
        state.rtt_ns = round(1000 * feedback.rtt_us)
        return rounds - 1
    return rounds


def take_sample(state: State, params: GradientParams, feedback: Feedback) -> float:
    """Record one round's RTT and return the gradient."""
    change_ns = round(1000 * feedback.rtt_us - state.rtt_ns)
    state.rtt_ns += change_ns
    state.rtt_diff_ns = (1.0 - params.ewma_gain) * state.rtt_diff_ns + params.ewma_gain * change_ns
    return state.rtt_diff_ns / (1000 * params.min_rtt_us)
