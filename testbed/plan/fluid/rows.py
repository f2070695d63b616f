"""The fluid ports: a row for each class of data at each port or pool."""

import graphlib
import math

import numpy as np

from testbed.model.fabric.tables import BOUNDED, FIRST_DATA_CLASS
from testbed.model.fluid.tables import QUEUE_SLICES
from testbed.model.tables import NONE
from testbed.plan.fluid.ways import Ids, Mask, Steps, Ways
from testbed.plan.world import Plan
from testbed.units import bytes_in

# The share of the imbalance of a flow's entropy values that takes effect, fitted to NSCC's packets.
IMBALANCE_LEFT = {"oblivious": 0.3, "bitmap": 0.7, "reps": 0.3}


def port_order(ports: Ids, depths: Ids) -> list[int]:
    """The switches' ports, each after those that feed it. Raises `graphlib.CycleError`."""
    order = graphlib.TopologicalSorter[int]()
    earlier = np.where(depths > 1, np.roll(ports, 1), NONE)
    for pair in np.unique(np.array([ports, earlier])[:, depths > 0], axis=1).T.tolist():
        order.add(*pair)
    return [port for port in order.static_order() if port != NONE]


def write_rows(plan: Plan, ways: Ways, steps: Steps, carries_packets: Mask) -> Ids:
    """Returns each step's row."""
    world, ports = plan.world, ways.ports(steps)
    qps, count = world["qps"], len(world["ports"])
    in_switches = port_order(ports, steps.depths)
    classes = world["fluid"]["classes"] = world["run"]["traffic_classes"] - FIRST_DATA_CLASS
    world["fluid"]["real_ports"] = count
    own = ports + count * (qps["traffic_class"][steps.qps].astype(int) - FIRST_DATA_CLASS)
    rows = world.allocate("fluid_ports", classes * count)
    by_class = rows.reshape(classes, count)
    by_class["port"], by_class["width"] = ways.pool_of, ways.width
    by_class["level"] = np.arange(classes)[:, None]
    by_class["weight"] = world["turn_bytes"][FIRST_DATA_CLASS:, None]
    by_class["on_nic"] = plan.fabric.is_endpoint[plan.fabric.port_node]
    by_class["carries_packets"] = carries_packets
    world["fluid"]["has_shared_ports"] = carries_packets[ports].any()
    world.allocate("shared_ports", count * int(world["fluid"]["has_shared_ports"]))
    rows["buffering"][own] = qps["buffering"][steps.qps]
    rows["has_levels"][own] = qps["has_hooks"][steps.qps]
    users = np.bincount(own, minlength=len(rows))
    rows["first_hop"] = users.cumsum() - users
    by_class["has_other_classes"] = (users.reshape(classes, count) > 0).sum(axis=0) > 1
    rows["is_always_served"] = rows["has_other_classes"]
    world["fluid"]["rows"] = len(rows)
    world["fluid"]["most_shift"] = world["ports"]["threshold_shift"].max()
    world.allocate("queue_slices", len(rows) * QUEUE_SLICES)
    world.allocate("busy_hops", users.max() + 1)
    _write_order(plan, np.unique(ports[steps.depths == 0]), np.array(in_switches, int), users > 0)
    _write_pools(plan, ways, steps, own)
    size_rows(plan)

    capacity, starts = rows["capacity"][own], np.flatnonzero(steps.depths == 0)
    fastest = np.maximum.reduceat(capacity, starts)[np.cumsum(steps.depths == 0) - 1]
    rows["can_queue_alone"][own[(capacity < fastest) & (steps.depths > 0)]] = True
    rows["can_queue_alone"] |= rows["carries_packets"] | rows["has_other_classes"]
    for event in plan.settings.link_events:
        by_class["can_queue_alone"][:, plan.fabric.find_ports(event.link)] = True
    return own


