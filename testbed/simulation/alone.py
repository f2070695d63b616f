"""Each job alone on the fabric: the baseline of its slowdown, and CASSINI's profile of it."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from testbed.cassini.profiles import profiling_run, read_profile
from testbed.cassini.shifts import Profile
from testbed.scenario.arms import Arm
from testbed.scenario.jobs import Workload
from testbed.simulation.batch import simulate_all
from testbed.simulation.run import Outcome, Setup

AloneKey = tuple[str, int, str]  # base controller, seed, job
Alone = dict[AloneKey, Outcome]
Baselines = Mapping[AloneKey, Outcome]
Profiles = Mapping[AloneKey, Profile]
Key = TypeVar("Key")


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


def like_for_like(
    runs: Sequence[tuple[Setup, Outcome]],
    alone: Alone,
    time_alone: Callable[[Mapping[Any, Setup]], Mapping[Any, Outcome]],
) -> Sequence[Baselines]:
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
    again = time_alone({key: lone for wanted in by_run for key, lone in wanted.items()})
    return [ChainMap({key: again[key, fluid] for key, fluid in own}, alone) for own in by_run]


def run_alone(
    wanted: Mapping[Key, Setup], processes: int | None, on_progress: Callable[[float], None]
) -> dict[Key, Outcome]:
    outcomes = simulate_all(list(wanted.values()), processes, on_progress)
    if not all(outcome and outcome.totals["finished"] for outcome in outcomes):
        raise KeyboardInterrupt
    return {key: outcome for key, outcome in zip(wanted, outcomes, strict=True) if outcome}


def profile_alone(
    setups: Sequence[Setup], processes: int | None, on_progress: Callable[[float], None]
) -> Profiles:
    wanted = {key: profiling_run(lone) for key, lone in lone_setups(setups).items()}
    outcomes = run_alone(wanted, processes, on_progress)
    return {key: read_profile(key[2], outcome) for key, outcome in outcomes.items()}


def profiles_of(setup: Setup, profiles: Profiles) -> list[Profile]:
    return [profiles[alone_key(setup, job)] for job in setup.measured_jobs]


def isolated_times_s(setup: Setup, alone: Baselines) -> dict[str, NDArray[np.float64]]:
    """By job, for those that have run alone."""
    return {
        job.name: alone[key].tables["iterations"]["duration_s"].to_numpy()
        for job in setup.measured_jobs
        if (key := alone_key(setup, job)) in alone
    }
