"""An audit as the results keep it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from testbed.simulation.audit.estimates import Estimate

CHECK_COLUMNS = ["job", "iterations", "exact_mean_s", "mean_s", "error", "interval"]


class Findings(NamedTuple):
    summary: dict[str, Any] | None  # a run's "audit" in summary.json; None with nothing to go by
    by_job: pd.DataFrame  # check.csv


def check_table(rows: Sequence[Sequence[Any]]) -> pd.DataFrame:
    numbers = dict.fromkeys(CHECK_COLUMNS[1:], float)
    return pd.DataFrame(rows, columns=CHECK_COLUMNS).astype({"job": "str", **numbers})


def summary_of(
    overall: Estimate,
    by_controller: Mapping[str, Estimate],
    samples: int,
    sampled_share: float,
    packet_hops: int,
    cpu_s: float,
) -> dict[str, Any]:
    return {
        **overall._asdict(),
        "controllers": [{"cc": name, **found._asdict()} for name, found in by_controller.items()],
        "samples": samples,
        "sampled_share": sampled_share,
        "packet_hops": packet_hops,
        "cpu_s": round(cpu_s, 4),
    }
