"""How much of a job's time is spent waiting out latencies, and so how short a tick must be."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.collectives.messages import SLICE_BYTES
from testbed.jit.longest_paths import longest_paths
from testbed.model.tables import NEVER, SERVER_LINK
from testbed.plan.fluid.ways import Steps, Ways
from testbed.plan.world import Plan
from testbed.units import PS_PER_BYTE_AT_1_GBPS, PS_PER_S, PS_PER_US, bytes_in, seconds_to_send

TIMING_SHARE = 0.005  # of an iteration, that late notice of its messages may add
# Of an iteration, spent crossing the fabric. Fluid reaches all of a path's ports at once, which
# changes how messages shorter than a round trip collide.
MOST_LATENCY_SHARE = 0.05
TICKS_PER_PHASE_GAP = 3  # MLCC must be able to tell a phase's end from the time between two batches
LEAST_TICK_PACKETS = 2  # below this, packets would be the faster
MOST_TICKS_PER_RTT = 8


def longest_rtt_ps(plan: Plan) -> int:
    return max(1, round(plan.world["qps"]["flow"]["max_base_rtt_us"][0] * PS_PER_US))


def phase_gap_ps(plan: Plan) -> NDArray[np.float64]:
    """Per queue pair, the silence that MLCC would take for the end of a phase."""
    setups = plan.world["controllers"]
    infers_phases = setups["uses_mlcc"] & ~setups["mlcc"]["oracle"]
    gaps_ps = np.where(infers_phases, setups["mlcc"]["phase_gap_us"] * PS_PER_US, np.inf)
    return gaps_ps[plan.world["qps"]["controller"]]


def one_way_ps(plan: Plan, steps: Steps) -> NDArray[Any]:
    """Per queue pair, from its NIC's sending a message's last byte to that byte's arrival."""
    world = plan.world
    ports = world["ports"][["rate_gbps", "delay_ps"]][world["hops"]["port"][steps.hops]]
    header_bytes = world["controllers"]["header_bytes"][world["qps"]["controller"][steps.qps]]
    sending_ps = (plan.settings.network.payload_bytes + header_bytes) * PS_PER_BYTE_AT_1_GBPS
    hop_ps = (steps.depths > 0) * sending_ps / ports["rate_gbps"]
    return np.bincount(steps.qps, hop_ps + ports["delay_ps"], len(world["qps"]))


class TickNeeds:
    """The tick that each queue pair needs.

    A message on a path shorter than a tick can arrive before the tick ends and is worked out.
    Whatever waits for it then starts late.
    """

    def __init__(self, plan: Plan, counted: NDArray[np.bool_], ways: Ways) -> None:
        rtt_ps, rates_gbps = longest_rtt_ps(plan), plan.world["qps"]["flow"]["line_rate_gbps"]
        waits = waits_per_second(plan, counted, bytes_in(rtt_ps, rates_gbps))
        waits *= (
            plan.world["jobs"]["measured"][plan.world["qps"]["job"]] > 0
        )  # not the background's
        allowed_late_ps = TIMING_SHARE * PS_PER_S / np.maximum(waits, 1e-9)
        transfers, held_ps = plan.world["transfers"], np.full(len(counted), NEVER)
        np.minimum.at(held_ps, transfers["qp"], transfers["delay_ps"])
        for_latency_ps = one_way_ps(plan, ways.first) + held_ps + 2 * allowed_late_ps
        longest_ps = np.minimum(for_latency_ps, phase_gap_ps(plan) / TICKS_PER_PHASE_GAP)
        self._rtt_ps, self._parts = rtt_ps, np.ceil(rtt_ps / np.minimum(rtt_ps, longest_ps))
        tick_packets = (
            bytes_in(rtt_ps / self._parts, rates_gbps) / plan.settings.network.payload_bytes
        )
        is_too_short = (self._parts > MOST_TICKS_PER_RTT) | (tick_packets < LEAST_TICK_PACKETS)
        # Queues and rings are followed poorly once a tick carries more than a ring's slice.
        slices = bytes_in(rtt_ps, rates_gbps) / SLICE_BYTES
        self._parts_for_bytes = np.minimum(MOST_TICKS_PER_RTT, slices)
        is_latency_bound = waits * rtt_ps / 2 / PS_PER_S > MOST_LATENCY_SHARE
        is_hurried = (is_too_short & (self._parts > 1)) | is_latency_bound
        # A job's time sums many messages, but each plain flow's time is a result of its own.
        self.needs_packets: NDArray[np.bool_] = is_hurried & transfers["until_acked"].any()
        self.needs_packets |= phase_gap_ps(plan) * MOST_TICKS_PER_RTT < TICKS_PER_PHASE_GAP * rtt_ps
        most_parts = np.floor(tick_packets * self._parts / LEAST_TICK_PACKETS)
        self._parts = np.minimum(self._parts, np.clip(most_parts, 1, MOST_TICKS_PER_RTT))

    def tick_ps(self, chosen: NDArray[np.intp]) -> int:
        """The fabric's longest round trip, or the largest part of it that suits all these."""
        parts = np.maximum(self._parts, self._parts_for_bytes)[chosen].max()
        return max(1, round(self._rtt_ps / parts))


