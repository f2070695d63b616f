"""The tables of the queue pairs that are fast-forwarded."""

import graphlib
import math
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ccalgos.batch_trial import Listening, listening_of
from testbed.model.fluid.tables import QUEUE_SLICES
from testbed.model.tables import FLUID, NEVER, NONE
from testbed.plan.fluid.latency import longest_rtt_ps, one_way_ps, phase_gap_ps
from testbed.plan.ports import set_rate
from testbed.plan.world import Plan
from testbed.scenario.arms import parameter_overrides
from testbed.units import PS_PER_BYTE_AT_1_GBPS, bytes_in

LONGEST_BATCH_RTTS = 16  # for a controller that is at rest, or that ignores plain ACKs
# From benchmarks/fit_packet_effects.py.
PACKET_EFFECTS = {
    "queue_packets": 0.359,
    "queue_growth": 0.678,
    "queue_noise": 0.387,
    "drift_packets": 49.0,
    "dip_depth": 1.09,
    "dip_root_depth": 0.0239,
}


def write_streams(
    plan: Plan, chosen: NDArray[Any], tick_ps: int, carries_packets: NDArray[np.bool_]
) -> None:
    """Raises `graphlib.CycleError`, having changed nothing, if ports feed each other in a ring."""
    world, qps = plan.world, plan.world["qps"]
    paths = [plan.routes.paths[qp][0] for qp in chosen]
    _write_port_order(plan, paths)
    fluid = world["fluid"]
    fluid["tick_ps"], fluid["ticks_per_ps"] = tick_ps, 1 / tick_ps
    fluid["packets_per_byte"] = 1 / plan.settings.network.payload_bytes
    fluid["ticks_per_rtt"] = longest_rtt_ps(plan) / tick_ps
    fluid["streams"], fluid["stop_at_bytes"] = len(chosen), NEVER
    world.allocate("job_progress", len(world["jobs"]))["watched_bytes"] = NEVER
    for name, size in PACKET_EFFECTS.items():
        fluid["effects"][name] = size
    qps["carrier"][chosen], qps["stream"][chosen] = FLUID, np.arange(len(chosen))

    own, lengths = qps[chosen], np.array(list(map(len, paths)))
    controls = world["controllers"][own["controller"]]
    streams = world.allocate("streams", len(chosen))
    streams["qp"], streams["controller"] = chosen, own["controller"]
    streams["hops"], streams["first_hop"] = lengths, lengths.cumsum() - lengths
    streams["telemetry"] = controls["telemetry"]
    streams["wire_factor"] = 1 + controls["header_bytes"] / plan.settings.network.payload_bytes
    streams["payload_share"] = 1 / streams["wire_factor"]
    streams["line_bytes"] = bytes_in(tick_ps, own["flow"]["line_rate_gbps"])
    streams["late_from"], streams["arrival_ps"] = np.inf, NEVER
    _write_listening(plan, own)

    hops = world.allocate("stream_hops", int(lengths.sum()))
    hops["stream"] = np.repeat(np.arange(len(chosen)), lengths)
    hops["port"] = np.concatenate(paths)
    hops["ingress"] = np.concatenate([[NONE, *path[:-1]] for path in paths])
    hops["hop"] = (own["data_hop"] - streams["first_hop"])[hops["stream"]] + np.arange(len(hops))
    world["hop_order"] = np.argsort(hops["port"], kind="stable")
    world.allocate("slice_shares", len(hops) * QUEUE_SLICES)
    world.allocate("live_streams", len(streams))
    world.allocate("arriving_streams", len(streams))
    world.allocate("live_hops", len(hops))
    time_streams(plan)
    _make_room_for_departures(plan)
    _write_fluid_ports(plan)
    world["fluid_ports"]["carries_packets"] = carries_packets
    world["fluid_ports"]["can_queue_alone"] |= carries_packets
    _write_phase_keys(plan, own["job"])


def _write_phase_keys(plan: Plan, jobs: NDArray[Any]) -> None:
    """Packets' phases are not random: streams in mirror-image places, as on a dumbbell, stay alike.

    So the noise that stands for them is keyed by a stream's place among the users of each port.
    """
    world = plan.world
    streams, hops, order = world["streams"], world["stream_hops"], world["hop_order"]
    places = np.empty(len(hops), np.int64)
    places[order] = np.arange(len(hops)) - world["fluid_ports"]["first_hop"][hops["port"][order]]
    steps = np.arange(len(hops)) - streams["first_hop"][hops["stream"]]
    weights = np.random.default_rng(0).integers(1 << 62, size=steps.max() + 1)
    signature = np.add.reduceat((1 + places) * weights[steps], streams["first_hop"])
    streams["phase_random"] = (world["jobs"]["seed"][jobs] ^ signature) >> 1


