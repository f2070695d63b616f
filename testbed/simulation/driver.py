"""Runs the model in short stretches, doing between them what is rare enough for Python."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ccalgos.interface import PRIORITIES
from testbed.engines.calendar import widen
from testbed.errors import SimulationError
from testbed.jit.bundles import Storage
from testbed.model import events
from testbed.model.jobs.tables import JOB_END, TRANSFER
from testbed.model.tables import NONE
from testbed.model.transport import selective
from testbed.model.transport.kinds import KINDS
from testbed.model.transport.tables import BLOCK_PACKETS
from testbed.plan.fluid.streams import time_streams
from testbed.plan.ports import set_rate
from testbed.plan.workload import most_events_per_ps
from testbed.plan.world import Plan
from testbed.scenario.schema import LinkEvent
from testbed.simulation.diagnosis import CollapseWatch, check_progress, raise_fault
from testbed.units import PS_PER_MS, PS_PER_US

EVENTS_PER_STRETCH = 1 << 18  # some 10 ms, so that Ctrl-C is answered at once
FIRST_PACKETS, FIRST_BLOCKS = 1 << 12, 1 << 7
MAX_PACKETS = 16_000_000  # with a spare row for each port, they must fit in an event's tag


class Loop(Protocol):
    name: str
    calendar: Storage

    def advance(self, world: Storage, room: int) -> bool: ...


class Driver:
    def __init__(self, plan: Plan, loop: Loop, message_rows: int) -> None:
        self.plan, self.loop = plan, loop
        self.finished = np.zeros(len(plan.traffic.tenants), np.int64)  # iterations, by job
        self.messages_cut = False  # there were more than `message_rows` to log
        self._message_rows = message_rows  # still free
        self._log = bytearray()
        self.on_iteration: list[Callable[[int, Any], None]] = []  # given the job and its log row
        self.on_background_flows: Callable[[NDArray[Any]], None] | None = None  # given log rows
        self._actions: list[tuple[int, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._collapse = CollapseWatch(plan)
        self._is_selective = KINDS.index(selective) in plan.world["qps"]["transport_kind"]
        subjects = max(len(plan.world[name]) for name in ("ports", "qps", "tasks"))
        widen(loop.calendar, most_events_per_ps(plan), subjects)
        self._keep_awake()
        is_audit = self.now_ps > 0  # it starts in mid-run, and failures are always packets
        for event in plan.settings.link_events:
            if round(event.at_ms * PS_PER_MS) >= self.now_ps and (event.rate_gbps or not is_audit):
                self._plan_link_event(event)
        for reroute in () if is_audit else plan.routes.reroutes:
            self._plan_reroute(reroute.at_ms, reroute.first_hops)

    @property
    def now_ps(self) -> int:
        return int(self.plan.world["run"]["now_ps"])

    @property
    def log(self) -> NDArray[Any]:
        """Once the run is over, all its rows."""
        return np.frombuffer(self._log, self.plan.world["log"].dtype)

    def close(self) -> None:
        """Its actions and listeners refer back to it, which would keep its large tables alive."""
        self._actions.clear()
        self.on_iteration.clear()
        self.on_background_flows = None

    def at(self, time_ps: int, action: Callable[[], None]) -> None:
        """Call `action` before the model's own events of that time."""
        heapq.heappush(self._actions, (time_ps, next(self._order), action))
        self.plan.post(time_ps, events.CHECKPOINT)

    def _keep_awake(self) -> None:
        """With an event always pending, a stalled run comes back here and is diagnosed."""
        first_start_ps = min(tenant.start_ps for tenant in self.plan.traffic.tenants)
        self.at(2 * max(self.now_ps, first_start_ps) + PS_PER_US, self._keep_awake)

    def _plan_link_event(self, event: LinkEvent) -> None:
        world, ports = self.plan.world, self.plan.fabric.find_ports(event.link)

        def change() -> None:
            if event.rate_gbps is None:
                world["ports"]["loss_rate"][ports + [port ^ 1 for port in ports]] = 1
            else:
                set_rate(world, ports, event.rate_gbps)
                time_streams(self.plan)

        self.at(round(event.at_ms * PS_PER_MS), change)

    def _plan_reroute(self, at_ms: float, first_hops: dict[int, tuple[int, int]]) -> None:
        plan = self.plan
        self.at(round(at_ms * PS_PER_MS), lambda: plan.routes.apply(plan.world, first_hops))

    def run(self, keep_going: Callable[[], bool]) -> bool:
        """Until every job has its measured iterations. False if `keep_going` said no."""
        measured = self.plan.world["jobs"]["measured"]
        while (unfinished := self.finished < measured).any():
            if not keep_going():
                return False
            check_progress(self.plan, unfinished)
            self.advance()
        return True

    def advance(self, most_events: int = EVENTS_PER_STRETCH) -> None:
        """One stretch."""
        world = self.plan.world
        run = world["run"]
        self.reserve(0, 0)
        run["budget"] = most_events
        room = most_events + 2 * len(world["outbox"])  # also what Python posted, and the last event
        if not self.loop.advance(world, room):
            raise SimulationError("the model failed; please report this with the scenario")
        run["outbox_count"] = 0
        if run["fault"]:
            raise_fault(self.plan)
        self._collapse.check()
        self._read_log()
        if run["checkpoints"]:
            run["checkpoints"] = 0
            heapq.heappop(self._actions)[2]()

    def reserve(self, packets: int, queue_pairs: int) -> None:
        """Enlarge the pools if so many more packets, of so many queue pairs, would fill them."""
        self._reserve_packets(packets)
        self._reserve_blocks(packets // BLOCK_PACKETS + queue_pairs)

    def _reserve_packets(self, count: int) -> None:
        world = self.plan.world
        run = world["run"]
        used = int(run["packets_used"])
        if used + count < run["packet_limit"]:
            return
        hooked = len(world["hooked_qps"])  # one event may send a credit or a request for each
        if used + count + hooked >= MAX_PACKETS:
            raise SimulationError(
                f"more than {MAX_PACKETS:,} packets are in the fabric at once; "
                "use a larger network.payload_bytes or a smaller network.buffer_mib"
            )
        run["packet_limit"] = min(MAX_PACKETS - hooked, 2 * (used + count) + FIRST_PACKETS)
        rows, stride = (
            run["packet_limit"] + len(world["ports"]) + hooked + 8,
            run["telemetry_stride"],
        )
        world.reserve("packets", rows, used)
        world.reserve("telemetry", rows * stride, used * stride)
        world.reserve("sacks", rows * self._is_selective, used)
        world.reserve("headers", rows * bool(hooked), used)

    def _reserve_blocks(self, count: int) -> None:
        run = self.plan.world["run"]
        if self._is_selective and (used := int(run["blocks_used"])) + count >= run["block_limit"]:
            run["block_limit"] = 2 * (used + count) + FIRST_BLOCKS
            self.plan.world.reserve("blocks", int(run["block_limit"]) + PRIORITIES, used)

    def _keep(self, rows: NDArray[Any], messages: NDArray[np.intp]) -> None:
        if len(surplus := messages[self._message_rows :]):
            tasks = self.plan.world["tasks"]
            is_measured = self.plan.world["jobs"]["measured"][tasks["job"]] > 0
            tasks["logged"][(tasks["kind"] == TRANSFER) & is_measured] = False
            rows, self.messages_cut = np.delete(rows, surplus), True
        self._message_rows -= len(messages) - len(surplus)
        self._log += rows.tobytes()

    def _read_log(self) -> None:
        world = self.plan.world
        run, tasks = world["run"], world["tasks"]
        if not run["log_count"]:
            return
        rows = world["log"][: run["log_count"]]
        run["log_count"] = 0
        is_background = world["jobs"]["measured"][tasks["job"][rows["task"]]] == 0
        if is_background.any():
            if self.on_background_flows:
                self.on_background_flows(rows[is_background])
            rows = rows[~is_background]
        kinds = tasks["kind"][rows["task"]]
        self._keep(rows, np.flatnonzero(kinds == TRANSFER))
        for row in rows[(kinds == JOB_END) & (rows["value"] == NONE)]:
            job = int(tasks["job"][row["task"]])
            self.finished[job] += 1
            for listener in self.on_iteration:
                listener(job, row)
