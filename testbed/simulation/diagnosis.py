"""Why a run cannot finish."""

from typing import Any

import numpy as np

from ccalgos.parameters import ControllerError
from ccalgos.records import dtype_of
from ccalgos.registry import Controller
from ccalgos.user_files import HOOKS
from testbed.errors import SimulationError
from testbed.jit.mistakes import explain_failure
from testbed.model.fabric.tables import FIRST_DATA_CLASS
from testbed.model.jobs.tables import RANK_START
from testbed.model.tables import NEVER, NONE, Fault
from testbed.model.transport.timer import MAX_RETRIES
from testbed.plan.programs import UNLIMITED_PASSES
from testbed.plan.world import Plan
from testbed.units import PS_PER_S

SUSPECT_PAUSE_PS = 10**9  # shorter pauses are not worth a search for a deadlock
LATEST_PS = NEVER // 2
STRETCHES_PER_LOOK = 32
WATCHED_DROPS = 2_000_000  # a job's progress is judged over so many
COLLAPSE_DROPS_PER_PACKET = 50
HOPELESS_DROPS = 100_000_000  # still to come; they take some 15 s of CPU time


def _when(plan: Plan) -> str:
    return f"at {plan.world['run']['now_ps'] / PS_PER_S:.6f} s"


def raise_fault(plan: Plan) -> None:
    run = plan.world["run"]
    fault, qp_id = Fault(run["fault"]), int(run["fault_subject"])
    qp = plan.world["qps"][qp_id]
    controller = plan.traffic.tenants[qp["job"]].controller
    job, _, src, dst = (column[0] for column in plan.qp_labels([qp_id]).values())
    if fault == Fault.NO_CREDIT and not controller.builtin:
        raise ControllerError(
            f"{controller.base_name}: {_when(plan)} {src} to {dst} ({job}) still has bytes to send "
            "and no credit, and nothing else is moving; on_data must answer a packet that has no "
            "payload, and on_feedback must raise flow.credit_bytes or flow.limit_bytes"
        )
    if fault in (Fault.UNREACHABLE, Fault.STARVED, Fault.NO_CREDIT):
        if fault == Fault.STARVED:
            raise SimulationError(
                f"{src} to {dst} ({job}) is starved {_when(plan)}: full buffers drop all that it "
                "resends; use network.pfc=true, a larger network.buffer_mib or another controller"
            )
        raise SimulationError(
            f"unreachable host {_when(plan)}: {src} to {dst} ({job}) timed out "
            f"{MAX_RETRIES} times in a row; a link on its path loses nearly every packet"
        )
    if fault == Fault.BAD_RATE_OR_WINDOW:
        raise ControllerError(
            f"{controller.base_name}: {_when(plan)} it set flow.rate_gbps to "
            f"{qp['flow']['rate_gbps']:g} and flow.window_bytes to {qp['flow']['window_bytes']:g}; "
            "both must stay above 0"
        )
    hook = fault.name.removesuffix("_RAISED").lower()
    raise ControllerError(explain_failure(controller, hook, *_arguments(plan, controller, hook)))


def _arguments(plan: Plan, controller: Controller, hook: str) -> list[Any]:
    """The records that a failed hook was given."""
    world, memory = plan.world, plan.memory
    qp_id, packet_id = int(world["run"]["fault_subject"]), int(world["run"]["hooked_packet"])
    qp, names = world["qps"][qp_id], HOOKS[hook]
    records = {
        "flow": qp["flow"],
        "state": memory.states[qp["job"]][memory.state_row[qp_id]],
        "params": memory.params[qp["controller"]][0],
        "feedback": world["feedback"],
        "port": world["shown_port"],
    }
    if "packet" in names:
        layout = dtype_of(controller.record_class("Packet"))
        records["packet"] = np.frombuffer(world["headers"][packet_id].tobytes(), layout, 1)[0]
    if "port" in names:
        port = world["hops"]["port"][world["packets"]["hop"][packet_id]]
        records["state"] = plan.hook_memory.port_states[controller.source_path][port]
    if "nic" in names:
        nic_id = world["hooked_qps"]["nic"][qp_id]
        nic, records["nic"] = plan.hook_memory.nics[nic_id], world["hooked_nics"][nic_id]["shown"]
        records |= {"state": nic.state[0], "params": nic.params[0], "senders": nic.senders}
    return [records[name] for name in names]


