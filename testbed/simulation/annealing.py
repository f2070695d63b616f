"""MLCC's annealing: now and then, a slowed job waits a random part of an iteration."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ccalgos.mlcc import annealing_probability
from testbed.simulation.driver import Driver
from testbed.units import PS_PER_S, PS_PER_US


def anneal(driver: Driver, isolated_s: Mapping[str, float], seed: int) -> None:
    tenants, jobs = driver.plan.traffic.tenants, driver.plan.world["jobs"]
    round_start_ps = [tenant.start_ps for tenant in tenants]

    def consider(job: int, row: Any) -> None:
        tenant, done = tenants[job], int(row["iteration"]) + 1
        params = tenant.mlcc
        if not (params and params.annealing and tenant.name in isolated_s):
            return
        if done % params.annealing_every:
            return
        now_ps, ideal_ps = int(row["finished_ps"]), isolated_s[tenant.name] * PS_PER_S
        mean_ps = (now_ps - round_start_ps[job]) / params.annealing_every
        round_start_ps[job] = now_ps
        times_us = np.array([ideal_ps, mean_ps, now_ps - tenant.start_ps]) / PS_PER_US
        chance, share = np.random.default_rng([seed, tenant.number, 2, done]).random(2)
        if chance < annealing_probability(params, *times_us):
            # Faster ranks have begun the next iteration, so all wait before the one after it.
            jobs[job]["delayed_iteration"], jobs[job]["delay_ps"] = done + 1, share * ideal_ps

    driver.on_iteration.append(consider)
