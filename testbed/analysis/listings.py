"""Tables as text, shared by the terminal and the report."""

from typing import Any, NamedTuple

import pandas as pd

from testbed.analysis.accuracy import CUT_SHORT, Accuracy
from testbed.analysis.audits import rejection_notes
from testbed.analysis.grouping import group_names, group_statistics, most_slowed, pooled
from testbed.analysis.lost_time import LOSSES, lost_time
from testbed.analysis.verdict import Verdict, milliseconds
from testbed.analysis.warmup import after_warmup_text
from testbed.intervals import mean_interval
from testbed.results.tables import Results
from testbed.units import US_PER_S

TIMES = ("mean_s", "p50_s", "p95_s", "p99_s", "max_s")
COUNTERS = {"ecn_marks": "ECN marks", "pfc_pauses": "PFC pauses", "drops": "drops"}
EVENTS = ("trims", "timeouts", "duplicates", "repaths")  # of transports.csv


class Listing(NamedTuple):
    title: str
    headers: list[str]
    rows: list[list[str]]
    text_columns: int  # the rest are numbers


def ranking_listing(verdict: Verdict) -> Listing:
    by_controller = verdict.ranking.set_index(["statistic", "cc"])
    rows = []
    for place, cc in enumerate(verdict.by("p99")["cc"], 1):
        rows.append([str(place), cc])
        for statistic in verdict.winners:
            time_s, _, behind_s, behind_interval_s, *_ = by_controller.loc[statistic, cc]
            ranked = verdict.by(statistic)
            like_s = min(ranked["time_s"].min(), 100 * ranked["behind_s"].max())
            behind = milliseconds(behind_s, behind_interval_s, like_s)
            rows[-1].append(milliseconds(time_s, like_s=ranked["time_s"].min()))
            rows[-1].append("lowest" if cc == ranked["cc"].iloc[0] else f"+{behind}")
    headers = ["", "controller", "p99", "behind", "mean", "behind"]
    return Listing("Controllers by iteration time in ms", headers, rows, 2)


def estimated_mark(results: Results, cc: str | None = None) -> str:
    """Stands before a count that fast-forward estimated, under this controller or any."""
    runs = (run for run in results.summary["runs"] if cc in (None, run["cc"]))
    return "~" * any(run.get("counters_estimated") for run in runs)


def statistics_listing(results: Results, settled: bool, limit: int, pool: bool) -> Listing:
    shown = pooled(results) if pool else results
    jobs = most_slowed(shown, limit)
    table = group_statistics(results, settled) if pool else results.statistics(settled)
    counters = {} if settled else COUNTERS
    about = {cc: estimated_mark(results, cc) for cc in table["cc"].unique()}
    rows = [
        [
            row["cc"],
            row["job"],
            *(milliseconds(row[name], like_s=row["mean_s"]) for name in TIMES),
            f"{row['slowdown']:.3f}",
            *(f"{about[row['cc']] * bool(row[name])}{row[name]:,.0f}" for name in counters),
        ]
        for row in table[table["job"].isin(jobs)].to_dict("records")
    ]
    headers = ["controller", "job", "mean", "p50", "p95", "p99", "max", "slowdown"]
    title = "Iteration time in ms, "
    title += after_warmup_text(results.warmups) if settled else "whole run"
    if len(jobs) < shown.iterations["job"].nunique():
        title += f" (the {len(jobs)} most slowed jobs; statistics.csv has all)"
    return Listing(title, [*headers, *counters.values()], rows, 2)


def lost_time_listing(results: Results, limit: int, pool: bool) -> Listing:
    table = lost_time(results)
    if pool:
        table = table.assign(job=table["job"].map(group_names(results)))
        table = table.groupby(["cc", "job"], sort=False, as_index=False).mean()
    jobs = most_slowed(pooled(results) if pool else results, limit)
    parts = {"mean_s": "mean", "ideal_s": "ideal", **LOSSES}
    rows = [
        [row["cc"], row["job"], *(milliseconds(row[name], like_s=row["mean_s"]) for name in parts)]
        for row in table[table["job"].isin(jobs)].to_dict("records")
    ]
    title = "Each job's mean iteration time and its parts, in ms"
    if len(jobs) < table["job"].nunique():
        title += f" (the {len(jobs)} most slowed jobs; lost_time.csv has all)"
    return Listing(title, ["controller", "job", *parts.values()], rows, 2)


