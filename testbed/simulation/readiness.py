"""What is settled before anything is simulated: that every run can start, and its mode."""

from collections.abc import Sequence

import numpy as np

from ccalgos.interface import MAX_HOPS
from testbed.fabric_facts import facts_of
from testbed.plan.networks import settled_network
from testbed.plan.queue_pairs import check_routing
from testbed.plan.workload import expected_bytes, least_packet_hops, packet_hops
from testbed.scenario.arms import parameter_overrides
from testbed.simulation.modes import Mode
from testbed.simulation.setup import Setup, plan_run

CHEAP_PACKET_HOPS = 10_000_000  # with the runs alone, a few seconds of one core


def check_runnable(setups: Sequence[Setup]) -> None:
    """Raise what would otherwise stop one of these runs only after others had been simulated."""
    planned_seeds = set()
    for setup in setups:
        fabric, settings = setup.fabric, setup.settings
        nic_rates_gbps = facts_of(fabric).rates_gbps[fabric.is_endpoint[fabric.port_node]]
        for controller in setup.controllers:
            check_routing(controller, settled_network(settings, fabric, controller))
            for rate_gbps in np.unique(nic_rates_gbps).tolist():
                controller.params(rate_gbps, parameter_overrides(settings, controller))
        # Only the routes tell whether a path has too many switches for INT.
        has_telemetry = any(each.signals.telemetry for each in setup.controllers)
        if has_telemetry and setup.seed not in planned_seeds and _may_have_long_paths(setup):
            planned_seeds.add(setup.seed)
            plan_run(setup, fabric)
    for setup in setups:
        setup.compile()


def _may_have_long_paths(setup: Setup) -> bool:
    fails = any(event.rate_gbps is None for event in setup.settings.link_events)
    return fails or facts_of(setup.fabric).router.most_switches() > MAX_HOPS


def settled_mode(setup: Setup) -> Mode:
    """The default uses packets wherever they are cheap. One run decides for a whole comparison."""
    if setup.mode is not Mode.DEFAULT:
        return setup.mode
    if least_packet_hops(setup.jobs, setup.fabric, setup.settings) > CHEAP_PACKET_HOPS:
        return Mode.DEFAULT  # planning a large run takes long
    plan = plan_run(setup, setup.fabric)
    is_cheap = packet_hops(plan, expected_bytes(plan)) <= CHEAP_PACKET_HOPS
    return Mode.EXACT if is_cheap else Mode.DEFAULT
