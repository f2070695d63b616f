"""Profiling jobs alone, and what CASSINI makes of them, as tables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from testbed.remedies.cassini.circle import link_score
from testbed.remedies.cassini.shifts import DemandProfile, Slot, shared_ports
from testbed.simulation.setup import Outcome, Setup
from topologies.fabric import Fabric

MOST_ITERATIONS = 24  # enough to judge the spread of their times


def profiling_run(alone: Setup) -> Setup:
    """A lone job's run, cut short, and without the mishaps that a schedule cannot foresee."""
    (job,) = alone.jobs
    cycle = job.trace.iterations - job.trace.startup_iterations
    iterations = MOST_ITERATIONS if job.spec.jitter else min(MOST_ITERATIONS, max(2, cycle))
    spec = job.spec.model_copy(update={"stragglers": ()})
    return replace(
        alone,
        settings=alone.settings.model_copy(update={"link_events": ()}),
        jobs=[replace(job, spec=spec, iterations=1 + iterations)],
        probes_demand=True,
    )


def read_profiles(outcomes: Mapping[str, Outcome]) -> list[DemandProfile]:
    """From each job's profiling run, by its name."""
    return [_read_profile(name, outcome) for name, outcome in outcomes.items()]


def _read_profile(name: str, outcome: Outcome) -> DemandProfile:
    rows, sent_bytes = outcome.tables["iterations"], outcome.tables["demand"]
    durations_s = rows["duration_s"].to_numpy()[1:]
    part_s = durations_s.mean() / sent_bytes.shape[1]
    loads = {
        port: 8 * row / (1e9 * outcome.fabric.links[port // 2].rate_gbps * part_s)
        for port, row in zip(sent_bytes.index.tolist(), sent_bytes.to_numpy(), strict=True)
        if row.any()
    }
    # Iterations longer than the mean put more than its length's worth into a part.
    loads = {port: np.minimum(1, load) for port, load in loads.items()}
    return DemandProfile(name, float(rows["start_s"].iloc[0]), durations_s, loads)


def score_table(profiles: Sequence[DemandProfile], fabric: Fabric) -> pd.DataFrame:
    """A row per direction of each shared link. `load` is the mean demand over its rate."""
    rows = []
    for port, jobs in shared_ports(profiles).items():
        users = [profiles[job] for job in jobs]
        loads = [user.loads[port] for user in users]
        can_overload = np.max(loads, axis=1).sum() > 1
        score = link_score([user.iteration_s for user in users], loads) if can_overload else 1.0
        names = " ".join(user.name for user in users)
        rows.append((fabric.port_name(port), names, np.mean(loads, axis=1).sum(), score))
    return pd.DataFrame(rows, columns=["link", "jobs", "load", "score"]).round(4)


def shift_table(
    profiles: Sequence[DemandProfile], slots: Mapping[str, Slot], iterations: pd.DataFrame
) -> pd.DataFrame:
    """A job with no slot has no period or shift."""
    chosen = [slots.get(profile.name, Slot(np.nan, np.nan)) for profile in profiles]
    columns = {
        "job": [profile.name for profile in profiles],
        "profiled_s": [profile.iteration_s for profile in profiles],
        "period_s": [slot.period_s for slot in chosen],
        "shift_s": [slot.offset_s for slot in chosen],
    }
    table = pd.DataFrame(columns)
    later = iterations[iterations["iteration"] > 0].merge(table)
    missed = (later["duration_s"] > 1.5 * later["period_s"]).groupby(later["job"]).sum()
    return table.assign(missed_slots=missed.reindex(table["job"], fill_value=0).to_numpy())
