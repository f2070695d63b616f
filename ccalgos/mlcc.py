"""MLCC (arXiv 2402.09589): a job nearer the end of its communication phase is more aggressive.

One `Tracker` serves all of a job's queue pairs on a NIC. `steer` turns it into the gains that
controllers apply. Our variant uses `steer_by_slowest`, since a collective ends only when its
slowest queue pair does.
"""

import math
from dataclasses import dataclass
from typing import Self

from pydantic import model_validator

from ccalgos.interface import BYTES_PER_US_PER_GBPS, Flow
from ccalgos.parameters import OURS, Parameters, param

PAPER = "MLCC paper"
RENO_LINE = (1.75, 0.25)
DCQCN_LINE = (1.067, 0.267)

# A gap this close to the longest one also ends an iteration (Algorithm 1).
ITERATION_GAP_SHARE = 0.9
# A first phase longer than this many phase gaps may never end, so guessing its size stops.
GUESSING_GAPS = 10
# Where on F's line such a job then stays. Lower, jobs with phases starve it; higher, it slows them.
ENDLESS_SHARE = 0.25
POLLS_PER_PHASE_GAP = 50  # how often a server finds its slowest queue pair: each 1 ms at most
LEAST_FLIGHT_BDPS = 1.1  # so that a flow with the lowest F still fills a free link

MLCC_VARIANTS: dict[str, dict[str, float]] = {
    "mlcc": {"increase_exponent": 1.0},
    "mlcc-decrease": {"increase_exponent": 0.0, "keep_exponent": 1.0},
    "mlcc-cut": {
        "slope": 12.0,
        "intercept": 4.0,
        "increase_exponent": 1.0,
        "cut_exponent": 3.0,
        "flight_bdps": 0.275,
        "short_phase_us": 15_000.0,
        "follow_slowest": True,
        "lead_penalty": 1.0,
        "reclaim": True,
        "guess_first_phase": True,
    },
}


class MlccParams(Parameters):
    slope: float = param(
        RENO_LINE[0], ge=-100, le=100, source=PAPER, about="F = slope x phase sent + intercept"
    )
    intercept: float = param(
        RENO_LINE[1], gt=0, le=100, source=PAPER, about="F at the start of a phase"
    )
    phase_gap_us: float = param(
        50_000, unit="us", gt=0, source=PAPER, about="silence that ends an inferred phase"
    )
    oracle: bool = param(False, source=OURS, about="take phases and their sizes from the trace")
    increase_exponent: float = param(
        1, ge=0, le=8, source=PAPER, about="additive steps are multiplied by F to this power"
    )
    keep_exponent: float = param(
        0, ge=0, le=8, source=PAPER, about="what a cut leaves is multiplied by F to this power"
    )
    cut_exponent: float = param(
        0, ge=0, le=8, source=OURS, about="cuts are divided by F to this power"
    )
    flight_bdps: float = param(
        0, ge=0, le=100, source=OURS, about="F times this many BDPs may be in flight; 0 is no limit"
    )
    short_phase_us: float = param(
        0, unit="us", ge=0, source=OURS, about="a shorter phase counts as the end of one this long"
    )
    follow_slowest: bool = param(
        False, source=OURS, about="take F from the job's slowest queue pair in the server"
    )
    lead_penalty: float = param(
        0, ge=0, le=8, source=OURS, about="a queue pair ahead of that one loses this times its lead"
    )
    reclaim: bool = param(
        False, source=OURS, about="let DCQCN climb with the largest F once congestion has ended"
    )
    guess_first_phase: bool = param(
        False, source=OURS, about="steer the first phase too, before its size is known"
    )
    annealing: bool = param(False, source=OURS, about="let a slowed job wait a random time")
    annealing_every: int = param(
        40, unit="iterations", ge=1, source=PAPER, about="how often a job considers waiting"
    )
    annealing_decay_s: float = param(
        180, unit="s", gt=0, source=OURS, about="time in which the chance of waiting falls to 1/e"
    )

    @model_validator(mode="after")
    def _check_line(self) -> Self:
        if self.slope + self.intercept <= 0:
            raise ValueError("slope + intercept must be above 0, so that F stays positive")
        return self


