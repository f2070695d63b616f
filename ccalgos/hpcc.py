"""HPCC (Li et al., SIGCOMM 2019) as its authors' simulator runs it, in rates."""

from dataclasses import dataclass

from ccalgos.batches import decayed, finish_rounds, is_batch
from ccalgos.interface import (
    BYTES_PER_US_PER_GBPS,
    Feedback,
    Flow,
    PerHop,
    Signals,
    after_cut,
    per_hop,
)
from ccalgos.parameters import HPCC_SIMULATOR, OURS, Parameters, min_rate, param, per_100g
from ccalgos.rates import bounded, set_rate_and_window

SIGNALS = Signals(telemetry=True)
# The step is only 0.04% of the line rate, so Reno's F barely outweighs the noise in the load.
MLCC_LINE = (7.75, 0.25)

MIN_UTILISATION = 1e-9  # it is a divisor


class Params(Parameters):
    eta: float = param(0.95, gt=0, le=1, source=HPCC_SIMULATOR, about="target utilisation")
    max_stage: int = param(
        0, ge=0, source=HPCC_SIMULATOR, about="additive rounds before a multiplicative increase"
    )
    rate_ai_mbps: float = param(
        per_100g(40), unit="Mb/s", gt=0, source=HPCC_SIMULATOR, about="additive step"
    )
    min_rate_gbps: float = min_rate()
    idle_us: float = param(
        1000, unit="us", gt=0, source=OURS, about="idle time after which stored INT is dropped"
    )


@dataclass(slots=True)
class State:
    round_end_bytes: int = 0
    reference_gbps: float = 0.0  # Wc / T, committed once a round trip
    utilisation: float = 0.0
    stage: int = 0
    drained: bool = False  # nothing was in flight after the previous ACK
    hops: int = 0
    hop_time_us: PerHop = per_hop()
    hop_sent_bytes: PerHop = per_hop()
    hop_queue_bytes: PerHop = per_hop()


def start(flow: Flow, state: State, params: Params) -> None:
    state.reference_gbps = flow.line_rate_gbps
    state.utilisation = 1.0
    set_rate_and_window(flow, flow.line_rate_gbps)


def on_feedback(flow: Flow, state: State, params: Params, feedback: Feedback) -> None:
    if feedback.acked_bytes == 0:
        return
    if state.drained:
        sending_us = feedback.acked_bytes / (flow.rate_gbps * BYTES_PER_US_PER_GBPS)
        if feedback.elapsed_us - sending_us > params.idle_us:
            state.hops = 0
    state.drained = flow.acked_bytes >= flow.sent_bytes
    rounds = finish_rounds(flow, state, feedback)
    if not _measure(flow, state, feedback):
        return
    additive = state.utilisation < params.eta and state.stage < params.max_stage
    utilisation = params.eta if additive else state.utilisation
    rate_gbps = _next_rate(flow, params, state.reference_gbps, utilisation)
    if rounds > 0:
        state.reference_gbps = rate_gbps
        state.stage = state.stage + rounds if additive else 0
    set_rate_and_window(flow, rate_gbps)


def _measure(flow: Flow, state: State, feedback: Feedback) -> bool:
    """Fold the busiest hop into the utilisation; False if there was nothing to compare with."""
    base_rtt_us = flow.max_base_rtt_us
    acks = feedback.acked_bytes // flow.payload_bytes if is_batch(flow, feedback) else 1
    busiest, span_us = -1.0, 0.0
    for hop in range(feedback.hops):
        interval_us = feedback.hop_time_us[hop] - state.hop_time_us[hop]
        if state.hops == feedback.hops and interval_us > 0.0:
            sent = feedback.hop_sent_bytes[hop] - state.hop_sent_bytes[hop]
            now, before = feedback.hop_queue_bytes[hop], state.hop_queue_bytes[hop]
            # Neighbouring ACKs see almost the same queue, so in a batch their minima average out.
            queued = (now + before) / 2 if acks > 1 else min(now, before)
            capacity = feedback.hop_rate_gbps[hop] * BYTES_PER_US_PER_GBPS
            load = (sent / interval_us + queued / base_rtt_us) / capacity
            if load > busiest:
                busiest, span_us = load, interval_us
        state.hop_time_us[hop] = feedback.hop_time_us[hop]
        state.hop_sent_bytes[hop] = feedback.hop_sent_bytes[hop]
        state.hop_queue_bytes[hop] = feedback.hop_queue_bytes[hop]
    state.hops = feedback.hops
    weight = min(1.0, span_us / (acks * base_rtt_us))
    if acks > 1:
        weight = 1.0 - decayed(1.0, weight, acks)
    state.utilisation += weight * (busiest - state.utilisation)
    return span_us > 0.0


def _next_rate(flow: Flow, params: Params, rate_gbps: float, utilisation: float) -> float:
    factor = params.eta / max(utilisation, MIN_UTILISATION)
    if factor < 1.0:
        factor = after_cut(flow, 1.0 - factor)
    step_gbps = flow.increase_gain * params.rate_ai_mbps / 1000
    return bounded(flow, params, rate_gbps * factor + step_gbps)
