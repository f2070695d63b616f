"""Why a job is slower than it could be, from more runs of it alone.

Each part is the difference between two runs that differ in one thing:

    controller   its base controller against none, and its MLCC form or remedy against the base
    collisions   the fabric against one whose links between switches are too wide to fill
    rivals       what remains: the other jobs and the background traffic
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ccalgos.registry import load_controller
from testbed.experiments.runner.requests import Stages
from testbed.experiments.stages.baselines import Baselines, alone_key, lone_setups
from testbed.experiments.stages.run import run_whole
from testbed.experiments.stages.wide_fabric import may_collide, on_wide_fabric, widened
from testbed.scenario.arms import Arm
from testbed.scenario.jobs import Workload
from testbed.scenario.network import Network
from testbed.simulation.setup import Outcome, Setup

STAGE = "Splitting the lost time"
MOST_CHEAP_HOPS = 30_000_000  # of packets, in all jobs' runs alone
MOST_CHEAP_RANKS = 512  # of all jobs; beyond them, even fluid and planning take minutes
# The ideal run keeps these, and is otherwise lossless RoCE, which needs no controller.
_KEPT_KEYS = {
    *("payload_bytes", "header_bytes", "ack_bytes", "shortest_ack_bytes", "pause_bytes"),
    *("clock_ps", "ack_priority", "routing", "buffer_mib"),
}


@dataclass(frozen=True)
class _JobInRun:
    setup: Setup
    job: Workload
    together: Outcome
    isolated: Outcome  # alone, in the mode that it had among the others
    base: Outcome  # alone, in the mode of the runs that are made here
    lone: Setup  # gives `base`


def split_lost_time(
    ran: Sequence[tuple[Setup, Outcome]],
    alone: Baselines,
    by_run: Sequence[Baselines],
    at_any_cost: bool,
) -> Stages[pd.DataFrame | None]:
    """A row per iteration. None where the extra runs would take long."""
    by_run_jobs = [list(_jobs_in(*run, alone, own)) for run, own in zip(ran, by_run, strict=True)]
    most_hops = max(sum(_own_hops(each.base) for each in own) for own in by_run_jobs)
    ranks = sum(each.job.trace.world_size for each in by_run_jobs[0])
    if (most_hops > MOST_CHEAP_HOPS or ranks > MOST_CHEAP_RANKS) and not at_any_cost:
        return None
    jobs = [each for own in by_run_jobs for each in own]
    wanted = dict(_extra_runs(jobs))
    # Runs on one fabric follow each other, since what is known of it is kept only for the latest.
    in_order = sorted(wanted.items(), key=lambda item: item[1].fabric is ran[0][0].fabric)
    outcomes = yield from run_whole(STAGE, dict(in_order))
    parts = (_parts(each, index, outcomes) for index, each in enumerate(jobs))
    return pd.concat(parts, ignore_index=True)


def foreseen_runs(setups: Sequence[Setup]) -> list[Setup]:
    """Those that are needed whatever the other runs show."""
    return [
        _under_own_form(lone, setup, job)
        for setup in setups
        for job, lone in zip(setup.measured_jobs, lone_setups([setup]).values(), strict=True)
        if _needs_own_form(setup, job) and not setup.arm.remedy
    ]


def _jobs_in(
    setup: Setup, together: Outcome, alone: Baselines, isolated: Baselines
) -> Iterator[_JobInRun]:
    """Fluid serves a job alone even if it met its rivals as packets, unless fluid is in doubt."""
    keeps_mode = setup.arm.remedy or together.totals["rejected_by_audit"]
    lones = lone_setups([setup])
    for job in setup.measured_jobs:
        key = alone_key(setup, job)
        base, lone = alone[key], lones[key]
        if keeps_mode and (base is together or base is not isolated[key]):
            base, lone = isolated[key], replace(lone, fluid_qps=together.fluid_qps[job.name])
        yield _JobInRun(setup, job, together, isolated[key], base, lone)


def _own_hops(outcome: Outcome) -> int:
    audit = outcome.totals["audit"] or {"packet_hops": 0}
    return outcome.totals["data_packet_hops"] - audit["packet_hops"]


def _needs_own_form(setup: Setup, job: Workload) -> bool:
    """Whether the job runs under more than a base controller, and has rivals."""
    has_mlcc = job.spec.mlcc and (job.controller or setup.arm.controller).mlcc_variant
    return len(setup.jobs) > 1 and bool(has_mlcc or setup.arm.remedy)


def _under_own_form(lone: Setup, setup: Setup, job: Workload) -> Setup:
    """It keeps the share or the grid that a remedy gave it among the others."""
    return replace(lone, arm=setup.arm, jobs=[job], remedies=setup.remedies)


def _extra_runs(jobs: Sequence[_JobInRun]) -> Iterator[tuple[tuple[str, int], Setup]]:
    """By their kind and the job's index. The runner simulates equal ones once."""
    first = jobs[0].setup
    ranks = max(job.trace.world_size for job in first.measured_jobs)
    wide_fabric = cache(lambda: widened(first.fabric, ranks))
    no_controller = Arm("none", load_controller("none"))
    lossless = Network(**first.settings.network.model_dump(include=_KEPT_KEYS))
    for index, each in enumerate(jobs):
        lone = each.lone
        if _needs_own_form(each.setup, each.job):
            yield ("own form", index), _under_own_form(lone, each.setup, each.job)
        settings = lone.settings.model_copy(update={"network": lossless})
        ideal = replace(lone, arm=no_controller, settings=settings)
        if may_collide(lone, each.base):
            yield ("wide", index), on_wide_fabric(lone, wide_fabric())
            ideal = on_wide_fabric(ideal, wide_fabric())
        yield ("ideal", index), ideal


def _parts(
    each: _JobInRun, index: int, outcomes: Mapping[tuple[str, int], Outcome]
) -> pd.DataFrame:
    def times_s(outcome: Outcome) -> NDArray[np.float64]:
        rows = outcome.tables["iterations"]
        return rows["duration_s"].to_numpy()[rows["job"].to_numpy() == each.job.name]

    together_s, isolated_s, base_s = map(times_s, (each.together, each.isolated, each.base))
    wide_s, own_form_s, ideal_s = (
        times_s(outcomes.get((kind, index), each.base)) for kind in ("wide", "own form", "ideal")
    )
    form_cost_s = own_form_s - base_s if len(each.setup.jobs) > 1 else together_s - isolated_s
    columns = {
        "cc": each.setup.arm.name,
        "seed": each.setup.seed,
        "job": each.job.name,
        "iteration": np.arange(len(together_s)),
        "ideal_s": ideal_s + (isolated_s - base_s),  # in the mode of the run together
        "collisions_s": base_s - wide_s,
        "controller_s": wide_s - ideal_s + form_cost_s,
        "rivals_s": together_s - isolated_s - form_cost_s,
    }
    return pd.DataFrame(columns).round(12)  # the model counts picoseconds
