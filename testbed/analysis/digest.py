"""Results at their shortest: one table, and the notes without which it would mislead."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from testbed.analysis.accuracy import TRUE_CURVES, Accuracy
from testbed.analysis.audits import audited_errors, check_sentence
from testbed.analysis.grouping import group_names, group_statistics, most_slowed, pooled
from testbed.analysis.listings import Listing, time_to_target_text
from testbed.analysis.lost_time import LOSSES, NOT_SPLIT, lost_by_controller, lost_time
from testbed.analysis.notes import MODELLED, TOO_FEW, which_jobs
from testbed.analysis.queueing import has_scheduler
from testbed.analysis.verdict import Verdict
from testbed.analysis.warmup import after_warmup_text, has_warmup, usable_warmups
from testbed.analysis.wording import MOST_LISTED, counted, listed, shortened
from testbed.intervals import CONFIDENCE, error_text
from testbed.results.tables import Results
from testbed.scenario.schema import Scenario

MOST_ROWS = 12
MOST_JOB_ROWS = 8


def digest_table(results: Results, verdict: Verdict) -> Listing:
    """A row per controller; or per job, if there is only one controller."""
    ranked = verdict.by("p99")
    table = _by_controller(results, verdict) if len(ranked) > 1 else _by_job(results, verdict)
    jobs, seeds = (len(results.summary[name]) for name in ("jobs", "seeds"))
    size = f"{counted(jobs, 'job')}, {counted(seeds, 'seed')}"
    warmup = f", {after_warmup_text(usable_warmups(results))}" * has_warmup(results)
    return table._replace(title=f"Iteration time in ms: {size}{warmup}{table.title}")


def _in_ms(times_s: pd.Series, like_s: float) -> list[str]:
    """With the decimals that give `like_s` four digits."""
    decimals = int(np.clip(3 - np.floor(np.log10(max(1000 * like_s, 1e-3))), 0, 4))
    return [f"{1000 * time_s:z.{decimals}f}" for time_s in times_s]


def _behind(ranking: pd.DataFrame, like_s: float) -> pd.Series:
    gaps, intervals = (_in_ms(ranking[name], like_s) for name in ("behind_s", "behind_interval_s"))
    texts = [
        f"+{gap}" + f" ± {interval}" * (interval != "nan")
        for gap, interval in zip(gaps, intervals, strict=True)
    ]
    return pd.Series(["lowest", *texts[1:]], ranking.index)


def _by_controller(results: Results, verdict: Verdict) -> Listing:
    everyone = verdict.by("p99")["cc"]
    shown, like_s = list(everyone[:MOST_ROWS]), verdict.ranking["time_s"].min()
    headers, columns = ["controller"], [shown]
    for statistic in verdict.winners:
        ranking = verdict.by(statistic).set_index("cc")
        headers += [statistic, "behind"]
        columns += [_in_ms(ranking["time_s"][shown], like_s), list(_behind(ranking, like_s)[shown])]
    if "lost_time" in results.tables:
        lost = lost_by_controller(results).loc[shown]
        headers += LOSSES.values()
        columns += [_in_ms(lost[name], like_s) for name in LOSSES]
    more = f" (the best {len(shown)} of {len(everyone)})" * (len(shown) < len(everyone))
    return Listing(more, headers, list(map(list, zip(*columns, strict=True))), 1)


def _by_job(results: Results, verdict: Verdict) -> Listing:
    table = group_statistics(results, settled=has_warmup(results))
    table = table[table["cc"] == verdict.ranking["cc"].iloc[0]].set_index("job")
    shown = [job for job in most_slowed(pooled(results), MOST_JOB_ROWS) if job in table.index]
    times = {"p50_s": "p50", "p99_s": "p99", "max_s": "max", "mean_s": "mean"}
    if "lost_time" in results.tables:
        lost = lost_time(results)
        by_group = lost.groupby(lost["job"].map(group_names(results)))[["ideal_s", *LOSSES]].mean()
        table, times = table.join(by_group), {**times, "ideal_s": "ideal", **LOSSES}
    rows = [
        [job, *_in_ms(row[list(times)], row["mean_s"]), f"{row['slowdown']:.3f}"]
        for job, row in table.loc[shown].iterrows()
    ]
    more = f" (the {len(shown)} most slowed)" * (len(shown) < len(table))
    return Listing(more, ["job", *times.values(), "slowdown"], rows, 1)


def table_key(results: Results, verdict: Verdict) -> str:
    """What the table's columns mean."""
    is_comparison, texts = len(verdict.by("p99")) > 1, []
    if "lost_time" in results.tables:
        ideal_s = lost_by_controller(results)["ideal_s"].mean()
        ideal = f"{_in_ms(pd.Series([ideal_s]), ideal_s)[0]} ms" if is_comparison else "time"
        texts.append(
            f"The mean is the ideal {ideal} plus what a job loses to its own collisions, to the "
            "controller when alone (cc cost), and to its rivals."
        )
    if len(results.summary["seeds"]) > 1:
        texts.append(f"± is a {CONFIDENCE:.0%} confidence interval over the seeds.")
    else:
        no_winner = ", and so no winner" * is_comparison
        texts.append(f"One seed gives no confidence interval{no_winner}; add --seeds 5.")
    return " ".join(texts)


