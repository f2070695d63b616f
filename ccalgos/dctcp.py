"""DCTCP (RFC 8257): Reno's window, cut in proportion to the share of marked bytes."""

from dataclasses import dataclass

from ccalgos import reno
from ccalgos.batches import decayed, finish_rounds, flight_bytes
from ccalgos.interface import Feedback, Flow, Signals
from ccalgos.parameters import HPCC_SIMULATOR, EcnParameters, ecn_kmax, ecn_kmin, ecn_pmax, param
from ccalgos.reno import cut_window, grow, on_loss

SIGNALS = Signals(ecn_echo=True)


class MarkingParams(EcnParameters):
    ecn_kmin_kb: float = ecn_kmin(300, HPCC_SIMULATOR)
    ecn_kmax_kb: float = ecn_kmax(300, HPCC_SIMULATOR)
    ecn_pmax: float = ecn_pmax(1, HPCC_SIMULATOR)
    g: float = param(1 / 16, gt=0, le=1, source="RFC 8257", about="weight of a new sample in alpha")


class Params(MarkingParams, reno.Params):
    pass


@dataclass(slots=True)
class State(reno.State):
    alpha: float = 0.0
    round_end_bytes: int = 0
    round_acked_bytes: int = 0
    round_marked_bytes: int = 0


def start(flow: Flow, state: State, params: Params) -> None:
    state.alpha = 1.0
    reno.start(flow, state, params)


def on_feedback(flow: Flow, state: State, params: Params, feedback: Feedback) -> None:
    if feedback.acked_bytes > 0:
        _on_acks(flow, state, params, feedback)
    if feedback.lost:
        on_loss(flow, state, feedback, 0.5)


def _on_acks(flow: Flow, state: State, params: Params, feedback: Feedback) -> None:
    state.round_acked_bytes += feedback.acked_bytes
    state.round_marked_bytes += feedback.marked_bytes
    rounds = finish_rounds(flow, state, feedback)
    if rounds > 0:
        share = state.round_marked_bytes / state.round_acked_bytes
        state.alpha = decayed(state.alpha + params.g * (share - state.alpha), params.g, rounds - 1)
        state.round_acked_bytes = state.round_marked_bytes = 0
    grow(flow, state, feedback.acked_bytes - feedback.marked_bytes, flight_bytes(flow, feedback))
    if feedback.marked_bytes > 0 and flow.acked_bytes > state.recovery_end_bytes:
        cut_window(flow, state, state.alpha / 2, flow.sent_bytes)
