"""Which controller is fastest: absolute iteration time, paired over seeds."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from testbed.results.tables import PERCENTILES, Results

CONFIDENCE = 0.95
STATISTICS = {"p99": "p99 iteration time", "mean": "mean iteration time"}
RANKING_COLUMNS = ["statistic", "cc", "time_s", "interval_s", "behind_s", "behind_interval_s"]


@dataclass(frozen=True)
class Verdict:
    """`ranking` has the fastest first. Intervals are half-widths, and NaN with one seed."""

    ranking: pd.DataFrame
    winners: dict[str, str | None]  # by statistic
    sentences: list[str]  # one for each statistic
    basis: str

    def by(self, statistic: str) -> pd.DataFrame:
        return self.ranking[self.ranking["statistic"] == statistic]


def interval(samples: pd.Series) -> float:
    """Half the width of Student's confidence interval for the mean."""
    if len(samples) < 2:
        return np.nan
    from scipy.special import stdtrit

    return float(stdtrit(len(samples) - 1, (1 + CONFIDENCE) / 2) * samples.sem())


def usable_warmup(results: Results) -> int:
    """The warm-up, or 0 if it would leave a job with no iteration."""
    last = results.iterations.groupby(["cc", "job"])["iteration"].max()
    return results.warmup if len(last) and last.min() >= results.warmup else 0


def _paired_rows(results: Results) -> tuple[pd.DataFrame, int]:
    """The iterations that every ranked controller has, and the warm-up left out of them."""
    rows, runs = results.iterations, results.runs
    if runs["finished"].any():
        rows = rows.merge(runs.loc[runs["finished"], ["cc", "seed"]])
    having = rows.groupby(["seed", "job", "iteration"])["cc"].transform("size")
    rows = rows[having == rows["cc"].nunique()]
    settled = len(rows) and rows.groupby(["seed", "job"])["iteration"].max().min() >= results.warmup
    warmup = results.warmup if settled else 0
    return rows[rows["iteration"] >= warmup], warmup


def verdict(results: Results) -> Verdict:
    """A run's figure is each job's statistic, averaged over the jobs."""
    rows, warmup = _paired_rows(results)
    if rows.empty:
        nothing = ["No iteration finished under every controller, so there is nothing to rank."]
        return Verdict(pd.DataFrame(columns=RANKING_COLUMNS), {}, nothing, "")
    durations = rows.groupby(["cc", "seed", "job"], sort=False)["duration_s"]
    per_job = {"p99": durations.quantile(PERCENTILES["p99_s"]), "mean": durations.mean()}
    rankings, winners, sentences = [], {}, []
    for statistic, figures in per_job.items():
        by_seed = figures.groupby(["seed", "cc"], sort=False).mean().unstack(sort=False)
        ranking = _rank(by_seed).assign(statistic=statistic)[RANKING_COLUMNS]
        winners[statistic], sentence = _judge(ranking, STATISTICS[statistic])
        rankings.append(ranking)
        sentences.append(sentence)
    basis = _basis(results, rows, warmup, int(durations.size().min()))
    return Verdict(pd.concat(rankings, ignore_index=True), winners, sentences, basis)


def _rank(by_seed: pd.DataFrame) -> pd.DataFrame:
    times = by_seed[by_seed.mean().sort_values(kind="stable").index]
    behind = times.sub(times.iloc[:, 0], axis=0).round(9)  # less than a nanosecond is a tie
    columns = {
        "time_s": times.mean(),
        "interval_s": times.apply(interval),
        "behind_s": behind.mean(),
        "behind_interval_s": behind.apply(interval),
    }
    return pd.DataFrame(columns).reset_index()


def _judge(ranking: pd.DataFrame, what: str) -> tuple[str | None, str]:
    best, rest = ranking.iloc[0], ranking.iloc[1:]
    time = f"{milliseconds(best['time_s'], best['interval_s'])} ms"
    if rest.empty:
        return None, f"The {what} under {best['cc']} is {time}."
    if not rest["behind_s"].any():
        return None, f"Every controller gives the same {what}, {time}."
    second = rest.iloc[0]
    lead = f"{100 * second['behind_s'] / second['time_s']:.2g}% below {second['cc']}"
    if np.isnan(best["interval_s"]):
        lead = lead if second["behind_s"] else f"level with {second['cc']}"
        return None, f"With this one seed, {best['cc']} has the lowest {what}: {time}, {lead}."
    close = rest.loc[rest["behind_s"] <= rest["behind_interval_s"], "cc"]
    if len(close):
        return None, (
            f"No winner on {what}: {best['cc']} is lowest at {time}, "
            f"but within the confidence interval of {', '.join(close)}."
        )
    return best["cc"], f"{best['cc']} wins on {what}: {time}, {lead}."


def _basis(results: Results, rows: pd.DataFrame, warmup: int, fewest: int) -> str:
    seeds, jobs = rows["seed"].nunique(), rows["job"].nunique()
    part = f"after a warm-up of {warmup}" if warmup else "over the whole run"
    text = f"Times are taken {part}" + (f", and averaged over {jobs} jobs. " if jobs > 1 else ". ")
    if fewest < round(1 / (1 - PERCENTILES["p99_s"])):
        count = f"{fewest} iteration" + "s" * (fewest > 1)
        text += f"A job has as few as {count} in a run, so p99 is near its maximum. "
    if seeds > 1:
        text += f"± is a {CONFIDENCE:.0%} confidence interval over {seeds} seeds, paired by seed."
    else:
        no_winner = ", and so no winner" * (rows["cc"].nunique() > 1)
        text += f"One seed gives no confidence interval{no_winner}; add --seeds 5."
    if missing := [cc for cc in results.summary["controllers"] if cc not in set(rows["cc"])]:
        text += f" Not ranked, because unfinished: {', '.join(missing)}."
    return text


def milliseconds(time_s: float, interval_s: float = np.nan, like_s: float | None = None) -> str:
    """With as many decimals as suit `like_s`, so that a table's row lines up."""
    decimals = 2 if (time_s if like_s is None else like_s) >= 0.01 else 4
    spread = "" if np.isnan(interval_s) else f" ± {1000 * interval_s:.{decimals}f}"
    return f"{1000 * time_s:.{decimals}f}{spread}"