def check_progress(plan: Plan, unfinished: Any) -> None:
    """Raise if one of the `unfinished` jobs, a mask, will never move again."""
    jobs = plan.world["jobs"]
    moving = jobs["timers"] + jobs["transferring"] - _spinning(plan)
    for job in np.flatnonzero(unfinished & (moving == 0)):
        raise SimulationError(_blocked_ranks(plan, int(job)))
    ports, now_ps = plan.world["ports"], plan.world["run"]["now_ps"]
    suspects = np.flatnonzero(
        (ports["paused"] != 0) & (ports["paused_since_ps"] < now_ps - SUSPECT_PAUSE_PS)
    )
    classes = range(FIRST_DATA_CLASS, plan.world["run"]["traffic_classes"]) if len(suspects) else ()
    for cycle in filter(None, (_pause_cycle(plan, suspects.tolist(), each) for each in classes)):
        raise SimulationError(
            f"PFC deadlock {_when(plan)}: {', '.join(map(plan.fabric.port_name, cycle))} each wait "
            "for the next to drain; use routes without a cycle, a larger network.buffer_mib, "
            "or network.pfc=false"
        )
    if now_ps > LATEST_PS:
        raise SimulationError(f"the run passed its limit of {LATEST_PS // PS_PER_S // 86400} days")


class CollapseWatch:
    """Stops a run in which full buffers drop nearly all that a job sends, with no end in sight.

    Under go-back-N, packets that the receiver will discard can crowd out the one that it needs.
    A few still get through, so no sender times out.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self._stretches = plan, 0
        self._before = np.zeros((2, len(plan.traffic.tenants)))  # drops and packets acknowledged

    def check(self) -> None:
        self._stretches += 1
        if self._stretches % STRETCHES_PER_LOOK:
            return
        plan = self._plan
        qps, payload_bytes = plan.world["qps"], plan.world["run"]["payload_bytes"]
        acked, posted = qps["flow"]["acked_bytes"], qps["sender"]["posted_bytes"]
        columns = qps["counters"]["buffer_drops"], acked / payload_bytes, posted / payload_bytes
        totals = np.array([np.bincount(qps["job"], of, len(self._before.T)) for of in columns])
        drops, delivered = totals[:2] - self._before
        for job in np.flatnonzero(drops >= WATCHED_DROPS):
            self._before[:, job] = totals[:2, job]
            cost, waiting = drops[job] / max(1, delivered[job]), totals[2, job] - totals[1, job]
            if cost > COLLAPSE_DROPS_PER_PACKET and cost * waiting > HOPELESS_DROPS:
                tenant = plan.traffic.tenants[job]
                raise SimulationError(
                    f"congestion collapse {_when(plan)}: full buffers drop {cost:,.0f} packets of "
                    f"{tenant.name} for each that arrives, and {tenant.controller.base_name} does "
                    "not slow down; use network.pfc=true, a larger network.buffer_mib, "
                    "network.recovery=selective or another controller"
                )


def _spinning(plan: Plan) -> Any:
    """Per job, the spans that will repeat until a message comes which has not yet."""
    tasks, edges = plan.world["tasks"], plan.world["edges"]
    counts = np.zeros(len(plan.traffic.tenants), np.int64)
    repeats = plan.traffic.graph.repeats
    for task in tasks[repeats[tasks["started"][repeats] > tasks["finished"][repeats]]]:
        first = task["first_input"] + task["inputs"]
        watched = edges["source"][first : first + task["watched"]]
        is_waiting = (tasks["finished"][watched] <= task["finished"]).any()
        counts[task["job"]] += is_waiting and task["need"] == UNLIMITED_PASSES
    return counts


def _blocked_ranks(plan: Plan, job: int) -> str:
    tasks, tenant = plan.world["tasks"], plan.traffic.tenants[job]
    starts = tasks[(tasks["job"] == job) & (tasks["kind"] == RANK_START)]
    begun = np.bincount(starts["rank"], starts["finished"]).astype(int)
    ranks = np.flatnonzero(begun == begun.min()).tolist()
    shown = ", ".join(map(str, ranks[:8])) + (", ..." if len(ranks) > 8 else "")
    return (
        f"job {tenant.name} is deadlocked in iteration {begun.min() - 1}: ranks {shown} wait for "
        "a message or collective that its other end never reaches; look for sends that come "
        "before both receives, or groups entered in different orders"
    )


def _pause_cycle(plan: Plan, suspects: list[int], traffic_class: int) -> list[int]:
    """A pause ends only when a packet that came by that port leaves the switch."""
    ports, packets = plan.world["ports"], plan.world["packets"]
    heads = plan.world["queues"]["head"].reshape(len(ports), -1)
    bit = 1 << traffic_class
    paused = {p for p in suspects if ports["paused"][p] & ports["pause_wanted"][p ^ 1] & bit}
    exits: dict[int, set[int]] = {port: set() for port in paused}
    switches = set(plan.fabric.port_peer_node[list(paused)].tolist())
    if not switches & set(plan.fabric.port_node[list(paused)].tolist()):
        return []
    for port in (port for switch in switches for port in plan.fabric.ports_of[switch]):
        packet = heads[port, traffic_class]
        while packet != NONE:
            exits.get(packets["ingress"][packet], set()).add(port)
            packet = packets["next"][packet]
    while draining := {port for port in paused if not exits[port] or not exits[port] <= paused}:
        paused -= draining
    trail = sorted(paused)[:1]
    while trail and (onward := min(exits[trail[-1]])) not in trail:
        trail.append(onward)
    return trail and trail[trail.index(onward) :]
