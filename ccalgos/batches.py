"""Helpers for late timers, and for feedback that stands for many ACKs.

Fast-forward ends a batch at the ACK that ends a round trip or carries a mark. Only a flow at rest,
with no queue and no mark on its path, gets several round trips in one batch.
"""

from typing import Protocol

from ccalgos.interface import Feedback, Flow

# Clocks count picoseconds, so times closer than one are the same instant.
SAME_INSTANT_US = 0.9e-6


class CountsRounds(Protocol):
    round_end_bytes: int  # a round trip ends with the first ACK beyond this


def is_due(due_us: float, now_us: float) -> bool:
    return due_us <= now_us + SAME_INSTANT_US


def periods_due(due_us: float, period_us: float, now_us: float) -> int:
    """How often a periodic timer, next due at `due_us`, has expired by now."""
    if not is_due(due_us, now_us):
        return 0
    return int((now_us + SAME_INSTANT_US - due_us) / period_us) + 1


def decayed(value: float, gain: float, periods: int) -> float:
    """`value` after losing the fraction `gain` in each period."""
    return value * (1.0 - gain) ** periods  # an integer power, which compiles to multiplications


def is_batch(flow: Flow, feedback: Feedback) -> bool:
    return feedback.acked_bytes > flow.payload_bytes


def flight_bytes(flow: Flow, feedback: Feedback) -> int:
    """The payload in flight just after this feedback."""
    return max(0, flow.sent_bytes - flow.acked_bytes)


def finish_rounds(flow: Flow, state: CountsRounds, feedback: Feedback) -> int:
    """The number of round trips that this feedback completes: 0 or 1 for a single ACK."""
    if flow.acked_bytes <= state.round_end_bytes or feedback.acked_bytes == 0:
        return 0
    in_flight = flight_bytes(flow, feedback)
    past_end = min(flow.acked_bytes - state.round_end_bytes, feedback.acked_bytes)
    after_first = past_end - flow.payload_bytes
    state.round_end_bytes = flow.acked_bytes + in_flight
    if after_first <= 0 or feedback.elapsed_us <= feedback.rtt_us:
        return 1
    round_bytes = in_flight + flow.payload_bytes
    state.round_end_bytes -= after_first % round_bytes
    return 1 + after_first // round_bytes