def per_second(plan: Plan, amounts: NDArray[Any]) -> NDArray[np.float64]:
    """From an amount per transfer to each queue pair's, per second of its job running alone."""
    qps, transfers = plan.world["qps"], plan.world["transfers"]
    return np.bincount(transfers["qp"], amounts, len(qps)) / _pass_s(plan)


def waits_per_second(
    plan: Plan, counted: NDArray[np.bool_], rtt_bytes: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Per counted queue pair, the latencies in a row: its own, or along its job's longest chain."""
    world = plan.world
    steps = _exposed_steps(plan, rtt_bytes) * counted[world["transfers"]["qp"]]
    if not steps.any():
        return np.zeros(len(counted))
    chains = _longest_chains(plan, steps)[world["qps"]["job"]] / _pass_s(plan)
    return np.maximum(per_second(plan, steps), chains) * counted


def _pass_s(plan: Plan) -> NDArray[np.float64]:
    """Per queue pair, one pass through its job's trace."""
    world = plan.world
    qps, transfers = world["qps"], world["transfers"]
    pass_s = (plan.iteration_s() * world["jobs"]["cycle"])[qps["job"]]
    flows = transfers[transfers["until_acked"]]  # each is judged by its own time
    pass_s[flows["qp"]] = seconds_to_send(
        flows["size_bytes"], qps["flow"]["line_rate_gbps"][flows["qp"]]
    )
    return np.maximum(pass_s, 1 / PS_PER_S)


def nic_shares(plan: Plan) -> NDArray[np.float64]:
    """Per queue pair, its part of what its job sends by one NIC to one peer."""
    channels = np.array([tenant.channels_per_nic for tenant in plan.traffic.tenants])
    return 1 / channels[plan.world["qps"]["job"]]


def _exposed_steps(plan: Plan, rtt_bytes: NDArray[np.float64]) -> NDArray[np.float64]:
    """Per transfer, how often it waits out a latency: once, or for each step of a tight ring."""
    world = plan.world
    transfers = world["transfers"]
    lead_bytes = transfers["lead_bytes"].copy()
    fed = np.flatnonzero(transfers["feeders"])
    feeders = transfers[world["feeds"][transfers["first_feeder"][fed]]]
    through_server = world["qps"]["carrier"][feeders["qp"]] == SERVER_LINK
    lead_bytes[fed] += feeders["lead_bytes"] * through_server
    qps = transfers["qp"]
    is_tight = lead_bytes - transfers["slice_bytes"] < 2 * (rtt_bytes * nic_shares(plan))[qps]
    ring_steps = transfers["size_bytes"] / np.maximum(1, lead_bytes)
    return np.where(is_tight & (lead_bytes > 0), ring_steps, 1)


def _longest_chains(plan: Plan, steps: NDArray[np.float64]) -> NDArray[np.float64]:
    """Per job, the most steps that follow one another in a pass, as in a broadcast or pipeline."""
    world = plan.world
    tasks, edges, transfers = world["tasks"], world["edges"], world["transfers"]
    waiting = np.repeat(np.arange(len(tasks)), tasks["inputs"] + tasks["watched"])
    fed = np.repeat(np.arange(len(transfers)), transfers["feeders"])
    feeders = world["feeds"][: len(fed)]
    same_pass, no_lead = edges["tokens"] == 0, transfers["lead_bytes"][fed] == 0
    lengths = longest_paths(
        np.append(edges["source"][same_pass], transfers["task"][feeders[no_lead]]),
        np.append(waiting[same_pass], transfers["task"][fed[no_lead]]),
        np.bincount(transfers["task"], steps, len(tasks)),
    )
    longest = np.zeros(len(world["jobs"]))
    np.maximum.at(longest, tasks["job"], lengths)
    return longest
