"""A window that reacts to every ACK, written as if each call stood for exactly one."""

from ccalgos.interface import BYTES_PER_US_PER_GBPS, Signals
from ccalgos.parameters import EcnParameters, param

SIGNALS = Signals(ecn_echo=True)


class Params(EcnParameters):
    cut_packets: float = param(0.5, unit="packets", gt=0, about="taken off for a marked ACK")


def start(flow, state, params):
    flow.window_bytes = flow.line_rate_gbps * BYTES_PER_US_PER_GBPS * flow.max_base_rtt_us


def on_feedback(flow, state, params, feedback):
    packets = flow.window_bytes / flow.payload_bytes
    if feedback.marked_bytes > 0:
        packets -= params.cut_packets
    else:
        packets += flow.increase_gain / packets
    path_bytes = flow.line_rate_gbps * BYTES_PER_US_PER_GBPS * flow.max_base_rtt_us
    flow.window_bytes = min(2 * path_bytes, max(1.0, packets) * flow.payload_bytes)
