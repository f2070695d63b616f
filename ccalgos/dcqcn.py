"""DCQCN as published (Zhu et al., SIGCOMM 2015).

Timers start with the first CNP. Fast recovery has the four steps of the paper's state diagram.
"""

import math
from dataclasses import dataclass

from ccalgos.batches import decayed, is_due, periods_due
from ccalgos.interface import Feedback, Flow, Signals, after_cut
from ccalgos.mlcc import DCQCN_LINE
from ccalgos.parameters import OURS, CnpParameters, ecn_kmax, ecn_kmin, ecn_pmax, param, per_100g
from ccalgos.rates import bounded

SIGNALS = Signals(cnp=True)
MLCC_LINE = DCQCN_LINE

PAPER = "DCQCN paper"
SCALED = "DCQCN paper, scaled from 40 Gb/s"
ONE_BIT_PER_SECOND_GBPS = 1e-9
RECLAIM_STAGE = 20  # this many increases without a cut mean that the rival has left


class Params(CnpParameters):
    ecn_kmin_kb: float = ecn_kmin(12.5, SCALED)
    ecn_kmax_kb: float = ecn_kmax(500, SCALED)
    ecn_pmax: float = ecn_pmax(0.01, PAPER)
    g: float = param(1 / 256, gt=0, le=1, source=PAPER, about="weight of a new sample in alpha")
    alpha_timer_us: float = param(
        55, unit="us", ge=0.01, source=PAPER, about="time without a CNP after which alpha decays"
    )
    increase_timer_us: float = param(
        55, unit="us", ge=0.01, source=PAPER, about="time between increases"
    )
    byte_counter_bytes: int = param(
        10_000_000, unit="B", ge=1000, source=PAPER, about="bytes sent between increases"
    )
    fast_recovery_stages: int = param(
        5, ge=0, le=1000, source=PAPER, about="stage at which the target starts to rise"
    )
    rate_ai_mbps: float = param(
        per_100g(100), unit="Mb/s", gt=0, source=SCALED, about="additive step"
    )
    rate_hai_mbps: float = param(
        per_100g(1000), unit="Mb/s", gt=0, source=OURS, about="hyper step, times the stage"
    )
    min_rate_gbps: float = param(per_100g(0.1), unit="Gb/s", gt=0, source=OURS, about="lowest rate")
    mlcc_scales_hyper: bool = param(
        False, source="MLCC paper", about="whether F also multiplies the hyper step"
    )


@dataclass(slots=True)
class Sender:
    target_gbps: float = 0.0
    alpha: float = 0.0
    alpha_due_us: float = 0.0
    increase_due_us: float = 0.0
    timer_stage: int = 0


@dataclass(slots=True)
class State(Sender):
    byte_stage: int = 0
    counted_bytes: int = 0  # sent when the byte counter last restarted


def start(flow: Flow, state: State, params: Params) -> None:
    state.target_gbps = flow.rate_gbps
    state.alpha = 1.0
    state.alpha_due_us = state.increase_due_us = math.inf


def on_timer(flow: Flow, state: State, params: Params) -> None:
    periods = periods_due(state.alpha_due_us, params.alpha_timer_us, flow.now_us)
    state.alpha = decayed(state.alpha, params.g, periods)
    state.alpha_due_us += periods * params.alpha_timer_us
    while is_due(state.increase_due_us, flow.now_us):
        state.increase_due_us += params.increase_timer_us
        state.timer_stage += 1
        _increase(flow, state, params)
    flow.timer_us = min(state.alpha_due_us, state.increase_due_us)


def on_feedback(flow: Flow, state: State, params: Params, feedback: Feedback) -> None:
    if feedback.cnps:
        _on_cnp(flow, state, params)
    while (
        flow.sent_bytes - state.counted_bytes >= params.byte_counter_bytes
        and state.increase_due_us < math.inf
    ):
        state.counted_bytes += params.byte_counter_bytes
        state.byte_stage += 1
        _increase(flow, state, params)


def _on_cnp(flow: Flow, state: State, params: Params) -> None:
    state.target_gbps = flow.rate_gbps
    flow.rate_gbps = bounded(flow, params, flow.rate_gbps * after_cut(flow, state.alpha / 2))
    state.alpha = (1.0 - params.g) * state.alpha + params.g
    state.timer_stage = state.byte_stage = 0
    state.counted_bytes = flow.sent_bytes
    state.alpha_due_us = flow.now_us + params.alpha_timer_us
    state.increase_due_us = flow.now_us + params.increase_timer_us
    flow.timer_us = min(state.alpha_due_us, state.increase_due_us)


def _increase(flow: Flow, state: State, params: Params) -> None:
    hyper_stage = min(state.timer_stage, state.byte_stage) - params.fast_recovery_stages
    step_mbps = 0.0
    if hyper_stage > 0:
        gain = flow.increase_gain if params.mlcc_scales_hyper else 1.0
        step_mbps = gain * hyper_stage * params.rate_hai_mbps
    elif max(state.timer_stage, state.byte_stage) >= params.fast_recovery_stages:
        step_mbps = stage_gain(flow, state.timer_stage) * params.rate_ai_mbps
    if approach_target(flow, state, step_mbps):
        state.increase_due_us = math.inf


def stage_gain(flow: Flow, stage: int) -> float:
    """MLCC's gain. With its own small one, a flow that yielded would leave a free link idle."""
    if stage > RECLAIM_STAGE:
        return max(flow.increase_gain, flow.reclaim_gain)
    return flow.increase_gain


def approach_target(flow: Flow, state: Sender, step_mbps: float) -> bool:
    """Raise the target, move halfway to it, and say whether that restores the line rate."""
    state.target_gbps = min(flow.line_rate_gbps, state.target_gbps + step_mbps / 1000)
    flow.rate_gbps = (flow.rate_gbps + state.target_gbps) / 2
    if flow.line_rate_gbps - flow.rate_gbps > ONE_BIT_PER_SECOND_GBPS:
        return False
    flow.rate_gbps = state.target_gbps = flow.line_rate_gbps
    return True
