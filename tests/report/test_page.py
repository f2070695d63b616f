import html
import json
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tomli_w
from PIL import Image

import testbed
from testbed.analysis import tail
from testbed.analysis.accuracy import time_to_loss
from testbed.analysis.verdict import verdict
from testbed.cli.screen import print_screen
from testbed.cli.summaries import print_details
from testbed.report import timeline
from testbed.report.files import write_findings, write_report
from testbed.report.iteration_charts import ccdf_chart, cdf_chart
from testbed.report.layout import lay_out, lay_out_for_paper
from testbed.report.network_charts import link_charts
from testbed.report.page import render_page

# Runs in a page that holds the report in a frame, since the report itself allows no script.
INSPECTION = """<iframe src="report.html" width="1100" height="800" onload="
  const page = this.contentDocument, all = (css) => [...page.querySelectorAll(css)];
  all('details').forEach((each) => (each.open = true));
  const sticksOut = (text) => {
    const a = text.getBoundingClientRect(), b = text.ownerSVGElement.getBoundingClientRect();
    return a.left < b.left - 1 || a.right > b.right + 1 || a.bottom > b.bottom + 1;
  };
  document.body.textContent = JSON.stringify({
    title: page.title,
    firstSection: all('h2')[0].textContent,
    active: all('script, img, link, iframe').length,
    cells: all('td').map((cell) => cell.textContent),
    labels: all('svg text').map((text) => text.textContent),
    clipped: all('svg text').filter(sticksOut).map((text) => text.textContent),
    drawn: all('figure').map((f) => [f.className, f.querySelector('svg').getBBox().height]),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  });
"></iframe>"""


@pytest.fixture(scope="module")
def folder(contended, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    testbed.save_results(contended, folder)
    write_report(folder)
    return folder


def page_of(results):
    drawings = {}

    def save(chart, drawing):
        drawings[chart.name] = chart, drawing

    page = render_page(results, verdict(results), time_to_loss(results), save)
    return page, drawings


def test_in_a_browser_charts_are_drawn_and_names_stay_text(folder, awkward_names, tmp_path):
    chromium = shutil.which("chromium") or pytest.skip("chromium is not installed")
    shutil.copy(folder / "report.html", tmp_path)
    (tmp_path / "inspect.html").write_text(INSPECTION)
    flags = "--headless --no-sandbox --allow-file-access-from-files --dump-dom"
    flags += " --disable-background-networking --disable-component-update"
    command = [chromium, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    command.append((tmp_path / "inspect.html").as_uri())
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.S)[1]))
    assert (seen["title"], seen["firstSection"]) == ("test · cc-testbed", "Verdict")
    assert (seen["active"], seen["clipped"], seen["overflow"]) == (0, [], 0)
    assert set(awkward_names) <= set(seen["cells"])
    assert set(awkward_names[1:]) <= set(seen["labels"])
    kinds = "verdict tail cdf lost_time iterations breakdown throughput queue controllers fabric"
    assert {name for name, height in seen["drawn"] if height > 50} == set(kinds.split())


def test_every_link_on_the_page_is_a_file_beside_it(folder):
    page = (folder / "report.html").read_text("utf-8")
    targets = re.findall(r'(?:href|src)="([^"#]+)"', page)
    assert {"figures/cdf.pdf", "figures/cdf.png", "timeline.json"} <= set(targets)
    assert all((folder / target).stat().st_size for target in targets)


def test_figures_embed_their_fonts_and_show_each_controller(folder):
    pdf = (folder / "figures/cdf.pdf").read_bytes()
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf
    picture = Image.open(folder / "figures/cdf.png").convert("RGB")
    below_legend = picture.crop((0, 60, *picture.size))
    colours = {colour for _, colour in below_legend.getcolors(1 << 24)}
    assert {(0x00, 0x72, 0xB2), (0xE6, 0x9F, 0x00)} <= colours


def test_csv_files_hold_no_formula(folder):
    assert "'=1+1" in set(pd.read_csv(folder / "statistics.csv")["job"])


