"""NCCL's protocols, and what its launches and hops really cost."""

from dataclasses import dataclass

from testbed.collectives.group import Group
from testbed.collectives.options import Options
from testbed.units import BITS_PER_BYTE, BITS_PER_S_PER_GBPS, US_PER_S
from topologies.fabric import SERVER_LINK_DELAY_US

KIB = 1024
STEPS = 8  # in a connection's buffer
SERVER_CHANNELS = 24  # of a group inside one server
USUAL_LINK_GBPS = {"a100": 2400, "h100": 3600}

# From benchmarks/nccl_hardware.py fit. A hop is one GPU's turn: a `server` hop goes to a GPU in the
# same server, and a `network` hop to another server. A `send` is a lone hop inside a server.
FITTED = {
    # To curves of one server.
    "a100 launch_us": 8.6,
    "h100 launch_us": 4.68,
    "a100 link_efficiency": 0.735,
    "h100 link_efficiency": 0.835,
    "a100 channel_gbps": 121,
    "h100 channel_gbps": 205,
    "flag_efficiency": 0.892,  # on those four, under LL and LL128
    "a100 hop_factor": 1.18,  # on the next five, which are an H100's
    "ll server_hop_us": 0.685,
    "ll128 server_hop_us": 2.62,
    "simple server_hop_us": 8.18,
    "ll send_us": 3.46,
    "simple send_us": 6.82,
    "nvls_us": 10.4,
    "nvls_efficiency": 0.783,  # beside the link's own
    "nvls_fill": 1.09,  # the rounds of chunks by which an NVSwitch holds up what passes through it
    # Then to curves of several servers.
    "ll network_hop_us": 4.87,
    "ll128 network_hop_us": 7.45,
    "simple network_hop_us": 18.3,
    "slowest_channel_us": 1.87,  # an operation waits for it: so much for each doubling of channels
    "tree_channel_share": 0.334,  # of a channel's rate, for each of its two directions
}


@dataclass(frozen=True)
class Protocol:
    """Sizes are of what is sent: the payload and its flags."""

    name: str
    payload_share: float
    step_bytes: int
    ring_chunk_bytes: int
    pass_bytes: int  # a GPU passes on so much at a time to another in its server
    channel_bytes: int  # of payload; a small collective gives each channel at least this
    tree_hop_factor: float  # a tree's hop inside a server over a ring's, in NCCL's own estimates

    def sent_bytes(self, payload_bytes: int) -> int:
        return max(1, round(payload_bytes / self.payload_share))


LL = Protocol("ll", 1 / 2, 64 * KIB, 64 * KIB, 8 * KIB, 4 * KIB, 1)
LL128 = Protocol("ll128", 120 / 128, 600 * KIB, 600 * KIB, 5 * KIB, 5 * KIB, 1.25 / 1.9)
SIMPLE = Protocol("simple", 1, 512 * KIB, 2048 * KIB, 512 * KIB, 32 * KIB, 4 / 3.4)
PROTOCOLS = {protocol.name: protocol for protocol in (LL, LL128, SIMPLE)}


def time_us(size_bytes: float, rate_gbps: float) -> float:
    return size_bytes * BITS_PER_BYTE * US_PER_S / (rate_gbps * BITS_PER_S_PER_GBPS)


class Costs:
    """Of one protocol on one group's hardware, unless the job's keys fix them."""

    def __init__(self, protocol: Protocol, group: Group, options: Options) -> None:
        def chosen(key: float | None, fitted: float) -> float:
            return fitted if key is None else key

        fabric, name = group.fabric, protocol.name
        gpu_factor = FITTED.get(f"{fabric.gpu} hop_factor", 1)
        hop_us = gpu_factor * FITTED[f"{name} server_hop_us"]
        send_us = gpu_factor * FITTED["ll send_us" if protocol is LL else "simple send_us"]
        longer_link_us = max(0, fabric.server_link_delay_us - SERVER_LINK_DELAY_US)
        self.protocol, self._in_flight_kib = protocol, options.in_flight_kib
        self.launch_us = chosen(options.launch_us, FITTED[f"{fabric.gpu} launch_us"])
        self.server_hop_us = chosen(options.server_hop_us, hop_us + longer_link_us)
        tree_factor = protocol.tree_hop_factor
        self.tree_hop_us = chosen(options.server_hop_us, tree_factor * hop_us + longer_link_us)
        self.slowest_channel_us = FITTED["slowest_channel_us"] * (options.launch_us is None)
        self.send_us = chosen(options.server_hop_us, send_us + longer_link_us)
        self.network_hop_us = chosen(options.network_hop_us, FITTED[f"{name} network_hop_us"])
        polling = 1 if protocol is SIMPLE else FITTED["flag_efficiency"]
        self.link_gbps = polling * fabric.server_link_gbps * FITTED[f"{fabric.gpu} link_efficiency"]
        # A faster link than this GPU's is taken to come with a GPU that can fill it.
        speed_up = max(1, fabric.server_link_gbps / USUAL_LINK_GBPS[fabric.gpu])
        self.channel_gbps = polling * FITTED[f"{fabric.gpu} channel_gbps"] * speed_up

    def buffer_bytes(self, step_bytes: int, steps: int = STEPS) -> float:
        return self._in_flight_kib * KIB if self._in_flight_kib else steps * step_bytes
