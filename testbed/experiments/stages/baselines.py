"""Each job alone on the fabric: the baseline of its slowdown, and what remedies learn from it."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from testbed.experiments.runner.requests import Stages
from testbed.experiments.stages.run import run_whole
from testbed.remedies.interface import JobsAlone, Remedy
from testbed.remedies.registry import all_remedies
from testbed.scenario.arms import Arm
from testbed.scenario.jobs import Workload
from testbed.simulation.setup import Outcome, Setup

STAGE = "alone"

AloneKey = tuple[str, int, str]  # base controller, seed, job
Baselines = Mapping[AloneKey, Outcome]


def alone_key(setup: Setup, job: Workload) -> AloneKey:
    return (job.controller or setup.arm.controller).base_name, setup.seed, job.name


def is_own_baseline(setup: Setup) -> bool:
    """One job under a plain controller need not run twice."""
    controller = setup.jobs[0].controller or setup.arm.controller
    return len(setup.jobs) == 1 and not (controller.mlcc_variant or setup.arm.remedy)


def lone_setups(setups: Iterable[Setup]) -> dict[AloneKey, Setup]:
    """Each job once per base controller and seed. The loops agree, so the faster one serves."""
    wanted = {}
    for setup in setups:
        settings = setup.settings.unrecorded()
        for job in setup.measured_jobs:
            base = Arm("", job.controller or setup.arm.controller).base
            lone = [replace(job, controller=None)]
            wanted[alone_key(setup, job)] = Setup(
                settings, setup.fabric, base, setup.seed, "native", setup.mode, lone
            )
    return wanted


def baseline_runs(setups: Iterable[Setup]) -> dict[AloneKey, Setup]:
    return lone_setups(setup for setup in setups if setup.prepare or not is_own_baseline(setup))


def profiling_runs(setups: Iterable[Setup], remedy: type[Remedy]) -> dict[AloneKey, Setup]:
    wanted = {key: remedy.profiling_run(lone) for key, lone in lone_setups(setups).items()}
    return {key: setup for key, setup in wanted.items() if setup}


def foreseen_lone_runs(setups: Sequence[Setup]) -> list[Setup]:
    """Those that `setups` need whatever their outcomes."""
    batches = [profiling_runs(filter(each.applies_to, setups), each) for each in all_remedies()]
    return [lone for batch in (baseline_runs(setups), *batches) for lone in batch.values()]


def profile_alone(setups: Iterable[Setup], remedy: type[Remedy]) -> Stages[Baselines]:
    return (yield from run_whole(f"Profiling for {remedy.title}", profiling_runs(setups, remedy)))


def with_remedies(setups: Sequence[Setup], alone: Baselines) -> Stages[list[Setup]]:
    profiled = {}
    for remedy in all_remedies():
        profiled[remedy] = yield from profile_alone(filter(remedy.applies_to, setups), remedy)

    def remedies_for(setup: Setup) -> list[Remedy]:
        means_s = {
            job: float(times.mean()) for job, times in isolated_times_s(setup, alone).items()
        }
        return [
            remedy(setup, JobsAlone(means_s, by_job(setup, outcomes)))
            for remedy, outcomes in profiled.items()
            if remedy.applies_to(setup)
        ]

    return [replace(setup, remedies=remedies_for(setup)) for setup in setups]


def like_for_like(
    runs: Sequence[tuple[Setup, Outcome]], alone: Baselines
) -> Stages[Sequence[Baselines]]:
    """Per run, its jobs alone with the same queue pairs fast-forwarded as among the others.

    Otherwise their slowdown would include the difference between the two modes.
    """
    by_run = [
        {
            (key, fluid): replace(lone, fluid_qps=fluid)
            for key, lone in lone_setups([setup]).items()
            if not alone[key].fluid_qps[key[2]] <= (fluid := outcome.fluid_qps[key[2]])
        }
        for setup, outcome in runs
    ]
    again = yield from run_whole(STAGE, {key: lone for own in by_run for key, lone in own.items()})
    shared = dict(alone)
    return [ChainMap({key: again[key, fluid] for key, fluid in own}, shared) for own in by_run]


def by_job(setup: Setup, alone: Baselines) -> dict[str, Outcome]:
    """For those of its jobs that have run alone."""
    keys = {job.name: alone_key(setup, job) for job in setup.measured_jobs}
    return {name: alone[key] for name, key in keys.items() if key in alone}


def isolated_times_s(setup: Setup, alone: Baselines) -> dict[str, NDArray[np.float64]]:
    return {
        name: outcome.tables["iterations"]["duration_s"].to_numpy()
        for name, outcome in by_job(setup, alone).items()
    }
