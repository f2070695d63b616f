"""Leaving each job's first iterations out of the figures."""

from collections.abc import Mapping

import pandas as pd

from testbed.results.tables import Results


def fitting_warmups(results: Results, rows: pd.DataFrame, each: str) -> dict[str, int]:
    """By job; or 0 for all, if one would have none of `rows` left for `each` "cc" or "seed"."""
    last = rows.groupby([each, "job"], as_index=False)["iteration"].max()
    warmups = results.warmups
    all_fit = bool((last["iteration"] >= last["job"].map(warmups)).all())
    return {job: warmups[job] * all_fit for job in last["job"]}


def usable_warmups(results: Results) -> dict[str, int]:
    return fitting_warmups(results, results.iterations, "cc")


def has_warmup(results: Results) -> bool:
    return any(usable_warmups(results).values())


def settled_rows(results: Results, rows: pd.DataFrame) -> pd.DataFrame:
    """Those of `rows` that follow their job's warm-up."""
    return rows[rows["iteration"] >= rows["job"].map(usable_warmups(results))]


def after_warmup_text(warmups: Mapping[str, int]) -> str:
    """Empty if nothing is left out."""
    least, most = min(warmups.values(), default=0), max(warmups.values(), default=0)
    if least < most:
        return f"after warm-ups of {least} to {most}"
    return f"after a warm-up of {most}" if most else ""
