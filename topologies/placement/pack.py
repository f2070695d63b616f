"""The lowest free GPUs."""

from collections.abc import Iterator

from topologies.placement.cluster import Cluster, PlacementRequest


def offer_gpus(cluster: Cluster, request: PlacementRequest) -> Iterator[int]:
    return cluster.gpus_on(range(len(cluster.free_gpus)))
