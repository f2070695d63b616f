"""Which queue pairs may be fast-forwarded. Where that is not safe, packets are simulated."""

import graphlib
from collections import Counter
from collections.abc import Collection, Mapping
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csgraph, csr_array

from testbed.jit.compiler import in_python
from testbed.model.fabric.buffer import pfc_threshold_bytes
from testbed.model.fabric.tables import BOUNDED
from testbed.model.fluid.tables import REVIEW_TICKS
from testbed.model.tables import NONE, PACKETS
from testbed.model.transport import go_back_n
from testbed.model.transport.kinds import KINDS
from testbed.plan.fluid.checked import unchecked
from testbed.plan.fluid.latency import (
    TickNeeds,
    longest_rtt_ps,
    nic_shares,
    per_second,
    waits_per_second,
)
from testbed.plan.fluid.streams import write_streams
from testbed.plan.fluid.ways import Mask, Ways
from testbed.plan.traffic import LEAST_SLACK
from testbed.plan.world import Plan
from testbed.units import PS_PER_S, bytes_in

SMALL_TIMING_SHARE = 0.02  # of an iteration
LIGHT_LOAD = 0.01  # of a link, that packets may take beside fluid
ACK_LOAD = 0.5  # of a link; fluid's ACKs never queue
BUFFER_RTTS = 4  # a PFC threshold must hold this many round trips of bytes
RARE_LOSS = 1e-5  # of a path's packets; at four times this, fluid's tail was up to 13% too long
# Among so few flows, packets can lock into patterns that decide their shares under MLCC or INT. A
# NIC's channels count as one.
FEW_QUEUE_PAIRS = 16
# A stream's ACKs load links for up to two reviews after it ends. That must fit between CASSINI's
# turns, since one overlap makes every later job miss its slot.
SLOT_RTTS = round(2 * REVIEW_TICKS / LEAST_SLACK)
MAX_STREAM_HOPS = 1 << 22


def fast_forward(
    plan: Plan,
    tapped_links: Collection[int] = (),
    held: Mapping[str, Mask] = {},
    is_asked_for: bool = False,
) -> str | None:
    """Turn what it can into fluid. `held` has more queue pairs that must stay packets, by reason.

    If fluid `is_asked_for`, it also runs where packets can race in ways that no audit would show.
    Returns why some long messages stay packets, if any do.
    """
    world, qps = plan.world, plan.world["qps"]
    if not plan.routes.paths:
        return None
    largest = np.zeros(len(qps), np.int64)
    np.maximum.at(largest, world["transfers"]["qp"], world["transfers"]["size_bytes"])
    rtt_ps = longest_rtt_ps(plan)
    rtt_bytes = bytes_in(rtt_ps, qps["flow"]["line_rate_gbps"])
    on_fabric = qps["carrier"] == PACKETS
    is_long = on_fabric & (largest > rtt_bytes * nic_shares(plan))
    own_reasons = unchecked(plan)  # they need not hold others
    unsafe = {**held, **own_reasons}
    if not (is_long & ~np.any(list(unsafe.values()), axis=0)).any():
        return next((why for why, mask in unsafe.items() if (mask & is_long).any()), None)

    links = _Links(plan, on_fabric)
    small = on_fabric & ~is_long
    # Packets beside fluid only estimate its queues, so they must not decide their job's time.
    is_hasty = waits_per_second(plan, small, rtt_bytes) * rtt_ps / 2 > SMALL_TIMING_SHARE * PS_PER_S
    meets_long = links.data @ (links.data.T @ is_long) > 0
    is_unfit = links.crossing(links.unfit_for_packets(small)) | (is_hasty & meets_long)
    bulk = is_long | (small & is_unfit)
    needs = TickNeeds(plan, bulk, links.ways)
    unsafe |= links.tapped_or_lossy(tapped_links) | links.unsafe(bulk)
    unsafe["its flows or phases last only a few round trips"] = needs.needs_packets
    slots_ps = world["jobs"]["slot_ps"][qps["job"]]
    is_hurried = (slots_ps > 0) & (slots_ps < SLOT_RTTS * rtt_ps)
    unsafe["CASSINI's turns follow too closely"] = is_hurried
    group = links.groups(bulk)
    if not (is_asked_for or plan.settings.network.skip_few_flows):
        is_few = np.bincount(group, nic_shares(plan))[group] <= FEW_QUEUE_PAIRS
        setups = world["controllers"][qps["controller"]]
        can_lock = is_few & (setups["uses_mlcc"] | setups["telemetry"]) & links.rivalled(bulk)
        unsafe["only a few flows meet (see network.skip_few_flows)"] = can_lock
    if not is_asked_for:
        unsafe["Homa's priorities can starve single packets"] = links.may_starve(is_long)
    beside = links.beside_fluid(bulk & np.any(list(own_reasons.values()), axis=0), bulk, group)
    masks = [mask & ~beside if why in own_reasons else mask for why, mask in unsafe.items()]
    is_fluid = bulk & ~beside & ~np.isin(group, group[bulk & np.any(masks, axis=0)])
    chosen = np.flatnonzero(is_fluid)
    if links.data[chosen].nnz > MAX_STREAM_HOPS:
        return "there are too many queue pairs"
    try:
        if len(chosen):
            carries_packets = links.uses.T @ (on_fabric & ~is_fluid) > 0
            write_streams(plan, links.ways, chosen, needs.tick_ps(chosen), carries_packets)
            meeting = qps["job"][beside & np.isin(group, group[chosen])]
            world["job_progress"]["is_of_packets"][np.setdiff1d(meeting, qps["job"][chosen])] = True
    except graphlib.CycleError:
        return "routes form a cycle, in which PFC can deadlock"
    return next((why for why, mask in unsafe.items() if (mask & bulk).any()), None)


