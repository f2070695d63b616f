"""A fabric: named nodes, two-way links, and which nodes are GPUs in which server."""

import difflib
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csgraph, csr_array

MAX_GPUS = 16_384
MAX_NODES = 65_536
MAX_LINKS = 131_072
MIN_RATE_GBPS = 0.001
MAX_RATE_GBPS = 100_000.0
MAX_DELAY_US = 1_000_000.0

SERVER_LINK_GBPS = 2400.0
SERVER_LINK_DELAY_US = 0.5

GpuName = Literal["a100", "h100"]  # generations, as far as communication tells them apart


class TopologyError(ValueError):
    """A fabric, file, route or placement that cannot be used."""


@dataclass(frozen=True)
class Link:
    """A cable between nodes `a` and `b`, the same in both directions."""

    a: int
    b: int
    rate_gbps: float
    delay_us: float
    loss_rate: float = 0.0


@dataclass(frozen=True)
class Fabric:
    """Link i has ports 2i (a to b) and 2i + 1 (b to a), so a port's peer is `port ^ 1`."""

    names: tuple[str, ...]
    links: tuple[Link, ...]
    endpoints: tuple[int, ...]  # the node of GPU 0, 1, ...; GPUs that share a NIC have the same
    server_of: tuple[int, ...]  # per GPU
    server_link_gbps: float = SERVER_LINK_GBPS
    server_link_delay_us: float = SERVER_LINK_DELAY_US
    gpu: GpuName = "a100"

    def __hash__(self) -> int:
        """Each of a comparison's runs looks its fabric up, and hashing every link is slow."""
        return hash((len(self.names), len(self.links), self.links[:1], self.links[-1:]))

    @property
    def node_count(self) -> int:
        return len(self.names)

    @cached_property
    def port_node(self) -> NDArray[np.int32]:
        """Per port, the node that sends on it."""
        return np.array([(link.a, link.b) for link in self.links], np.int32).reshape(-1)

    @cached_property
    def port_peer_node(self) -> NDArray[np.int32]:
        """Per port, the node that receives from it."""
        return self.port_node[np.arange(len(self.port_node)) ^ 1]

    @cached_property
    def is_endpoint(self) -> NDArray[np.bool_]:
        """Per node, whether it is a GPU's NIC."""
        return np.isin(np.arange(self.node_count), self.endpoints)

    @cached_property
    def ports_of(self) -> list[list[int]]:
        """Per node, the ports on which it sends."""
        ports: list[list[int]] = [[] for _ in self.names]
        for port, node in enumerate(self.port_node.tolist()):
            ports[node].append(port)
        return ports

    @cached_property
    def gpus_of(self) -> dict[int, list[int]]:
        """By server."""
        gpus: dict[int, list[int]] = {}
        for gpu, server in enumerate(self.server_of):
            gpus.setdefault(server, []).append(gpu)
        return gpus

    @cached_property
    def rail_of(self) -> list[int]:
        """Per GPU, the place of its NIC among those of its server."""
        rails: dict[int, dict[int, int]] = {server: {} for server in self.server_of}
        return [
            rails[server].setdefault(node, len(rails[server]))
            for server, node in zip(self.server_of, self.endpoints, strict=True)
        ]

    @cached_property
    def _cable_suffixes(self) -> list[str]:
        """Per link: "#0", "#1" and so on if others join the same two nodes."""
        parallel: dict[frozenset[int], list[int]] = {}
        for index, link in enumerate(self.links):
            parallel.setdefault(frozenset((link.a, link.b)), []).append(index)
        suffixes = [""] * len(self.links)
        for indices in parallel.values():
            for number, index in enumerate(indices if len(indices) > 1 else ()):
                suffixes[index] = f"#{number}"
        return suffixes

    @cached_property
    def tiers(self) -> NDArray[np.int32]:
        """Per node, the hops from the nearest endpoint; -1 where none can be reached."""
        hops = hops_from(self.graph(), list(self.endpoints))
        return np.where(np.isfinite(hops), hops, -1).astype(np.int32)

    def graph(self, ports: NDArray[np.bool_] | slice = slice(None)) -> csr_array:
        """The adjacency matrix of all ports, or of those selected."""
        senders, receivers = self.port_node[ports], self.port_peer_node[ports]
        shape = (self.node_count, self.node_count)
        return csr_array((np.ones(len(senders)), (senders, receivers)), shape=shape)

    def ports_between(self, sender: int, receiver: int) -> list[int]:
        return [port for port in self.ports_of[sender] if self.port_peer_node[port] == receiver]

    def port_name(self, port: int) -> str:
        sender, receiver = (self.names[self.port_node[each]] for each in (port, port ^ 1))
        return f"{sender}>{receiver}{self._cable_suffixes[port // 2]}"

    def find_ports(self, text: str) -> list[int]:
        """The ports of "edge3>agg5" (one direction) or "edge3-agg5" (both), or one by its number.

        A name takes all parallel cables, unless it ends as in "edge3-agg5#1".
        """
        if text.strip().isdecimal():
            if len(text) > 20 or int(text) >= len(self.port_node):
                last = len(self.port_node) - 1
                raise TopologyError(f"the fabric has no port {text[:20]}; its last is {last}")
            return [int(text)]
        nodes, has_cable, cable = text.partition("#")
        one_way = ">" in nodes
        ends = [name.strip() for name in nodes.split(">" if one_way else "-")]
        if len(ends) != 2:
            example = self.port_name(0)
            raise TopologyError(
                f"'{text}' is not a link: write '{example}' for one direction "
                f"or '{example.replace('>', '-')}' for both"
            )
        sender, receiver = (self._find_node(name) for name in ends)
        ports = self.ports_between(sender, receiver)
        if not ports:
            peers = dict.fromkeys(self.names[n] for n in self.port_peer_node[self.ports_of[sender]])
            shown = ", ".join(list(peers)[:40]) + (", ..." if len(peers) > 40 else "")
            raise TopologyError(
                f"no link joins {ends[0]} and {ends[1]}; {ends[0]} links to {shown or 'nothing'}"
            )
        if has_cable:
            by_number = {str(number): port for number, port in enumerate(ports)}
            if cable.strip() not in by_number:
                raise TopologyError(
                    f"'{text}' is not a cable: those of {nodes.strip()} are #0 to #{len(ports) - 1}"
                )
            ports = [by_number[cable.strip()]]
        return ports if one_way else sorted(ports + [port ^ 1 for port in ports])

    def _find_node(self, name: str) -> int:
        if name not in self.names:
            close = difflib.get_close_matches(name, self.names, cutoff=0.0)
            raise TopologyError(f"the fabric has no node '{name}'; nearest: {', '.join(close)}")
        return self.names.index(name)


def hops_from(graph: csr_array, nodes: list[int]) -> NDArray[np.float64]:
    """Per node, the hops from the nearest of `nodes`; infinite where there is no path."""
    if not nodes:
        return np.full(graph.shape[0], np.inf)
    return csgraph.dijkstra(graph, indices=nodes, unweighted=True, min_only=True)