@dataclass(slots=True)
class Tracker:
    sent_bytes: int = 0  # acknowledged in this phase
    max_bytes: int = 0  # of the largest phase; 0 until one is known
    last_ack_us: float = 0.0
    max_gap_us: float = 0.0
    iterations: int = 0  # completed, as inferred from gaps
    iteration_start_us: float = 0.0
    iteration_us: float = 0.0  # of the last one completed
    phase: int = 0  # its number


@dataclass(slots=True)
class Part:
    """One queue pair's part in the phases of its NIC."""

    phase: int = 0
    sent_bytes: int = 0
    max_bytes: int = 0
    has_lost: bool = False


@dataclass(slots=True)
class Slowest:
    """The least F among a job's sending queue pairs in one server."""

    factor: float = 0.0  # as the last poll found it
    polled_factor: float = 0.0  # so far in this poll
    poll_end_us: float = 0.0


def on_acked(tracker: Tracker, params: MlccParams, now_us: float, acked_bytes: int) -> None:
    """Count newly acknowledged payload.

    Algorithm 1 as printed clears the count before it takes the maximum, and so never learns it.
    """
    if acked_bytes <= 0:
        return
    gap_us = now_us - tracker.last_ack_us
    if tracker.sent_bytes == 0:
        tracker.iteration_start_us = now_us
    elif gap_us > params.phase_gap_us and not params.oracle:
        begin_phase(tracker, max(tracker.max_bytes, tracker.sent_bytes))
        tracker.max_gap_us = max(tracker.max_gap_us, gap_us)
        if gap_us > ITERATION_GAP_SHARE * tracker.max_gap_us:
            tracker.iterations += 1
            tracker.iteration_us = now_us - tracker.iteration_start_us
            tracker.iteration_start_us = now_us
    tracker.last_ack_us = now_us
    tracker.sent_bytes += acked_bytes


def begin_phase(tracker: Tracker, max_bytes: int) -> None:
    """Start a phase of a job whose largest phase has `max_bytes`."""
    tracker.phase += 1
    tracker.sent_bytes = 0
    tracker.max_bytes = max_bytes


def aggressiveness(tracker: Tracker, params: MlccParams) -> float:
    """F. It is 1 until a phase's size is known, where the paper would use its largest value."""
    if tracker.max_bytes <= 0:
        return 1.0
    return _on_line(params, tracker.sent_bytes / tracker.max_bytes)


def _on_line(params: MlccParams, share_sent: float) -> float:
    return params.slope * min(1.0, share_sent) + params.intercept


def _with_head_start(flow: Flow, tracker: Tracker, params: MlccParams, factor: float) -> float:
    """A short phase starts part of the way up the line, or long ones would hold it up the most."""
    short_bytes = flow.line_rate_gbps * BYTES_PER_US_PER_GBPS * params.short_phase_us
    if not 0 < tracker.max_bytes < short_bytes:
        return factor
    last = params.slope + params.intercept
    return last - (last - factor) * tracker.max_bytes / short_bytes


def _nic_factor(flow: Flow, tracker: Tracker, params: MlccParams) -> float:
    """F. A first phase is steered as if what the NIC can send in one phase gap were always left."""
    if tracker.max_bytes > 0 or not params.guess_first_phase:
        return aggressiveness(tracker, params)
    if tracker.last_ack_us - tracker.iteration_start_us > GUESSING_GAPS * params.phase_gap_us:
        return _on_line(params, ENDLESS_SHARE)
    left_bytes = flow.line_rate_gbps * BYTES_PER_US_PER_GBPS * params.phase_gap_us
    return _on_line(params, tracker.sent_bytes / (tracker.sent_bytes + left_bytes))


