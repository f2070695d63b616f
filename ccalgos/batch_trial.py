"""How often fast-forward must call a controller.

Fewer calls are faster, but a file may be written as if every call stood for one ACK. So the same
made-up ACKs go to copies of the controller, singly and in batches, to see what makes a difference.
"""

import io
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from dataclasses import replace
from enum import IntEnum
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ccalgos.batches import finish_rounds
from ccalgos.interface import BYTES_PER_US_PER_GBPS, MAX_HOPS, Feedback, Flow
from ccalgos.parameters import Parameters
from ccalgos.records import dtype_of
from ccalgos.registry import Controller

LINE_GBPS, BASE_RTT_US, PAYLOAD_BYTES = 100.0, 12.0, 4096
ACK_GAP_US, CNP_GAP_US = 0.8, 50.0
TICK_ACKS, LONGEST_ACKS = 15, 240  # in one batch
QUEUE_PEAKS_US = (1, 3, 10, 30, 100, 600)  # each builds up, drains and is followed by a calm spell
QUEUE_SLOPE, SLOWEST_RISE_US, CALM_US = 0.25, 400.0, 250.0
MARKED_FROM_US, ALL_MARKED_US = 1.0, 60.0
LIMITS = slice(2)  # the rate and window, among the values that are compared
LARGEST = 1e12  # stands for an infinite window or time
# Of the range that a value covers.
TOLERANCE, NO_DIFFERENCE = 0.02, 1e-4


class Listening(IntEnum):
    """Each level is also called whenever the levels below it are."""

    SIGNALS = 0  # for marks, CNPs and its timer, and now and then
    EACH_ROUND = 1
    EACH_TICK = 2
    EACH_ACK = 3


def listening_of(controller: Controller, overrides: Mapping[str, Any] = {}) -> Listening:
    base = replace(controller, name=controller.base_name, mlcc_variant=None)
    return _listening_of(base, controller.params(LINE_GBPS, overrides))


@lru_cache(maxsize=64)
def _listening_of(controller: Controller, params: Parameters) -> Listening:
    try:
        with redirect_stdout(io.StringIO()):
            singly, _ = _trial(controller, params, Listening.EACH_ACK)
            spans = np.ptp(singly, axis=0)
            scale = 1 / np.maximum(spans, 1e-9)
            # A controller that never reacted here has shown nothing.
            for level in (Listening.SIGNALS, Listening.EACH_ROUND) if spans[LIMITS].any() else ():
                errors = np.abs(_trial(controller, params, level)[0] - singly) * scale
                if errors[:, LIMITS].mean(axis=0).max() <= NO_DIFFERENCE:
                    return level
            batched, is_called = _trial(controller, params, Listening.EACH_TICK)
    except Exception:  # the run itself will explain the mistake, if it meets it
        return Listening.EACH_ACK
    errors = (np.abs(batched - singly) * scale)[is_called]
    # The built-in controllers' batches have been checked against packets themselves.
    takes_batches = controller.builtin or errors.mean(axis=0).max() <= TOLERANCE
    return Listening.EACH_TICK if takes_batches else Listening.EACH_ACK


def _queue_delays_us() -> Iterator[float]:
    """One for each ACK."""
    for peak_us in QUEUE_PEAKS_US:
        slope = max(QUEUE_SLOPE, peak_us / SLOWEST_RISE_US)
        rise = np.arange(0, peak_us, slope * ACK_GAP_US).tolist()
        yield from [0.0] * round(CALM_US / ACK_GAP_US) + rise + rise[::-1]
    yield from [0.0] * round(CALM_US / ACK_GAP_US)


