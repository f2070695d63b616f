"""What a reader must know about a set of results, in sentences."""

from collections.abc import Iterable, Iterator

import pandas as pd

from testbed.analysis.lost_time import alone_s
from testbed.analysis.wording import listed
from testbed.results.tables import MAX_WARMUP, PERCENTILES, Results
from traces.graph import MODELLED_CLOCK

MLCC_PHASE_S = 0.05  # shares take tens of milliseconds to follow F
IDLE_QUEUE_PACKETS = 16
MIXED_MODES_SHARE = 0.5
UNNOTICED_SLOWDOWN = 1.005
MODELLED = "Compute is modelled, not measured"
TOO_FEW = "Too few iterations"


def which_jobs(results: Results, names: Iterable[str]) -> str:
    everyone, names = len(results.summary["jobs"]), list(names)
    return f"all {everyone} jobs" if 1 < everyone == len(set(names)) else listed(names)


def explain(results: Results, uses_mlcc: bool) -> Iterator[str]:
    if results.summary["interrupted"]:
        yield "The run was interrupted: these are the iterations that had finished."
    if cut_at := max(run.get("messages_cut_at", 0) for run in results.summary["runs"]):
        yield f"messages.csv holds only the first {cut_at:,} messages of a run."
    jobs = results.summary["jobs"]
    if modelled := [job["name"] for job in jobs if job["origin"].get("clock") == MODELLED_CLOCK]:
        yield f"{MODELLED}, for {which_jobs(results, modelled)}."
    counters = results.tables["counters"].merge(results.iterations[["job"]].drop_duplicates())
    if len(local := counters[counters["phase_s"] == 0]):
        yield (
            f"{listed(local['job'])}: no traffic crosses the fabric, so no controller matters; "
            "place ranks on more than one server."
        )
    if len(results.iterations):
        yield from _too_few_iterations(results)
        yield from _no_contention(results)
    short = counters[(counters["phase_s"] > 0) & (counters["phase_s"] < MLCC_PHASE_S)]
    if uses_mlcc and len(short):
        yield (
            f"The communication phases of {which_jobs(results, short['job'])} last at most "
            f"{1000 * short['phase_s'].max():.3g} ms, too short for the paper's MLCC to gain "
            f"much: its shares need about {1000 * MLCC_PHASE_S:g} ms to follow it."
        )
    if uses_mlcc and max(job["iterations"] for job in results.summary["jobs"]) < MAX_WARMUP:
        yield f"MLCC can need {MAX_WARMUP} iterations to settle, and this run has fewer."
    skipped = results.runs.groupby("cc", sort=False)["skipped_share"].mean()
    if skipped.max() - skipped.min() > MIXED_MODES_SHARE:
        yield (
            f"{skipped.idxmax()} was fast-forwarded for {skipped.max():.0%} of its bytes and "
            f"{skipped.idxmin()} for {skipped.min():.0%}, so their difference includes "
            "fast-forward's error; --exact removes it."
        )
    if "shifts" in results.tables:
        yield from _shifts(results.tables["compatibility"], results.tables["shifts"])


def _too_few_iterations(results: Results) -> Iterator[str]:
    pooled = " over all seeds" * (len(results.summary["seeds"]) > 1)
    for settled, part in ((False, pooled), (True, f"{pooled} after the warm-up")):
        samples = results.statistics(settled)["samples"]
        fewest = int(samples.min()) if len(samples) else 0
        needs = {name[:3]: round(1 / (1 - share)) for name, share in PERCENTILES.items()}
        if unsupported := [f"{name} needs {need}" for name, need in needs.items() if fewest < need]:
            yield (
                f"{TOO_FEW} to support every percentile: a job has {fewest}{part}, and "
                f"{', '.join(unsupported)}. Raise --iterations or --seeds."
            )
            return


def _no_contention(results: Results) -> Iterator[str]:
    runs = results.runs
    idle_bytes = IDLE_QUEUE_PACKETS * results.settings.network.payload_bytes
    signals = runs[["ecn_marks", "pfc_pauses", "drops", "trims"]].to_numpy().sum()
    rows = results.iterations.assign(alone_s=alone_s(results))
    totals = rows.groupby(["cc", "job"])[["duration_s", "alone_s"]].sum()
    if (totals["duration_s"] / totals["alone_s"]).max() > UNNOTICED_SLOWDOWN:
        return
    if not signals and runs["peak_queue_bytes"].max() <= idle_bytes:
        yield (
            "The fabric was never congested (no queue, mark, pause or drop), so controllers differ "
            "only by their headers and target utilisation. Add jobs or oversubscription."
        )
    elif len(results.summary["jobs"]) > 1:
        yield "No job slowed another: the only congestion was among each job's own flows."


def _shifts(scores: pd.DataFrame, shifts: pd.DataFrame) -> Iterator[str]:
    for cc, jobs in shifts.groupby("cc", sort=False):
        own = scores.loc[scores["cc"] == cc, "score"]
        if own.empty:
            yield f"{cc}: no two jobs share a link, so none is shifted."
            continue
        stretch = (jobs["period_s"] / jobs["profiled_s"] - 1).dropna()
        verdict = "No job is shifted, as no grid was expected to gain anything."
        if len(stretch):
            verdict = (
                f"{len(stretch)} of {len(jobs)} jobs, over all seeds, start on a grid, with "
                f"periods up to {stretch.max():.1%} longer than their iterations. They "
                f"missed {jobs['missed_slots'].sum()} slots; see shifts.csv."
            )
        yield f"{cc}: the lowest compatibility score of a shared link is {own.min():.2f}. {verdict}"
