"""Charts of iteration times and loss."""

from collections.abc import Callable, Iterable
from itertools import cycle

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from testbed.analysis.accuracy import TRUE_CURVES, Accuracy, Curve
from testbed.analysis.grouping import group_names, most_slowed, pooled
from testbed.analysis.lost_time import LOSSES, lost_by_controller
from testbed.analysis.tail import PARTS, TAIL_SHARE, mean_parts
from testbed.analysis.verdict import STATISTICS, Verdict
from testbed.analysis.warmup import after_warmup_text, has_warmup, usable_warmups
from testbed.report.layout import PALETTE, Axis, Chart, Panel, Style, box, segments, stroke
from testbed.report.shapes import INK, MUTED, Stroke
from testbed.results.tables import Results

MAX_PANELS = 32
# By the most panels that it holds: a grid's columns, and the height of a panel.
GRIDS = {1: (1, 190), 2: (2, 125), 3: (3, 110), 4: (2, 125), 9: (3, 100), MAX_PANELS: (4, 66)}
MAX_POINTS = 300
GUIDE = Style(MUTED, 0.8, (1, 2))
LOSS_STYLES = {
    "own collisions": Style("#56b4e9", filled=True),
    "cc cost when alone": Style("#8e5bb5", filled=True),
    "rivals": Style("#d55e00", filled=True),
}
PART_COLOURS = {"compute": "#a9b4c4", "network": "#d55e00", "waiting": "#f0c35c"}


def controller_styles(results: Results) -> dict[str, Style]:
    """A remedy is dashed, so that it stands out from its base in grey print too."""
    names = results.summary["controllers"]
    return {
        name: Style(colour, dashes=(4, 1.5) if "+" in name else ())
        for name, colour in zip(names, cycle(PALETTE))
    }


def _line(x: NDArray[np.float64], y: NDArray[np.float64], style: Style) -> Stroke:
    """A lone point would have no length."""
    if len(x) == 1:
        return stroke(x[0] + 0.02 * (x[0] or 1) * np.array([-1, 1]), [y[0], y[0]], style)
    return stroke(x, y, style)


def _time_axis() -> Axis:
    return Axis("Iteration time (ms)", may_be_log=True)


def _job_grid(
    name: str, title: str, caption: str, panels: list[Panel], legend: dict[str, Style]
) -> Chart:
    columns, height = next(grid for most, grid in GRIDS.items() if len(panels) <= most)
    if len(panels) == MAX_PANELS:
        caption += f" At most {MAX_PANELS} jobs are drawn."
    return Chart(name, title, caption, panels, legend, columns, height)


def _by_job(results: Results) -> Iterable[tuple[str, pd.DataFrame]]:
    """The rows have their own job's `warmup`, which may differ within a pool."""
    shown, warmups = pooled(results), results.iterations["job"].map(usable_warmups(results))
    rows = shown.iterations.assign(warmup=warmups)
    return rows[rows["job"].isin(most_slowed(shown, MAX_PANELS))].groupby("job", sort=False)


def verdict_chart(results: Results, verdict: Verdict) -> Chart:
    styles, order = controller_styles(results), list(verdict.by("p99")["cc"])[::-1]
    panels = []
    for statistic, what in STATISTICS.items():
        strokes = []
        for row in verdict.by(statistic).itertuples():
            at, behind = order.index(row.cc), 1000 * row.behind_s
            strokes.append(box(0, behind, at - 0.3, at + 0.3, styles[row.cc].colour))
            if row.behind_interval_s > 0:
                low, high = behind + 1000 * row.behind_interval_s * np.array([-1, 1])
                ends = np.array([low, high])
                strokes.append(segments(low, at, high, at, Style(INK, 0.9)))
                strokes.append(segments(ends, at - 0.15, ends, at + 0.15, Style(INK, 0.9)))
        strokes.append(segments(0, -0.5, 0, len(order) - 0.5, Style(INK, 0.8)))
        panels.append(Panel(what, strokes, Axis("Behind the lowest (ms)"), Axis(names=order)))
    caption = "Whiskers, where there are several seeds, are confidence intervals of the difference."
    return Chart("verdict", "How far behind", caption, panels, {}, 2, 16 * len(order))


