"""Which controller is fastest: absolute iteration time, paired over seeds."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from testbed.analysis.audits import audit_sentence, audited_errors
from testbed.analysis.warmup import after_warmup_text, fitting_warmups
from testbed.analysis.wording import listed
from testbed.intervals import CONFIDENCE, jackknife_interval
from testbed.results.tables import PERCENTILES, Results

STATISTICS = {"p99": "p99 iteration time", "mean": "mean iteration time"}
RANKING_COLUMNS = [
    *("statistic", "cc", "time_s", "interval_s", "behind_s", "behind_interval_s"),
    *("audited_error", "audited_interval"),
]
P99_ITERATIONS = round(1 / (1 - PERCENTILES["p99_s"]))  # with fewer, p99 is just the maximum
MOST_SEED_GROUPS = 30  # so that the work grows no faster than the seeds
_FIGURE_OF: dict[str, Any] = {"p99": partial(np.quantile, q=PERCENTILES["p99_s"]), "mean": np.mean}


@dataclass(frozen=True)
class Verdict:
    """`ranking` has the fastest first. Intervals are half-widths, and NaN with one seed."""

    ranking: pd.DataFrame
    winners: dict[str, str | None]  # by statistic
    sentences: list[str]  # one for each statistic
    basis: str
    audit: str = ""  # what is known of fast-forward's error; empty if it was not used

    def by(self, statistic: str) -> pd.DataFrame:
        return self.ranking[self.ranking["statistic"] == statistic]


def _paired_rows(results: Results) -> tuple[pd.DataFrame, dict[str, int]]:
    """The iterations that every ranked controller has, and the warm-ups left out of them."""
    rows, runs = results.iterations, results.runs
    if runs["finished"].any():
        rows = rows.merge(runs.loc[runs["finished"], ["cc", "seed"]])
    having = rows.groupby(["seed", "job", "iteration"])["cc"].transform("size")
    rows = rows[having == rows["cc"].nunique()]
    warmups = fitting_warmups(results, rows, "seed")
    return rows[rows["iteration"] >= rows["job"].map(warmups)], warmups


def verdict(results: Results) -> Verdict:
    """A figure is each job's statistic over all seeds' iterations, averaged over the jobs."""
    rows, warmups = _paired_rows(results)
    if rows.empty:
        nothing = ["No iteration finished under every controller, so there is nothing to rank."]
        return Verdict(pd.DataFrame(columns=RANKING_COLUMNS), {}, nothing, "")
    errors = audited_errors(results)
    fewest = int(rows.groupby(["cc", "job"]).size().min())
    rankings, winners, sentences = [], {}, []
    for statistic, what in STATISTICS.items():
        ranking = _rank(*_figures(rows, statistic), errors).assign(statistic=statistic)
        too_few = statistic == "p99" and fewest < P99_ITERATIONS
        winners[statistic], sentence = _judge(ranking, what, fewest if too_few else None)
        rankings.append(ranking[RANKING_COLUMNS])
        sentences.append(sentence)
    ranking = pd.concat(rankings, ignore_index=True)
    basis = _basis(results, rows, warmups, is_audited=bool(errors["interval"].any()))
    return Verdict(ranking, winners, sentences, basis, audit_sentence(results))


def _figures(rows: pd.DataFrame, statistic: str) -> tuple[pd.Series, pd.DataFrame]:
    """By controller: its figure, and its figures with each seed, or group of seeds, left out."""
    groups = rows["seed"].factorize()[0] % MOST_SEED_GROUPS
    by_job = {}
    for key, own in rows.assign(group=groups).groupby(["cc", "job"], sort=False):
        times_s, owners = own["duration_s"].to_numpy(), own["group"].to_numpy()
        kept = [times_s, *(times_s[owners != group] for group in range(groups.max() + 1))]
        by_job[key] = [_FIGURE_OF[statistic](each) if len(each) else np.nan for each in kept]
    table = pd.DataFrame(by_job).T.groupby(level=0, sort=False).mean().T
    return table.iloc[0], table.iloc[1:]


def _rank(times_s: pd.Series, left_out_s: pd.DataFrame, errors: pd.DataFrame) -> pd.DataFrame:
    """An interval has the spread between seeds, the audit's own, and the error that it found."""
    times_s = times_s.sort_values(kind="stable")
    best, left_out_s, errors = (
        times_s.index[0],
        left_out_s[times_s.index],
        errors.reindex(times_s.index),
    )
    error_s, doubt_s = (errors[name].fillna(0) * times_s for name in ("error", "interval"))
    behind_left_out_s = left_out_s.sub(left_out_s[best], axis=0).round(9)
    gap_doubt_s = np.hypot(doubt_s, doubt_s[best]) * (times_s.index != best)
    gap_spread_s = np.hypot(behind_left_out_s.apply(jackknife_interval), gap_doubt_s)
    columns = {
        "time_s": times_s,
        "interval_s": np.hypot(left_out_s.apply(jackknife_interval), doubt_s) + error_s.abs(),
        "behind_s": (times_s - times_s[best]).round(9),  # less than a nanosecond is a tie
        "behind_interval_s": gap_spread_s + (error_s - error_s[best]).abs(),
        "audited_error": errors["error"],
        "audited_interval": errors["interval"],
    }
    return pd.DataFrame(columns).rename_axis("cc").reset_index()


