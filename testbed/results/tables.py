"""The results of a command, as pandas tables."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from testbed.results.inputs import Input
from testbed.scenario.schema import Scenario, Settings

ITERATION_COLUMNS = ["cc", "seed", "job", "iteration", "start_s", "duration_s", "isolated_s"]
ITERATION_KEY = ITERATION_COLUMNS[:4]
MAX_WARMUP = 30  # MLCC takes about this many iterations to settle
PERCENTILES = {"p50_s": 0.5, "p95_s": 0.95, "p99_s": 0.99}


def default_warmup(iterations: int) -> int:
    return min(MAX_WARMUP, iterations // 3)


@dataclass(frozen=True)
class Results:
    """`tables` holds each CSV file of a result folder under its stem, such as "links"."""

    settings: Settings  # a Scenario, except for plain flows
    summary: dict[str, Any]
    tables: dict[str, pd.DataFrame] = field(repr=False)
    inputs: tuple[Input, ...] = ()  # the files that the run read, as they were

    @property
    def iterations(self) -> pd.DataFrame:
        return self.tables["iterations"]

    @property
    def flows(self) -> pd.DataFrame:
        return self.tables["flows"]

    @property
    def runs(self) -> pd.DataFrame:
        return pd.DataFrame(self.summary["runs"])

    @property
    def notes(self) -> list[str]:
        """What a reader must know to judge the figures."""
        return self.summary["notes"]

    @property
    def warmups(self) -> dict[str, int]:
        """By job, the iterations that settled figures leave out."""
        chosen = self.settings.warmup if isinstance(self.settings, Scenario) else None
        return {
            job["name"]: default_warmup(job["iterations"]) if chosen is None else chosen
            for job in self.summary["jobs"]
        }

    def statistics(self, settled: bool = False) -> pd.DataFrame:
        """Per controller and job, over all seeds; with `settled`, only after the warm-up.

        Counters are means over the seeds, and always cover the whole run.
        """
        rows = self.iterations
        if settled:
            rows = rows[rows["iteration"] >= rows["job"].map(self.warmups)]
        groups = rows.groupby(["cc", "job"], sort=False)
        durations = groups["duration_s"]
        table = pd.DataFrame(
            {
                "samples": durations.size(),
                "mean_s": durations.mean(),
                **{name: durations.quantile(share) for name, share in PERCENTILES.items()},
                "max_s": durations.max(),
                "slowdown": durations.mean() / groups["isolated_s"].mean(),
            }
        )
        counters = self.tables["counters"].groupby(["cc", "job"])
        return table.join(counters[["ecn_marks", "pfc_pauses", "drops"]].mean()).reset_index()