def _cdf(durations_s: pd.Series, style: Style) -> Stroke:
    """Thinned if long, but never in its tail."""
    times = np.sort(1000 * durations_s.to_numpy())
    ranks = np.arange(len(times))
    kept = ranks[(ranks % (1 + len(ranks) // MAX_POINTS) == 0) | (ranks >= len(ranks) - 100)]
    shares = np.append(0, (kept + 1) / len(times))
    return stroke(np.repeat(times[kept], 2), np.repeat(shares, 2)[1:-1], style)


def _ccdf(durations_s: pd.Series, style: Style) -> Stroke:
    """The share that take at least this long. If thinned, it is so evenly on a logarithmic axis."""
    times = np.sort(1000 * durations_s.to_numpy())
    slower = np.arange(len(times), 0, -1)
    if len(times) > MAX_POINTS:
        slower = np.unique(np.geomspace(1, len(times), MAX_POINTS).round().astype(int))[::-1]
    x, y = np.repeat(times[-slower], 2)[:-1], np.repeat(slower / len(times), 2)[1:]
    return stroke(np.append(x, x[-1]), np.append(y, 0.8 / len(times)), style)


def _distributions(
    results: Results, curve: Callable[[pd.Series, Style], Stroke], y: Axis
) -> tuple[str, list[Panel], dict[str, Style]]:
    """A caption, a panel for each job, and the legend."""
    styles, panels = controller_styles(results), []
    for job, rows in _by_job(results):
        settled = rows[rows["iteration"] >= rows["warmup"]]
        by_controller = settled.groupby("cc", sort=False)["duration_s"]
        strokes = [curve(durations_s, styles[cc]) for cc, durations_s in by_controller]
        panels.append(Panel(job, strokes, _time_axis(), y))
    caption = f"All seeds, {after_warmup_text(usable_warmups(results)) or 'whole run'}."
    return f"{caption} Equal curves hide each other.", panels, styles


def cdf_chart(results: Results) -> Chart:
    parts = _distributions(results, _cdf, Axis("CDF", (0, 1)))
    return _job_grid("cdf", "Distribution of iteration time", *parts)


def ccdf_chart(results: Results) -> Chart:
    y = Axis("CCDF", (0.1, 1), is_log=True)
    caption, panels, legend = _distributions(results, _ccdf, y)
    caption = f"The share of iterations that take at least this long; p99 is at 0.01. {caption}"
    return _job_grid("tail", "The tail of iteration time", caption, panels, legend)


def lost_time_chart(results: Results) -> Chart:
    lost_ms, strokes = 1000 * lost_by_controller(results)[::-1], []
    for at, parts_ms in enumerate(lost_ms[list(LOSSES)].to_numpy()):
        ends_ms = {False: 0.0, True: 0.0}  # of the losses, and of the gains left of zero
        for part_ms, style in zip(parts_ms, LOSS_STYLES.values(), strict=True):
            start_ms = ends_ms[part_ms < 0]
            ends_ms[part_ms < 0] += part_ms
            strokes.append(box(start_ms, start_ms + part_ms, at - 0.32, at + 0.32, style.colour))
    strokes.append(segments(0, -0.5, 0, len(lost_ms) - 0.5, Style(INK, 0.8)))
    ideal_ms = lost_ms["ideal_s"].mean()
    x = Axis("Lost in an iteration (ms)", (0, 0.01 * ideal_ms))  # so that noise looks small
    caption = (
        f"Means over jobs and seeds, beyond an ideal iteration of {ideal_ms:,.4g} ms. "
        "A part left of zero is a gain."
    )
    panels = [Panel("", strokes, x, Axis(names=list(lost_ms.index)))]
    height = 16 * len(lost_ms) + 8
    return Chart("lost_time", "Lost time by cause", caption, panels, LOSS_STYLES, 1, height)


def course_chart(results: Results) -> Chart:
    styles, panels = controller_styles(results), []
    for job, rows in _by_job(results):
        means = rows.groupby(["iteration", "cc"])["duration_s"].mean().unstack() * 1000
        stride = 1 + len(means) // MAX_POINTS
        means = means.groupby(means.index // stride * stride).max()
        x = means.index.to_numpy(float)
        strokes = [_line(x, means[cc].to_numpy(), styles[cc]) for cc in styles if cc in means]
        if warmup := int(rows["warmup"].max()):
            low, high = means.min().min(), means.max().max()
            strokes.append(segments(warmup, low, warmup, high, GUIDE))
        axes = Axis("Iteration", whole=True), _time_axis()
        panels.append(Panel(job, strokes, *axes))
    caption = "The mean over seeds and pooled copies; a long run shows each stretch's highest."
    legend = styles | ({"end of warm-up": GUIDE} if has_warmup(results) else {})
    return _job_grid("iterations", "Iteration time by iteration", caption, panels, legend)


def breakdown_chart(rows: pd.DataFrame) -> Chart:
    slowest = mean_parts(rows[rows["in_tail"]])
    parts = {"All iterations": mean_parts(rows), f"Each job's slowest {TAIL_SHARE:.0%}": slowest}
    order, panels = list(slowest.index)[::-1], []
    for title, table in parts.items():
        strokes = []
        for at, cc in enumerate(order):
            edges = np.append(0, 1000 * table.loc[cc, list(PARTS)].to_numpy().cumsum())
            for part, left, right in zip(PARTS.values(), edges, edges[1:], strict=False):
                strokes.append(box(left, right, at - 0.32, at + 0.32, PART_COLOURS[part]))
        x = Axis("Iteration time (ms)", (0, 1000 * slowest["duration_s"].max()))
        panels.append(Panel(title, strokes, x, Axis(names=order)))
    legend = {part: Style(colour, filled=True) for part, colour in PART_COLOURS.items()}
    caption = (
        "Averaged over ranks and jobs. Network is time in which a rank does not compute and its "
        "job has messages in flight; waiting is the rest, such as for a straggler."
    )
    return Chart(
        "breakdown", "Where the time goes", caption, panels, legend, 2, 16 * len(order) + 8
    )


def loss_chart(results: Results, accuracy: Accuracy) -> Chart:
    styles, groups = controller_styles(results), group_names(results)
    firsts: dict[str, dict[str, Curve]] = {}
    for curve in accuracy.curves:
        firsts.setdefault(groups[curve.job], {}).setdefault(curve.cc, curve)
    end_ms = 1000 * max(
        curve.time_s[np.isfinite(curve.loss)].max(initial=0) for curve in accuracy.curves
    )
    panels = []
    for curves in list(firsts.values())[:MAX_PANELS]:
        strokes = [segments(0, accuracy.target_loss, end_ms, accuracy.target_loss, GUIDE)]
        for cc, curve in curves.items():
            known = np.flatnonzero(np.isfinite(curve.loss))
            known = known[:: 1 + len(known) // MAX_POINTS]
            strokes.append(_line(1000 * curve.time_s[known], curve.loss[known], styles[cc]))
        is_true = all(each.source in TRUE_CURVES for each in curves.values())
        title = curve.job + ("" if is_true else " (not true)")
        panels.append(Panel(title, strokes, Axis("Time since its start (ms)"), Axis("Loss")))
    caption = "The first seed, and the first of pooled copies; loss.csv has every curve."
    legend = styles | {"target": GUIDE}
    return _job_grid("loss", "Loss against simulated time", caption, panels, legend)
