"""Moments in the life of a cluster in which no job is slowed, each frozen as an ordinary run."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from testbed.cluster.arrivals import Arrival, mean_gap_s, poisson_arrivals
from testbed.cluster.scheduler import Gpus, Scheduler
from testbed.cluster.setups import ClusterSetup
from testbed.scenario.jobs import Workload
from testbed.units import PS_PER_MS, PS_PER_S

SETTLING_LIFETIMES = 10  # of the longest template, from an empty cluster until the snapshot
LATEST_START_SHARE = 0.1  # of a snapshot, so that all jobs run well before the warm-up ends


@dataclass(frozen=True)
class Snapshot:
    running: list[tuple[Arrival, Gpus]]
    queued: int


def take_snapshot(
    setup: ClusterSetup, iteration_s: Sequence[float], load: float, seed: int
) -> Snapshot:
    """Each seed has arrivals of its own, so snapshots are independent of each other."""
    cluster, templates = setup.cluster.model_copy(update={"load": load}), setup.jobs
    gap_s = mean_gap_s(cluster, templates, iteration_s, len(setup.fabric.endpoints))
    lifetimes_s = np.multiply(iteration_s, [template.iterations for template in templates])
    end_s = SETTLING_LIFETIMES * lifetimes_s.max()
    expected = end_s / gap_s
    count = math.ceil(expected + 10 * math.sqrt(expected) + 10)  # all but sure to pass the end
    scheduler, running = Scheduler(cluster, setup.fabric, templates, seed), dict[Arrival, Gpus]()
    events = [
        (job.arrival_ps / PS_PER_S, job.number, job)
        for job in poisson_arrivals(cluster, templates, gap_s, count, seed)
    ]
    while events and events[0][0] <= end_s:
        now_s, _, job = heapq.heappop(events)
        if job in running:
            scheduler.release(running.pop(job))
        else:
            scheduler.submit(job)
        for job, gpus in scheduler.admit():
            running[job] = gpus
            left_s = now_s + job.iterations * iteration_s[job.template]
            heapq.heappush(events, (left_s, job.number, job))
    return Snapshot(list(running.items()), scheduler.queued)


def frozen_jobs(
    setup: ClusterSetup, snapshot: Snapshot, iteration_s: Sequence[float], seconds: float, seed: int
) -> list[Workload]:
    """Those that span servers. They start at random, within one iteration, and none leaves."""
    jobs: list[Workload] = []
    for job, gpus in snapshot.running:
        if len({setup.fabric.server_of[gpu] for gpu in gpus}) == 1:
            continue
        template, period_s = setup.jobs[job.template], iteration_s[job.template]
        phase = np.random.default_rng([seed, job.number]).random()
        frozen = replace(
            template,
            number=job.number,
            name=job.name,
            spec=template.spec.model_copy(update={"leaves": False}),
            iterations=max(1, round(seconds / period_s)),
            gpus=gpus,
            start_ms=phase * min(period_s, LATEST_START_SHARE * seconds) * PS_PER_S / PS_PER_MS,
        )
        jobs.append(frozen)
    return jobs
