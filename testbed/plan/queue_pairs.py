"""Queue pairs, with their controllers' parameters and state."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from ccalgos.interface import BYTES_PER_US_PER_GBPS, MAX_HOPS
from ccalgos.records import dtype_of
from ccalgos.registry import Controller
from ccalgos.user_files import RATE_HOOKS, names_used
from testbed.errors import ScenarioError
from testbed.fabric_facts import facts_of
from testbed.jit.bundles import Storage, row_addresses
from testbed.jit.controllers import hook_address
from testbed.model.fabric.tables import BOUNDED, LOSSLESS, LOSSY, TRIMMABLE
from testbed.model.host.tables import ControllerSetup
from testbed.model.tables import NEVER, NONE, SERVER_LINK
from testbed.model.transport.tables import PSN_MASK
from testbed.plan.networks import Networks
from testbed.plan.routes import Routes
from testbed.plan.traffic import Tenant, Traffic
from testbed.scenario.arms import parameter_overrides
from testbed.scenario.network import Network
from testbed.scenario.schema import Settings
from testbed.units import PS_PER_US
from topologies.fabric import Fabric


@dataclass
class ControllerMemory:
    """What the model reaches by address, and so must be kept alive."""

    params: list[NDArray[Any]] = field(default_factory=list)  # by controller setup
    states: list[NDArray[Any]] = field(default_factory=list)  # by job
    state_row: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))  # by qp


def record_of(values: BaseModel) -> NDArray[Any]:
    layout = dtype_of(type(values))
    return np.array([tuple(getattr(values, name) for name in layout.names or ())], layout)


def _controller_setup(
    job: int,
    tenant: Tenant,
    line_gbps: float,
    settings: Settings,
    networks: Networks,
    memory: ControllerMemory,
) -> Any:
    controller, network = tenant.controller, networks.of_job[job]
    signals = controller.signals
    params = controller.params(line_gbps, parameter_overrides(settings, controller))
    memory.params.append(record_of(params))
    setup = np.zeros(1, dtype_of(ControllerSetup))[0]
    for name in {*RATE_HOOKS, *controller.hooks}:
        setup[name] = hook_address(controller, name)
    setup["job"], setup["params"] = job, memory.params[-1].ctypes.data
    extra_bytes = signals.telemetry * network.telemetry_bytes
    extra_bytes += signals.timestamps * network.timestamp_bytes
    setup["header_bytes"] = network.header_bytes + extra_bytes
    setup["ack_bytes"] = max(1, network.shortest_ack_bytes, network.ack_bytes + extra_bytes)
    setup["cnp"], setup["telemetry"] = signals.cnp, signals.telemetry
    setup["sets_priorities"], setup["sets_entropy"] = signals.priorities, signals.entropy
    marking = networks.marking(job)
    setup["ecn"], setup["marking"] = marking is not None, marking or (np.inf, np.inf, 0)
    setup["marks_last_hop"] = getattr(params, "ecn_last_hop", True)
    setup["cnp_interval_ps"] = min(NEVER / 2, networks.cnp_interval_us(job) * PS_PER_US)
    setup["retransmit_ps"] = networks.timeout_us(job) * PS_PER_US
    setup["ack_every_bytes"] = network.ack_every_bytes
    if network.queues == "per-port":
        setup["buffering"] = TRIMMABLE if network.trimming else BOUNDED
    else:
        setup["buffering"] = LOSSLESS if network.pfc else LOSSY
    if tenant.mlcc:
        setup["uses_mlcc"], setup["mlcc"] = True, record_of(tenant.mlcc)[0]
    return setup


def write_queue_pairs(
    world: Storage,
    fabric: Fabric,
    traffic: Traffic,
    routes: Routes,
    settings: Settings,
    networks: Networks,
) -> ControllerMemory:
    connections = traffic.graph.connections
    qps = world.allocate("qps", len(connections))
    _write_idle(qps)
    qps["job"] = [connection.job for connection in connections]
    qps["carrier"][[c.server_path is not None for c in connections]] = SERVER_LINK
    _write_flows(qps["flow"], fabric, traffic, routes, settings)
    gains = np.array([tenant.fixed_gain for tenant in traffic.tenants])
    qps["flow"]["increase_gain"] = gains[qps["job"]]
    priorities = np.array([tenant.priority for tenant in traffic.tenants])
    qps["flow"]["priority"] = traffic.flow_priorities or priorities[qps["job"]]

    memory = ControllerMemory(state_row=np.zeros(len(qps), np.int64))
    setups: list[Any] = []
    for job, tenant in enumerate(traffic.tenants):
        own = np.flatnonzero((qps["job"] == job) & (qps["carrier"] != SERVER_LINK))
        states = np.zeros(len(own), dtype_of(tenant.controller.state_class))
        memory.states.append(states)
        memory.state_row[own] = np.arange(len(own))
        qps["controller_state"][own] = row_addresses(states)
        rates_gbps, which = np.unique(qps["flow"]["line_rate_gbps"][own], return_inverse=True)
        qps["controller"][own] = len(setups) + which
        setups += [
            _controller_setup(job, tenant, rate, settings, networks, memory) for rate in rates_gbps
        ]
        _write_network(qps, own, tenant.controller, setups, networks)
        check_routing(tenant.controller, networks.of_job[job], routes.longest_switches)
    world["controllers"] = np.array(setups, dtype_of(ControllerSetup))
    _write_phases(world, fabric, traffic)
    return memory


def _write_network(
    qps: NDArray[Any],
    own: NDArray[np.intp],
    controller: Controller,
    setups: list[Any],
    networks: Networks,
) -> None:
    """What one job's queue pairs know of their network."""
    if not len(own):
        return
    flows, setup = qps["flow"], setups[-1]
    qps["buffering"][own], qps["has_hooks"][own] = setup["buffering"], controller.acts_on_packets
    flows["header_bytes"][own] = setup["header_bytes"]
    flows["timeout_us"][own] = setup["retransmit_ps"] / PS_PER_US
    flows["trimming"][own] = setup["buffering"] == TRIMMABLE
    used = names_used(controller.hooks.values())  # on a large fabric, these take time to find
    if "fabric_rtt_us" in used:
        flows["fabric_rtt_us"][own] = networks.rtt_us
    if "oversubscribed" in used:
        flows["oversubscribed"][own] = networks.is_oversubscribed


