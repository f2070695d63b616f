"""`--check`: the start of a fast-forwarded run again, packet by packet."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import pandas as pd

from testbed.simulation.batch import simulate_all
from testbed.simulation.run import Outcome, Setup

CHECKED_PACKET_HOPS = 500_000_000  # about a minute of one core, for each controller
COLUMNS = ["cc", "seed", "job", "iterations", "exact_mean_s", "mean_s", "error"]


def check_table(
    runs: Sequence[tuple[Setup, Outcome]],
    processes: int | None,
    on_progress: Callable[[float], None],
) -> pd.DataFrame:
    """Per job, the mean of the iterations that the exact slice finished, both ways."""
    skipping = [(setup, outcome) for setup, outcome in runs if outcome.totals["skipped_share"]]
    slices = [
        replace(
            setup,
            settings=setup.settings.unrecorded(),
            fabric=outcome.fabric,
            engine="native",
            exact=True,
            sampled=False,
            prepare=None,
            hop_limit=CHECKED_PACKET_HOPS,
        )
        for setup, outcome in skipping
    ]
    rows = []
    exact_runs = simulate_all(slices, processes, on_progress)
    for (setup, fast), exact in zip(skipping, exact_runs, strict=True):
        if exact is None:
            continue
        both = exact.tables["iterations"].merge(
            fast.tables["iterations"], on=["job", "iteration"], suffixes=("_exact", "")
        )
        if setup.prepare:  # the slice lacks the user's error models
            both = both[~both["job"].isin(fast.tables["counters"].query("drops > 0")["job"])]
        for job, own in both.groupby("job", sort=False):
            exact_s, fast_s = own["duration_s_exact"].mean(), own["duration_s"].mean()
            error = fast_s / exact_s - 1
            rows.append((setup.arm.name, setup.seed, job, len(own), exact_s, fast_s, error))
    return pd.DataFrame(rows, columns=COLUMNS)
