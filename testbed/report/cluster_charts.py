"""Charts of a cluster's queue, and of the gains in its study."""

import numpy as np
import pandas as pd

from testbed.analysis.queueing import paired_jobs
from testbed.intervals import CONFIDENCE
from testbed.report.iteration_charts import GUIDE, MAX_POINTS, controller_styles
from testbed.report.layout import PALETTE, Axis, Chart, Panel, Style, segments, stroke
from testbed.report.shapes import INK, Stroke
from testbed.results.tables import Results

MOST_STEPS = 2000
GAIN_STYLES = {"p95": Style(PALETTE[2]), "mean": Style(PALETTE[0]), "p5": Style(PALETTE[3])}
PAPER_STYLE = Style(INK, 1, (4, 2))


def _cdf(times_s: pd.Series, style: Style) -> Stroke:
    shares = np.linspace(0, 1, MAX_POINTS)
    return stroke(np.quantile(times_s, shares, method="inverted_cdf"), shares, style)


def _level(begins_s: pd.Series, ends_s: pd.Series, sizes: pd.Series, style: Style) -> Stroke:
    """The sum of the sizes between their beginnings and ends."""
    changes = pd.Series(np.append(sizes, -sizes), np.append(begins_s, ends_s))
    levels = changes.groupby(level=0).sum().cumsum()
    levels = levels.iloc[:: 1 + len(levels) // MOST_STEPS]
    return stroke(np.repeat(levels.index, 2), np.append(0, np.repeat(levels, 2)[:-1]), style)


def queueing_chart(results: Results) -> Chart:
    styles, jobs = controller_styles(results), paired_jobs(results)
    panels = []
    for title, column in (("Waiting", "waiting_s"), ("Completion", "completion_s")):
        strokes = [_cdf(own[column], styles[cc]) for cc, own in jobs.groupby("cc", sort=False)]
        panels.append(Panel(title, strokes, Axis("Time from arrival (s)"), Axis("CDF", (0, 1))))
    first = jobs[jobs["seed"] == jobs["seed"].iloc[0]].assign(one=1)
    for title, unit, *columns in (
        ("Busy", "GPUs", "start_s", "end_s", "ranks"),
        ("Queued", "Jobs", "arrival_s", "start_s", "one"),
    ):
        strokes = [
            _level(own[columns[0]], own[columns[1]], own[columns[2]], styles[cc])
            for cc, own in first.groupby("cc", sort=False)
        ]
        panels.append(Panel(title, strokes, Axis("Time (s)"), Axis(unit, (0, 1), whole=True)))
    caption = "The CDFs have all seeds; the rest, the first. The same jobs arrive in each run."
    if not jobs["waiting_s"].any():
        panels = [panel for panel in panels if panel.title not in ("Waiting", "Queued")]
        caption += " No job had to wait."
    return Chart("jobs", "Jobs and their queue", caption, panels, styles, 2, 110)


def gain_chart(gains: pd.DataFrame) -> Chart:
    panels, ends = [], (gains["load"].min() - 0.05, gains["load"].max() + 0.05)
    for variant, own in gains.groupby("variant", sort=False):
        loads, strokes = own["load"], [segments(ends[0], 1, ends[1], 1, GUIDE)]
        for name, style in GAIN_STYLES.items():
            strokes.append(stroke(loads, own[name], style))
            strokes.append(segments(loads - 0.01, own[name], loads + 0.01, own[name], style))
            low, high = (own[f"{name}_{end}"].fillna(own[name]) for end in ("low", "high"))
            strokes.append(segments(loads, low, loads, high, style._replace(width=0.7)))
        for figure in own[["paper_p5", "paper_p95"]].iloc[0].dropna():
            strokes.append(segments(ends[0], figure, ends[1], figure, PAPER_STYLE))
        panels.append(Panel(variant, strokes, Axis("Load"), Axis("Gain in throughput")))
    caption = f"Whiskers are {CONFIDENCE:.0%} confidence intervals, where snapshots suffice."
    legend = GAIN_STYLES | {"the paper's extremes": PAPER_STYLE}
    return Chart("gains", "Gain over the base", caption, panels, legend, min(3, len(panels)))
