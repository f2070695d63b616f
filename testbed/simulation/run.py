"""One simulation: a setup goes in, tables and totals come out."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd

from ccalgos.registry import Controller
from testbed.engines.native import NativeLoop
from testbed.engines.ns3 import Ns3Network, load_ns3
from testbed.jit.controllers import hook_address
from testbed.jit.longest_paths import load_walk
from testbed.model.tables import FLUID, SERVER_LINK
from testbed.plan.fluid.choice import fast_forward
from testbed.plan.traffic import Paths, Tenant, flow_traffic, job_traffic
from testbed.plan.world import Plan, build_plan
from testbed.scenario.arms import Arm
from testbed.scenario.jobs import Workload
from testbed.scenario.schema import Settings
from testbed.simulation import outcome
from testbed.simulation.contention import Contention
from testbed.simulation.demand import DemandProbe
from testbed.simulation.driver import Driver, Loop
from testbed.simulation.modes import Audit, Mode
from testbed.simulation.pcap import Recorder
from testbed.simulation.progress import ProgressMeter
from testbed.simulation.sampling import Sampler
from testbed.units import PS_PER_S
from topologies.fabric import Fabric
from topologies.flow_files import FlowRow

MAX_MESSAGE_ROWS = 1_000_000

Prepare = Callable[[Ns3Network], None]
Report = Callable[[float], bool]  # given the share done; False stops the run


class AppliedRemedy(Protocol):
    """A remedy for contention, as one run has it. `testbed.remedies.interface` says more."""

    def adjusted(self, tenant: Tenant) -> Tenant: ...

    def attach(self, driver: Driver) -> None: ...

    def tables(self, setup: "Setup", outcome: "Outcome") -> dict[str, pd.DataFrame]: ...


@dataclass(frozen=True)
class Setup:
    """Either `jobs` or `flows`, under one controller and seed."""

    settings: Settings
    fabric: Fabric
    arm: Arm
    seed: int
    engine: str
    mode: Mode
    jobs: Sequence[Workload] = ()
    flows: Sequence[FlowRow] = ()
    paths: Sequence[Paths] = ()
    remedies: Sequence[AppliedRemedy] = ()
    sampled: bool = False
    prepare: Prepare | None = None
    pcap_folder: Path | None = None
    probes_demand: bool = False
    fluid_qps: frozenset[int] | None = None  # the only queue pairs that may be fast-forwarded
    audit: Audit = Audit.NONE
    hop_limit: float = math.inf  # stop beyond this many packet-hops, once an iteration has ended

    @property
    def measured_jobs(self) -> list[Workload]:
        """Without background traffic."""
        return [job for job in self.jobs if job.iterations]

    @property
    def controllers(self) -> list[Controller]:
        """Those that its jobs or flows use, each once."""
        used = [job.controller or self.arm.controller for job in self.jobs] or [self.arm.controller]
        return list({controller.name: controller for controller in used}.values())

    def compile(self) -> None:
        """Find a controller's mistakes early, and spare each forked process the work."""
        NativeLoop()
        load_walk()
        if self.engine == "ns3":
            load_ns3()
        for controller in self.controllers:
            for name in controller.hooks:
                hook_address(controller, name)


@dataclass(frozen=True)
class Outcome:
    tables: dict[str, pd.DataFrame]
    totals: dict[str, Any]  # one entry of summary.json's "runs"
    fabric: Fabric  # as `prepare` left it
    fluid_qps: Mapping[str, frozenset[int]]  # by job, numbered as when it runs alone


def plan_run(setup: Setup, fabric: Fabric) -> Plan:
    if setup.flows:
        traffic = flow_traffic(setup.flows, setup.paths, setup.settings, setup.arm)
    else:
        traffic = job_traffic(setup.jobs, fabric, setup.settings, setup.arm)
    for remedy in setup.remedies:
        traffic.tenants = list(map(remedy.adjusted, traffic.tenants))
    return build_plan(fabric, setup.settings, traffic, setup.seed)


