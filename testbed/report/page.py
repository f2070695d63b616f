"""The page: its tables and charts, and the template that holds them."""

from collections.abc import Callable
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from testbed.analysis import listings, queueing, tail
from testbed.analysis.accuracy import Accuracy
from testbed.analysis.listings import COUNTERS, Listing
from testbed.analysis.verdict import Verdict, milliseconds
from testbed.analysis.warmup import has_warmup
from testbed.report import iteration_charts, network_charts
from testbed.report.cluster_charts import queueing_chart
from testbed.report.layout import Chart, lay_out
from testbed.report.shapes import Drawing, Stroke
from testbed.results.tables import Results

MAX_JOBS = 100
MAX_RUNS = 300
SLOWEST_SHOWN = 18
LINKS_SHOWN = 10


def _svg_path(stroke: Stroke) -> str:
    points = np.c_[stroke.x, stroke.y].round(1)
    known = np.isfinite(points).all(axis=1)
    starts = ~np.append(False, known[:-1])
    steps = zip(np.where(starts, "M", " ")[known].tolist(), points[known].tolist(), strict=True)
    return "".join(f"{verb}{x:g},{y:g}" for verb, (x, y) in steps)


def _causes(rows: pd.DataFrame) -> Listing:
    slowest, meetings = tail.mean_parts(rows[rows["in_tail"]]), tail.worst_meetings(rows)
    excess = slowest - tail.mean_parts(rows)
    cells = []
    for cc, row in slowest.iterrows():
        met = "none"
        if cc in meetings.index:
            met = "{job} met {rival} on {link}".format_map(meetings.loc[cc])
        times = (milliseconds(row[n], like_s=row["duration_s"]) for n in ("duration_s", "alone_s"))
        more = (milliseconds(excess.loc[cc, n], like_s=row["duration_s"]) for n in tail.PARTS)
        signed = (text if float(text) < 0 else "+" + text.lstrip("-") for text in more)
        cells.append([cc, met, *times, *signed])
    headers = ["controller", "costliest meeting", "time", "alone", *tail.PARTS.values()]
    title = f"Each job's slowest {tail.TAIL_SHARE:.0%}, and what they add to the mean, in ms"
    return Listing(title, headers, cells, 2)