def _judge(ranking: pd.DataFrame, what: str, too_few: int | None) -> tuple[str | None, str]:
    """`too_few` is the number of iterations, if they cannot support this statistic."""
    best, rest = ranking.iloc[0], ranking.iloc[1:]
    time = f"{milliseconds(best['time_s'])} ms"
    if rest.empty:
        time = f"{milliseconds(best['time_s'], best['interval_s'])} ms"
        return None, f"The {what} under {best['cc']} is {time}."
    if not rest["behind_s"].any():
        return None, f"Every controller gives the same {what}, {time}."
    second = rest.iloc[0]
    gap, spread = (
        100 * second[name] / second["time_s"] for name in ("behind_s", "behind_interval_s")
    )
    if np.isnan(spread):
        lead = f"{gap:.2g}% below {second['cc']}" if gap else f"level with {second['cc']}"
        return None, f"With this one seed, {best['cc']} has the lowest {what}: {time}, {lead}."
    decimals = 1 if max(gap, spread) >= 1 else 2
    lead = f"{time}, {gap:.{decimals}f}% ± {spread:.{decimals}f}% below {second['cc']}"
    close = rest.loc[rest["behind_s"] <= rest["behind_interval_s"], "cc"]
    if too_few is None and close.empty:
        return best["cc"], f"{best['cc']} wins on {what}: {lead}."
    doubt = f"within the confidence interval of {listed(close)}"
    if too_few is not None:
        doubt = f"a job has only {too_few} iterations, and p99 needs {P99_ITERATIONS}"
    return None, f"No winner on {what}: {best['cc']} is lowest at {lead}, but {doubt}."


def _basis(results: Results, rows: pd.DataFrame, warmups: dict[str, int], is_audited: bool) -> str:
    seeds, jobs = rows["seed"].nunique(), rows["job"].nunique()
    part = after_warmup_text(warmups) or "over the whole run"
    text = f"Times are taken {part}" + f", from all {seeds} seeds together" * (seeds > 1)
    text += f", and averaged over {jobs} jobs. " if jobs > 1 else ". "
    if seeds > 1:
        text += f"± is a {CONFIDENCE:.0%} confidence interval over the seeds, paired for a gap"
        text += ", widened by the audited error." if is_audited else "."
    else:
        no_winner = ", and so no winner" * (rows["cc"].nunique() > 1)
        text += f"One seed gives no confidence interval{no_winner}; add --seeds 5."
    if missing := [cc for cc in results.summary["controllers"] if cc not in set(rows["cc"])]:
        text += f" Not ranked, because unfinished: {listed(missing)}."
    return text


def milliseconds(time_s: float, interval_s: float = np.nan, like_s: float | None = None) -> str:
    """With as many decimals as suit `like_s`, so that a table's row lines up."""
    decimals = 2 if (time_s if like_s is None else like_s) >= 0.01 else 4
    spread = "" if np.isnan(interval_s) else f" ± {1000 * interval_s:.{decimals}f}"
    return f"{1000 * time_s:z.{decimals}f}{spread}"
