"""Replay jobs under several controllers and seeds, each beside the same jobs alone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from testbed.analysis.notes import explain
from testbed.cassini.profiles import score_table
from testbed.cassini.shifts import choose_slots
from testbed.errors import ScenarioError
from testbed.results.assembly import assemble
from testbed.results.inputs import InputReader
from testbed.results.tables import Results
from testbed.scenario.arms import check_parameters, controller_names, load_arm
from testbed.scenario.jobs import load_jobs, place
from testbed.scenario.loading import Source, load_scenario
from testbed.scenario.overrides import with_given, with_run_options
from testbed.scenario.schema import Scenario, Settings
from testbed.simulation.alone import (
    Alone,
    Baselines,
    Profiles,
    alone_key,
    is_own_baseline,
    isolated_times_s,
    like_for_like,
    lone_setups,
    profile_alone,
    profiles_of,
    run_alone,
)
from testbed.simulation.batch import Progress, simulate_all
from testbed.simulation.engine_choice import choose_engine
from testbed.simulation.modes import asked_mode, audit_for
from testbed.simulation.pcap import tapped_ports
from testbed.simulation.readiness import check_runnable, settled_mode
from testbed.simulation.run import Prepare, Setup

DEFAULT_CONTROLLERS = ("dcqcn", "dcqcn+mlcc", "timely", "timely+mlcc", "hpcc", "hpcc+mlcc")
MAX_SEEDS = 1000


def replay(scenario: Source, cc: str | None = None, **options: Any) -> Results:
    """Run a scenario under one controller, by default its own. Options are `compare`'s."""
    loaded = load_scenario(scenario, options.pop("overrides", None))
    return compare(loaded, [cc or loaded.controller], **options)


def compare(
    scenario: Source,
    cc: str | Sequence[str] = DEFAULT_CONTROLLERS,
    *,
    seeds: int = 1,
    seed: int | None = None,
    iterations: int | None = None,
    warmup: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    engine: str | None = None,
    exact: bool = False,
    fast_forward: bool = False,
    check: bool = False,
    processes: int | None = None,
    prepare: Prepare | None = None,
    pcap_folder: Path | None = None,
    isolated: Alone | None = None,
    progress: Progress = lambda stage, share: None,
) -> Results:
    """Run a scenario under each controller, for `seeds` seeds from `seed` up.

    `overrides` maps dotted scenario keys to values, as `--set` does. `prepare(network)` gets each
    run's ns-3 network before it starts. After Ctrl-C, the results hold the finished iterations.
    An empty `isolated` is filled with the runs of the jobs alone; a filled one stands for them.
    `check` adds the table "check": a longer audit of the first seed, job by job.
    """
    loaded = load_scenario(scenario, with_run_options(overrides, seed, iterations, warmup))
    if not 1 <= seeds <= MAX_SEEDS:
        raise ScenarioError(f"--seeds must be from 1 to {MAX_SEEDS}")
    asked = asked_mode(exact, fast_forward)
    names = controller_names(cc)
    reader = InputReader([loaded], names)
    arms = [load_arm(name) for name in names]
    if not arms:
        raise ScenarioError("--cc names no controller; try dcqcn,dcqcn+mlcc")
    engine = choose_engine(engine, needs_ns3=bool(prepare or loaded.record.pcap))
    fabric = loaded.topology.build()
    tapped_ports(loaded.record, fabric, pcap_folder)  # its mistakes, before any run
    jobs = load_jobs(loaded, fabric, reader.traces)
    own_controllers = [job.controller for job in jobs if job.controller]
    check_parameters(loaded, [arm.controller for arm in arms] + own_controllers)

    placed = {s: place(loaded, fabric, jobs, s) for s in range(loaded.seed, loaded.seed + seeds)}
    inputs = reader.finish()
    setups = [
        Setup(loaded, fabric, arm, s, engine, asked, placed[s], sampled=s == loaded.seed)
        for arm in arms
        for s in placed
    ]
    check_runnable(setups)
    mode = settled_mode(setups[0])
    setups = [replace(s, mode=mode, audit=audit_for(mode, check and s.sampled)) for s in setups]
    time_alone = partial(run_alone, processes=processes, on_progress=partial(progress, "alone"))
    alone = {} if isolated is None else isolated
    contended = [setup for setup in setups if prepare or not is_own_baseline(setup)]
    alone |= alone or time_alone(lone_setups(contended))
    shifted = [setup for setup in setups if setup.arm.remedy == "cassini"]
    profiles = profile_alone(shifted, processes, partial(progress, "Profiling for CASSINI"))
    setups = [
        replace(_informed(setup, alone, profiles), prepare=prepare, pcap_folder=pcap_folder)
        for setup in setups
    ]
    # The listeners that `prepare` adds belong to this process.
    outcomes = simulate_all(setups, 1 if prepare else processes, partial(progress, "together"))
    ran = [(setup, outcome) for setup, outcome in zip(setups, outcomes, strict=True) if outcome]
    if not ran:
        raise KeyboardInterrupt
    if prepare and (prepared := ran[0][1].fabric) != fabric:  # its delays also hold for a job alone
        ran = [(replace(setup, fabric=prepared), outcome) for setup, outcome in ran]
        alone = time_alone(lone_setups(setup for setup, _ in ran))
    for setup, outcome in ran:
        if is_own_baseline(setup):
            alone.setdefault(alone_key(setup, setup.jobs[0]), outcome)
    interrupted = sum(outcome.totals["finished"] for _, outcome in ran) < len(setups)
    baselines: Sequence[Baselines] = [alone] * len(ran)
    try:
        baselines = baselines if interrupted else like_for_like(ran, alone, time_alone)
    except KeyboardInterrupt:  # the runs together are too dear to lose
        interrupted = True
    results = assemble(setups, ran, baselines, profiles, inputs)
    results.summary.update(exact=exact, fast_forward=fast_forward, interrupted=interrupted)
    results.summary["notes"] = list(explain(results, any(a.controller.mlcc_variant for a in arms)))
    return results