def _acks() -> Iterator[Feedback]:
    line_bytes, link_bytes, marks = LINE_GBPS * BYTES_PER_US_PER_GBPS, 0.0, 0.0
    for number, delay_us in enumerate(_queue_delays_us(), 1):
        link_bytes += (1.0 if delay_us else 0.9) * line_bytes * ACK_GAP_US
        marks = marks % 1 + min(1.0, max(0.0, delay_us - MARKED_FROM_US) / ALL_MARKED_US)
        yield Feedback(
            acked_bytes=PAYLOAD_BYTES,
            marked_bytes=PAYLOAD_BYTES * int(marks),
            rtt_us=BASE_RTT_US + delay_us,
            hops=1,
            hop_time_us=[number * ACK_GAP_US] * MAX_HOPS,
            hop_sent_bytes=[link_bytes] * MAX_HOPS,
            hop_queue_bytes=[delay_us * line_bytes] * MAX_HOPS,
            hop_rate_gbps=[LINE_GBPS] * MAX_HOPS,
        )


def _zeroed(layout: np.dtype[Any]) -> Any:
    if layout.names is None:
        return np.zeros((), layout).tolist()
    return SimpleNamespace(**{name: _zeroed(layout[name]) for name in layout.names})


class _Sender:
    def __init__(self, controller: Controller, params: Parameters) -> None:
        self._hooks, self._fed_us = controller.hooks, 0.0
        self.flow = Flow(payload_bytes=PAYLOAD_BYTES)
        self._state = _zeroed(dtype_of(controller.state_class))
        self._records = self.flow, self._state, params
        self._call("start")

    def _call(self, hook: str, *feedback: Feedback) -> None:
        if hook in self._hooks:
            self._hooks[hook](*self._records, *feedback)
            self.flow.rate_gbps = min(LINE_GBPS, self.flow.rate_gbps)

    def values(self) -> list[float]:
        numbers = (each for each in vars(self._state).values() if isinstance(each, int | float))
        return [self.flow.rate_gbps, self.flow.window_bytes, *numbers]

    def feed(self, now_us: float, sent_bytes: int, feedback: Feedback) -> None:
        self.flow.now_us, self.flow.sent_bytes = now_us, sent_bytes
        if self.flow.timer_us <= now_us:
            self._call("on_timer")
        self.flow.acked_bytes += feedback.acked_bytes
        feedback.elapsed_us, self._fed_us = now_us - self._fed_us, now_us
        self._call("on_feedback", feedback)


def _trial(
    controller: Controller, params: Parameters, listening: Listening
) -> tuple[NDArray[np.float64], list[bool]]:
    """After each ACK: the rate, window and state, and whether the controller was called for it."""
    signals, sender = controller.signals, _Sender(controller, params)
    flow, rounds = sender.flow, SimpleNamespace(round_end_bytes=0)
    longest = {Listening.EACH_ACK: 1, Listening.EACH_TICK: TICK_ACKS}.get(listening, LONGEST_ACKS)
    sent_bytes, marked_bytes, cnp_us, is_called = 0, 0, 0.0, []
    values: list[list[float]] = []
    for number, ack in enumerate(_acks(), 1):
        now_us, acked_bytes = number * ACK_GAP_US, number * PAYLOAD_BYTES
        sent_bytes = max(sent_bytes, acked_bytes + PAYLOAD_BYTES * int(ack.rtt_us / ACK_GAP_US))
        has_cnp = signals.cnp and ack.marked_bytes > 0 and now_us >= cnp_us
        if has_cnp:
            cnp_us = now_us + CNP_GAP_US
            sender.feed(now_us, sent_bytes, Feedback(cnps=1))
        marked_bytes += ack.marked_bytes
        ends_round = listening >= Listening.EACH_ROUND and acked_bytes > rounds.round_end_bytes
        is_urgent = (signals.ecn_echo and ack.marked_bytes > 0) or flow.timer_us <= now_us
        is_called.append(ends_round or is_urgent or number % longest == 0)
        if is_called[-1]:
            ack.acked_bytes, ack.marked_bytes = acked_bytes - flow.acked_bytes, marked_bytes
            marked_bytes = 0
            sender.feed(now_us, sent_bytes, ack)
            finish_rounds(flow, rounds, ack)
        values.append(sender.values() if is_called[-1] or has_cnp or not values else values[-1])
    return np.clip(values, -LARGEST, LARGEST), is_called