def digest_notes(results: Results, verdict: Verdict, accuracy: Accuracy) -> list[str]:
    """The most important first, since the last may find no room."""
    is_in_verdict = any("p99 needs" in sentence for sentence in verdict.sentences)
    notes = [each for each in results.notes if not (is_in_verdict and each.startswith(TOO_FEW))]
    modelled = [each for each in notes if each.startswith(MODELLED)]
    return [
        *_unranked(results, verdict),
        *([check_sentence(results.tables["check"])] if "check" in results.tables else []),
        *modelled,
        *_scaled(results),
        *_fast_forward(results),
        *_own_networks(results),
        *_time_to_loss(results, accuracy),
        *(each for each in notes if each not in modelled),
        *_left_out(results),
    ]


def _unranked(results: Results, verdict: Verdict) -> Iterator[str]:
    ranked = set(verdict.ranking["cc"])
    if ranked and (missing := [cc for cc in results.summary["controllers"] if cc not in ranked]):
        yield f"Not ranked, because unfinished: {listed(missing)}."


def _scaled(results: Results) -> Iterator[str]:
    by_kind: dict[str, list[str]] = {}
    for job in results.summary["jobs"]:
        for change in job["transforms"]:
            is_resized = change.startswith("ranks ")
            kind = "run on another number of ranks" if is_resized else "are scaled or altered"
            by_kind.setdefault(kind, []).append(job["name"])
    for kind, names in by_kind.items():
        yield f"Traces {kind} for {which_jobs(results, names)}."


def _fast_forward(results: Results) -> Iterator[str]:
    runs = results.summary["runs"]
    if rejected := [each["cc"] for run in runs for each in run.get("rejected_by_audit", ())]:
        yield f"Fast-forward failed its audit under {listed(rejected)}, so packets were used."
    if not any(run["skipped_share"] for run in runs):
        return
    errors = audited_errors(results)
    audit = "its error was not audited"
    if len(errors) and errors["error"].notna().all():
        worst = errors["error"].abs().idxmax()
        audit = f"audited error: {error_text(*errors.loc[worst])}"
        audit += " at worst" * (len(errors) > 1)
    share = np.mean([run["skipped_share"] for run in runs])
    yield f"Fast-forward skipped {share:.1%} of the bytes ({audit}); --exact skips none."


def _own_networks(results: Results) -> Iterator[str]:
    if "transports" in results.tables:
        yield (
            f"{listed(results.tables['transports']['cc'])} ran on another transport than plain "
            "RoCE; transports.csv describes it."
        )


def _time_to_loss(results: Results, accuracy: Accuracy) -> Iterator[str]:
    """Only from true curves, and for scaled jobs only if the scenario sets a target."""
    assert isinstance(results.settings, Scenario)
    groups, is_asked = group_names(results), results.settings.target_loss is not None
    scaled = {job["name"] for job in results.summary["jobs"] if job["transforms"]}
    curves = [each for each in accuracy.curves if is_asked or each.job not in scaled]
    untrue = [each for each in curves if each.source not in TRUE_CURVES]
    shown = {each.job for each in curves} - {each.job for each in untrue}
    if shown:
        times = accuracy.times
        times = times[times["job"].isin(shown)]
        by_job = list(times.groupby(times["job"].map(groups), sort=False))
        texts = [f"{shortened(job)} {_soonest(own)}" for job, own in by_job[:MOST_LISTED]]
        texts += ["time_to_loss.csv has the others"] * (len(by_job) > MOST_LISTED)
        best = ", under each job's best controller" * (times["cc"].nunique() > 1)
        yield f"Time to a loss of {accuracy.target_loss:.4g} in ms{best}: {'; '.join(texts)}."
    if untrue:
        mend = "; `testbed retrain` on the folder gives it" * any(each.needs for each in untrue)
        jobs = listed(groups[each.job] for each in untrue)
        yield f"No time to a loss for {jobs}: the captured loss is not the true curve here{mend}."


def _soonest(times: pd.DataFrame) -> str:
    """One job's time to the target, under the controller with which it is shortest."""
    means_s = times["time_to_target_s"].fillna(np.inf).groupby(times["cc"], sort=False).mean()
    best = f" ({shortened(means_s.idxmin())})" * bool(len(means_s) > 1 and means_s.min() < np.inf)
    return time_to_target_text(times[times["cc"] == means_s.idxmin()]) + best


def _left_out(results: Results) -> Iterator[str]:
    if len(results.tables.get("background", ())):
        yield "background.csv and --verbose have the background flows' completion times."
    could_split = not (results.summary["interrupted"] or has_scheduler(results))
    if could_split and "lost_time" not in results.tables:
        yield NOT_SPLIT
