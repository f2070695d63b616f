"""Servers in a random order, whole ones first."""

from collections.abc import Iterator

import numpy as np

from topologies.placement.cluster import Cluster, PlacementRequest


def offer_gpus(cluster: Cluster, request: PlacementRequest) -> Iterator[int]:
    for servers in cluster.whole_and_partly_used():
        yield from cluster.gpus_on(cluster.random.permutation(np.flatnonzero(servers)))
