"""A child process that simulates one run after another, and may die alone.

ns-3 allows one simulation in a process and holds the GIL. A process that dies breaks its whole
`ProcessPoolExecutor`, so each has an executor to itself. Runs and answers pass as bytes, so that
a Dask worker, which imports this module, loads nothing heavy.
"""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from typing import Any

from testbed.errors import SimulationError

POLL_S = 0.1
GRACE_S = 1  # for a run to stop by itself before its process is killed
NOT_BEGUN = -1.0  # the share of a run that is still being planned

_starting = threading.Lock()


class ProcessDiedError(SimulationError):
    pass


@dataclass(frozen=True)
class _Channel:
    """What parent and child share while a run is under way."""

    share: Any
    stop: Any
    messages: Any


class SimulationProcess:
    def __init__(self, start_method: str) -> None:
        context: Any = multiprocessing.get_context(start_method)
        self._channel = _Channel(
            context.RawValue("d"), context.RawValue("b"), context.SimpleQueue()
        )
        self._executor = ProcessPoolExecutor(1, context, _set_up, (self._channel, os.getpid()))
        # A daemon, such as a Dask worker, may have no children lest they outlive it. Ours do not.
        multiprocessing.current_process().daemon = False
        with _starting:
            others = set(multiprocessing.active_children())
            self.future: Future[bytes] = self._executor.submit(bytes, 0)  # starts the process
            self._children = set(multiprocessing.active_children()) - others

    @property
    def is_alive(self) -> bool:
        return any(child.is_alive() for child in self._children)

    @property
    def share(self) -> float:
        return float(self._channel.share.value)

    def submit(self, parcel: bytes) -> None:
        self._channel.share.value = NOT_BEGUN
        try:
            self.future = self._executor.submit(_answer, parcel)
        except BrokenProcessPool as error:
            self.future = Future()
            self.future.set_exception(error)

    def messages(self) -> Iterator[tuple[int, str]]:
        """The level and text of what the child has logged since the last call."""
        while not self._channel.messages.empty():
            yield self._channel.messages.get()

    def reply(self) -> bytes:
        try:
            return self.future.result()
        except BrokenProcessPool:
            self._executor.shutdown()
            code = next((child.exitcode for child in self._children), None) or 0
            how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            raise ProcessDiedError(f"its process died ({how})") from None

    def stop(self) -> None:
        """The run ends between two stretches, and still makes its tables."""
        self._channel.stop.value = True

    def kill(self) -> None:
        for child in self._children:
            child.kill()
        self._executor.shutdown()


def end_processes(processes: Iterable[SimulationProcess]) -> None:
    """They are asked first: an executor waits for ever for a reply that a kill cut short."""
    processes = list(processes)
    for process in processes:
        process.stop()
    wait([process.future for process in processes], GRACE_S)
    for process in processes:
        process.kill()


class _ToParent(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _own_channel.messages.put((record.levelno, record.getMessage()))


_own_channel: _Channel  # in the child


def _set_up(channel: _Channel, parent: int) -> None:
    global _own_channel
    _own_channel = channel
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the command's to answer
    log = logging.getLogger("testbed")
    log.handlers, log.propagate = [_ToParent()], False
    log.setLevel(logging.INFO)
    threading.Thread(target=_end_with_parent, args=(parent,), daemon=True).start()


def _end_with_parent(parent: int) -> None:
    """An idle child of a killed command would wait for work for ever."""
    while os.getppid() == parent:
        time.sleep(POLL_S)
    os._exit(1)


def _answer(parcel: bytes) -> bytes:
    from testbed.experiments.runner.parcels import answer

    def report(share: float) -> bool:
        _own_channel.share.value = share
        return not _own_channel.stop.value

    return answer(parcel, report)
