"""The process that simulates for a sweep. Requests come pickled on standard input."""

import os
import pickle
import queue
import shutil
import sys
import threading
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from testbed.errors import ScenarioError, SimulationError
from testbed.experiment import compare
from testbed.rerunning import unpacked
from testbed.results.inputs import renamed_controller, renamed_files
from testbed.results.tables import Results
from testbed.results.versions import deciding_versions, differences, versions
from testbed.simulation.alone import AloneKey
from testbed.simulation.modes import Mode
from testbed.simulation.run import Outcome
from testbed.sweep.grid import Run

Isolated = Mapping[AloneKey, Outcome]


@dataclass(frozen=True)
class Request:
    run: Run
    isolated: Isolated | None = None  # from an earlier request with the same `isolated_key`
    only_isolated: bool = False


class _JobsAloneAreDone(Exception):
    pass


def _stop_after_alone(stage: str, share: float) -> None:
    if stage != "alone":
        raise _JobsAloneAreDone


def answer(request: Request) -> Results | Isolated:
    run = request.run
    if changes := differences(run.versions, deciding_versions(versions(), run.engine)):
        raise ScenarioError(f"the worker's code is not the sweep's: {'; '.join(changes)}")
    with unpacked(run.inputs) as copies:
        table = renamed_files(run.scenario, copies.path)
        isolated = {
            (renamed_controller(name, copies.path), seed, job): outcome
            for (name, seed, job), outcome in (request.isolated or {}).items()
        }
        flags = {"exact": run.mode is Mode.EXACT, "fast_forward": run.mode is Mode.FAST_FORWARD}
        run_it = partial(compare, table, [table["controller"]], isolated=isolated, **flags)
        try:
            if not request.only_isolated:
                return copies.relabelled(run_it(engine=run.engine, processes=1), run.scenario)
            with suppress(_JobsAloneAreDone):
                run_it(engine="native", processes=1, progress=_stop_after_alone)
        except (ValueError, SimulationError) as error:
            raise ScenarioError(copies.restored(str(error))) from None
        return {(copies.restored(key[0]), *key[1:]): each for key, each in isolated.items()}


def _listen(requests: queue.SimpleQueue[bytes], scratch: str) -> None:
    """The input ends when the sweep does, however that happens, and so does this process."""
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def serve(scratch: str) -> None:
    """Answers each request, with a message if it failed."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a controller may print
    warnings.simplefilter("ignore")  # the sweep gave them once, when it checked the grid
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, scratch), daemon=True).start()
    while True:
        reply: object
        try:
            reply = answer(pickle.loads(requests.get()))
        except Exception as error:
            reply = str(error) if isinstance(error, ScenarioError) else repr(error)
        with suppress(BrokenPipeError):
            pickle.dump(pickle.dumps(reply), answers)
            answers.flush()