def test_cdf_is_that_of_the_settled_iterations(contended, awkward_names):
    rows = contended.iterations
    rows = rows[(rows["job"] == awkward_names[0]) & (rows["cc"] == "dcqcn")]
    times_ms = np.sort(
        1000 * rows.loc[rows["iteration"] >= rows["job"].map(contended.warmups), "duration_s"]
    )
    curve = cdf_chart(contended).panels[0].strokes[0]
    assert np.allclose(curve.x[1::2], times_ms)
    assert np.allclose(curve.y[1::2], np.arange(1, 19) / 18)


@pytest.mark.parametrize("copies", [1, 200])
def test_the_tail_is_a_logarithmic_ccdf_that_keeps_the_slowest(contended, awkward_names, copies):
    rows = contended.iterations
    rows = rows[(rows["job"] == awkward_names[0]) & (rows["cc"] == "dcqcn")]
    rows = pd.concat(rows.assign(duration_s=rows["duration_s"] + n * 1e-7) for n in range(copies))
    times_ms = (
        1000
        * rows.loc[rows["iteration"] >= rows["job"].map(contended.warmups), "duration_s"].to_numpy()
    )
    chart = ccdf_chart(replace(contended, tables={"iterations": rows}))
    curve = chart.panels[0].strokes[0]
    assert np.allclose(curve.y[:-1:2], [(times_ms >= x).mean() for x in curve.x[:-1:2]], atol=1e-9)
    assert curve.x[-1] == times_ms.max()
    heights = {label.text: label.y for label in lay_out(chart).labels}
    low, middle, high = ("0.05", "0.1", "0.2") if copies == 1 else ("0.01", "0.1", "1")
    assert heights[low] - heights[middle] == pytest.approx(heights[middle] - heights[high])


def test_pdfs_have_a_columns_width_and_readable_type(contended, folder):
    for name, (chart, _) in page_of(contended)[1].items():
        pdf = (folder / f"figures/{name}.pdf").read_bytes()
        sizes = np.array(re.findall(rb"/MediaBox \[ 0 0 ([\d.]+) ([\d.]+)", pdf), float) / 72
        assert len(sizes) and (abs(sizes[:, 0] - 3.33) < 0.01).all() and (sizes[:, 1] < 9).all()
        labels = [label for page in lay_out_for_paper(chart) for label in page.labels]
        assert all(label.size >= 8 and 0 <= label.x <= 240 for label in labels)


def test_throughput_stacks_up_to_the_link_rate(contended):
    link, throughput, _ = next(link_charts(contended))
    assert link in ("switch0>switch1", "switch1>switch0")
    assert max(each.y.max() for each in throughput.panels[0].strokes) == pytest.approx(10, rel=0.25)


def test_the_tail_names_the_shared_link_and_a_rival(contended, awkward_names):
    worst = tail.worst_meetings(tail.explained_iterations(contended)).loc["dcqcn"]
    assert worst["link"].startswith("switch")
    assert worst["rival"] in set(awkward_names) - {worst["job"]}


def test_timeline_has_each_iteration_of_the_first_seed_and_is_bounded(contended, monkeypatch):
    events = pd.DataFrame(timeline.timeline(contended)["traceEvents"])
    slices = events[events["ph"] == "X"]
    rows = contended.iterations.query("seed == 1")
    assert sorted(slices["ts"]) == pytest.approx(sorted(1e6 * rows["start_s"]), abs=1e-3)
    for _, own in slices.groupby(["pid", "tid"]):
        assert ((own["ts"] + own["dur"]).to_numpy()[:-1] <= own["ts"].to_numpy()[1:]).all()
    monkeypatch.setattr(timeline, "MAX_EVENTS", 22)
    short = timeline.timeline(contended)
    phases = pd.DataFrame(short["traceEvents"])["ph"].value_counts()
    assert (phases["X"], phases["b"], phases["e"]) == (20, 10, 10)
    assert "iterations" in short["otherData"]["cut_short"]


