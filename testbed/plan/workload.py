"""How much work a run would be as packets, estimated before it starts."""

import numpy as np

from testbed.plan.world import Plan
from testbed.units import PS_PER_S


def expected_packet_hops(plan: Plan) -> float:
    """The same under every controller. A job that stays runs on until the last is measured."""
    world, tenants = plan.world, plan.traffic.tenants
    qps, transfers, jobs = world["qps"], world["transfers"], world["jobs"]
    links = np.zeros(len(qps))
    links[list(plan.routes.paths)] = [len(data) for data, _ in plan.routes.paths.values()]
    packets = np.ceil(transfers["size_bytes"] / plan.settings.network.payload_bytes)
    owners = qps["job"][transfers["qp"]]
    cycle_hops = np.bincount(owners, packets * links[transfers["qp"]], len(jobs))
    iteration_s = np.maximum(plan.iteration_s(), 1 / PS_PER_S)
    starts_s = np.array([tenant.start_ps for tenant in tenants]) / PS_PER_S
    end_s = (starts_s + jobs["measured"] * iteration_s).max()
    leaves = [tenant.leaves for tenant in tenants]
    iterations = np.where(leaves, jobs["measured"], np.maximum(0, end_s - starts_s) / iteration_s)
    return float(cycle_hops @ (iterations / jobs["cycle"]))
