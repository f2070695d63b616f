"""Which GPUs each job's ranks run on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from topologies.fabric import Fabric, TopologyError, hops_from

POLICIES = ("pack", "spread", "scatter", "random")


@dataclass(frozen=True)
class PlacementRequest:
    name: str
    ranks: int
    how: str | Sequence[int] = "pack"  # one of POLICIES, or a GPU number per rank


def place_jobs(
    fabric: Fabric, requests: Sequence[PlacementRequest], seed: int
) -> list[tuple[int, ...]]:
    """The GPU of each rank of each job. Explicit lists go first, then the others in order."""
    needed, gpus = sum(request.ranks for request in requests), len(fabric.endpoints)
    if needed > gpus:
        raise TopologyError(
            f"the jobs need {needed} GPUs and the fabric has {gpus}: "
            "use fewer ranks or a larger fabric"
        )
    cluster = _Cluster(fabric, _reserve(requests, gpus), seed)
    return [
        cluster.place(request) if isinstance(request.how, str) else tuple(request.how)
        for request in requests
    ]


def _reserve(requests: Sequence[PlacementRequest], gpus: int) -> set[int]:
    owners: dict[int, str] = {}
    for request in requests:
        if isinstance(request.how, str):
            continue
        job = f"job '{request.name}'"
        if len(request.how) != request.ranks:
            raise TopologyError(
                f"{job} has {request.ranks} ranks and lists {len(request.how)} GPUs: "
                "list one GPU per rank"
            )
        for gpu in request.how:
            if not 0 <= gpu < gpus:
                raise TopologyError(f"{job} lists GPU {gpu}; the fabric has GPUs 0 to {gpus - 1}")
            if gpu in owners:
                raise TopologyError(f"{job} lists GPU {gpu}, which {owners[gpu]} already uses")
            owners[gpu] = job
    return set(owners)


class _Cluster:
    """The servers and their free GPUs."""

    def __init__(self, fabric: Fabric, reserved: set[int], seed: int) -> None:
        _, first_gpus, server_of = np.unique(
            fabric.server_of, return_index=True, return_inverse=True
        )
        self._graph = fabric.graph()
        self._nodes = np.array(fabric.endpoints)[first_gpus]
        self._rng = np.random.default_rng(seed)
        self._sizes = np.bincount(server_of)
        self._free: list[list[int]] = [[] for _ in first_gpus]
        for gpu, server in enumerate(server_of):
            if gpu not in reserved:
                self._free[server].append(gpu)
        self._hops_to_spread_jobs = np.zeros(len(first_gpus))

    def place(self, request: PlacementRequest) -> tuple[int, ...]:
        free = np.array([len(gpus) for gpus in self._free])
        per_server = 1 if request.how == "scatter" else request.ranks
        gpus: list[int] = []
        for server in self._server_order(request, free):
            count = min(per_server, request.ranks - len(gpus))
            gpus += self._free[server][:count]
            del self._free[server][:count]
            if len(gpus) == request.ranks:
                return tuple(gpus)
        raise TopologyError(
            f"job '{request.name}' needs a server for each of its {request.ranks} ranks and only "
            f"{len(gpus)} have a free GPU: use 'spread', fewer ranks or a larger fabric"
        )

    def _server_order(self, request: PlacementRequest, free: NDArray[np.int_]) -> Iterator[int]:
        whole = free == self._sizes
        partly_used = (free > 0) & ~whole
        match request.how:
            case "pack":
                yield from np.flatnonzero(free).tolist()
            case "random":
                for servers in (whole, partly_used):
                    yield from self._rng.permutation(np.flatnonzero(servers))
            case "spread":
                yield from self._far_apart(whole, partly_used)
            case "scatter":
                yield from self._far_apart(free > 0)
            case _:
                raise TopologyError(
                    f"job '{request.name}' has the unknown placement '{request.how}': "
                    f"use {', '.join(POLICIES)} or a list of GPU numbers"
                )

    def _far_apart(self, *pools: NDArray[np.bool_]) -> Iterator[int]:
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
                previous = hops_from(self._graph, [self._nodes[server]])[self._nodes]
                previous[np.isinf(previous)] = 0  # an unreachable server is the last resort
                total += previous
                nearest = np.minimum(nearest, previous)
                self._hops_to_spread_jobs += previous
                yield server
