"""One experiment from start to end, under the options that say where and how it runs."""

import logging
import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict, Unpack

from testbed.errors import ScenarioError, SimulationError
from testbed.experiments.runner.cluster import ClusterWorkers
from testbed.experiments.runner.process import ProcessDiedError
from testbed.experiments.runner.progress import ProgressReporter
from testbed.experiments.runner.requests import Experiment, Product, Progress
from testbed.experiments.runner.scheduling import Runner
from testbed.experiments.runner.store import RunStore
from testbed.experiments.runner.workers import LocalWorkers, Workers, can_fork, usable_cores

log = logging.getLogger("testbed")


class RunnerOptions(TypedDict, total=False):
    """None of them changes a number."""

    processes: int | None  # runs at once; one per core if not given
    cluster: str | None  # a Dask scheduler's address
    run_folder: str | PathLike[str] | None  # keeps each finished run, for a later call to reuse
    progress: Progress | None  # given the share of the stage
    total_progress: Progress | None  # given the share of the whole call
    on_resolved: Callable[[str], None] | None  # given the experiment's id, before any run


@contextmanager
def open_workers(processes: int | None, cluster: str | None) -> Iterator[Workers]:
    if cluster and processes:
        raise ScenarioError("--processes is for local runs; a cluster's workers set their threads")
    workers: Workers
    workers = ClusterWorkers(cluster) if cluster else LocalWorkers(processes or usable_cores())
    with closing(workers):
        yield workers


def run_experiment(experiment: Experiment[Product], **options: Unpack[RunnerOptions]) -> Product:
    if unknown := options.keys() - RunnerOptions.__annotations__.keys():
        raise TypeError(f"got an unexpected keyword argument '{min(unknown)}'")
    cluster, folder = options.get("cluster"), options.get("run_folder")
    if cluster and any(each.prepare or each.settings.record.pcap for each in experiment.foreseen):
        raise ScenarioError("pcap files and `prepare` need this machine; drop --cluster")
    if on_resolved := options.get("on_resolved"):
        on_resolved(experiment.id)
    store = RunStore(Path(folder) if folder else None)
    progress = ProgressReporter(options.get("progress"), options.get("total_progress"))
    progress.expect(to_do := [each for each in experiment.foreseen_requests if not store.has(each)])
    if found := len(experiment.foreseen) - len(to_do):
        log.info("Resuming: %d of %d runs are already finished.", found, len(experiment.foreseen))
    products = []

    def keep_or_raise(_: Experiment[Product], product: Any) -> None:
        if isinstance(product, ProcessDiedError):
            fix = "perhaps for memory" + "; try --processes 1" * (not cluster)
            raise SimulationError(f"a run failed: {product}, {fix}")
        if isinstance(product, BaseException):
            raise product
        products.append(product)

    with open_workers(options.get("processes"), cluster) as workers:
        may_fork = can_fork() and not multiprocessing.current_process().daemon
        chosen = workers if cluster or (may_fork and workers.capacity() > 1) else None
        runner = Runner(chosen, store, progress, keep_or_raise, always_delegates=bool(cluster))
        runner.run([experiment])
    if not products:  # Ctrl-C came before it began
        raise KeyboardInterrupt
    return products[0]
