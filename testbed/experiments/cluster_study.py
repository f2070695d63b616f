"""MLCC's study of a shared cluster: its gain in throughput over many snapshots, load by load."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import tomli_w

from testbed.analysis.gains import SNAPSHOT_COLUMNS, gain_table
from testbed.cluster.alone import nominal_iteration_s
from testbed.cluster.setups import ClusterSetup
from testbed.cluster.snapshots import frozen_jobs, take_snapshot
from testbed.errors import ScenarioError, SimulationError
from testbed.experiments.runner.progress import ProgressReporter
from testbed.experiments.runner.requests import Experiment, Progress, Stages
from testbed.experiments.runner.running import open_workers
from testbed.experiments.runner.scheduling import Runner
from testbed.experiments.runner.store import RunStore
from testbed.experiments.stages.resolve import resolve, settled
from testbed.experiments.stages.run import run_whole
from testbed.results.drafts import FINISHED_RUNS, LOCK, SCENARIO, locked
from testbed.results.inputs import renamed_files
from testbed.results.naming import renamed_text, short_names
from testbed.results.spreadsheet import write_csv
from testbed.results.tables import default_warmup
from testbed.results.versions import versions
from testbed.results.writing import write_whole
from testbed.scenario.arms import controller_names
from testbed.scenario.loading import Source, load_scenario
from testbed.scenario.overrides import with_given
from testbed.simulation.engine_choice import choose_engine
from testbed.simulation.modes import Mode, asked_mode, audit_for
from testbed.simulation.setup import Outcome, Setup

BASES = ("dctcp", "swift", "homa", "dcqcn", "timely", "hpcc")
LOADS = (0.3, 0.5, 0.7, 0.9)
MOST_SNAPSHOTS, MOST_SECONDS = 10_000, 3600
RECORD = "study.json"


@dataclass(frozen=True)
class Study:
    snapshots: pd.DataFrame  # a row for each snapshot, load and controller that finished
    gains: pd.DataFrame
    failures: list[str]
    interrupted: bool


def cluster_study(
    scenario: Source = "arrivals-288",
    cc: str | Sequence[str] = BASES,
    *,
    variant: str = "mlcc",
    loads: Sequence[float] = LOADS,
    snapshots: int = 100,
    seconds: float = 20,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    engine: str | None = None,
    exact: bool = False,
    fast_forward: bool = False,
    out: str | PathLike[str] | None = None,
    processes: int | None = None,
    cluster: str | None = None,
    progress: Progress | None = None,
) -> Study:
    """Run each snapshot for `seconds` under each controller, with and without `+variant`.

    `out` gets the tables and keeps every finished run, so a later call simulates only what is new.
    """
    loaded = load_scenario(scenario, with_given(overrides, seed=seed))
    bases, loads = controller_names(cc), list(dict.fromkeys(loads))
    if not (loaded.cluster and loaded.cluster.load):
        raise ScenarioError("the study needs a scenario whose [cluster] has a `load`")
    _check_size(bases, loads, snapshots, seconds)
    mode, variant = asked_mode(exact, fast_forward), variant.strip().removeprefix("+")
    names = [name for base in bases for name in (base, f"{base}+{variant}")]
    resolved = resolve([loaded], names, choose_engine(engine, needs_ns3=False), mode)
    arms = settled(resolved.setups)
    short = short_names(resolved.inputs)  # results get published, so they name no folder
    labels = renamed_text(names, short)
    folder = Path(out) if out else None
    rows: list[dict[str, Any]] = []
    failures, places, total = [], {}, snapshots * len(loads) * len(bases)

    def experiments(first: Setup) -> Iterator[Experiment[Any]]:
        """Snapshot by snapshot, so that a study which is stopped has all loads alike."""
        assert isinstance(first, ClusterSetup)
        iteration_s = nominal_iteration_s(first)
        for number in range(snapshots):
            for load in loads:
                frozen = _Frozen(first, iteration_s, load, number, seconds)
                for pair in zip(arms[::2], arms[1::2], strict=True):
                    experiment = Experiment(resolved.inputs, frozen.stages(pair, mode))
                    places[experiment] = f"{pair[0].arm.name}, load {load:g}, snapshot {number}"
                    yield experiment

    def keep(experiment: Experiment[Any], product: Any) -> None:
        place = places.pop(experiment)
        if isinstance(product, SimulationError):
            failures.append(f"{place}: {product}")
        elif isinstance(product, Exception):
            raise product
        elif not isinstance(product, KeyboardInterrupt):
            rows.append(product)

    def show(*_: Any) -> None:
        if progress:
            progress("Snapshots", (len(rows) + len(failures)) / total)

    with ExitStack() as stack:
        workers = stack.enter_context(open_workers(processes, cluster))
        if folder:
            _claim(folder)
            stack.enter_context(locked(folder))
            size = {"loads": loads, "snapshots": snapshots, "seconds": seconds}
            record = {"controllers": labels, **size, "mode": mode.value, "versions": versions()}
            write_whole(folder / RECORD, json.dumps(record, indent=1).encode())
            table = renamed_files(loaded, lambda name: Path(name).name)
            write_whole(folder / SCENARIO, tomli_w.dumps(table).encode())
        store = RunStore(folder / FINISHED_RUNS if folder else None)
        reporter = ProgressReporter(show)
        runner = Runner(
            workers, store, reporter, keep, always_delegates=True, wants_partial_runs=False
        )
        runner.run(experiments(arms[0]))
        rows.sort(key=lambda row: (bases.index(row["cc"]), row["load"], row["snapshot"]))
        found = pd.DataFrame(rows, columns=SNAPSHOT_COLUMNS)
        renamed = dict(zip(names, labels, strict=True))
        found = found.assign(cc=found["cc"].map(renamed), variant=found["variant"].map(renamed))
        study = Study(found, gain_table(found), failures, len(rows) + len(failures) < total)
        if folder:
            write_csv(study.snapshots, folder / "snapshots.csv")
            write_csv(study.gains, folder / "gains.csv")
    return study


def _check_size(bases: list[str], loads: list[float], snapshots: int, seconds: float) -> None:
    if not bases or any("+" in Path(name).name for name in bases):
        raise ScenarioError("--cc must name plain controllers, such as dctcp,swift; see --variant")
    if not (loads and all(0 < load <= 1 for load in loads)):
        raise ScenarioError("--loads must be shares of the GPUs, above 0 and up to 1, such as 0.7")
    if not 1 <= snapshots <= MOST_SNAPSHOTS:
        raise ScenarioError(f"--snapshots must be from 1 to {MOST_SNAPSHOTS:,}")
    if not 0 < seconds <= MOST_SECONDS:
        raise ScenarioError(f"--seconds must be above 0 and at most {MOST_SECONDS:,}")


def _claim(folder: Path) -> None:
    if folder.is_file():
        raise ScenarioError(f"{folder}: is a file; --out names a folder")
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / RECORD).exists() and {path.name for path in folder.iterdir()} - {LOCK}:
        raise ScenarioError(f"{folder}: holds files that are not a study's; choose another --out")


class _Frozen:
    """One snapshot. A job inside one server is not simulated: it runs at its own speed."""

    def __init__(
        self,
        setup: ClusterSetup,
        iteration_s: list[float],
        load: float,
        number: int,
        seconds: float,
    ) -> None:
        self._seed = setup.seed + number
        snapshot = take_snapshot(setup, iteration_s, load, self._seed)
        self._jobs = frozen_jobs(setup, snapshot, iteration_s, seconds, self._seed)
        self._nominal_s = {job.name: iteration_s[job.template] for job, _ in snapshot.running}
        busy_gpus = sum(len(gpus) for _, gpus in snapshot.running)
        self._facts = {
            "load": load,
            "snapshot": number,
            "occupied": busy_gpus / len(setup.fabric.endpoints),
            "jobs": len(snapshot.running),
            "jobs_on_fabric": len(self._jobs),
            "queued": snapshot.queued,
        }

    def stages(self, pair: tuple[Setup, Setup], mode: Mode) -> Stages[dict[str, Any]]:
        setups = {place: self._setup(arm, mode) for place, arm in enumerate(pair) if self._jobs}
        outcomes = yield from run_whole("snapshots", setups)
        base, varied = (self._throughput(outcomes.get(place)) for place in range(2))
        totals = [outcome.totals for outcome in outcomes.values()]
        errors = [each["audit"]["error"] for each in totals if each["audit"]]
        return {
            "cc": pair[0].arm.name,
            "variant": pair[1].arm.name,
            **self._facts,
            "base_throughput": base,
            "throughput": varied,
            "gain": varied / base if base else 1.0,
            "skipped_share": max((each["skipped_share"] for each in totals), default=0),
            "audited_error": max(errors, key=abs, default=None),
            "cpu_s": sum(each["cpu_s"] for each in totals),
        }

    def _setup(self, arm: Setup, mode: Mode) -> Setup:
        assert isinstance(arm, ClusterSetup)
        setup = arm.with_jobs(self._jobs)
        return replace(setup, seed=self._seed, mode=mode, audit=audit_for(mode))

    def _throughput(self, outcome: Outcome | None) -> float:
        """In jobs at full speed."""
        local = len(self._nominal_s) - len(self._jobs)
        if outcome is None:
            return local
        by_job = outcome.tables["iterations"].groupby("job")["duration_s"]
        settled_s = (
            by_job.get_group(job.name).iloc[default_warmup(job.iterations) :].mean()
            for job in self._jobs
        )
        speeds = zip(self._jobs, settled_s, strict=True)
        return local + sum(self._nominal_s[job.name] / time_s for job, time_s in speeds)