def test_report_rebuilds_what_replay_wrote(cli, dumbbell, tmp_path):
    scenario, out = tmp_path / "one.toml", tmp_path / "out"
    scenario.write_text(tomli_w.dumps(dumbbell([{}], iterations=1)))
    printed = cli("replay", scenario, "--engine", "native", "--out", out)
    assert "no confidence interval" in printed
    moved = out.rename(tmp_path / "moved")
    scenario.unlink()
    files = [moved / name for name in ("report.html", "timeline.json", "figures/cdf.png")]
    before = [file.read_bytes() for file in files]
    for file in files:
        file.unlink()
    cli("report", moved)
    assert [file.read_bytes() for file in files] == before

    (moved / "figures/mine.png").write_text("mine")
    cli("replay", "ddp", "--engine=native", "--no-report", "--out", moved, "--overwrite")
    assert not any(file.exists() for file in files)
    assert (moved / "verdict.csv").exists()
    assert (moved / "figures/mine.png").exists()


@pytest.mark.parametrize("command", ["report", "retrain"])
def test_a_folder_without_results_is_refused(cli, tmp_path, command):
    assert str(tmp_path) in cli(command, tmp_path, status=2)


@pytest.mark.parametrize("stop_at", [0, 0.3])
def test_interrupted_results_have_a_report(contended, tmp_path, stop_at):
    """What Ctrl-C leaves in the first run: nothing at all, or a part of it."""
    until_s = stop_at * contended.summary["runs"][0]["simulated_s"]
    tables = {
        name: rows.query("cc == 'dcqcn' and seed == 1") for name, rows in contended.tables.items()
    }
    del tables["lost_time"]  # it comes last
    done = (tables["iterations"]["start_s"] < until_s).to_numpy()
    tables |= {name: tables[name][done] for name in ("iterations", "breakdown")}
    if not stop_at:
        tables = {n: t[:0] for n, t in tables.items() if n not in ("queues", "throughput")}
    runs = [{**contended.summary["runs"][0], "finished": False}]
    summary = {**contended.summary, "runs": runs, "interrupted": True}
    testbed.save_results(replace(contended, summary=summary, tables=tables), tmp_path)
    results = testbed.load_results(tmp_path)
    for show in (print_screen, print_details):
        show(results, *write_findings(results, tmp_path))
    page, drawings = page_of(results)
    assert "dcqcn (interrupted)" in page
    assert ("cdf" in drawings) == bool(stop_at) == ("nothing to rank" not in page)
    assert json.dumps(timeline.timeline(results), allow_nan=False)


def test_fast_forward_is_shown(contended, capsys):
    runs = [
        {**r, "skipped_share": 0.875, "counters_estimated": True} for r in contended.summary["runs"]
    ]
    results = replace(contended, summary={**contended.summary, "runs": runs})
    print_details(results, verdict(results), time_to_loss(results))
    for text in (capsys.readouterr().out, page_of(results)[0]):
        assert "skipped 87.5% of the bytes" in text
        assert re.search(r"~\d", text)


def test_many_jobs_are_pooled_or_picked_on_the_terminal(dumbbell, capsys):
    scenario = dumbbell([{"name": f"j{n}"} for n in range(10)], iterations=2, nic_gbps=100)
    scenario["jobs"][0] |= {"copies": 3}
    scenario["topology"]["hosts_per_side"] = 12
    results = testbed.replay(scenario, engine="native", processes=1)
    print_details(results, verdict(results), time_to_loss(results))
    printed = capsys.readouterr().out
    assert len(re.findall("^dcqcn ", printed, re.M)) == 2 * 8  # their times, and their lost time
    titles = [panel.title for panel in cdf_chart(results).panels]
    assert titles == ["j0 (3 jobs)", *(f"j{n}" for n in range(1, 10))]
    assert all(np.isfinite(label[:2]).all() for label in lay_out(cdf_chart(results)).labels)
