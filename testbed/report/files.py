"""The files that a result folder's report consists of."""

import json
import os
import pickle
import subprocess
import sys
from contextlib import suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Self

import pandas as pd

from testbed.analysis.accuracy import Accuracy, time_to_loss
from testbed.analysis.verdict import Verdict, verdict
from testbed.analysis.warmup import has_warmup
from testbed.errors import ScenarioError, SimulationError
from testbed.report.layout import Chart, lay_out_for_paper
from testbed.report.shapes import Drawing
from testbed.results.drafts import add_to_manifest, locked
from testbed.results.folder import load_results
from testbed.results.spreadsheet import write_csv
from testbed.results.tables import Results

PAGE, TIMELINE, FIGURES = "report.html", "timeline.json", "figures"
_TABLES = ("statistics.csv", "verdict.csv", "time_to_loss.csv", "loss.csv")


class Painter:
    """A process for matplotlib, so that it loads during the run and paints beside the page."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self.files: list[Path] = []

    def start(self) -> subprocess.Popen[bytes]:
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", "-m", "testbed.report.painter"],
            stdin=subprocess.PIPE,
            env={
                **os.environ,
                "OPENBLAS_NUM_THREADS": "1",
                "PYTHONPATH": os.pathsep.join(sys.path),
            },
            process_group=0,  # it must outlive the Ctrl-C that ends a run
            pipesize=1 << 20,
        )
        return self._process

    def paint(self, folder: Path, chart: Chart, drawing: Drawing) -> None:
        """The PNG is the page's `drawing`; the PDF is laid out again, for a paper."""
        folder.mkdir(exist_ok=True)
        self.files += (files := [folder / f"{chart.name}.{suffix}" for suffix in ("pdf", "png")])
        pipe = self.start().stdin
        assert pipe
        with suppress(BrokenPipeError):  # `finish` reports it
            pickle.dump((lay_out_for_paper(chart), drawing, *map(Path.absolute, files)), pipe)
            pipe.flush()

    def finish(self) -> None:
        if self._process:
            self._process.communicate()
            if self._process.returncode:
                raise SimulationError(
                    "the figures could not be saved; `testbed report` tries again"
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process and self._process.returncode is None:
            self._process.communicate()  # it ends with its input


def write_findings(results: Results, folder: Path) -> tuple[Verdict, Accuracy]:
    """The report's tables as CSV files."""
    ranked, accuracy = verdict(results), time_to_loss(results, folder)
    if results.iterations.empty:
        return ranked, accuracy
    statistics = results.statistics().assign(warmup=0)
    if has_warmup(results):
        settled = results.statistics(settled=True)
        settled["warmup"] = settled["job"].map(results.warmups)
        statistics = pd.concat([statistics, settled[settled["warmup"] > 0]])
    tables = statistics, ranked.ranking, accuracy.times, accuracy.losses
    for name, table in zip(_TABLES, tables, strict=True):
        if len(table):
            write_csv(table, folder / name)
    return ranked, accuracy


def write_page(
    results: Results, ranked: Verdict, accuracy: Accuracy, folder: Path, painter: Painter
) -> None:
    """With its figures and timeline."""
    from testbed.report.page import render_page
    from testbed.report.timeline import timeline

    page = render_page(results, ranked, accuracy, partial(painter.paint, folder / FIGURES))
    (folder / PAGE).write_text(page, "utf-8")
    (folder / TIMELINE).write_text(json.dumps(timeline(results), separators=(",", ":")), "utf-8")
    painter.finish()


def load_job_results(folder: Path) -> Results:
    results = load_results(folder)
    if "iterations" not in results.tables:
        raise ScenarioError(f"{folder}: holds no jobs; name a folder from `replay` or `compare`")
    return results


def write_report(folder: str | PathLike[str]) -> Path:
    """Build the report of saved results from their folder alone. Returns the page's path."""
    rebuild_report(Path(folder))
    return Path(folder, PAGE)


def rebuild_report(folder: Path) -> tuple[Results, Verdict, Accuracy]:
    with Painter() as painter:
        painter.start()
        results = load_job_results(folder)
        with locked(folder):
            findings = write_findings(results, folder)
            write_page(results, *findings, folder, painter)
            files = [folder / name for name in (PAGE, TIMELINE, *_TABLES)] + painter.files
            add_to_manifest(folder, filter(Path.exists, files))
    return results, *findings
