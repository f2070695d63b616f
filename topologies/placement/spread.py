"""Servers far from each other, whole ones first."""

from collections.abc import Iterator

from topologies.placement.cluster import Cluster, PlacementRequest


def offer_gpus(cluster: Cluster, request: PlacementRequest) -> Iterator[int]:
    return cluster.gpus_on(cluster.far_apart(*cluster.whole_and_partly_used()))
