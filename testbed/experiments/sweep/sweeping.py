"""A sweep and its folder: a result folder per run, one table and a figure."""

import itertools
import json
import logging
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from testbed.errors import ScenarioError
from testbed.experiments.runner.requests import Progress
from testbed.experiments.runner.running import open_workers
from testbed.experiments.runner.workers import Workers
from testbed.experiments.sweep.grid import Cell, GridRun, build_grid
from testbed.experiments.sweep.runs import run_all
from testbed.interrupts import uninterrupted
from testbed.results.completeness import FIX
from testbed.results.drafts import FINISHED_RUNS, SUMMARY, locked
from testbed.results.folder import load_results, save_results
from testbed.results.naming import renamed_text, short_names
from testbed.results.spreadsheet import write_csv
from testbed.results.tables import Results
from testbed.results.versions import deciding_versions, versions
from testbed.results.writing import write_whole
from testbed.scenario.arms import controller_names
from testbed.scenario.loading import Source
from testbed.scenario.overrides import with_run_options
from testbed.simulation.engine_choice import choose_engine
from testbed.simulation.modes import asked_mode

RUNS, INDEX, TABLE, FIGURES = "runs", "sweep.json", "sweep.csv", ("sweep.png", "sweep.pdf")
TIMES = ("mean_s", "p50_s", "p95_s", "p99_s", "max_s", "slowdown")
COUNTERS = ("ecn_marks", "pfc_pauses", "drops")
SETTLED = ("warmup_iterations", *(f"settled_{name}" for name in TIMES))
COLUMNS = ("job", "status", "samples", *TIMES, *SETTLED, *COUNTERS, "run", "error")
Rows = list[dict[str, Any]]
log = logging.getLogger("testbed")


def run_sweep(
    scenario: Source,
    vary: Mapping[str, Iterable[Any]] | None = None,
    cc: str | Sequence[str] | None = None,
    *,
    seeds: int = 1,
    seed: int | None = None,
    iterations: int | None = None,
    warmup: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    out: str | PathLike[str] | None = None,
    engine: str | None = None,
    exact: bool = False,
    fast_forward: bool = False,
    processes: int | None = None,
    cluster: str | None = None,
    progress: Progress = lambda stage, share: None,
) -> pd.DataFrame:
    """Run every combination of `vary`'s values, controllers and seeds. A row is one job of a run.

    With `out`, runs, table and figure are saved there, and runs that it holds are not repeated.
    `status` is "ok", "failed" (see `error`) or, after Ctrl-C, "pending".
    """
    controllers = controller_names(cc or ())
    engine = choose_engine(engine)
    code = deciding_versions(versions(), engine)
    options = {"engine": engine, "mode": asked_mode(exact, fast_forward), "versions": code}
    overrides = with_run_options(overrides, seed, iterations, warmup)
    cells = build_grid(scenario, vary or {}, controllers, seeds, overrides, **options)
    with ExitStack() as stack:
        workers = stack.enter_context(open_workers(processes, cluster))
        folder = Path(stack.enter_context(TemporaryDirectory()) if out is None else out)
        stack.enter_context(locked(_made(folder)))
        _begin(folder, {"varied": list(vary or ()), "runs": [cell.run.key for cell in cells]})
        rows: dict[str, Rows] = {}
        try:
            _fill(rows, {cell.run.key: cell.run for cell in cells}, folder, workers, progress)
        finally:
            with uninterrupted():
                table = _table(cells, rows)
                saved = _publishable(table, cells)
                write_csv(saved, folder / TABLE)
        if out is not None and (table["status"] == "ok").any():
            from testbed.experiments.sweep.figure import save_figure

            save_figure(saved, list(vary or ()), [folder / name for name in FIGURES])
    return table


def _made(folder: Path) -> Path:
    if folder.exists() and not folder.is_dir():
        raise ScenarioError(f"{folder}: is a file; --out names a folder")
    taken = [name for name in (TABLE, *FIGURES, SUMMARY) if (folder / name).exists()]
    if taken and not (folder / INDEX).exists():
        raise ScenarioError(f"{folder}: its {taken[0]} is not from a sweep; choose another --out")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _begin(folder: Path, index: Mapping[str, Any]) -> None:
    """The table and figure of a different sweep move aside."""
    text = json.dumps(index, indent=1)
    if (folder / TABLE).exists() and (folder / INDEX).read_text("utf-8") != text:
        places = (folder / "earlier" / str(number) for number in itertools.count(1))
        aside = next(place for place in places if not place.exists())
        aside.mkdir(parents=True)
        for name in (*FIGURES, TABLE, INDEX):
            if (folder / name).exists():
                (folder / name).rename(aside / name)
        log.info("The grid, an input or the code has changed; the earlier table is in %s.", aside)
    write_whole(folder / INDEX, text.encode())


def _fill(
    rows: dict[str, Rows],
    runs: Mapping[str, GridRun],
    folder: Path,
    workers: Workers,
    progress: Progress,
) -> None:
    for key in runs:
        try:
            rows[key] = _job_rows(load_results(folder / RUNS / key))
        except ScenarioError as error:
            if (folder / RUNS / key / SUMMARY).exists():
                log.warning("%s. That run is simulated again.", str(error).removesuffix(f"; {FIX}"))
    pending = [run for key, run in runs.items() if key not in rows]
    log.info("%d runs: %d already finished, %d to do.", len(runs), len(rows), len(pending))

    def keep(run: GridRun, reply: Results | str) -> None:
        if isinstance(reply, str):
            rows[run.key] = [{"status": "failed", "error": reply}]
        else:
            save_results(reply, folder / RUNS / run.key, overwrite=True)
            rows[run.key] = _job_rows(reply)

    def show_progress() -> None:
        progress("Sweep", 1 - (len(runs) - len(rows)) / len(pending))

    if pending:
        run_all(pending, workers, folder / FINISHED_RUNS, keep, show_progress)
    if len(rows) == len(runs):
        shutil.rmtree(folder / FINISHED_RUNS, ignore_errors=True)


def _job_rows(results: Results) -> Rows:
    whole = results.statistics().set_index("job").drop(columns="cc")
    settled = results.statistics(settled=True).set_index("job")[list(TIMES)]
    table = whole.join(settled.add_prefix("settled_")).reset_index()
    warmups = table["job"].map(results.warmups)
    return table.assign(status="ok", warmup_iterations=warmups).to_dict("records")


def _publishable(table: pd.DataFrame, cells: Sequence[Cell]) -> pd.DataFrame:
    names = short_names(each for cell in cells for each in cell.run.inputs)
    texts = table[[*cells[0].values, "error"]].select_dtypes(exclude="number")
    return table.assign(
        **{key: texts[key].map(partial(renamed_text, names=names)) for key in texts}
    )


def _table(cells: Sequence[Cell], rows: Mapping[str, Rows]) -> pd.DataFrame:
    blank = {"job": "", "status": "pending"}
    return pd.DataFrame(
        {**cell.values, **blank, **row, "run": cell.run.key, "error": row.get("error", "")}
        for cell in cells
        for row in rows.get(cell.run.key, [blank])
    ).reindex(columns=[*cells[0].values, *COLUMNS])