def simulate(setup: Setup, report: Report = lambda _: True) -> Outcome:
    """If Ctrl-C or `report` stops the run, the outcome has what was finished."""
    with ExitStack() as stack:
        loop: Loop
        record, pcap = setup.settings.record, None
        if setup.engine == "ns3":
            loop = network = stack.enter_context(closing(Ns3Network(setup.fabric)))
            if setup.prepare:
                setup.prepare(network)
            if record.pcap:
                run_name = f"{setup.arm.name}_seed{setup.seed}"
                pcap = Recorder(network, record, setup.pcap_folder, run_name)
            fabric, tapped = network.as_prepared()
        else:
            loop, fabric, tapped = NativeLoop(), setup.fabric, frozenset()
        plan = plan_run(setup, fabric)
        held_back = None
        if setup.mode is not Mode.EXACT:
            held_back = fast_forward(plan, tapped, {}, setup.mode is Mode.FAST_FORWARD)
        driver = Driver(plan, loop, len(setup.flows) or MAX_MESSAGE_ROWS)
        contention = Contention(driver)
        progress = ProgressMeter(driver, setup.hop_limit, setup.flows)
        sampler = Sampler(driver, progress.expected_ps()) if setup.sampled else None
        demand = DemandProbe(driver) if setup.probes_demand else None
        if pcap:
            pcap.start(plan)
        for remedy in setup.remedies:
            remedy.attach(driver)
        began_s, finished = time.process_time(), False
        with suppress(KeyboardInterrupt):
            finished = driver.run(lambda: report(progress.share_done()), setup.hop_limit)
        cpu_s = time.process_time() - began_s

    log = driver.log
    tables = {"counters": outcome.counter_table(plan), "links": outcome.link_table(plan)}
    tables["parameters"] = outcome.parameter_table(plan)
    if setup.flows:
        tables["flows"] = outcome.flow_table(plan, log)
    else:
        tables["iterations"] = outcome.iteration_table(plan, log, contention)
        tables["schedule"] = outcome.schedule_table(plan, log)
    if record.messages:
        tables["messages"] = outcome.message_table(plan, log)
    tables |= sampler.tables() if sampler else {}
    tables |= {"demand": demand.table()} if demand else {}
    totals = {
        "cc": setup.arm.name,
        "seed": setup.seed,
        "engine": loop.name,
        "endpoints": len(fabric.endpoints),
        **_totals(plan, tables["counters"]),
        "not_skipped_because": held_back,
        "cpu_s": round(cpu_s, 4),
        "finished": finished,
        **({"messages_cut_at": MAX_MESSAGE_ROWS} if driver.messages_cut else {}),
        **({"pcap": pcap.finish()} if pcap else {}),
    }
    return Outcome(tables, totals, fabric, _fluid_qps(plan))


def _fluid_qps(plan: Plan) -> dict[str, frozenset[int]]:
    qps, tenants = plan.world["qps"], plan.traffic.tenants
    by_job = np.split(qps["carrier"], np.searchsorted(qps["job"], range(1, len(tenants))))
    return {
        tenant.name: frozenset(np.flatnonzero(own == FLUID).tolist())
        for tenant, own in zip(tenants, by_job, strict=True)
    }


def _totals(plan: Plan, counters: pd.DataFrame) -> dict[str, Any]:
    run, qps = plan.world["run"], plan.world["qps"]
    on_fabric = (qps["carrier"] != SERVER_LINK) & (qps["receiver"]["received_bytes"] > 0)
    senders = {plan.traffic.graph.connections[qp].src_node for qp in np.flatnonzero(on_fabric)}
    delivered_bytes = int(qps["receiver"]["received_bytes"][on_fabric].sum())
    skipped_bytes = int(qps["receiver"]["received_bytes"][qps["carrier"] == FLUID].sum())
    summed = ("drops", "ecn_marks", "pfc_pauses", "retransmitted_bytes")
    return {
        "data_packet_hops": int(run["data_packet_hops"]),
        **{name: int(counters[name].sum()) for name in summed},
        "sending_endpoints": len(senders),
        "delivered_bytes": delivered_bytes,
        "skipped_share": skipped_bytes / max(1, delivered_bytes),
        "counters_estimated": skipped_bytes > 0,
        "peak_queue_bytes": int(plan.world["ports"]["peak_queue_bytes"].max()),
        "simulated_s": int(run["now_ps"]) / PS_PER_S,
    }
