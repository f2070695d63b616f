"""One GPU of each server, on servers far from each other."""

from collections.abc import Iterator

from topologies.fabric import TopologyError
from topologies.placement.cluster import Cluster, PlacementRequest


def offer_gpus(cluster: Cluster, request: PlacementRequest) -> Iterator[int]:
    whole, partly_used = cluster.whole_and_partly_used()
    servers = whole | partly_used
    if servers.sum() < request.ranks:
        raise TopologyError(
            f"job '{request.name}' needs a server for each of its {request.ranks} ranks and only "
            f"{servers.sum()} have a free GPU: use 'spread', fewer ranks or a larger fabric"
        )
    return (cluster.free_gpus[server][0] for server in cluster.far_apart(servers))
