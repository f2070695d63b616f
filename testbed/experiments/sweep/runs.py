"""The runs of a sweep, each as an experiment of its own that may fail alone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from testbed.errors import SimulationError
from testbed.experiments.comparison import comparison_stages
from testbed.experiments.runner.progress import ProgressReporter
from testbed.experiments.runner.requests import Batch, Experiment, RunRequest, Stages
from testbed.experiments.runner.scheduling import Runner
from testbed.experiments.runner.store import RunStore
from testbed.experiments.runner.workers import Workers
from testbed.experiments.stages.resolve import SetupMaker, in_mode, settle_mode
from testbed.experiments.sweep.grid import GridRun
from testbed.results.copies import Copies, unpacked
from testbed.results.inputs import renamed_files
from testbed.results.tables import Results
from testbed.scenario.loading import load_scenario


def run_all(
    runs: Sequence[GridRun],
    workers: Workers,
    run_folder: Path,
    on_end: Callable[[GridRun, Results | str], None],
    on_tick: Callable[[], None],
) -> None:
    """`on_end` gets each run that ends, with its results or why it failed.

    Runs read the copies of their inputs, which a user cannot edit while the sweep goes on.
    """
    maker, store = SetupMaker(runs[0].engine, runs[0].mode), RunStore(run_folder)
    begun: dict[Experiment[Any], tuple[GridRun, Copies]] = {}

    def experiments(unpacked_copies: Copies) -> Iterator[Experiment[Any]]:
        for run in runs:
            copies = replace(unpacked_copies, inputs=run.inputs)
            experiment = Experiment(copies.as_inputs, _stages(run, copies, maker))
            begun[experiment] = run, copies
            yield experiment

    def pass_on(experiment: Experiment[Any], product: Any) -> None:
        run, copies = begun.pop(experiment)
        if isinstance(product, Exception):
            is_for_users = isinstance(product, ValueError | SimulationError)
            on_end(run, copies.restored(str(product) if is_for_users else repr(product)))
        elif not isinstance(product, KeyboardInterrupt):
            results, request = product
            if not results.summary["interrupted"]:
                on_end(run, copies.relabelled(results, run.scenario))
                store.discard(request)  # its result folder has it now

    progress = ProgressReporter(lambda stage, share: on_tick())
    runner = Runner(
        workers, store, progress, pass_on, always_delegates=True, wants_partial_runs=False
    )
    inputs = {each.source: each for run in runs for each in run.inputs}
    run_folder.mkdir(exist_ok=True)
    with unpacked(list(inputs.values()), run_folder.absolute()) as all_copies:
        runner.run(experiments(all_copies))


def _stages(run: GridRun, copies: Copies, maker: SetupMaker) -> Stages[tuple[Results, RunRequest]]:
    """Gives the results, and the request for the run of the jobs together."""
    scenario = load_scenario(renamed_files(run.scenario, copies.path))
    (setup,) = maker.setups(scenario, [scenario.controller])
    answers = yield Batch("resolve", {"mode": setup}, settle_mode)
    if answers.interrupted:
        raise KeyboardInterrupt
    setup = in_mode(replace(setup, sampled=True), answers.by_label["mode"])
    results = yield from comparison_stages([setup], copies.as_inputs, run.mode)
    return results, RunRequest(setup, copies.as_inputs)