def _write_port_order(plan: Plan, paths: list[list[int]]) -> None:
    """The NICs, padded to whole words of bits, then each switch port after those that feed it."""
    world, order = plan.world, graphlib.TopologicalSorter[int]()
    for earlier, later in (pair for path in paths for pair in pairwise([NONE, *path[1:]])):
        order.add(later, earlier)
    in_switches, nics = list(order.static_order())[1:], sorted({path[0] for path in paths})
    nic_words = world["fluid"]["nic_words"] = math.ceil(len(nics) / 64)
    places = np.append(np.arange(len(nics)), 64 * nic_words + np.arange(len(in_switches)))
    world["fluid_ports"]["place"][nics + in_switches] = places
    world.allocate("port_order", 64 * nic_words + len(in_switches))[places] = nics + in_switches
    world["fluid"]["port_words"] = len(world.allocate("live_ports", places[-1] // 64 + 1))


def _write_listening(plan: Plan, own: NDArray[Any]) -> None:
    """How each stream's controller is to be told of its ACKs."""
    world, controllers = plan.world, [tenant.controller for tenant in plan.traffic.tenants]
    streams = world["streams"]
    streams["hears_each_mark"] = np.array([c.signals.ecn_echo for c in controllers])[own["job"]]
    needs = [listening_of(c, parameter_overrides(plan.settings, c)) for c in controllers]
    listening = np.array(needs)[own["job"]]
    streams["hears_each_ack"] = listening == Listening.EACH_ACK
    streams["hears_each_tick"] = listening == Listening.EACH_TICK
    streams["hears_each_round"] = listening >= Listening.EACH_ROUND
    longest_ps = LONGEST_BATCH_RTTS * longest_rtt_ps(plan)
    streams["longest_batch_ps"] = np.minimum(longest_ps, phase_gap_ps(plan)[streams["qp"]] / 2)
    # Keyed by job, so that a job that shares nothing draws the same marks as it does alone.
    for job in np.unique(own["job"]):
        random, of_job = np.random.default_rng(world["jobs"]["seed"][job]), own["job"] == job
        streams["mark_random"][of_job] = random.integers(1 << 62, size=of_job.sum())
        streams["hazard_to_mark"][of_job] = random.exponential(size=of_job.sum())


def _round_trips_ps(plan: Plan, rates_gbps: NDArray[np.float64], waits: float) -> NDArray[Any]:
    """Per stream, if it also waits for so many packets on each link."""
    world = plan.world
    streams, hops = world["streams"], world["stream_hops"]
    setups = world["controllers"][streams["controller"]]
    delay_ps = np.bincount(hops["stream"], world["ports"]["delay_ps"][hops["port"]])
    byte_ps = np.bincount(hops["stream"], PS_PER_BYTE_AT_1_GBPS / rates_gbps[hops["port"]])
    packet_bytes = plan.settings.network.payload_bytes + setups["header_bytes"]
    return 2 * delay_ps + byte_ps * ((1 + waits) * packet_bytes + setups["ack_bytes"])


def time_streams(plan: Plan) -> None:
    """From the links' present rates."""
    streams = plan.world["streams"]
    if len(streams):
        streams["idle_round_trip_ps"] = _round_trips_ps(plan, plan.world["ports"]["rate_gbps"], 0)
        streams["round_trip_ps"] = streams["idle_round_trip_ps"]
        streams["one_way_ps"] = one_way_ps(plan)[streams["qp"]]


def _make_room_for_departures(plan: Plan) -> None:
    """Each is kept for a round trip, at the slowest that any link becomes."""
    world = plan.world
    slowest_gbps = np.min([rates_gbps for _, rates_gbps in plan.rate_changes()], axis=0)
    slowest_gbps = slowest_gbps.reshape(-1, 2).min(axis=1).repeat(2)  # ACKs go the other way
    most_waits = 1 + np.sqrt(np.bincount(world["stream_hops"]["port"]).max()) / 2
    ticks = _round_trips_ps(plan, slowest_gbps, most_waits).max() / world["fluid"]["tick_ps"]
    kept = world["fluid"]["departures_kept"] = 1 << math.ceil(math.log2(math.ceil(ticks) + 1))
    world.allocate("departures", len(world["streams"]) * kept)


def _write_fluid_ports(plan: Plan) -> None:
    world = plan.world
    fluid_ports, hops = world["fluid_ports"], world["stream_hops"]
    set_rate(world, slice(None), world["ports"]["rate_gbps"])
    fluid_ports["on_nic"] = plan.fabric.is_endpoint[plan.fabric.port_node]
    fluid_ports["hops"] = np.bincount(hops["port"], minlength=len(fluid_ports))
    fluid_ports["first_hop"] = fluid_ports["hops"].cumsum() - fluid_ports["hops"]
    capacity = fluid_ports["capacity"][hops["port"]]
    fastest = np.maximum.reduceat(capacity, world["streams"]["first_hop"])[hops["stream"]]
    is_slower = (capacity < fastest) & (hops["ingress"] != NONE)
    fluid_ports["can_queue_alone"][hops["port"][is_slower]] = True
    for event in plan.settings.link_events:
        fluid_ports["can_queue_alone"][plan.fabric.find_ports(event.link)] = True
    world.allocate("queue_slices", len(fluid_ports) * QUEUE_SLICES)
