"""Whether a controller does the same with batches of ACKs as with single ones.

Fast-forward is several times faster with batches, but a file may be written as if every call stood
for one ACK. So the same made-up ACKs go to two copies of the controller, one way and the other.
"""

import io
import math
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from ccalgos.batches import finish_rounds
from ccalgos.interface import BYTES_PER_US_PER_GBPS, MAX_HOPS, Feedback, Flow
from ccalgos.records import dtype_of
from ccalgos.registry import Controller

LINE_GBPS, BASE_RTT_US, PAYLOAD_BYTES = 100.0, 12.0, 4096
ACK_GAP_US, BATCH_ACKS, CNP_GAP_US = 0.8, 15, 50.0
QUEUE_PEAKS_US = (1, 3, 10, 30, 100)  # each builds up, drains and is followed by a calm spell
QUEUE_SLOPE, CALM_US = 0.25, 250.0
MARKED_FROM_US, ALL_MARKED_US = 1.0, 60.0
TOLERANCE = 0.03  # of the range that a rate or window covers

_known: dict[ModuleType, bool] = {}


def takes_batches(controller: Controller) -> bool:
    if not controller.builtin and controller.module not in _known:
        _known[controller.module] = batch_error(controller) <= TOLERANCE
    return controller.builtin or _known[controller.module]


def batch_error(controller: Controller) -> float:
    """The mean difference that batches make to the rate or the window, over its range."""
    try:
        with redirect_stdout(io.StringIO()):
            singly, batched = np.array(list(_both_ways(controller))).transpose(1, 2, 0)
    except Exception:  # the run itself will explain the mistake, if it meets it
        return math.inf
    spans = np.maximum(np.ptp(singly, axis=1), 1e-9)
    return float((np.abs(batched - singly).mean(axis=1) / spans).max())


def _queue_delays_us() -> Iterator[float]:
    """One for each ACK."""
    for peak_us in QUEUE_PEAKS_US:
        rise = np.arange(0, peak_us, QUEUE_SLOPE * ACK_GAP_US).tolist()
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
    def __init__(self, controller: Controller) -> None:
        self._hooks, self._fed_us = controller.hooks, 0.0
        self.flow = Flow(payload_bytes=PAYLOAD_BYTES)
        state = _zeroed(dtype_of(controller.state_class))
        self._records = self.flow, state, controller.params(LINE_GBPS)
        self._call("start")

    def _call(self, hook: str, *feedback: Feedback) -> None:
        if hook in self._hooks:
            self._hooks[hook](*self._records, *feedback)
            self.flow.rate_gbps = min(LINE_GBPS, self.flow.rate_gbps)

    def feed(self, now_us: float, sent_bytes: int, feedback: Feedback) -> None:
        self.flow.now_us, self.flow.sent_bytes = now_us, sent_bytes
        if self.flow.timer_us <= now_us:
            self._call("on_timer")
        self.flow.acked_bytes += feedback.acked_bytes
        self._call("on_feedback", replace(feedback, elapsed_us=now_us - self._fed_us))
        self._fed_us = now_us

    def limits(self) -> tuple[float, float]:
        return self.flow.rate_gbps, min(self.flow.window_bytes, 1e12)


def _both_ways(controller: Controller) -> Iterator[list[tuple[float, float]]]:
    """The two senders' limits after each batch, which ends where fast-forward would end it."""
    signals, singly, batched = controller.signals, _Sender(controller), _Sender(controller)
    rounds, sent_bytes, marked_bytes, cnp_us = SimpleNamespace(round_end_bytes=0), 0, 0, 0.0
    for number, ack in enumerate(_acks(), 1):
        now_us = number * ACK_GAP_US
        sent_bytes = max(sent_bytes, PAYLOAD_BYTES * (number + int(ack.rtt_us / ACK_GAP_US)))
        if signals.cnp and ack.marked_bytes and now_us >= cnp_us:
            cnp_us = now_us + CNP_GAP_US
            for sender in (singly, batched):
                sender.feed(now_us, sent_bytes, Feedback(cnps=1))
        singly.feed(now_us, sent_bytes, ack)
        marked_bytes += ack.marked_bytes
        ends_round = finish_rounds(singly.flow, rounds, ack)
        is_urgent = (signals.ecn_echo and ack.marked_bytes) or batched.flow.timer_us <= now_us
        if ends_round or is_urgent or number % BATCH_ACKS == 0:
            acked_bytes = singly.flow.acked_bytes - batched.flow.acked_bytes
            batched.feed(
                now_us, sent_bytes, replace(ack, acked_bytes=acked_bytes, marked_bytes=marked_bytes)
            )
            marked_bytes = 0
            yield [singly.limits(), batched.limits()]
