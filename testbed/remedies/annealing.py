"""MLCC's annealing: now and then, a slowed job waits a random part of an iteration."""

from typing import Any

import numpy as np

from ccalgos.mlcc import annealing_probability
from testbed.remedies.interface import JobsAlone, Remedy
from testbed.simulation.driver import Driver
from testbed.simulation.setup import Setup
from testbed.units import PS_PER_S, PS_PER_US


class Annealing(Remedy):
    """It has no suffix: the parameter mlcc.annealing turns it on."""

    title = "annealing"

    def __init__(self, setup: Setup, alone: JobsAlone) -> None:
        self._isolated_s, self._seed = alone.mean_iteration_s, setup.seed

    @classmethod
    def applies_to(cls, setup: Setup) -> bool:
        used = (controller.mlcc_params(setup.settings.mlcc) for controller in setup.controllers)
        return any(params and params.annealing for params in used)

    def attach(self, driver: Driver) -> None:
        tenants, jobs = driver.plan.traffic.tenants, driver.plan.world["jobs"]
        round_start_ps = [tenant.start_ps for tenant in tenants]

        def consider(job: int, row: Any) -> None:
            tenant, done = tenants[job], int(row["iteration"]) + 1
            params = tenant.mlcc
            if not (params and params.annealing and tenant.name in self._isolated_s):
                return
            if done % params.annealing_every:
                return
            now_ps, ideal_ps = int(row["finished_ps"]), self._isolated_s[tenant.name] * PS_PER_S
            mean_ps = (now_ps - round_start_ps[job]) / params.annealing_every
            round_start_ps[job] = now_ps
            times_us = np.array([ideal_ps, mean_ps, now_ps - tenant.start_ps]) / PS_PER_US
            chance, share = np.random.default_rng([self._seed, tenant.number, 2, done]).random(2)
            if chance < annealing_probability(params, *times_us):
                # Faster ranks have begun the next iteration, so all wait before the one after it.
                jobs[job]["delayed_iteration"], jobs[job]["delay_ps"] = done + 1, share * ideal_ps

        driver.on_iteration.append(consider)
