"""What a placement rule is given: a job's request, and the servers with their free GPUs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from topologies.fabric import Fabric, hops_from


@dataclass(frozen=True)
class PlacementRequest:
    name: str
    ranks: int
    how: str | Sequence[int] = "pack"  # one of POLICIES, or a GPU number per rank


class Cluster:
    def __init__(self, fabric: Fabric, reserved: set[int], seed: int) -> None:
        _, first_gpus, server_of = np.unique(
            fabric.server_of, return_index=True, return_inverse=True
        )
        self._graph = fabric.graph()
        self._nodes = np.array(fabric.endpoints)[first_gpus]
        self.random = np.random.default_rng(seed)
        self._server_of = server_of
        self._sizes = np.bincount(server_of)
        self.free_gpus: list[list[int]] = [[] for _ in first_gpus]  # by server
        for gpu, server in enumerate(server_of):
            if gpu not in reserved:
                self.free_gpus[server].append(gpu)
        self._hops_to_spread_jobs = np.zeros(len(first_gpus))
        self._hops_by_way_of: dict[tuple[int, ...], NDArray[np.uint16]] = {}

    def whole_and_partly_used(self) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Two masks of the servers with free GPUs."""
        free = np.array([len(gpus) for gpus in self.free_gpus])
        return free == self._sizes, (free > 0) & (free < self._sizes)

    def gpus_on(self, servers: Iterable[int]) -> Iterator[int]:
        """The free ones, server by server."""
        for server in servers:
            yield from self.free_gpus[server]

    def take(self, gpus: Iterable[int]) -> None:
        for gpu in gpus:
            self.free_gpus[self._server_of[gpu]].remove(gpu)

    def _hops_from(self, server: int) -> NDArray[np.float64]:
        """To each server. Servers on the same switches share one search."""
        graph, node = self._graph, self._nodes[server]
        neighbours = tuple(graph.indices[graph.indptr[node] : graph.indptr[node + 1]].tolist())
        if neighbours not in self._hops_by_way_of:
            hops = 1 + hops_from(graph, list(neighbours))[self._nodes]
            hops[np.isinf(hops)] = 0  # an unreachable server is the last resort
            self._hops_by_way_of[neighbours] = hops.astype(np.uint16)
        hops = self._hops_by_way_of[neighbours].astype(np.float64)
        hops[server] = 0
        return hops

    def far_apart(self, *pools: NDArray[np.bool_]) -> Iterator[int]:
        """Each next server is the farthest from the job's others; ties go to emptier regions."""
        total = np.zeros(len(self._nodes))
        nearest = np.full(len(self._nodes), np.inf)
        previous = total.copy()
        for pool in pools:
            left = np.flatnonzero(pool)
            while len(left):
                best = left
                for hops in (total, nearest, previous, self._hops_to_spread_jobs):
                    best = best[hops[best] == hops[best].max()]
                server = int(best[0])
                left = left[left != server]
                previous = self._hops_from(server)
                total += previous
                nearest = np.minimum(nearest, previous)
                self._hops_to_spread_jobs += previous
                yield server
