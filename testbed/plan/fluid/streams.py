"""The tables of the queue pairs that are fast-forwarded."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ccalgos.batch_trial import Listening, listening_of
from ccalgos.interface import PRIORITIES
from testbed.model.fluid.tables import HOP_PARCELS, QUEUE_SLICES
from testbed.model.tables import FLUID, NEVER, NONE
from testbed.model.transport import selective
from testbed.model.transport.kinds import KINDS
from testbed.plan.fluid.latency import longest_rtt_ps, one_way_ps, phase_gap_ps
from testbed.plan.fluid.rows import port_order, size_rows, write_rows
from testbed.plan.fluid.ways import Ids, Mask, Steps, Ways, walk
from testbed.plan.world import Plan
from testbed.scenario.arms import parameter_overrides
from testbed.units import PS_PER_BYTE_AT_1_GBPS, bytes_in

LONGEST_BATCH_RTTS = 16  # for a controller that is at rest, or that ignores plain ACKs
ROUND_STRAGGLE = 0.5  # fitted to TIMELY's packets
STRAGGLE_TICKS = 12  # that the slowest of a pool's members may be behind the rest
# From benchmarks/fit_packet_effects.py.
PACKET_EFFECTS = {
    "queue_packets": 0.359,
    "queue_growth": 0.678,
    "queue_noise": 0.387,
    "drift_packets": 49.0,
    "dip_depth": 1.09,
    "dip_root_depth": 0.0239,
}


def write_streams(plan: Plan, ways: Ways, chosen: Ids, tick_ps: int, carries_packets: Mask) -> None:
    """Raises `graphlib.CycleError`, having changed nothing, if ports feed each other in a ring."""
    world, qps, fluid = plan.world, plan.world["qps"], plan.world["fluid"]
    steps = ways.data[np.isin(ways.data.qps, chosen)]
    port_order(ways.ports(steps), steps.depths)
    fluid["tick_ps"], fluid["ticks_per_ps"] = tick_ps, 1 / tick_ps
    fluid["packets_per_byte"] = 1 / plan.settings.network.payload_bytes
    fluid["ticks_per_rtt"] = longest_rtt_ps(plan) / tick_ps
    fluid["streams"], fluid["stop_at_bytes"] = len(chosen), NEVER
    world.allocate("job_progress", len(world["jobs"]))["watched_bytes"] = NEVER
    for name, size in PACKET_EFFECTS.items():
        fluid["effects"][name] = size
    qps["carrier"][chosen], qps["stream"][chosen] = FLUID, np.arange(len(chosen))

    own = qps[chosen]
    controls = world["controllers"][own["controller"]]
    streams = world.allocate("streams", len(chosen))
    streams["qp"], streams["controller"] = chosen, own["controller"]
    streams["telemetry"] = controls["telemetry"]
    streams["is_granted"] = own["has_hooks"]
    streams["wire_factor"] = 1 + controls["header_bytes"] / plan.settings.network.payload_bytes
    streams["payload_share"] = 1 / streams["wire_factor"]
    streams["line_bytes"] = bytes_in(tick_ps, own["flow"]["line_rate_gbps"])
    streams["late_from"] = streams["loss_known_ps"] = np.inf
    streams["arrival_ps"] = NEVER

    hops = world.allocate("stream_hops", len(steps.qps))
    hops["stream"], hops["hop"] = qps["stream"][steps.qps], steps.hops
    hops["row"] = write_rows(plan, ways, steps, carries_packets)
    hops["ingress"] = np.where(steps.depths > 0, np.roll(hops["row"], 1), NONE)
    world.allocate("slice_shares", len(hops) * QUEUE_SLICES)
    fluid["stream_hops"] = len(hops)
    if streams["is_granted"].any():
        world.allocate("grants", len(streams))
        world.allocate("levels", len(world["ports"]) * PRIORITIES)
        world.allocate("parcels", len(hops) * HOP_PARCELS)
    for name in ("live_streams", "busy_streams", "arriving_streams"):
        world.allocate(name, len(streams))
    world.allocate("live_hops", len(hops))
    world.allocate("hop_places", len(hops))["place"] = len(world["pressures"]) - 1
    follow_routes(plan)
    _write_listening(plan, own)
    _write_randomness(plan, own["job"])
    _make_room_for_departures(plan, steps)


def follow_routes(plan: Plan) -> None:
    """Put each stream on the way that its queue pair now has. None may be live."""
    world = plan.world
    streams, hops = world["streams"], world["stream_hops"]
    starts = np.flatnonzero(hops["ingress"] == NONE)
    lengths, owners = np.diff(starts, append=len(hops)), hops["stream"][starts]
    is_current = hops["hop"][starts] == world["qps"]["data_hop"][streams["qp"][owners]]
    streams["first_hop"][owners[is_current]] = starts[is_current]
    streams["hops"][owners[is_current]] = lengths[is_current]
    steps = current_steps(plan)
    loss_rates = world["ports"]["loss_rate"][world["hops"]["port"][steps.hops]]
    losses = np.bincount(steps.qps, loss_rates)[streams["qp"]]
    streams["losses_per_byte"] = losses * world["fluid"]["packets_per_byte"]
    time_streams(plan)


def current_steps(plan: Plan) -> Steps:
    own = plan.world["streams"]["qp"]
    return walk(plan, own, plan.world["qps"]["data_hop"][own])


def _write_randomness(plan: Plan, jobs: NDArray[Any]) -> None:
    world = plan.world
    streams, hops = world["streams"], world["stream_hops"]
    # Keyed by job, so that a job that shares nothing draws the same as it does alone.
    for job in np.unique(jobs):
        random, own = np.random.default_rng(world["jobs"]["seed"][job]), np.flatnonzero(jobs == job)
        streams["mark_random"][own] = random.integers(1 << 62, size=len(own))
        streams["hazard_to_mark"][own] = random.exponential(size=len(own))
        streams["hash_key"][own] = random.integers(1 << 62, size=len(own))
        with np.errstate(divide="ignore"):
            drawn = random.exponential(size=len(own)) / streams["losses_per_byte"][own]
        streams["loss_at"][own] = drawn

    # Packets' phases are not random: streams in mirror-image places, as on a dumbbell, stay alike.
    # So the noise that stands for them is keyed by a stream's place among the users of each port.
    order, places = np.argsort(hops["row"], kind="stable"), np.empty(len(hops), np.int64)
    places[order] = np.arange(len(hops)) - world["fluid_ports"]["first_hop"][hops["row"][order]]
    depths = np.arange(len(hops)) - streams["first_hop"][hops["stream"]]
    first_way = np.flatnonzero(depths < streams["hops"][hops["stream"]])
    weights = np.random.default_rng(0).integers(1 << 62, size=streams["hops"].max())
    terms = (1 + places[first_way]) * weights[depths[first_way]]
    signature = np.add.reduceat(terms, streams["first_hop"])
    streams["phase_key"] = (world["jobs"]["seed"][jobs] ^ signature) >> 1


def _write_listening(plan: Plan, own: NDArray[Any]) -> None:
    """How each stream's controller is to be told of its ACKs."""
    world, controllers = plan.world, [tenant.controller for tenant in plan.traffic.tenants]
    streams = world["streams"]
    streams["hears_each_mark"] = np.array([c.signals.ecn_echo for c in controllers])[own["job"]]
    needs = [listening_of(c, parameter_overrides(plan.settings, c)) for c in controllers]
    listening = np.array(needs)[own["job"]]
    # A selective receiver's ACKs are batches already, and what reads them counts on their size.
    is_selective = own["transport_kind"] == KINDS.index(selective)
    listening[is_selective & (listening == Listening.EACH_TICK)] = Listening.EACH_ACK
    # Homa reads only its grants, but MLCC sets its priorities from the ACKs.
    by_acks = np.where(world["controllers"]["uses_mlcc"][own["controller"]], Listening.EACH_TICK, 0)
    listening = np.where(own["has_hooks"], by_acks, listening)
    packet_bytes = plan.settings.network.payload_bytes * streams["wire_factor"]
    ack_packets = np.ceil(world["controllers"]["ack_every_bytes"][own["controller"]] / packet_bytes)
    streams["ack_stride"] = is_selective * ack_packets * plan.settings.network.payload_bytes - 1
    # Where ACKs count only bytes in order, it is a slow packet's that ends a round trip.
    streams["straggle_share"] = ROUND_STRAGGLE * (
        ~is_selective & (listening == Listening.EACH_ROUND)
    )
    streams["hears_each_mark"] |= is_selective & (listening == Listening.EACH_ACK)
    streams["hears_each_ack"] = listening == Listening.EACH_ACK
    streams["hears_each_tick"] = listening == Listening.EACH_TICK
    streams["hears_each_round"] = listening >= Listening.EACH_ROUND
    longest_ps = LONGEST_BATCH_RTTS * longest_rtt_ps(plan)
    streams["longest_batch_ps"] = np.minimum(longest_ps, phase_gap_ps(plan)[streams["qp"]] / 2)


