"""check.csv for a run that is small enough to repeat whole as packets."""

import math

import pandas as pd

from testbed.simulation.audit.findings import check_table
from testbed.simulation.setup import Outcome, Setup


def whole_run_table(setup: Setup, fast: Outcome, exact: Outcome) -> pd.DataFrame:
    """One pair of runs gives no interval: contending jobs part ways by chance too."""
    fast_s, exact_s = (
        each.tables["iterations"].groupby("job")["duration_s"].mean() for each in (fast, exact)
    )
    errors = fast_s / exact_s - 1
    # The exact run lacks the error models that `prepare` added.
    lossy = set(fast.tables["counters"].query("drops > 0")["job"]) if setup.prepare else set()
    rows = [
        (job.name, job.iterations, exact_s[job.name], fast_s[job.name], errors[job.name], math.nan)
        for job in setup.measured_jobs
        if job.name not in lossy
    ]
    return check_table(rows)