def size_rows(plan: Plan) -> None:
    """From the links' present rates."""
    world = plan.world
    rows, run = world["fluid_ports"], world["run"]
    rates_gbps, ecn_scale = (
        world["ports"][name][rows["port"]] for name in ("rate_gbps", "ecn_scale")
    )
    rows["capacity"] = bytes_in(world["fluid"]["tick_ps"], rates_gbps * rows["width"])
    rows["per_capacity"] = 1 / rows["capacity"]
    world["pressures"]["calm"] = 0  # until each is next served
    world["fluid"]["most_capacity"] = bytes_in(world["fluid"]["tick_ps"], rates_gbps.max())
    each_bytes = np.maximum(run["port_queue_bytes"] / ecn_scale, run["least_queue_bytes"])
    rows["limit_bytes"] = np.where(rows["buffering"] >= BOUNDED, each_bytes * rows["width"], np.inf)


def _write_order(plan: Plan, nics: Ids, in_switches: Ids, is_used: Mask) -> None:
    """The NICs, padded to whole words of bits, and then the rest. A port's classes are together."""
    world, fluid = plan.world, plan.world["fluid"]
    offsets = fluid["real_ports"] * np.arange(fluid["classes"])
    nics, in_switches = ((ports[:, None] + offsets).ravel() for ports in (nics, in_switches))
    nics, in_switches = nics[is_used[nics]], in_switches[is_used[in_switches]]
    fluid["nic_words"] = math.ceil(len(nics) / 64)
    places = np.append(np.arange(len(nics)), 64 * fluid["nic_words"] + np.arange(len(in_switches)))
    rows = np.append(nics, in_switches)
    world["fluid_ports"]["place"][rows] = places
    world.allocate("port_order", places[-1] + 1)[places] = rows
    fluid["port_words"] = max(fluid["nic_words"], places[-1] // 64 + 1)
    world.allocate("live_ports", fluid["port_words"])
    world.allocate("pressures", 64 * fluid["port_words"] + 1)


def _write_pools(plan: Plan, ways: Ways, steps: Steps, own: Ids) -> None:
    world, count = plan.world, len(ways.pool_of)
    rows, classes = world["fluid_ports"], world["fluid"]["classes"]
    by_class, by_pool = rows.reshape(classes, count), np.argsort(ways.pool_of, kind="stable")
    members = world.allocate("pool_members", len(rows)).reshape(classes, count)
    members["port"], members["share"] = by_pool, 1 / ways.width[by_pool]
    first_members = np.searchsorted(ways.pool_of[by_pool], ways.pool_of)
    by_class["first_member"] = first_members + count * np.arange(classes)[:, None]
    by_class["largest_share"], by_class["random"] = 1 / ways.width, world["ports"]["random"] >> 1

    pools, far = np.unique([ways.pool_of, world["ports"]["far_switch"]], axis=1)
    _, firsts, switches = np.unique(pools, return_index=True, return_counts=True)
    by_class["far_switch"][:, pools[firsts]] = far[firsts]
    by_class["switch_share"][:, pools[firsts]] = 1 / switches

    network, jobs = plan.settings.network, world["qps"]["job"][steps.qps]
    is_chosen = np.roll(world["hops"]["choices"][steps.hops], 1) > 1  # and not left by a choice
    # Adaptive routing evens out the queues that it chooses among, but not those further on.
    rows["scatter"][own] = {"ecmp": False, "spray": True, "adaptive": ~is_chosen}[network.routing]
    left = np.array([IMBALANCE_LEFT.get(str(each.multipath), 0) for each in plan.networks.of_job])
    rows["imbalance"][own] = left[jobs] * np.sqrt((rows["width"][own] - 1) / network.entropy_values)
    rows["is_uneven"] = (rows["width"] > 1) & (rows["scatter"] + rows["imbalance"] > 0)
    rows["is_always_served"] |= rows["is_uneven"]
    world["uneven_pools"] = np.flatnonzero(rows["is_uneven"])
    world["fluid"]["uneven_pools"] = len(world["uneven_pools"])
