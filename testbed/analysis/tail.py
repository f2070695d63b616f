"""Why the slowest iterations were slow."""

import pandas as pd

from testbed.analysis.lost_time import alone_s
from testbed.analysis.warmup import settled_rows
from testbed.results.tables import ITERATION_KEY, Results

TAIL_SHARE = 0.05
PARTS = {"compute_s": "compute", "network_s": "network", "waiting_s": "waiting"}


def explained_iterations(results: Results) -> pd.DataFrame:
    """After the warm-up. `stretch` is over the job's median, so that short jobs count too."""
    rows = results.iterations.assign(alone_s=alone_s(results))
    rows = rows.merge(results.tables["breakdown"], on=ITERATION_KEY)
    rows = settled_rows(results, rows)
    durations = rows.groupby(["cc", "job"])["duration_s"]
    return rows.assign(
        stretch=rows["duration_s"] / durations.transform("median"),
        in_tail=rows["duration_s"] >= durations.transform("quantile", 1 - TAIL_SHARE),
    )


def mean_parts(rows: pd.DataFrame) -> pd.DataFrame:
    """By controller, with each job counting equally."""
    by_job = rows.groupby(["cc", "job"], sort=False)[[*PARTS, "duration_s", "alone_s"]].mean()
    return by_job.groupby("cc", sort=False).mean()


def worst_meetings(rows: pd.DataFrame) -> pd.DataFrame:
    """By controller: the job, link and rival whose tail iterations lost the most time in all."""
    met = rows[rows["in_tail"] & (rows["rival"] != "") & (rows["duration_s"] > rows["alone_s"])]
    lost_s = (met["duration_s"] - met["alone_s"]).rename("lost_s")
    totals = lost_s.groupby([met[key] for key in ("cc", "job", "link", "rival")]).sum()
    worst_first = totals.sort_values(ascending=False, kind="stable").reset_index()
    return worst_first.drop_duplicates("cc").set_index("cc")
