"""DCQCN in the form that the HPCC simulator gives Mellanox NICs.

Marks come back on ACKs and only set flags, which periodic timers act on. There is no byte counter.
"""

import math
from dataclasses import dataclass

from ccalgos.batches import decayed, is_due, periods_due
from ccalgos.dcqcn import Sender, approach_target, stage_gain
from ccalgos.interface import Feedback, Flow, Signals, after_cut
from ccalgos.mlcc import DCQCN_LINE
from ccalgos.parameters import HPCC_SIMULATOR, OURS, EcnParameters, min_rate, param, per_100g
from ccalgos.rates import bounded

SIGNALS = Signals(ecn_echo=True)
MLCC_LINE = DCQCN_LINE

DECREASE_LAG_US = 0.001  # so that a decrease follows the alpha update of the same period


class Params(EcnParameters):
    g: float = param(
        1 / 256, gt=0, le=1, source=HPCC_SIMULATOR, about="weight of a new sample in alpha"
    )
    alpha_timer_us: float = param(
        1, unit="us", ge=0.01, source=HPCC_SIMULATOR, about="time between updates of alpha"
    )
    decrease_timer_us: float = param(
        4, unit="us", ge=0.01, source=HPCC_SIMULATOR, about="time between checks for a cut"
    )
    increase_timer_us: float = param(
        300, unit="us", ge=0.01, source=HPCC_SIMULATOR, about="time between increases"
    )
    fast_recovery_stages: int = param(
        1, ge=0, le=1000, source=HPCC_SIMULATOR, about="stage at which the target starts to rise"
    )
    rate_ai_mbps: float = param(
        per_100g(20), unit="Mb/s", gt=0, source=HPCC_SIMULATOR, about="the target's first step"
    )
    rate_hai_mbps: float = param(
        per_100g(200), unit="Mb/s", gt=0, source=HPCC_SIMULATOR, about="its later steps"
    )
    clamp_target: bool = param(
        False, source=HPCC_SIMULATOR, about="lower the target at every cut of a series"
    )
    min_rate_gbps: float = min_rate()
    mlcc_scales_hyper: bool = param(
        True, source=OURS, about="whether F also multiplies the hyper step"
    )


@dataclass(slots=True)
class State(Sender):
    marked_for_alpha: bool = False
    marked_for_decrease: bool = False
    decrease_due_us: float = 0.0  # brought up to date only when a mark arrives


def start(flow: Flow, state: State, params: Params) -> None:
    state.target_gbps = flow.rate_gbps
    state.alpha = 1.0
    state.alpha_due_us = state.decrease_due_us = state.increase_due_us = math.inf


def on_feedback(flow: Flow, state: State, params: Params, feedback: Feedback) -> None:
    if feedback.marked_bytes == 0:
        return
    if state.alpha_due_us == math.inf:
        # The first mark starts the timers and does not count toward alpha.
        state.alpha_due_us = flow.now_us + params.alpha_timer_us
        state.decrease_due_us = flow.now_us + params.decrease_timer_us + DECREASE_LAG_US
    else:
        _update_alpha(state, params, flow.now_us)
        state.marked_for_alpha = True
        periods = periods_due(state.decrease_due_us, params.decrease_timer_us, flow.now_us)
        state.decrease_due_us += periods * params.decrease_timer_us
    state.marked_for_decrease = True
    _set_timer(flow, state)


def on_timer(flow: Flow, state: State, params: Params) -> None:
    if state.marked_for_decrease and is_due(state.decrease_due_us, flow.now_us):
        # An increase due at the same instant comes first, as in the simulator.
        _increase(flow, state, params, state.decrease_due_us)
        _update_alpha(state, params, state.decrease_due_us)
        if state.timer_stage > 0 or params.clamp_target:
            state.target_gbps = flow.rate_gbps
        flow.rate_gbps = bounded(flow, params, flow.rate_gbps * after_cut(flow, state.alpha / 2))
        state.timer_stage = 0
        state.marked_for_decrease = False
        state.increase_due_us = state.decrease_due_us + params.increase_timer_us
    _increase(flow, state, params, flow.now_us)
    _update_alpha(state, params, flow.now_us)
    _set_timer(flow, state)


def _set_timer(flow: Flow, state: State) -> None:
    """Wake only when the rate may change; alpha catches up then."""
    decrease_us = state.decrease_due_us if state.marked_for_decrease else math.inf
    flow.timer_us = min(decrease_us, state.increase_due_us)


def _update_alpha(state: State, params: Params, until_us: float) -> None:
    periods = periods_due(state.alpha_due_us, params.alpha_timer_us, until_us)
    if periods > 0:
        first = (1.0 - params.g) * state.alpha + (params.g if state.marked_for_alpha else 0.0)
        state.alpha = decayed(first, params.g, periods - 1)
        state.marked_for_alpha = False
        state.alpha_due_us += periods * params.alpha_timer_us


def _increase(flow: Flow, state: State, params: Params, until_us: float) -> None:
    periods = periods_due(state.increase_due_us, params.increase_timer_us, until_us)
    for stage in range(state.timer_stage, state.timer_stage + periods):
        step_mbps = 0.0
        if stage == params.fast_recovery_stages:
            step_mbps = flow.increase_gain * params.rate_ai_mbps
        elif stage > params.fast_recovery_stages:
            gain = stage_gain(flow, stage) if params.mlcc_scales_hyper else 1.0
            step_mbps = gain * params.rate_hai_mbps
        if approach_target(flow, state, step_mbps):
            break
    state.timer_stage += periods
    state.increase_due_us += periods * params.increase_timer_us