class _Links:
    """What the queue pairs meet on their ways."""

    def __init__(self, plan: Plan, on_fabric: Mask) -> None:
        self._plan = plan
        self._qps, self._ports = plan.world["qps"], plan.world["ports"]
        ways = self.ways = Ways(plan, np.flatnonzero(on_fabric))
        self.data, self._acks = ways.use(ways.data), ways.use(ways.acks)
        self.uses = self.data + self._acks
        network = plan.settings.network
        self._ack_share = max(1, network.ack_bytes) / network.payload_bytes
        self._rates_gbps = [rates * ways.width for _, rates in plan.rate_changes()]

    def crossing(self, ports: Mask) -> Mask:
        """The queue pairs that use any of these, or their pools."""
        pools = np.bincount(self.ways.pool_of, ports, len(ports))
        return self.uses @ pools > 0

    def groups(self, bulk: Mask) -> NDArray[np.int32]:
        """Those joined by shared links."""
        qps, ports = self.uses.nonzero()
        qps, ports = qps[bulk[qps]], ports[bulk[qps]]
        size = sum(self.uses.shape)
        graph = csr_array((np.ones(len(qps)), (qps, len(bulk) + ports)), (size, size))
        return csgraph.connected_components(graph, directed=False)[1][: len(bulk)]

    def unfit_for_packets(self, small: Mask) -> Mask:
        """Short messages that take much of a link are better off as fluid."""
        sizes = self._plan.world["transfers"]["size_bytes"]
        load = (self.data + self._ack_share * self._acks).T @ (
            per_second(self._plan, sizes) * small
        )
        is_loaded = load > LIGHT_LOAD * bytes_in(PS_PER_S, np.min(self._rates_gbps, axis=0))
        return is_loaded | self._cannot_mix

    @cached_property
    def _has_levels(self) -> Mask:
        return self._plan.world["controllers"]["sets_priorities"][self._qps["controller"]]

    @cached_property
    def _cannot_mix(self) -> Mask:
        """Per port. Packets and fluid can share only one plain queue."""
        is_special = self.data.T @ ((self._qps["buffering"] >= BOUNDED) | self._has_levels) > 0
        return is_special | (self._variety(self._qps["traffic_class"]) > 1) | (self.ways.width > 1)

    def beside_fluid(self, awkward: Mask, bulk: Mask, group: NDArray[np.int32]) -> Mask:
        """Those that can stay packets without holding their group, and the rest of their NICs'."""
        on_nic = self._plan.fabric.is_endpoint[self._plan.fabric.port_node]
        beside = bulk & (self.data @ (on_nic * (self.data.T @ awkward)) > 0)
        is_most = 2 * np.bincount(group, beside) > np.bincount(group, bulk)
        is_plain_flow = self._plan.world["transfers"]["until_acked"].any()
        cannot = beside & (self.crossing(self._cannot_mix) | is_most[group] | is_plain_flow)
        # Beside smooth fluid, INT shows packets too few small queues: their job was up to 7% fast.
        cannot |= bulk & self._plan.world["controllers"]["telemetry"][self._qps["controller"]]
        return beside & ~np.isin(group, group[cannot])

    def _variety(self, values: NDArray[np.int8] | Mask) -> NDArray[np.int64]:
        """Per port, how many different values its data has."""
        return np.sum([self.data.T @ (values == each) > 0 for each in np.unique(values)], axis=0)

    def tapped_or_lossy(self, tapped_links: Collection[int]) -> dict[str, Mask]:
        ports = self._ports
        is_tapped = np.isin(np.arange(len(ports)) // 2, list(tapped_links))
        loss = self.data @ np.bincount(self.ways.pool_of, ports["loss_rate"], len(ports))
        most_loss = RARE_LOSS * (self._qps["transport_kind"] == KINDS.index(go_back_n))
        return {
            "a link is tapped": self.crossing(is_tapped),
            "a link loses packets": loss > most_loss,
        }

    def unsafe(self, bulk: Mask) -> dict[str, Mask]:
        qps, ports, world = self._qps, self._ports, self._plan.world
        free_bytes = world["switches"]["shared_free_bytes"][ports["far_switch"]]
        threshold = in_python(pfc_threshold_bytes)(free_bytes, ports["threshold_shift"])
        rtt_bytes = bytes_in(longest_rtt_ps(self._plan), ports["rate_gbps"])
        is_small = (ports["far_switch"] != NONE) & (threshold < BUFFER_RTTS * rtt_bytes)
        by_acks = [self._ack_gbps(bulk, rates) > ACK_LOAD * rates for rates in self._rates_gbps]
        kinds = qps["traffic_class"] * 4 + qps["buffering"]
        is_mixed = self._variety(kinds) > self._variety(qps["traffic_class"])
        is_mixed |= self._variety(self._has_levels) > 1
        is_mixed |= (self.data.T @ self._has_levels > 0) & (self._variety(qps["traffic_class"]) > 1)
        return {
            "packets are spread over unlike ways": self.crossing(self.ways.is_irregular),
            "jobs share a queue but not its kind": self.crossing(is_mixed),
            "ACKs load a slow link": self.crossing(np.any(by_acks, axis=0)),
            "switch buffers are small": self.crossing(is_small) & (qps["buffering"] < BOUNDED),
        }

    def _ack_gbps(self, bulk: Mask, rates_gbps: NDArray[np.float64]) -> NDArray[np.float64]:
        """Per port. ACKs follow their data, taken to get an equal share of its fullest link."""
        crowding = self.data.multiply(self.data.T @ bulk / rates_gbps).max(axis=1).toarray()
        data_gbps = np.divide(1, crowding, np.zeros_like(crowding), where=bulk)
        return self._ack_share * self._acks.T @ data_gbps

    def may_starve(self, is_long: Mask) -> Mask:
        """Homa's granted bytes have one priority, but for MLCC or a receiver of several NICs."""
        plan, own = self._plan, np.flatnonzero(is_long & self._has_levels)
        connections = [plan.traffic.graph.connections[qp] for qp in own.tolist()]
        senders = Counter(
            dst for _, dst in {(each.src_node, each.dst_node) for each in connections}
        )
        found = plan.world["controllers"]["uses_mlcc"][self._qps["controller"]] & self._has_levels
        found[own] |= np.array([senders[each.dst_node] > 1 for each in connections], bool)
        return found

    def rivalled(self, bulk: Mask) -> Mask:
        """Whether its data crosses a port with another job's. Each plain flow is a job."""
        is_flows = self._plan.world["transfers"]["until_acked"].any()
        owners = np.arange(len(bulk)) if is_flows else self._qps["job"]
        owns = csr_array((bulk.astype(float), (owners, np.arange(len(bulk)))))
        is_shared = ((owns @ self.data) > 0).sum(axis=0) > 1
        return self.data @ is_shared > 0
