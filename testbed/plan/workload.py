"""How much work a run would be as packets, estimated before it starts."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.plan.world import Plan
from testbed.scenario.jobs import Workload
from testbed.scenario.schema import Settings
from testbed.units import PS_PER_S, bytes_in
from topologies.fabric import Fabric
from traces.graph import Node, Trace
from traces.transforms import split_iterations

# Whatever the algorithm, these take one rank's input to or from each server but one.
REACH_EVERY_SERVER = frozenset(
    {"all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce", "all_to_all"}
)


def least_packet_hops(jobs: Sequence[Workload], fabric: Fabric, settings: Settings) -> float:
    """A lower bound from the traces alone, which needs no plan."""
    sent_bytes = 0.0
    for job in jobs:
        by_source = {rank: _bytes_by_group(job.trace, own) for rank, own in job.trace.ranks.items()}
        for position, group in enumerate(job.trace.groups):
            for members in group.sets:
                crossings = len({fabric.server_of[job.gpus[rank]] for rank in members}) - 1
                size_bytes = by_source[job.trace.source_of(members[0])][position]
                sent_bytes += job.iterations * crossings * size_bytes
    return sent_bytes / settings.network.payload_bytes


def _bytes_by_group(trace: Trace, nodes: tuple[Node, ...]) -> Counter[int]:
    """In a mean iteration."""
    steady, totals = split_iterations(nodes)[trace.startup_iterations :], Counter[int]()
    for iteration in steady:
        for node in iteration:
            if node.op in REACH_EVERY_SERVER and not node.split_bytes:
                totals[node.group] += node.size_bytes // len(steady)
    return totals


def expected_bytes(plan: Plan) -> NDArray[np.float64]:
    """Per queue pair, the same under every controller.

    A job that stays runs on until the last job has its measured iterations.
    """
    world, tenants = plan.world, plan.traffic.tenants
    qps, transfers, jobs = world["qps"], world["transfers"], world["jobs"]
    iteration_s = np.maximum(plan.iteration_s(), 1 / PS_PER_S)
    starts_s = np.array([tenant.start_ps for tenant in tenants]) / PS_PER_S
    end_s = (starts_s + jobs["measured"] * iteration_s).max()
    leaves = [tenant.leaves for tenant in tenants]
    iterations = np.where(leaves, jobs["measured"], np.maximum(0, end_s - starts_s) / iteration_s)
    cycle_bytes = np.bincount(transfers["qp"], transfers["size_bytes"], len(qps))
    return cycle_bytes * (iterations / jobs["cycle"])[qps["job"]]


def most_events_per_ps(plan: Plan) -> float:
    """With every NIC that sends at its line rate. A link sees a packet, its turn and its ACK."""
    paths, rates_gbps = plan.routes.paths.values(), plan.world["ports"]["rate_gbps"]
    links = max((len(data) for data, _ in paths), default=1)
    sending_gbps = max(1, rates_gbps[list({data[0] for data, _ in paths})].sum())
    return 3 * links * bytes_in(1, sending_gbps) / plan.networks.packet_bytes


def packet_hops(plan: Plan, sent_bytes: NDArray[Any]) -> float:
    """For so many bytes on each queue pair."""
    paths = plan.routes.paths
    links = np.array([len(data) for data, _ in paths.values()])
    return float(sent_bytes[list(paths)] @ links / plan.settings.network.payload_bytes)
