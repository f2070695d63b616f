"""Runs on a Dask cluster, as a worker sees them: each thread drives a process of its own."""

import threading
from concurrent.futures import wait

from testbed.errors import SimulationError
from testbed.experiments.runner.process import SimulationProcess, end_processes

NEWS_EVERY_S = 0.5

_processes: dict[int, tuple[str, SimulationProcess]] = {}  # by thread, with its command's id
_stopped: set[str] = set()
_lock = threading.Lock()


def run(command_id: str, number: int, parcel: bytes) -> bytes:
    from distributed import get_worker

    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    with _lock:
        process = _process_for(command_id)
        process.submit(parcel)
    is_done = False
    while not is_done:
        is_done = bool(wait([process.future], NEWS_EVERY_S).done)
        worker.log_event(command_id, (number, process.share, list(process.messages())))
        if task.state == "cancelled":  # the command was killed, and nobody waits for this run
            end_processes([process])
    return process.reply()


def _process_for(command_id: str) -> SimulationProcess:
    """A new command gets a new process, which loads the code as it is now."""
    if command_id in _stopped:
        raise SimulationError("the command had ended")
    thread = threading.get_ident()
    if thread in _processes:
        owner, process = _processes[thread]
        if owner == command_id and process.is_alive:
            return process
        process.kill()
    _processes[thread] = (
        command_id,
        SimulationProcess("spawn"),
    )  # a worker has too many threads to fork
    return _processes[thread][1]


def _processes_of(command_id: str) -> list[SimulationProcess]:
    return [process for owner, process in _processes.values() if owner == command_id]


def stop(command_id: str) -> None:
    with _lock:
        _stopped.add(command_id)
        for process in _processes_of(command_id):
            process.stop()


def end(command_id: str) -> None:
    with _lock:
        _stopped.add(command_id)
        end_processes(_processes_of(command_id))
