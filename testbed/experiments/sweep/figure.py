"""A sweep as a figure: iteration time against the first varied key, a line per controller."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import offset_copy
from pandas.api.types import is_numeric_dtype

from testbed.intervals import CONFIDENCE, mean_interval

MAX_ROWS = 12
MAX_TICKS = 10
LOG_SPAN = 8  # values that span this ratio, and grow by steps of a factor, get a log axis
STATISTICS = {
    "settled_mean_s": "Mean iteration time (ms)",
    "settled_p99_s": "p99 iteration time (ms)",
}
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "osD^vPX*"
STYLE: dict[Any, Any] = {
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def save_figure(table: pd.DataFrame, varied: Sequence[str], paths: Sequence[Path]) -> None:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = draw(table, varied)
        for path in paths:
            figure.savefig(path, dpi=160)


def draw(table: pd.DataFrame, varied: Sequence[str]) -> Figure:
    """Each combination of the other keys has a row of panels."""
    x_key, *others = [key for key in varied if key != "seed"] or ["cc"]
    whole_run = {name: table[name.removeprefix("settled_")] for name in STATISTICS}
    done = table.fillna(whole_run)[table["status"] == "ok"]  # a warm-up can leave no iteration
    rows = list(done.groupby(others, sort=False)) if others else [((), done)]
    shown = rows[:MAX_ROWS]
    figure = Figure((8, 1.2 + 2.4 * len(shown)), layout="constrained")
    grid = figure.subplots(len(shown), len(STATISTICS), squeeze=False)
    values, controllers = table[x_key].drop_duplicates(), list(table["cc"].unique())
    for panels, (others_values, part) in zip(grid, shown, strict=True):
        title = ", ".join(f"{k} = {v}" for k, v in zip(others, others_values, strict=True))
        for axes, (column, y_label) in zip(panels, STATISTICS.items(), strict=True):
            _plot(axes, part, column, values, controllers)
            axes.set(xlabel="controller" if x_key == "cc" else x_key, ylabel=y_label)
            axes.set_title(title, fontsize=9, wrap=True)
    lines = grid[0, 0].containers
    figure.legend(lines, controllers, loc="outside upper center", ncols=4, frameon=False)
    figure.supxlabel(_caption(table, len(rows)), fontsize=8, color="#555555", wrap=True)
    return figure


def _caption(table: pd.DataFrame, rows: int) -> str:
    seeds, missing = table["seed"].nunique(), (table["status"] != "ok").sum()
    has_unsettled = table.loc[table["status"] == "ok", "settled_mean_s"].isna().any()
    caption = f"After the warm-up{' (if a run outlasts it)' * int(has_unsettled)}, mean over jobs. "
    caption += f"Bars: {CONFIDENCE:.0%} intervals over {seeds} seeds." if seeds > 1 else "One seed."
    caption += f" Runs failed or pending: {missing}." if missing else ""
    return caption + (f" The first {MAX_ROWS} of {rows} rows." if rows > MAX_ROWS else "")


def _plot(
    axes: Axes, part: pd.DataFrame, column: str, values: pd.Series, controllers: Sequence[str]
) -> None:
    is_numeric, figure = is_numeric_dtype(values), cast(Figure, axes.figure)
    values = values.sort_values() if is_numeric else values
    places = values.to_numpy(float) if is_numeric else np.arange(len(values))
    for index, name in enumerate(controllers):
        own = part[part["cc"] == name]
        by_seed = (1000 * own[column]).groupby([own[values.name], own["seed"]]).mean()
        points = by_seed.groupby(level=0).agg(mean="mean", interval=mean_interval).reindex(values)
        series = axes.errorbar(
            places,
            points["mean"].to_numpy(float),
            points["interval"].to_numpy(float),
            color=COLOURS[index % len(COLOURS)],
            marker=MARKERS[index % len(MARKERS)],
            linestyle=("--" if "+" in name else "-") if is_numeric else "none",
            markersize=5,
            markerfacecolor="none",
            linewidth=1.2,
            capsize=2,
        )
        # Side by side, so that equal results do not hide each other.
        steps = (index - (len(controllers) - 1) / 2) * (values.name != "cc")
        shift_pt = steps * (3 if is_numeric else 9)
        for artist in series.get_children():
            artist.set_transform(offset_copy(axes.transData, figure, shift_pt, units="points"))
    if (
        is_numeric
        and 0 < LOG_SPAN * places[0] <= places[-1]
        and np.ptp(np.diff(places)) > places[0]
    ):
        axes.set_xscale("log")
        axes.minorticks_off()
    if not is_numeric:
        is_crowded = sum(len(str(value)) + 2 for value in values) > 45
        slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if is_crowded else {}
        axes.set_xticks(places, [str(value)[:40] for value in values], **slant)
        axes.set_xlim(-0.5, len(places) - 0.5)
    elif len(places) <= MAX_TICKS:
        axes.set_xticks(places, [f"{place:g}" for place in places])
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.grid(axis="y", color="#e5e5e5")
