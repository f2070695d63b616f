"""Queue pairs, with their controllers' parameters and state."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from ccalgos.interface import BYTES_PER_US_PER_GBPS, MAX_HOPS
from ccalgos.records import dtype_of
from ccalgos.registry import Controller
from testbed.errors import ScenarioError
from testbed.fabric_facts import facts_of
from testbed.jit.bundles import Storage
from testbed.jit.controllers import hook_address
from testbed.model.nic import PSN_MASK
from testbed.model.tables import NEVER, NONE, PS_PER_US, SERVER_LINK, Control
from testbed.plan.routes import Routes
from testbed.plan.traffic import Tenant, Traffic
from testbed.scenario.arms import parameter_overrides
from testbed.scenario.schema import Settings
from topologies.fabric import Fabric

_EMPTY_LISTS = ("next_sender", "posting", "oldest", "early_head", "nacked_seq")
_UNSET_TIMES = ("next_milestone", "timer_ps", "cnp_due_ps")


@dataclass
class ControllerMemory:
    """What the model reaches by address, and so must be kept alive."""

    params: list[NDArray[Any]] = field(default_factory=list)  # by control
    states: list[NDArray[Any]] = field(default_factory=list)  # by job
    state_row: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))  # by qp


def _record(values: BaseModel) -> NDArray[Any]:
    layout = dtype_of(type(values))
    return np.array([tuple(getattr(values, name) for name in layout.names or ())], layout)


def _control(
    tenant: Tenant, line_gbps: float, nic_gbps: float, settings: Settings, memory: ControllerMemory
) -> Any:
    controller, network = tenant.controller, settings.network
    signals = controller.signals
    overrides = parameter_overrides(settings, controller)
    memory.params.append(_record(controller.params(line_gbps, overrides)))
    control = np.zeros(1, dtype_of(Control))[0]
    for name in ("start", "on_feedback", "on_timer"):
        control[name] = hook_address(controller, name)
    control["params"] = memory.params[-1].ctypes.data
    extra_bytes = signals.telemetry * network.telemetry_bytes
    extra_bytes += signals.timestamps * network.timestamp_bytes
    control["header_bytes"] = network.header_bytes + extra_bytes
    control["ack_bytes"] = max(1, network.shortest_ack_bytes, network.ack_bytes + extra_bytes)
    control["cnp"], control["telemetry"] = signals.cnp, signals.telemetry
    control["ecn"] = signals.cnp or signals.ecn_echo
    # Ports scale the thresholds from the slowest NIC's rate, whichever NIC sent the packet.
    marking = dict(controller.params(nic_gbps, overrides))
    control["kmin_bytes"] = marking.get("ecn_kmin_kb", np.inf) * 1000
    control["kmax_bytes"] = marking.get("ecn_kmax_kb", np.inf) * 1000
    control["pmax"] = marking.get("ecn_pmax", 0)
    control["cnp_interval_ps"] = min(NEVER / 2, marking.get("cnp_interval_us", 0) * PS_PER_US)
    if tenant.mlcc:
        control["uses_mlcc"], control["mlcc"] = True, _record(tenant.mlcc)[0]
    return control


def write_queue_pairs(
    world: Storage, fabric: Fabric, traffic: Traffic, routes: Routes, settings: Settings
) -> ControllerMemory:
    connections = traffic.graph.connections
    qps = world.allocate("qps", len(connections))
    for name in _EMPTY_LISTS:
        qps[name] = NONE
    for name in _UNSET_TIMES:
        qps[name] = NEVER
    qps["acked_psn"] = qps["received_psn"] = PSN_MASK
    qps["last_sent_ps"] = -NEVER
    qps["job"] = [connection.job for connection in connections]
    qps["transport"][[bool(c.server_hops) for c in connections]] = SERVER_LINK
    _write_flows(qps["flow"], fabric, traffic, routes, settings)
    gains = np.array([tenant.fixed_gain for tenant in traffic.tenants])
    qps["flow"]["increase_gain"] = gains[qps["job"]]

    memory = ControllerMemory(state_row=np.zeros(len(qps), np.int64))
    controls: list[Any] = []
    nic_gbps = facts_of(fabric).slowest_nic_gbps
    for job, tenant in enumerate(traffic.tenants):
        own = np.flatnonzero((qps["job"] == job) & (qps["transport"] != SERVER_LINK))
        states = np.zeros(len(own), dtype_of(tenant.controller.state_class))
        memory.states.append(states)
        memory.state_row[own] = np.arange(len(own))
        qps["state"][own] = states.ctypes.data + states.itemsize * np.arange(len(own))
        rates_gbps, which = np.unique(qps["flow"]["line_rate_gbps"][own], return_inverse=True)
        qps["control"][own] = len(controls) + which
        controls += [_control(tenant, rate, nic_gbps, settings, memory) for rate in rates_gbps]
        check_routing(tenant.controller, settings, routes.longest_switches)
    world["controls"] = np.array(controls, dtype_of(Control))
    _write_phases(world, traffic)
    return memory


def check_routing(controller: Controller, settings: Settings, longest_switches: int = 0) -> None:
    name = controller.base_name
    if not controller.signals.telemetry:
        return
    if settings.network.routing != "ecmp":
        raise ScenarioError(
            f"{name} compares INT from one packet to the next, so it needs network.routing=ecmp"
        )
    if longest_switches > MAX_HOPS:
        raise ScenarioError(f"{name} needs paths of at most {MAX_HOPS} switches, for its INT")


def _write_flows(
    flows: NDArray[Any], fabric: Fabric, traffic: Traffic, routes: Routes, settings: Settings
) -> None:
    network = settings.network
    payload_bytes = network.payload_bytes
    facts = facts_of(fabric)
    sending_us = payload_bytes / (facts.rates_gbps * BYTES_PER_US_PER_GBPS)
    round_trip_us = (2 * facts.delays_us + sending_us).tolist()
    rates_gbps, rtts_us = [], []
    for qp, connection in enumerate(traffic.graph.connections):
        if connection.server_hops:
            rates_gbps.append(fabric.server_link_gbps / connection.sharers)
            rtts_us.append(2 * connection.server_hops * fabric.server_link_delay_us)
        else:
            ports = routes.paths[qp][0]
            rates_gbps.append(fabric.links[ports[0] // 2].rate_gbps)
            rtts_us.append(sum(round_trip_us[port] for port in ports))
    flows["line_rate_gbps"], flows["base_rtt_us"] = rates_gbps, rtts_us
    # In a ring, data flows both ways. A window that ignored that would not fill a free link.
    packet_bytes = payload_bytes + network.header_bytes + network.telemetry_bytes
    sizes = (packet_bytes, packet_bytes) if network.duplex_rtt else (payload_bytes, 0)
    flows["max_base_rtt_us"] = facts.longest_base_rtt_us(*sizes)
    flows["payload_bytes"] = payload_bytes
    flows["keep_gain"] = flows["cut_gain"] = 1


def _write_phases(world: Storage, traffic: Traffic) -> None:
    """One MLCC tracker per job and NIC, and the most that it sends in an iteration."""
    qps, transfers = world["qps"], world["transfers"]
    owners = np.array([c.job << 32 | c.src_node for c in traffic.graph.connections], np.int64)
    distinct, qps["phases"] = np.unique(owners, return_inverse=True)
    phases = world.allocate("phases", len(distinct))
    phases["iteration"] = NONE
    sent = transfers[qps["transport"][transfers["qp"]] != SERVER_LINK]
    owner = qps["phases"][sent["qp"]].astype(np.int64)
    keys, which = np.unique(
        owner << 32 | world["tasks"]["position"][sent["task"]], return_inverse=True
    )
    totals = np.bincount(which, sent["size_bytes"]).astype(np.int64)
    np.maximum.at(phases["iteration_bytes"], keys >> 32, totals)
