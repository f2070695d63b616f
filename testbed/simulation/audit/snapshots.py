"""Copies of a run's whole state, at moments drawn evenly over the bytes that it fast-forwards."""

import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.engines.calendar import pending_events
from testbed.jit.bundles import fields_of
from testbed.model import events
from testbed.model.fluid.tables import HOP_PARCELS, QUEUE_SLICES
from testbed.model.tables import NEVER, World
from testbed.plan.workload import expected_bytes
from testbed.plan.world import Plan
from testbed.simulation.audit import executor_state
from testbed.simulation.driver import Driver

MOST_SNAPSHOTS, FEWEST_SNAPSHOTS = 48, 12  # when there are too many, half of them go
MOST_BYTES = 256 << 20  # in all
MINOR_SHARE, MINOR_SNAPSHOTS = 0.4, 5  # a controller with less of the bytes gets so many of its own
_NEVER_CHANGED = {"edges", "outputs", "feeds", "gpu_link_uses", "port_order", "uneven_pools"}
_NOT_COPIED = {"outbox", "log", *_NEVER_CHANGED}


class Snapshot:
    def __init__(self, driver: Driver) -> None:
        plan = self._plan = driver.plan
        self.received_bytes = int(plan.world["fluid"]["received_bytes"])
        self._rows = _rows_in_use(plan)
        self._tables = {
            name: plan.world.array(name)[self._rows.get(name, slice(None))].copy()
            for name in fields_of(World).keys() - _NOT_COPIED - executor_state.TABLES
        }
        self._executor = executor_state.ExecutorState(plan.world)
        self._states = [states.copy() for states in _states_by_address(plan)]
        self._events = model_events(driver)

    @property
    def size_bytes(self) -> int:
        arrays = *self._tables.values(), *self._states
        return self._executor.size_bytes + sum(array.nbytes for array in arrays)

    def restore(self) -> None:
        """Into the plan that it came from. A new loop takes its events from the outbox."""
        world = self._plan.world
        limits = {name: world["run"][name] for name in ("packet_limit", "block_limit")}
        shares = world["slice_shares"]["size"]
        shares[shares.nonzero()] = 0
        for name, rows in self._tables.items():
            world.array(name)[self._rows.get(name, slice(None))] = rows
        self._executor.restore(world)
        for states, saved in zip(_states_by_address(self._plan), self._states, strict=True):
            states[:] = saved
        world.reserve("outbox", len(self._events), 0)
        world["outbox"][: len(self._events)] = self._events
        world["run"]["outbox_count"] = len(self._events)
        for name, limit in limits.items():  # the pools may have grown since
            world["run"][name] = limit


def _states_by_address(plan: Plan) -> list[NDArray[Any]]:
    hooks = plan.hook_memory
    at_nics = [records for nic in hooks.nics for records in (nic.state, nic.senders)]
    return [*plan.memory.states, *plan.transport_states, *hooks.port_states.values(), *at_nics]


def _rows_in_use(plan: Plan) -> dict[str, Any]:
    """Of the large tables that are mostly empty."""
    world = plan.world
    packets, slots = int(world["run"]["packets_used"]), np.arange(QUEUE_SLICES)
    ports, hops = (
        world["fluid_ports"]["slices"].nonzero()[0],
        world["stream_hops"]["backlog"].nonzero()[0],
    )
    shares = (hops[:, None] + slots * len(world["stream_hops"])).ravel()
    parcelled = world["stream_hops"]["parcels"].nonzero()[0]
    return {
        "packets": slice(packets),
        "telemetry": slice(packets * world["run"]["telemetry_stride"]),
        "sacks": slice(packets),
        "headers": slice(packets),
        "blocks": slice(int(world["run"]["blocks_used"])),
        "queue_slices": (ports[:, None] + slots * len(world["fluid_ports"])).ravel(),
        "parcels": (
            parcelled[:, None] + np.arange(HOP_PARCELS) * len(world["stream_hops"])
        ).ravel(),
        "slice_shares": shares[world["slice_shares"]["size"][shares] > 0],
    }


