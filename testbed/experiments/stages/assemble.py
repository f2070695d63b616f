"""The outcomes of an experiment's runs, joined into one set of results."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from testbed.analysis.notes import explain
from testbed.experiments.stages.baselines import Baselines, isolated_times_s
from testbed.results.inputs import Input
from testbed.results.jobs import JobTimes, job_table
from testbed.results.tables import ITERATION_COLUMNS, ITERATION_KEY, Results
from testbed.results.versions import versions
from testbed.scenario.jobs import Workload
from testbed.scenario.schema import Scenario
from testbed.simulation.modes import Mode
from testbed.simulation.setup import Outcome, Setup
from testbed.units import PS_PER_MS, PS_PER_S


def assemble(
    setups: Sequence[Setup],
    ran: Sequence[tuple[Setup, Outcome]],
    baselines: Sequence[Baselines],
    inputs: tuple[Input, ...],
    asked: Mode,
    interrupted: bool,
    lost_time: pd.DataFrame | None = None,
) -> Results:
    """`ran` holds those of `setups` that began, and `baselines` the jobs alone for each."""
    parts = [_tables_of(*run, alone) for run, alone in zip(ran, baselines, strict=True)]
    placed = {setup.seed: setup.jobs for setup in setups}
    jobs = [described(job, placed) for job in setups[0].measured_jobs]
    return joined(setups, ran, parts, jobs, inputs, asked, interrupted, lost_time)


def joined(
    setups: Sequence[Setup],
    ran: Sequence[tuple[Setup, Outcome]],
    parts: Sequence[Mapping[str, pd.DataFrame]],
    jobs: list[dict[str, Any]],
    inputs: tuple[Input, ...],
    asked: Mode,
    interrupted: bool,
    lost_time: pd.DataFrame | None = None,
) -> Results:
    """`parts` has the tables of each run that began."""
    parts = [
        {
            name: table.assign(cc=setup.arm.name, seed=setup.seed)[["cc", "seed", *table]]
            for name, table in part.items()
        }
        for (setup, _), part in zip(ran, parts, strict=True)
    ]
    tables = {
        name: pd.concat([part[name] for part in parts if name in part], ignore_index=True)
        for name in dict.fromkeys(name for part in parts for name in part)
    }
    rows = tables["iterations"]
    tables["iterations"] = rows[ITERATION_COLUMNS]
    tables["breakdown"] = rows[[*ITERATION_KEY, *rows.columns.drop(ITERATION_COLUMNS)]]
    if lost_time is not None:
        tables["lost_time"] = lost_time
    scenario = setups[0].settings
    assert isinstance(scenario, Scenario)
    summary = {
        "name": scenario.name,
        **summary_of_runs(setups, ran, asked, interrupted),
        "jobs": jobs,
    }
    results = Results(scenario, summary, tables, inputs)
    # A limit on bytes in flight moves shares at once, so MLCC's need for time does not apply.
    forms = (setup.arm.controller.mlcc_params(setup.settings.mlcc) for setup in setups)
    uses_mlcc = any(form and not form.flight_bdps for form in forms)
    summary["notes"] = list(explain(results, uses_mlcc))
    return results


def summary_of_runs(
    setups: Sequence[Setup], ran: Sequence[tuple[Setup, Outcome]], asked: Mode, interrupted: bool
) -> dict[str, Any]:
    """The keys of summary.json that jobs and plain flows have in common."""
    return {
        "runs": [outcome.totals for _, outcome in ran],
        "controllers": list(dict.fromkeys(setup.arm.name for setup in setups)),
        "seeds": list(dict.fromkeys(setup.seed for setup in setups)),
        "engine": setups[0].engine,
        "exact": asked is Mode.EXACT,
        "fast_forward": asked is Mode.FAST_FORWARD,
        "prepared": bool(setups[0].prepare),
        "interrupted": interrupted,
        "versions": versions(),
    }


def losses(job: Workload, count: int) -> Any:
    """The captured loss after each iteration. It says nothing of later passes through the trace."""
    captured = np.array(job.trace.metrics.get("loss", ()), float)[job.trace.startup_iterations :]
    return np.append(captured, np.full(count, np.nan))[:count]


def _tables_of(setup: Setup, outcome: Outcome, alone: Baselines) -> dict[str, pd.DataFrame]:
    tables = dict(outcome.tables)
    rows, isolated_s = tables["iterations"], isolated_times_s(setup, alone)
    counts = rows["job"].value_counts()
    done = [(job, int(counts.get(job.name, 0))) for job in setup.measured_jobs]
    tables["iterations"] = rows.assign(
        isolated_s=np.concatenate([isolated_s[job.name][:count] for job, count in done]),
        loss=np.concatenate([losses(job, count) for job, count in done]),
    )
    for remedy in setup.remedies:
        tables |= remedy.tables(setup, outcome)
    return tables | {"jobs": _job_table(setup, rows)}


def _job_table(setup: Setup, rows: pd.DataFrame) -> pd.DataFrame:
    """With no scheduler, a job starts when it arrives."""
    keys = zip(rows["job"], rows["iteration"] + 1, strict=True)
    ends_s = dict(zip(keys, rows["start_s"] + rows["duration_s"], strict=True))
    times = []
    for job in setup.measured_jobs:
        start_s = round(job.start_ms * PS_PER_MS) / PS_PER_S
        end_s = ends_s.get((job.name, job.iterations), np.nan)
        times.append(JobTimes(job.name, start_s, start_s, end_s, job.iterations, job.gpus))
    return job_table(times, setup.fabric.server_of)


def described(job: Workload, placed: Mapping[int, Sequence[Workload]]) -> dict[str, Any]:
    trace = job.trace
    return {
        "name": job.name,
        "trace": job.spec.trace,
        "ranks": trace.world_size,
        "iterations": job.iterations,
        "trace_iterations": trace.iterations - trace.startup_iterations,
        "origin": trace.origin,
        "transforms": list(trace.transforms),
        "trace_notes": list(trace.notes),
        "gpus": {str(seed): list(jobs[job.number].gpus) for seed, jobs in placed.items()},
    }
