"""The outcomes of an experiment's runs, joined into one set of results."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from testbed.cassini.profiles import score_table, shift_table
from testbed.results.inputs import Input
from testbed.results.tables import ITERATION_COLUMNS, ITERATION_KEY, Results
from testbed.results.versions import versions
from testbed.scenario.jobs import Workload
from testbed.scenario.schema import Scenario
from testbed.simulation.alone import Baselines, Profiles, isolated_times_s, profiles_of
from testbed.simulation.run import Outcome, Setup


def assemble(
    setups: Sequence[Setup],
    ran: Sequence[tuple[Setup, Outcome]],
    baselines: Sequence[Baselines],
    profiles: Profiles,
    inputs: tuple[Input, ...],
) -> Results:
    """`ran` holds those of `setups` that began, and `baselines` the jobs alone for each."""
    parts = [_labelled(*run, alone, profiles) for run, alone in zip(ran, baselines, strict=True)]
    tables = {
        name: pd.concat([part[name] for part in parts if name in part], ignore_index=True)
        for name in dict.fromkeys(name for part in parts for name in part)
    }
    rows = tables["iterations"]
    tables["iterations"] = rows[ITERATION_COLUMNS]
    tables["breakdown"] = rows[[*ITERATION_KEY, *rows.columns.drop(ITERATION_COLUMNS)]]
    scenario = setups[0].settings
    assert isinstance(scenario, Scenario)
    placed = {setup.seed: setup.jobs for setup in setups}
    summary = {
        "name": scenario.name,
        "runs": [outcome.totals for _, outcome in ran],
        "controllers": list(dict.fromkeys(setup.arm.name for setup in setups)),
        "seeds": list(placed),
        "engine": setups[0].engine,
        "prepared": bool(setups[0].prepare),
        "jobs": [_describe(job, placed) for job in setups[0].measured_jobs],
        "versions": versions(),
    }
    return Results(scenario, summary, tables, inputs)


def _losses(job: Workload, count: int) -> Any:
    """The captured loss after each iteration. It says nothing of later passes through the trace."""
    captured = np.array(job.trace.metrics.get("loss", ()), float)[job.trace.startup_iterations :]
    return np.append(captured, np.full(count, np.nan))[:count]


def _labelled(
    setup: Setup, outcome: Outcome, alone: Baselines, profiles: Profiles
) -> dict[str, pd.DataFrame]:
    tables = dict(outcome.tables)
    rows, isolated_s = tables["iterations"], isolated_times_s(setup, alone)
    counts = rows["job"].value_counts()
    done = [(job, int(counts.get(job.name, 0))) for job in setup.measured_jobs]
    tables["iterations"] = rows.assign(
        isolated_s=np.concatenate([isolated_s[job.name][:count] for job, count in done]),
        loss=np.concatenate([_losses(job, count) for job, count in done]),
    )
    if setup.arm.remedy == "cassini":
        tables["compatibility"] = score_table(profiles_of(setup, profiles), setup.fabric)
        tables["shifts"] = shift_table(profiles_of(setup, profiles), setup.slots, rows)
    return {
        name: table.assign(cc=setup.arm.name, seed=setup.seed)[["cc", "seed", *table]]
        for name, table in tables.items()
    }


def _describe(job: Workload, placed: Mapping[int, Sequence[Workload]]) -> dict[str, Any]:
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
