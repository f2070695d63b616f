"""DCQCN in the form that the HPCC simulator gives Mellanox NICs.

Marks come back on ACKs and only set flags, which periodic timers act on. There is no byte counter.
"""

import math
from dataclasses import dataclass, field

from ccalgos.batches import decayed, is_batch, is_due, periods_due
from ccalgos.dcqcn import Sender, approach_target, stage_gain
from ccalgos.interface import Feedback, Flow, Signals, after_cut
from ccalgos.mlcc import DCQCN_LINE
from ccalgos.parameters import HPCC_SIMULATOR, OURS, EcnParameters, min_rate, param, per_100g
from ccalgos.rates import bounded

SIGNALS = Signals(ecn_echo=True)
MLCC_LINE = DCQCN_LINE

DECREASE_LAG_US = 0.001  # so that a decrease follows the alpha update of the same period
LEHMER_MULTIPLIER, LEHMER_MODULUS = 48_271, 2**31 - 1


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
class Flagged(Sender):
    marked_for_alpha: bool = False
    marked_for_decrease: bool = False


@dataclass(slots=True)
class State(Flagged):
    decrease_due_us: float = 0.0  # brought up to date only when a mark arrives
    # From before any timers that ran since the last feedback. A batch goes back to it, because
    # its marks arrived between those timers.
    has_saved: bool = False
    saved_rate_gbps: float = 0.0
    saved: Flagged = field(default_factory=Flagged)
    random: int = 0


def start(flow: Flow, state: State, params: Params) -> None:
    state.target_gbps = flow.rate_gbps
    state.alpha = 1.0
    state.alpha_due_us = state.decrease_due_us = state.increase_due_us = math.inf
    state.random = LEHMER_MULTIPLIER


def on_timer(flow: Flow, state: State, params: Params) -> None:
    if not state.has_saved:
        state.has_saved = True
        state.saved_rate_gbps = flow.rate_gbps
        _copy(state.saved, state)
    _run_timers(flow, state, params, flow.now_us)


def on_feedback(flow: Flow, state: State, params: Params, feedback: Feedback) -> None:
    if feedback.marked_bytes > 0:
        if is_batch(flow, feedback):
            _replay_marks(flow, state, params, feedback)
        else:
            _on_mark(flow, state, params, flow.now_us)
    state.has_saved = False


def _replay_marks(flow: Flow, state: State, params: Params, feedback: Feedback) -> None:
    """Scatter a batch's marks at random, as switches do. Even spacing would cut too often."""
    if state.has_saved:
        flow.rate_gbps = state.saved_rate_gbps
        _copy(state, state.saved)
    marks = math.ceil(feedback.marked_bytes / flow.payload_bytes)
    # With four marks a period, 98% of the periods have one, and more would change little.
    shortest_us = min(params.alpha_timer_us, params.decrease_timer_us)
    marks = min(marks, 1 + int(4 * feedback.elapsed_us / shortest_us))
    ago_us = feedback.elapsed_us
    for left in range(marks, 0, -1):
        state.random = state.random * LEHMER_MULTIPLIER % LEHMER_MODULUS
        ago_us *= (state.random / LEHMER_MODULUS) ** (1.0 / left)  # the earliest of those left
        _run_timers(flow, state, params, flow.now_us - ago_us)
        _on_mark(flow, state, params, flow.now_us - ago_us)
    _run_timers(flow, state, params, flow.now_us)


def _copy(into: Flagged, source: Flagged) -> None:
    into.target_gbps = source.target_gbps
    into.alpha = source.alpha
    into.alpha_due_us = source.alpha_due_us
    into.increase_due_us = source.increase_due_us
    into.timer_stage = source.timer_stage
    into.marked_for_alpha = source.marked_for_alpha
    into.marked_for_decrease = source.marked_for_decrease


def _on_mark(flow: Flow, state: State, params: Params, at_us: float) -> None:
    if state.alpha_due_us == math.inf:
        # The first mark starts the timers and does not count toward alpha.
        state.alpha_due_us = at_us + params.alpha_timer_us
        state.decrease_due_us = at_us + params.decrease_timer_us + DECREASE_LAG_US
    else:
        _update_alpha(state, params, at_us)
        state.marked_for_alpha = True
        periods = periods_due(state.decrease_due_us, params.decrease_timer_us, at_us)
        state.decrease_due_us += periods * params.decrease_timer_us
    state.marked_for_decrease = True
    _set_timer(flow, state)


def _run_timers(flow: Flow, state: State, params: Params, until_us: float) -> None:
    if state.marked_for_decrease and is_due(state.decrease_due_us, until_us):
        # An increase due at the same instant comes first, as in the simulator.
        _increase(flow, state, params, state.decrease_due_us)
        _update_alpha(state, params, state.decrease_due_us)
        if state.timer_stage > 0 or params.clamp_target:
            state.target_gbps = flow.rate_gbps
        flow.rate_gbps = bounded(flow, params, flow.rate_gbps * after_cut(flow, state.alpha / 2))
        state.timer_stage = 0
        state.marked_for_decrease = False
        state.increase_due_us = state.decrease_due_us + params.increase_timer_us
    _increase(flow, state, params, until_us)
    _update_alpha(state, params, until_us)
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
