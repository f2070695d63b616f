"""Advances experiments side by side, simulating each distinct run once and keeping it at once."""

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass, field
from typing import Any

from testbed.errors import SimulationError
from testbed.experiments.runner.parcels import pack
from testbed.experiments.runner.process import NOT_BEGUN, POLL_S
from testbed.experiments.runner.progress import ProgressReporter
from testbed.experiments.runner.requests import Answers, Experiment, RunRequest
from testbed.experiments.runner.store import RunStore
from testbed.experiments.runner.workers import Delegated, Workers
from testbed.interrupts import on_interrupt

# Given an experiment that has ended, and its product or the error that ended it.
OnEnd = Callable[[Experiment[Any], Any], None]


@dataclass(eq=False)
class _Waiting:
    """An experiment, until its batch is answered."""

    experiment: Experiment[Any]
    keys: dict[Any, str] = field(default_factory=dict)  # by label
    answers: dict[str, Any] = field(default_factory=dict)  # by key
    missing: set[str] = field(default_factory=set)


class Runner:
    """The first Ctrl-C lets runs give what they have finished. The second gives up on them, as
    it must on a controller that loops for ever.

    With no `workers`, every run is simulated in this process. So is a batch of one run, unless
    `always_delegates`.
    """

    def __init__(
        self,
        workers: Workers | None,
        store: RunStore,
        progress: ProgressReporter,
        on_end: OnEnd,
        *,
        always_delegates: bool = False,
        wants_partial_runs: bool = True,
    ) -> None:
        self._workers, self._store, self._progress, self._on_end = workers, store, progress, on_end
        self._always_delegates, self._wants_partial_runs = always_delegates, wants_partial_runs
        self._queue: deque[tuple[RunRequest, Workers | None]] = deque()
        self._delegated: dict[RunRequest, Delegated] = {}
        self._waiting: dict[str, list[_Waiting]] = {}  # by the key of a queued or running run
        self._presses = 0
        self._is_planning_here = False  # so there is nothing to lose yet

    def run(self, experiments: Iterable[Experiment[Any]]) -> None:
        """An experiment begins only when no earlier one has a run to give to an idle worker."""
        unbegun = iter(experiments)
        with on_interrupt(self._press):
            while not self._presses and self._step(unbegun):
                self._collect()
            if self._presses:
                self._wind_down()

    def _press(self) -> None:
        self._presses += 1
        if self._is_planning_here:
            self._is_planning_here = False
            raise KeyboardInterrupt

    def _step(self, unbegun: Iterator[Experiment[Any]]) -> bool:
        """False when nothing is left to do."""
        has_room = len(self._delegated) < (self._workers.capacity() if self._workers else 1)
        if has_room and self._queue:
            self._start(*self._queue.popleft())
        elif has_room and (experiment := next(unbegun, None)):
            self._advance(experiment, None)
        elif self._delegated:
            self._wait()
        else:
            return False
        return True

    def _wait(self) -> None:
        wait([each.future for each in self._delegated.values()], POLL_S, FIRST_COMPLETED)

    def _wind_down(self) -> None:
        if self._workers and self._delegated:
            self._workers.stop()
        while self._wants_partial_runs and self._presses < 2:
            if all(each.poll() == NOT_BEGUN for each in self._delegated.values()):
                break
            self._wait()
            self._collect()
        for key in list(self._waiting):
            self._deliver(key, None)

    def _advance(self, experiment: Experiment[Any], answers: Answers | None) -> None:
        """To its next batch, or to its end."""
        try:
            batch = experiment.stages.send(answers) if answers else next(experiment.stages)
        except StopIteration as end:
            return self._on_end(experiment, end.value)
        except (Exception, KeyboardInterrupt) as error:
            return self._on_end(experiment, error)
        waiting, unanswered = _Waiting(experiment), {}
        for label, setup in batch.setups.items():
            request = RunRequest(setup, experiment.inputs, batch.work)
            waiting.keys[label] = request.key
            if stored := self._store.load(request):
                waiting.answers[request.key] = stored
            elif not self._presses:
                unanswered[request.key] = request
        if not unanswered:
            return self._resume(waiting)
        waiting.missing = set(unanswered)
        self._progress.begin_stage(batch.stage, list(unanswered.values()))
        for key, request in unanswered.items():
            if key not in self._waiting:
                self._queue.append((request, self._workers_for(request, len(unanswered))))
            self._waiting.setdefault(key, []).append(waiting)

    def _resume(self, waiting: _Waiting) -> None:
        found = waiting.answers
        by_label = {label: found[key] for label, key in waiting.keys.items() if key in found}
        self._advance(waiting.experiment, Answers(by_label, self._presses > 0))

    def _workers_for(self, request: RunRequest, batch_size: int) -> Workers | None:
        if request.setup.prepare:  # its listeners belong to this process
            return None
        return self._workers if self._always_delegates or batch_size > 1 else None

    def _start(self, request: RunRequest, workers: Workers | None) -> None:
        if not self._waiting[request.key]:  # its experiment has failed meanwhile
            del self._waiting[request.key]
        elif workers:
            self._delegated[request] = workers.submit(pack(request))
        else:
            self._finish(request, self._run_here(request))

    def _run_here(self, request: RunRequest) -> Any:
        def report(share: float) -> bool:
            self._is_planning_here = False
            self._progress.update(request, share)
            self._report_progress()
            return not self._presses

        try:
            self._is_planning_here = True
            return request.work(request.setup, report)
        except KeyboardInterrupt:
            self._presses = max(1, self._presses)
            return None
        except Exception as error:
            return error
        finally:
            self._is_planning_here = False

    def _report_progress(self) -> None:
        try:
            self._progress.report()
        except KeyboardInterrupt:  # a listener may stop the command this way
            self._presses = max(1, self._presses)

    def _collect(self) -> None:
        for request, delegated in list(self._delegated.items()):
            is_done = delegated.future.done()  # asked first, so that the poll has its last message
            self._progress.update(request, max(0, delegated.poll()))
            if is_done:
                del self._delegated[request]
                self._finish(request, self._answer_of(delegated))
        self._report_progress()

    def _answer_of(self, delegated: Delegated) -> Any:
        try:
            return pickle.loads(delegated.reply())
        except SimulationError as error:
            return None if self._presses else error  # stopping may have caused it
        except Exception as error:
            return error

    def _finish(self, request: RunRequest, answer: Any) -> None:
        self._progress.update(request, 1)
        if answer is not None and not isinstance(answer, Exception):
            self._store.save(request, answer)
            self._report_progress()
        self._deliver(request.key, answer)

    def _deliver(self, key: str, answer: Any) -> None:
        """`answer` is None for a run that was given up, and an exception for one that failed."""
        for waiting in self._waiting.pop(key):
            waiting.missing.remove(key)
            if isinstance(answer, Exception):
                for other in waiting.missing:
                    self._waiting[other].remove(waiting)
                self._on_end(waiting.experiment, answer)
                continue
            if answer is not None:
                waiting.answers[key] = answer
            if not waiting.missing:
                self._resume(waiting)
