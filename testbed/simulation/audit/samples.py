"""One sample: from a snapshot, packets deliver some bytes, and fluid is timed over the same."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from testbed.engines.native import NativeLoop
from testbed.engines.ns3 import Ns3Network
from testbed.model.tables import NEVER
from testbed.plan.world import Plan
from testbed.simulation.audit.snapshots import Snapshot
from testbed.simulation.driver import EVENTS_PER_STRETCH, Driver, Loop
from testbed.simulation.spells import hand_over

STRETCHES = 16  # at least, so that a sample ends close to its size
PATIENCE = 10  # fluid that takes this many times as long as packets is not waited for


@dataclass(frozen=True)
class Sample:
    delivered_bytes: NDArray[np.int64]  # by job
    lag_ps: NDArray[np.float64]  # by job: how much later fluid had delivered its part of them
    packet_hops: int


def take_sample(
    plan: Plan, snapshot: Snapshot, size_bytes: int, engine: str, between: Callable[[], object]
) -> Sample:
    """`between` is called between stretches, and may raise to stop."""
    world = plan.world
    snapshot.restore()
    start_ps, hops_before = int(world["run"]["now_ps"]), int(world["run"]["data_packet_hops"])
    before = world["job_progress"]["received_bytes"].copy()
    reached, packets_ps = _as_packets(plan, size_bytes, engine, between)
    packet_hops = int(world["run"]["data_packet_hops"]) - hops_before
    give_up_ps = start_ps + PATIENCE * (int(world["run"]["now_ps"]) - start_ps)

    snapshot.restore()
    has_moved = reached > before
    fluid_ps = _as_fluid(plan, np.where(has_moved, reached, NEVER), give_up_ps)
    lag_ps = np.where(has_moved, fluid_ps - packets_ps, 0).astype(float)
    return Sample(
        reached - before,
        lag_ps,
        packet_hops + int(world["run"]["data_packet_hops"]) - hops_before,
    )


def _is_running(plan: Plan) -> bool:
    jobs = plan.world["jobs"]
    return bool((jobs["timers"] + jobs["transferring"]).any())


def _as_packets(
    plan: Plan, size_bytes: int, engine: str, between: Callable[[], object]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """By job, the bytes that it has received by the end, and when the last came."""
    world = plan.world
    qps, own, fluid = world["qps"], world["streams"]["qp"], world["fluid"]
    received, end_bytes = qps["receiver"]["received_bytes"], fluid["received_bytes"] + size_bytes
    fluid["stop_at_bytes"] = NEVER
    payload_bytes = plan.settings.network.payload_bytes
    # Each packet takes at least eight events: four for itself and four for its ACK.
    most_events = min(EVENTS_PER_STRETCH, 1 + 8 * size_bytes // (payload_bytes * STRETCHES))
    with ExitStack() as stack:
        loop: Loop = NativeLoop()
        if engine == "ns3":
            loop = stack.enter_context(closing(Ns3Network(plan.fabric)))
            loop.as_prepared()
        driver = stack.enter_context(closing(Driver(plan, loop, 0)))
        hand_over(driver)
        while received[own].sum() < end_bytes and _is_running(plan):
            between()
            driver.advance(most_events)
    jobs, owners = world["jobs"], qps["job"][own]
    reached = np.zeros(len(jobs), np.int64)
    np.add.at(reached, owners, received[own])
    is_sending = np.bincount(owners, received[own] < qps["sender"]["posted_bytes"][own], len(jobs))
    progress = world["job_progress"]
    reached = np.where(progress["is_of_packets"], progress["received_bytes"], reached)
    return reached, np.where(is_sending, driver.now_ps, jobs["milestone_ps"])


def _as_fluid(plan: Plan, watched_bytes: NDArray[np.int64], give_up_ps: int) -> NDArray[np.int64]:
    """By job, when it had received so much."""
    progress = plan.world["job_progress"]
    progress["watched_bytes"], plan.world["fluid"]["stop_at_bytes"] = watched_bytes, NEVER
    with closing(Driver(plan, NativeLoop(), 0)) as driver:
        while (waiting := progress["watched_bytes"] != NEVER).any() and _is_running(plan):
            if driver.now_ps > give_up_ps:
                break
            driver.advance()
    return np.where(waiting, driver.now_ps, progress["reached_ps"])