def compatibility(
    scenario: Source | Results,
    cc: str | None = None,
    *,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    exact: bool = False,
    processes: int | None = None,
) -> pd.DataFrame:
    """CASSINI's score for each link that jobs share: 1 if they can take turns perfectly.

    Only the jobs alone are simulated. Given results, it scores the scenario that they came from,
    in their mode.
    """
    source = scenario.settings if isinstance(scenario, Results) else scenario
    asked = scenario.summary if isinstance(scenario, Results) and not exact else {"exact": exact}
    mode = asked_mode(asked["exact"], asked.get("fast_forward", False))
    if isinstance(source, Settings) and not isinstance(source, Scenario):
        raise ScenarioError("the compatibility score applies to jobs, not to plain flows")
    loaded = load_scenario(source, with_given(overrides, seed=seed))
    arm, fabric = load_arm(cc or loaded.controller), loaded.topology.build()
    jobs = place(loaded, fabric, load_jobs(loaded, fabric), loaded.seed)
    check_parameters(loaded, [arm.controller, *(job.controller for job in jobs if job.controller)])
    setup = Setup(loaded, fabric, arm, loaded.seed, "native", mode, jobs)
    setup = replace(setup, mode=settled_mode(setup))
    profiles = profile_alone([setup], processes, lambda share: None)
    return score_table(profiles_of(setup, profiles), fabric)


def _informed(setup: Setup, alone: Alone, profiles: Profiles) -> Setup:
    """With what annealing and CASSINI learn from each job alone."""
    means_s = {name: float(times.mean()) for name, times in isolated_times_s(setup, alone).items()}
    slots = choose_slots(profiles_of(setup, profiles)) if setup.arm.remedy == "cassini" else {}
    return replace(setup, isolated_s=means_s, slots=slots)
