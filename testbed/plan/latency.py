"""How much of a job's time is spent waiting out latencies, which ticks would round."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.jit.longest_paths import longest_paths
from testbed.model.tables import SERVER_LINK
from testbed.plan.world import Plan
from testbed.units import PS_PER_S


def per_second(plan: Plan, amounts: NDArray[Any]) -> NDArray[np.float64]:
    """From an amount per transfer to each queue pair's, per second of its job running alone."""
    qps, transfers = plan.world["qps"], plan.world["transfers"]
    return np.bincount(transfers["qp"], amounts, len(qps)) / _pass_s(plan)


def waits_per_second(
    plan: Plan, counted: NDArray[np.bool_], tick_bytes: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Per counted queue pair, the latencies in a row: its own, or along its job's longest chain."""
    world = plan.world
    steps = _exposed_steps(plan, tick_bytes) * counted[world["transfers"]["qp"]]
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
    pass_s[flows["qp"]] = 8e-9 * flows["size_bytes"] / qps["flow"]["line_rate_gbps"][flows["qp"]]
    return np.maximum(pass_s, 1 / PS_PER_S)


def _exposed_steps(plan: Plan, tick_bytes: NDArray[np.float64]) -> NDArray[np.float64]:
    """Per transfer, how often it waits out a latency: once, or for each step of a tight ring."""
    world = plan.world
    transfers = world["transfers"]
    lead_bytes = transfers["lead_bytes"].copy()
    fed = np.flatnonzero(transfers["feeders"])
    feeders = transfers[world["feeds"][transfers["first_feeder"][fed]]]
    through_server = world["qps"]["carrier"][feeders["qp"]] == SERVER_LINK
    lead_bytes[fed] += feeders["lead_bytes"] * through_server
    is_tight = lead_bytes - transfers["slice_bytes"] < 2 * tick_bytes[transfers["qp"]]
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