def _slowest(rows: pd.DataFrame) -> Listing:
    each = max(1, min(8, SLOWEST_SHOWN // rows["cc"].nunique()))
    times = ("duration_s", "alone_s", *tail.PARTS)
    cells = [
        [
            *(row[name] or "none" for name in ("cc", "job", "link", "rival")),
            *(str(row[name]) for name in ("seed", "iteration")),
            *(milliseconds(row[name], like_s=row["duration_s"]) for name in times),
        ]
        for _, own in rows.groupby("cc", sort=False)
        for row in own[own["stretch"] >= 1].nlargest(each, "stretch").to_dict("records")
    ]
    headers = ["controller", "job", "shared link", "against", "seed", "iteration", "time", "alone"]
    title = "The iterations furthest above their job's median, in ms"
    return Listing(title, [*headers, *tail.PARTS.values()], cells, 4)


def _busiest_links(results: Results) -> Listing:
    links = results.tables["links"]
    about = {cc: listings.estimated_mark(results, cc) for cc in links["cc"].unique()}
    links = links[links["seed"] == results.summary["seeds"][0]]
    each = max(2, LINKS_SHOWN // max(1, links["cc"].nunique()))
    cells = [
        [
            cc,
            row.link,
            f"{row.utilisation:.1%}",
            f"{row.peak_queue_bytes / 1000:,.0f}",
            *(f"{about[cc] * bool(count)}{count:,}" for count in (row.ecn_marks, row.pfc_pauses)),
        ]
        for cc, own in links.groupby("cc", sort=False)
        for row in own.nlargest(each, "utilisation").itertuples()
    ]
    headers = ["controller", "link", "utilisation", "peak queue (kB)", "ECN marks", "PFC pauses"]
    return Listing("The busiest links, first seed", headers, cells, 2)


def _runs(results: Results) -> Listing:
    runs = results.summary["runs"]
    cells = [
        [
            run["cc"] + ("" if run["finished"] else " (interrupted)"),
            str(run["seed"]),
            f"{run['simulated_s']:.4g}",
            f"{run['data_packet_hops']:,}",
            *(
                f"{'~' * bool(run.get('counters_estimated') and run[n])}{run[n]:,}"
                for n in COUNTERS
            ),
            f"{run['cpu_s']:.2f}",
            f"{run['skipped_share']:.1%}",
        ]
        for run in runs[:MAX_RUNS]
    ]
    headers = ["controller", "seed", "simulated (s)", "packet-hops", *COUNTERS.values(), "CPU (s)"]
    title = "Runs" if len(runs) <= MAX_RUNS else f"The first {MAX_RUNS} runs"
    return Listing(title, [*headers, "fast-forwarded"], cells, 1)


def _traces(results: Results) -> list[dict[str, Any]]:
    """Jobs that differ only in name and place share an entry."""
    facts = ("trace", "ranks", "iterations", "trace_iterations", "origin", "transforms")
    alike: dict[str, dict[str, Any]] = {}
    for job in results.summary["jobs"]:
        key = job.get("template") or repr([job[fact] for fact in facts])
        alike.setdefault(key, {**job, "names": {}})["names"][job.get("template", job["name"])] = 1
    return list(alike.values())


def render_page(
    results: Results, verdict: Verdict, accuracy: Accuracy, save: Callable[[Chart, Drawing], None]
) -> str:
    """`save` gets each chart, and its drawing for the page, as soon as it is ready."""

    def figure(chart: Chart, saved: bool = True) -> dict[str, Any]:
        drawing = lay_out(chart)
        if saved:
            save(chart, drawing)
        return {"chart": chart, "drawing": drawing, "saved": saved}

    parts: dict[str, Any] = {}
    if len(verdict.by("p99")) > 1:
        parts["behind"] = figure(iteration_charts.verdict_chart(results, verdict))
    if len(results.iterations):
        rows = tail.explained_iterations(results)
        parts |= {
            "tail": figure(iteration_charts.ccdf_chart(results)),
            "cdf": figure(iteration_charts.cdf_chart(results)),
            "course": figure(iteration_charts.course_chart(results)),
            "breakdown": figure(iteration_charts.breakdown_chart(rows)),
        }
    if "lost_time" in results.tables:
        parts["lost"] = figure(iteration_charts.lost_time_chart(results))
        parts["lost_by_job"] = listings.lost_time_listing(results, MAX_JOBS, pool=True)
    parts["watched"] = [
        (link, figure(throughput, saved=not place), figure(queue, saved=not place))
        for place, (link, throughput, queue) in enumerate(network_charts.link_charts(results))
    ]
    if len(results.tables.get("controllers", ())):
        parts["state"] = figure(network_charts.controller_chart(results))
    if len(results.tables["links"]):
        parts["fabric"] = figure(network_charts.fabric_chart(results))
        parts["busiest"] = _busiest_links(results)
    if len(results.tables.get("background", ())):
        parts["background"] = listings.background_listing(results)
    if queueing.has_scheduler(results) and len(queueing.paired_jobs(results)):
        parts["queueing"] = queueing.queueing_listing(results), figure(queueing_chart(results))
    if accuracy.curves:
        parts["loss"] = figure(iteration_charts.loss_chart(results, accuracy))
        parts["time_to_loss"] = listings.accuracy_listing(results, accuracy, MAX_JOBS)
    if len(results.iterations):
        parts |= {"causes": _causes(rows), "slowest": _slowest(rows)}
        parts["statistics"] = [
            listings.statistics_listing(results, settled, MAX_JOBS, pool=False)
            for settled in ((False, True) if has_warmup(results) else (False,))
        ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("testbed.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["svg_path"] = _svg_path
    return environment.get_template("page.html").render(
        parts,
        summary=results.summary,
        scenario=results.settings,
        verdict=verdict,
        ranking=listings.ranking_listing(verdict),
        notes=listings.notes_on_runs(results),
        loss_notes=accuracy.notes,
        traces=_traces(results),
        runs=_runs(results),
    )