def steer(flow: Flow, tracker: Tracker, params: MlccParams) -> None:
    factor = _nic_factor(flow, tracker, params)
    _set_gains(flow, tracker, params, _with_head_start(flow, tracker, params, factor))


def count_part(part: Part, tracker: Tracker, acked_bytes: int) -> None:
    """Count a queue pair's own bytes, once its NIC's tracker has."""
    if part.phase != tracker.phase:
        part.phase = tracker.phase
        part.max_bytes = max(part.max_bytes, part.sent_bytes)
        part.sent_bytes = 0
    part.sent_bytes += acked_bytes


def steer_by_slowest(
    flow: Flow, tracker: Tracker, part: Part, slowest: Slowest, params: MlccParams
) -> None:
    """A queue pair that is ahead of the slowest has time to spare, so it yields to others."""
    if part.max_bytes > 0:
        own = _on_line(params, part.sent_bytes / part.max_bytes)
    else:
        own = _nic_factor(flow, tracker, params)
    own = _with_head_start(flow, tracker, params, own)
    least = _poll(slowest, own, flow.now_us, params.phase_gap_us / POLLS_PER_PHASE_GAP)
    floor = min(least, params.intercept)
    _set_gains(flow, tracker, params, max(floor, least - params.lead_penalty * (own - least)))


def _poll(slowest: Slowest, own: float, now_us: float, poll_us: float) -> float:
    """Enter one queue pair's F, and return the least. Those that fall silent drop out."""
    if now_us >= slowest.poll_end_us:
        is_recent = slowest.polled_factor > 0 and now_us < slowest.poll_end_us + poll_us
        slowest.factor = slowest.polled_factor if is_recent else own
        slowest.polled_factor, slowest.poll_end_us = own, now_us + poll_us
    slowest.polled_factor = min(slowest.polled_factor, own)
    return min(slowest.factor, own)


def respect_loss(flow: Flow, part: Part, lost: bool) -> None:
    """Softer cuts rely on a lossless fabric, so a queue pair gives them up at its first loss."""
    if lost or part.has_lost:
        part.has_lost = True
        flow.cut_gain = max(1.0, flow.cut_gain)


def _set_gains(flow: Flow, tracker: Tracker, params: MlccParams, factor: float) -> None:
    flow.follows_phase = tracker.max_bytes > 0 and params.slope != 0
    flow.increase_gain = _power(factor, params.increase_exponent)
    flow.keep_gain = _power(factor, params.keep_exponent)
    flow.cut_gain = 1.0 / _power(factor, params.cut_exponent)
    if params.flight_bdps > 0:
        flow.flight_limit_bytes = _flight_limit_bytes(flow, params, factor)
    if params.reclaim:
        is_steered = tracker.max_bytes > 0 or params.guess_first_phase
        largest = params.slope + params.intercept if is_steered else 1.0
        flow.reclaim_gain = _power(largest, params.increase_exponent)


def _flight_limit_bytes(flow: Flow, params: MlccParams, factor: float) -> float:
    """While cuts are soft, this bounds the queue. Flows then share a link as their limits do."""
    if factor <= 1.0:
        return math.inf
    bdp_bytes = flow.line_rate_gbps * BYTES_PER_US_PER_GBPS * flow.max_base_rtt_us
    return max(LEAST_FLIGHT_BDPS, params.flight_bdps * factor) * bdp_bytes


def _power(base: float, exponent: float) -> float:
    # This runs for every ACK, and the presets need no pow.
    if exponent == 0.0:
        return 1.0
    if exponent == 3.0:
        return base * base * base
    return base if exponent == 1.0 else base**exponent


def annealing_probability(
    params: MlccParams, ideal_us: float, mean_us: float, elapsed_us: float
) -> float:
    """The chance of a random wait, `elapsed_us` after the job began (appendix D)."""
    if mean_us <= ideal_us:
        return 0.0
    return (1.0 - ideal_us / mean_us) * math.exp(-elapsed_us / (1e6 * params.annealing_decay_s))
