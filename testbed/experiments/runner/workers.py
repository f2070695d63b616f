"""What the runner needs of its workers, and the workers on this machine."""

import logging
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from testbed.experiments.runner.process import SimulationProcess, end_processes

log = logging.getLogger("testbed")


@dataclass(frozen=True)
class Delegated:
    """A run that another process has."""

    future: Future[bytes]
    poll: Callable[[], float]  # logs what the run has logged, and gives its share that is done
    reply: Callable[[], bytes]  # once the future is done; it raises what the run raised


class Workers(Protocol):
    def capacity(self) -> int:
        """How many runs to have under way."""

    def submit(self, parcel: bytes) -> Delegated: ...

    def stop(self) -> None:
        """Ask the runs under way to give what they have finished."""

    def close(self) -> None: ...


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def can_fork() -> bool:
    return "fork" in multiprocessing.get_all_start_methods()


def relay(level: int, text: str) -> None:
    log.log(level, "%s", text)


class LocalWorkers:
    """Forked where the system can, so that they inherit the compiled model and ns-3."""

    def __init__(self, processes: int) -> None:
        self._most = processes
        self._idle: list[SimulationProcess] = []
        self._busy: set[SimulationProcess] = set()

    def capacity(self) -> int:
        return self._most

    def submit(self, parcel: bytes) -> Delegated:
        while self._idle and not self._idle[-1].is_alive:
            self._idle.pop().kill()
        start_method = "fork" if can_fork() else "spawn"
        process = self._idle.pop() if self._idle else SimulationProcess(start_method)
        self._busy.add(process)
        process.submit(parcel)

        def poll() -> float:
            for message in process.messages():
                relay(*message)
            return process.share

        def reply() -> bytes:
            self._busy.remove(process)
            self._idle.append(process)
            return process.reply()

        return Delegated(process.future, poll, reply)

    def stop(self) -> None:
        for process in self._busy:
            process.stop()

    def close(self) -> None:
        end_processes([*self._busy, *self._idle])