def _size_text(size_bytes: int) -> str:
    thousands = min(5, (len(str(size_bytes)) - 1) // 3)
    return f"{size_bytes / 1000**thousands:g} {' kMGTP'[thousands].strip()}B"


def background_listing(results: Results) -> Listing:
    """Means are over all seeds' flows, and percentiles are means over the seeds."""
    rows = []
    for (cc, top_bytes), own in results.tables["background"].groupby(["cc", "up_to_bytes"]):
        flows, about = own["flows"].sum(), "~" * bool(own["fast_forwarded"].any())
        rows.append([cc, _size_text(top_bytes), f"{flows:,}", f"{own['unfinished'].sum():,}"])
        for suffix, scale, digits in (("s", US_PER_S, 1), ("slowdown", 1, 2)):
            mean = (own[f"mean_{suffix}"] * own["flows"]).sum() / max(1, flows)
            figures = mean, own[f"p99_{suffix}"].mean()
            rows[-1] += [f"{about}{scale * each:,.{digits}f}" * bool(flows) for each in figures]
    rows.sort(key=lambda row: results.summary["controllers"].index(row[0]))
    headers = ["controller", "up to", "flows", "unfinished", "mean", "p99", "slowdown", "its p99"]
    return Listing("Background flows: completion time in us", headers, rows, 1)


def transport_notes(results: Results) -> list[str]:
    """A controller may bring a network of its own, which a comparison then compares too."""
    notes = []
    table = results.tables.get("transports", pd.DataFrame(columns=["cc"]))
    if "cc" not in table:
        table = table.assign(cc=results.summary["controllers"][0])
    for cc, jobs in table.groupby("cc", sort=False):
        networks = " and with ".join(dict.fromkeys(map(_network_text, jobs.itertuples())))
        counts = (f"{jobs[name].sum():,} {name}" for name in EVENTS if jobs[name].any())
        notes.append(f"{cc} ran with {networks}: {', '.join(counts) or 'no trims or timeouts'}.")
    return notes


def _network_text(job: Any) -> str:
    paths = {"onepath": "repathing" * job.repath}.get(job.multipath, f"{job.multipath} multipath")
    queues = "PFC" if job.pfc else "trimming" if job.trimming else "no PFC"
    return ", ".join(filter(None, [f"{job.recovery} recovery", paths, queues]))


def time_to_target_text(runs: pd.DataFrame) -> str:
    missed = runs["time_to_target_s"].isna()
    if (missed & (runs["curve"] == CUT_SHORT)).any():
        return "not reached before its curve ends"
    if missed.any():
        return "not reached" if missed.all() else f"reached in {(~missed).sum()} of {len(runs)}"
    by_seed = runs.groupby("seed")["time_to_target_s"].mean()
    return milliseconds(by_seed.mean(), mean_interval(by_seed))


def accuracy_listing(results: Results, accuracy: Accuracy, limit: int) -> Listing:
    times = accuracy.times
    times["job"] = times["job"].map(group_names(results))
    controllers = list(times["cc"].unique())
    rows = []
    for job, own in list(times.groupby("job", sort=False))[:limit]:
        cells = {cc: time_to_target_text(runs) for cc, runs in own.groupby("cc")}
        source = ", ".join(own["curve"].unique()) + " (not true)" * (not own["true_curve"].all())
        rows.append([job, source, *(cells.get(cc, "") for cc in controllers)])
    title = f"Time to a loss of {accuracy.target_loss:.4g}, in ms"
    if len(rows) < times["job"].nunique():
        title += f" (the first {len(rows)} jobs; time_to_loss.csv has all)"
    return Listing(title, ["job", "curve", *controllers], rows, 2)


def notes_on_runs(results: Results) -> list[str]:
    return [*results.notes, *transport_notes(results), *fast_forward_note(results)]


def fast_forward_note(results: Results) -> list[str]:
    runs = results.summary["runs"]
    shares = [run["skipped_share"] for run in runs]
    reasons = dict.fromkeys(filter(None, (run["not_skipped_because"] for run in runs)))
    held_back = f" Long messages stayed packets because {' and '.join(reasons)}." * bool(reasons)
    if not any(shares):
        note = f"No bytes were skipped: every packet was simulated.{held_back}"
    else:
        span = " to ".join(dict.fromkeys(f"{share:.1%}" for share in (min(shares), max(shares))))
        counts = " Counts marked ~ are estimates." if estimated_mark(results) else ""
        note = (
            f"Fast-forward skipped {span} of the bytes; --exact simulates every packet, and "
            f"--check audits each job for longer.{counts}{held_back}"
        )
    return [*rejection_notes(results), note]