def _write_idle(qps: NDArray[Any]) -> None:
    messages, pacers = qps["messages"], qps["pacer"]
    messages["posting"] = messages["oldest"] = pacers["next_in_ring"] = qps["stream"] = NONE
    messages["next_milestone"] = qps["sender"]["timer_ps"] = NEVER
    qps["cnp"]["due_ps"] = qps["server_link"]["due_ps"] = NEVER
    qps["sender"]["buffer_bytes"] = qps["flow"]["flight_limit_bytes"] = np.inf
    qps["flow"]["credit_bytes"] = qps["flow"]["limit_bytes"] = np.inf
    pacers["last_sent_ps"] = -NEVER
    qps["receiver"]["received_psn"] = PSN_MASK


def check_routing(controller: Controller, network: Network, longest_switches: int = 0) -> None:
    name = controller.base_name
    if not controller.signals.telemetry:
        return
    if network.routing != "ecmp" or network.multipath != "onepath":
        key = "routing=ecmp" if network.routing != "ecmp" else "multipath=onepath"
        raise ScenarioError(
            f"{name} compares INT from one packet to the next, so it needs network.{key}"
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
        if path := connection.server_path:
            rates_gbps.append(path.gbps)
            rtts_us.append(2 * path.idle_hops * fabric.server_link_delay_us)
        else:
            ports = routes.paths[qp][0]
            rates_gbps.append(fabric.links[ports[0] // 2].rate_gbps * routes.nic_ports.get(qp, 1))
            rtts_us.append(sum(round_trip_us[port] for port in ports))
    flows["line_rate_gbps"], flows["base_rtt_us"] = rates_gbps, rtts_us
    # In a ring, data flows both ways. A window that ignored that would not fill a free link.
    packet_bytes = payload_bytes + network.header_bytes + network.telemetry_bytes
    sizes = (packet_bytes, packet_bytes) if network.duplex_rtt else (payload_bytes, 0)
    flows["max_base_rtt_us"] = facts.longest_base_rtt_us(*sizes)
    flows["payload_bytes"] = payload_bytes
    flows["keep_gain"] = flows["cut_gain"] = 1


def _write_phases(world: Storage, fabric: Fabric, traffic: Traffic) -> None:
    """One MLCC tracker per job and NIC, and the most that it sends in an iteration."""
    qps, transfers = world["qps"], world["transfers"]
    owners = np.array([c.job << 32 | c.src_node for c in traffic.graph.connections], np.int64)
    distinct, qps["phases"] = np.unique(owners, return_inverse=True)
    phases = world.allocate("phases", len(distinct))
    phases["iteration"] = NONE
    server_of = np.zeros(len(fabric.names), np.int64)
    server_of[list(fabric.endpoints)] = fabric.server_of
    servers = distinct >> 32 << 32 | server_of[distinct & 0xFFFFFFFF]
    _, first, which = np.unique(servers, return_index=True, return_inverse=True)
    phases["first_in_server"] = first[which]
    sent = transfers[qps["carrier"][transfers["qp"]] != SERVER_LINK]
    owner = qps["phases"][sent["qp"]].astype(np.int64)
    keys, which = np.unique(
        owner << 32 | world["tasks"]["position"][sent["task"]], return_inverse=True
    )
    totals = np.bincount(which, sent["size_bytes"]).astype(np.int64)
    np.maximum.at(phases["iteration_bytes"], keys >> 32, totals)
