"""Each job's lost time, split into its own collisions, its controller's cost and its rivals."""

import pandas as pd

from testbed.analysis.warmup import settled_rows
from testbed.errors import ScenarioError
from testbed.results.tables import ITERATION_KEY, Results

LOSSES = {"collisions_s": "collisions", "controller_s": "cc cost", "rivals_s": "rivals"}
NOT_SPLIT = "The lost time is not split by cause; --split does that, with more runs of each job."


def lost_time(results: Results, settled: bool = True) -> pd.DataFrame:
    """Per controller and job, over all seeds: `mean_s`, and the four parts that add up to it.

    They are `ideal_s`, `collisions_s`, `controller_s` and `rivals_s`. With `settled`, the
    warm-up is left out.
    """
    if "lost_time" not in results.tables:
        raise ScenarioError("these results have no split of the lost time; run with split=True")
    rows = results.iterations.merge(results.tables["lost_time"], on=ITERATION_KEY)
    rows = settled_rows(results, rows) if settled else rows
    groups = rows.rename(columns={"duration_s": "mean_s"}).groupby(["cc", "job"], sort=False)
    return groups[["mean_s", "ideal_s", *LOSSES]].mean().reset_index()


def lost_by_controller(results: Results) -> pd.DataFrame:
    """As in the verdict, each job counts equally."""
    return lost_time(results).groupby("cc", sort=False).mean(numeric_only=True)


def alone_s(results: Results) -> pd.Series:
    """For each row of the iterations, its time with no rival.

    Without the split it is the time under the base controller, which leaves out MLCC's own cost.
    """
    rows = results.iterations
    if "lost_time" not in results.tables:
        return rows["isolated_s"]
    rivals_s = rows.merge(results.tables["lost_time"], "left", ITERATION_KEY)["rivals_s"]
    return rows["duration_s"] - rivals_s.to_numpy()