def _round_trips_ps(
    plan: Plan, steps: Steps, rates_gbps: NDArray[Any], waits: float
) -> NDArray[Any]:
    """Per way, if it also waits for so many packets on each link."""
    world = plan.world
    ports, starts = world["hops"]["port"][steps.hops], np.flatnonzero(steps.depths == 0)
    setups = world["controllers"][world["qps"]["controller"][steps.qps[starts]]]
    delay_ps = np.add.reduceat(world["ports"]["delay_ps"][ports], starts)
    byte_ps = np.add.reduceat(PS_PER_BYTE_AT_1_GBPS / rates_gbps[ports], starts)
    packet_bytes = plan.settings.network.payload_bytes + setups["header_bytes"]
    return 2 * delay_ps + byte_ps * ((1 + waits) * packet_bytes + setups["ack_bytes"])


def time_streams(plan: Plan) -> None:
    """From the links' present rates."""
    streams = plan.world["streams"]
    if len(streams):
        size_rows(plan)
        steps, rates_gbps = current_steps(plan), plan.world["ports"]["rate_gbps"]
        streams["idle_round_trip_ps"] = _round_trips_ps(plan, steps, rates_gbps, 0)
        streams["round_trip_ps"] = streams["idle_round_trip_ps"]
        streams["one_way_ps"] = one_way_ps(plan, steps)[streams["qp"]]


def _make_room_for_departures(plan: Plan, steps: Steps) -> None:
    """Each is kept for a round trip, at the slowest that any link becomes."""
    world = plan.world
    slowest_gbps = np.min([rates_gbps for _, rates_gbps in plan.rate_changes()], axis=0)
    slowest_gbps = slowest_gbps.reshape(-1, 2).min(axis=1).repeat(2)  # ACKs go the other way
    most_waits = 1 + np.sqrt(np.bincount(world["stream_hops"]["row"]).max()) / 2
    ticks = _round_trips_ps(plan, steps, slowest_gbps, most_waits).max() / world["fluid"]["tick_ps"]
    ticks += STRAGGLE_TICKS * bool(world["fluid"]["uneven_pools"])
    kept = world["fluid"]["departures_kept"] = 1 << math.ceil(math.log2(math.ceil(ticks) + 1))
    world.allocate("departures", len(world["streams"]) * kept)
    world["streams"]["first_departure"] = np.arange(len(world["streams"])) * kept
