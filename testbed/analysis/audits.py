"""What the runs' audits say of fast-forward's error, controller by controller."""

import math
from typing import Any

import pandas as pd

from testbed.analysis.wording import shortened
from testbed.intervals import error_text
from testbed.results.tables import Results

NOTHING_TO_CHECK = "--check has nothing to compare: no bytes were skipped."


def audited_errors(results: Results) -> pd.DataFrame:
    """By `cc`, over its seeds: `error` and `interval`, as shares of the iteration time.

    Both are 0 for packets, and NaN where bytes were skipped with no audit.
    """
    by_cc: dict[str, list[tuple[float, float]]] = {}
    for run in results.summary["runs"]:
        if run["finished"]:
            by_cc.setdefault(run["cc"], []).append(_error_of(run))
    rows = [
        (sum(errors) / len(errors), math.hypot(*intervals) / len(intervals))
        for errors, intervals in (zip(*runs, strict=True) for runs in by_cc.values())
    ]
    return pd.DataFrame(rows, list(by_cc), ["error", "interval"], float)


def _error_of(run: dict[str, Any]) -> tuple[float, float]:
    if audit := run.get("audit"):
        return audit["error"], audit["interval"]
    return (math.nan, math.nan) if run.get("skipped_share") else (0.0, 0.0)


def audit_sentence(results: Results) -> str:
    """Empty if every packet was simulated."""
    if not any(run.get("skipped_share") for run in results.summary["runs"]):
        return ""
    errors = audited_errors(results)
    if errors["error"].isna().any() or errors.empty:
        return "Fast-forward's error was not audited, and is in no interval."
    found = (f"{cc} {error_text(*row)}" for cc, *row in errors.itertuples())
    return f"Audited against packets, fast-forward's error is: {', '.join(found)}."


def check_sentence(check: pd.DataFrame) -> str:
    """Of the table that --check gives, its largest error."""
    if check.empty:
        return NOTHING_TO_CHECK
    worst = check.iloc[check["error"].abs().fillna(0).argmax()]
    return (
        f"--check: the largest error is {error_text(worst['error'], worst['interval'])}, for "
        f"{shortened(worst['job'])} under {shortened(worst['cc'])}: {1000 * worst['mean_s']:.4g} "
        f"ms against an exact {1000 * worst['exact_mean_s']:.4g} ms. check.csv has every job."
    )


def rejection_notes(results: Results) -> list[str]:
    worst: dict[str, tuple[float, float]] = {}
    for run in results.summary["runs"]:
        for each in run.get("rejected_by_audit", ()):
            found = each["error"], each["interval"]
            worst[each["cc"]] = max(worst.get(each["cc"], found), found, key=lambda f: abs(f[0]))
    return [
        f"The audit found fast-forward off by {error_text(*found)} under {cc}, so that traffic "
        "was simulated again as packets."
        for cc, found in worst.items()
    ]
