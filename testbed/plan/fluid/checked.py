"""What fluid has been checked against packets with. Anything else, or anything new, stays packets.

To allow more, add it to the differential benchmark first, and then here.
"""

import dataclasses

import numpy as np

from ccalgos.registry import Controller, load_controller
from testbed.model.transport import any_order, go_back_n, selective
from testbed.plan.fluid.ways import Mask
from testbed.plan.transports import choose_transport
from testbed.plan.world import Plan
from testbed.scenario.network import Network

# Keys of `[network]` that may have any value. Each of the others must have its default.
FREE_KEYS = frozenset(
    {
        *("payload_bytes", "header_bytes", "telemetry_bytes", "timestamp_bytes"),
        *("ack_bytes", "shortest_ack_bytes", "cnp_bytes", "pause_bytes"),
        *("buffer_mib", "duplex_rtt", "skip_few_flows", "retransmit_us", "nack_interval_us"),
        *("pfc", "routing", "recovery", "ack_every_bytes", "multipath", "entropy_values"),
        *("queues", "port_queue_kb", "trimming", "priority_weights", "lossy_priorities"),
    }
)
SIGNALS = frozenset({"ecn_echo", "cnp", "timestamps", "telemetry"})
TRANSPORTS = (go_back_n, any_order, selective)
FASTEST_NIC_GBPS = 800


def _first_unchecked(network: Network, controller: Controller) -> str | None:
    for key, field in Network.model_fields.items():
        if key not in FREE_KEYS and (value := getattr(network, key)) != (field.default or False):
            return f"network.{key}={str(value).lower()}"
    if controller.hooks == load_controller("homa").hooks:
        is_plain = not (network.pfc or network.trimming or network.priority_weights)
        is_plain &= network.queues == "shared" and not network.ack_every_bytes
        is_plain &= network.routing == "ecmp" and network.multipath == "onepath"
        return None if is_plain else "Homa on another network than its own"
    if controller.acts_on_packets:
        return "a controller that acts on packets"
    for signal, is_used in dataclasses.asdict(controller.signals).items():
        if is_used and signal not in SIGNALS:
            return f"the signal {signal}"
    return None if choose_transport(network, controller) in TRANSPORTS else "this transport"


def unchecked(plan: Plan) -> dict[str, Mask]:
    """The queue pairs that use something else, by what it is."""
    qps, jobs = plan.world["qps"], zip(plan.networks.of_job, plan.traffic.tenants, strict=True)
    by_job = [_first_unchecked(network, tenant.controller) for network, tenant in jobs]
    found = {
        what: np.array([own == what for own in by_job])[qps["job"]]
        for what in dict.fromkeys(filter(None, by_job))
    }
    found[f"NICs above {FASTEST_NIC_GBPS} Gb/s"] = qps["flow"]["line_rate_gbps"] > FASTEST_NIC_GBPS
    # One flow's time hangs on the packets of lower priorities that it waits for: 7% in one test.
    found["Homa's plain flows"] = qps["has_hooks"] & plan.world["transfers"]["until_acked"].any()
    found["packets that take a NIC's ports in turn"] = qps["nic_ports"] > 1
    return {f"fluid does not cover {what}": mask for what, mask in found.items()}