def model_events(driver: Driver) -> NDArray[Any]:
    world = driver.plan.world
    pending = np.array(pending_events(driver.loop.calendar), world["outbox"].dtype)
    kinds = pending["code"] >> events.KIND_SHIFT
    ports = pending["code"][kinds == events.ARRIVAL] >> events.TAG_BITS & events.SUBJECT_MASK
    pending["time_ps"][kinds == events.ARRIVAL] -= world["ports"]["delay_ps"][ports]  # loops add it
    return pending[~np.isin(kinds, (events.FOREIGN, events.CHECKPOINT))]


class SnapshotTaker:
    """One snapshot from each equal part of the bytes, at a random place in it."""

    def __init__(self, driver: Driver, seed: int) -> None:
        self.plan, self.cpu_s = driver.plan, 0.0
        self.snapshots: list[Snapshot] = []
        self.minor_snapshots: list[Snapshot] = []
        self._driver, self._fluid = driver, driver.plan.world["fluid"]
        self._random = np.random.default_rng([seed, 0, 3])
        world, own = self.plan.world, self.plan.world["streams"]["qp"]
        job_bytes = np.bincount(
            world["qps"]["job"][own], expected_bytes(self.plan)[own], len(world["jobs"])
        )
        self._part_bytes = max(1.0, job_bytes.sum() / (0.6 * MOST_SNAPSHOTS))
        self._draw_next()
        self._minor_places = self._draw_minor_places(job_bytes)
        for job, places in self._minor_places.items():
            world["job_progress"]["watched_bytes"][job] = places.pop()

    def _draw_minor_places(self, job_bytes: NDArray[Any]) -> dict[int, list[int]]:
        """For the largest job of each controller that draws over all bytes could miss."""
        names = np.array([tenant.controller.name for tenant in self.plan.traffic.tenants])
        places = {}
        for name in dict.fromkeys(names):
            own_bytes = job_bytes * (names == name) * (self.plan.world["jobs"]["measured"] > 0)
            if (
                own_bytes.sum() > 0
                and job_bytes[names == name].sum() < MINOR_SHARE * job_bytes.sum()
            ):
                parts = np.arange(MINOR_SNAPSHOTS)[::-1] + self._random.random(MINOR_SNAPSHOTS)
                drawn = 1 + parts * own_bytes.max() / MINOR_SNAPSHOTS
                places[int(own_bytes.argmax())] = drawn.astype(int).tolist()
        return places

    def _draw_next(self) -> None:
        place = len(self.snapshots) + self._random.random()
        self._fluid["stop_at_bytes"] = (
            max(self._fluid["received_bytes"], place * self._part_bytes) + 1
        )

    def _take(self) -> Snapshot:
        began_s = time.process_time()
        snapshot = Snapshot(self._driver)
        self.cpu_s += time.process_time() - began_s
        return snapshot

    def take_if_due(self) -> None:
        watched_bytes = self.plan.world["job_progress"]["watched_bytes"]
        for job in [job for job in self._minor_places if watched_bytes[job] == NEVER]:
            self.minor_snapshots.append(self._take())
            if self._minor_places[job]:
                watched_bytes[job] = self._minor_places[job].pop()
            else:
                del self._minor_places[job]
        if self._fluid["received_bytes"] < self._fluid["stop_at_bytes"]:
            return
        self.snapshots.append(self._take())
        count = len(self.snapshots)
        is_large = count * self.snapshots[-1].size_bytes > MOST_BYTES and count >= FEWEST_SNAPSHOTS
        if count % 2 == 0 and (is_large or count >= MOST_SNAPSHOTS):
            kept = np.arange(0, count, 2) + self._random.integers(2, size=count // 2)
            self.snapshots = [self.snapshots[index] for index in kept]
            self._part_bytes *= 2
        self._draw_next()
