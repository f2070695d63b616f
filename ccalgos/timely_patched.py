"""Patched TIMELY (Zhu et al., "ECN or Delay", CoNEXT 2016), which has one operating point.

It updates once a round trip, not once a segment, and its reference RTT is `t_low_us`.
"""

from ccalgos import timely
from ccalgos.interface import Feedback, Flow, after_cut
from ccalgos.parameters import param
from ccalgos.rates import bounded
from ccalgos.timely import GradientParams, State, count_updates, take_sample

SIGNALS = timely.SIGNALS


class Params(GradientParams):
    beta: float = param(0.008, gt=0, le=1, source="ECN or Delay paper", about="strength of a cut")


def on_feedback(flow: Flow, state: State, params: Params, feedback: Feedback) -> None:
    step_gbps = flow.increase_gain * params.rate_ai_mbps / 1000
    for _ in range(count_updates(flow, state, feedback)):
        gradient = take_sample(state, params, feedback)
        rtt_us = state.rtt_ns / 1000
        if rtt_us < params.t_low_us:
            weight, excess = 0.0, 0.0
        elif rtt_us > params.t_high_us:
            weight, excess = 1.0, 1.0 - params.t_high_us / rtt_us
        else:
            weight = min(1.0, max(0.0, 2.0 * gradient + 0.5))
            excess = rtt_us / params.t_low_us - 1.0
        cut = params.beta * weight * excess
        kept_gbps = flow.rate_gbps * after_cut(flow, cut) if cut > 0.0 else flow.rate_gbps
        flow.rate_gbps = bounded(flow, params, kept_gbps + step_gbps * (1.0 - weight))
