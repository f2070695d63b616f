"""Which GPUs each job's ranks run on."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from topologies.fabric import Fabric, TopologyError
from topologies.placement import at_random, pack, scatter, spread
from topologies.placement.cluster import Cluster, PlacementRequest

# A rule offers free GPUs, best first, and the job takes one for each rank.
POLICIES: dict[str, Callable[[Cluster, PlacementRequest], Iterator[int]]] = {
    "pack": pack.offer_gpus,
    "spread": spread.offer_gpus,
    "scatter": scatter.offer_gpus,
    "random": at_random.offer_gpus,
}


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
    cluster = Cluster(fabric, _reserve(requests, gpus), seed)
    return [_place(cluster, request) for request in requests]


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


def _place(cluster: Cluster, request: PlacementRequest) -> tuple[int, ...]:
    if not isinstance(request.how, str):
        return tuple(request.how)
    if request.how not in POLICIES:
        raise TopologyError(
            f"job '{request.name}' has the unknown placement '{request.how}': "
            f"use {', '.join(POLICIES)} or a list of GPU numbers"
        )
    gpus = tuple(islice(POLICIES[request.how](cluster, request), request.ranks))
    cluster.take(gpus)
    return gpus
