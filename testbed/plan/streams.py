"""The tables of the queue pairs that are fast-forwarded."""

import graphlib
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.model.fluid.tables import COHORTS
from testbed.model.tables import FLUID, NONE
from testbed.plan.ports import set_rate
from testbed.plan.world import Plan
from testbed.units import PS_PER_US, bytes_in

QUIET_TICKS = 16  # a steady stream that meets no queue reports this seldom


def phase_gap_ticks(controls: NDArray[Any], tick_ps: int) -> NDArray[np.float64]:
    """The silence that MLCC would take for the end of a phase."""
    infers_phases = controls["uses_mlcc"] & ~controls["mlcc"]["oracle"]
    return np.where(infers_phases, controls["mlcc"]["phase_gap_us"] * PS_PER_US / tick_ps, np.inf)


def write_streams(
    plan: Plan, chosen: NDArray[Any], tick_ps: int, carries_packets: NDArray[np.bool_]
) -> None:
    """Raises `graphlib.CycleError`, having changed nothing, if ports feed each other in a ring."""
    world, qps = plan.world, plan.world["qps"]
    paths = [plan.routes.paths[qp][0] for qp in chosen]
    if not paths:
        return
    order = graphlib.TopologicalSorter[int]()
    for earlier, later in (pair for path in paths for pair in pairwise([NONE, *path])):
        order.add(later, earlier)
    world["port_order"] = np.array(list(order.static_order())[1:])
    world["fluid"]["tick_ps"], world["fluid"]["ticks_per_ps"] = tick_ps, 1 / tick_ps
    qps["carrier"][chosen], qps["stream"][chosen] = FLUID, np.arange(len(chosen))

    own, lengths = qps[chosen], np.array(list(map(len, paths)))
    controls = world["controllers"][own["controller"]]
    streams = world.allocate("streams", len(chosen))
    streams["qp"], streams["control"] = chosen, own["controller"]
    streams["legs"], streams["first_leg"] = lengths, lengths.cumsum() - lengths
    streams["telemetry"] = controls["telemetry"]
    streams["wire_factor"] = 1 + controls["header_bytes"] / plan.settings.network.payload_bytes
    streams["payload_share"] = 1 / streams["wire_factor"]
    streams["line_bytes"] = bytes_in(tick_ps, own["flow"]["line_rate_gbps"])
    overhead_ticks = (
        lengths * (controls["header_bytes"] + controls["ack_bytes"]) / streams["line_bytes"]
    )
    streams["base_ticks"] = own["flow"]["base_rtt_us"] * PS_PER_US / tick_ps + overhead_ticks
    streams["flight_share"] = streams["base_ticks"]
    streams["quiet_limit"] = np.minimum(QUIET_TICKS, phase_gap_ticks(controls, tick_ps) / 2)
    # Keyed by job, so that a job that shares nothing draws the same marks as it does alone.
    for job in np.unique(own["job"]):
        random, of_job = np.random.default_rng(world["jobs"]["seed"][job]), own["job"] == job
        streams["random"][of_job] = random.integers(1 << 62, size=of_job.sum())

    legs = world.allocate("legs", int(lengths.sum()))
    legs["stream"] = np.repeat(np.arange(len(chosen)), lengths)
    legs["port"] = np.concatenate(paths)
    legs["ingress"] = np.concatenate([[NONE, *path[:-1]] for path in paths])
    legs["hop"] = (own["data_hop"] - streams["first_leg"])[legs["stream"]] + np.arange(len(legs))
    world["leg_order"] = np.argsort(legs["port"], kind="stable")
    world.allocate("leg_cohorts", len(legs) * COHORTS)
    world.allocate("live_streams", len(streams))
    world.allocate("live_legs", len(legs))
    _write_pools(plan)
    world["pools"]["narrow"] |= carries_packets


def _write_pools(plan: Plan) -> None:
    world = plan.world
    pools, legs, order = world["pools"], world["legs"], world["port_order"]
    set_rate(world, slice(None), world["ports"]["rate_gbps"])
    pools["on_nic"] = plan.fabric.is_endpoint[plan.fabric.port_node]
    pools["place"][order] = np.arange(len(order))
    pools["legs"] = np.bincount(legs["port"], minlength=len(pools))
    pools["first_leg"] = pools["legs"].cumsum() - pools["legs"]
    line_bytes = world["streams"]["line_bytes"][legs["stream"]]
    pools["narrow"][legs["port"][pools["capacity"][legs["port"]] < line_bytes]] = True
    for event in plan.settings.link_events:
        pools["narrow"][plan.fabric.find_ports(event.link)] = True
    world.allocate("cohorts", len(pools) * COHORTS)
    world["fluid"]["port_words"] = len(world.allocate("live_ports", len(order) // 64 + 1))
