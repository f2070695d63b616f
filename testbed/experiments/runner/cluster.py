"""Runs on a Dask cluster, as the command sees them."""

import logging
import math
import time
import uuid
from contextlib import suppress
from typing import Any

from testbed.errors import ScenarioError, SimulationError
from testbed.experiments.runner import on_dask_worker
from testbed.experiments.runner.process import NOT_BEGUN
from testbed.experiments.runner.workers import Delegated, relay

CONNECT_S = 10
COUNT_THREADS_EVERY_S = 1
log = logging.getLogger("testbed")


class ClusterWorkers:
    def __init__(self, address: str) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise ScenarioError("--cluster needs Dask: pip install 'cc-testbed[cluster]'") from None
        try:
            self._client = Client(address, timeout=CONNECT_S, set_as_default=False)
        except (OSError, ValueError) as error:
            raise ScenarioError(
                f"--cluster {address}: no Dask scheduler answers ({error})"
            ) from None
        self._address, self._command_id = address, uuid.uuid4().hex
        self._executor = self._client.get_executor(pure=False)
        self._threads, self._counted_s = 0, -math.inf
        self._news: list[list[Any]] = []  # by run: what its worker has sent since the last poll
        self._client.subscribe_topic(self._command_id, self._receive)
        if not self._client.nthreads():
            log.info("Waiting for workers to join %s.", address)

    def _receive(self, event: tuple[float, Any]) -> None:
        number, share, messages = event[1]
        self._news[number].append((share, messages))

    def capacity(self) -> int:
        """Workers come and go, as a batch system starts and ends them."""
        if time.monotonic() - self._counted_s > COUNT_THREADS_EVERY_S:
            try:
                self._threads = sum(self._client.nthreads().values())
            except Exception as error:
                raise SimulationError(f"lost the scheduler at {self._address} ({error})") from None
            self._counted_s = time.monotonic()
        return max(1, 2 * self._threads)  # each has its next run waiting

    def submit(self, parcel: bytes) -> Delegated:
        number, share = len(self._news), NOT_BEGUN
        self._news.append([])
        news = self._news[number]
        future = self._executor.submit(on_dask_worker.run, self._command_id, number, parcel)

        def poll() -> float:
            nonlocal share
            while news:
                share, messages = news.pop(0)
                for message in messages:
                    relay(*message)
            return share

        def reply() -> bytes:
            from distributed import KilledWorker

            if future.cancelled() or isinstance(future.exception(), KilledWorker):
                raise SimulationError(f"the cluster at {self._address} lost a run, or its workers")
            return future.result()

        return Delegated(future, poll, reply)

    def stop(self) -> None:
        with suppress(Exception):  # the cluster may be gone, and its processes with it
            self._client.run(on_dask_worker.stop, self._command_id)

    def close(self) -> None:
        with suppress(Exception):
            self._client.run(on_dask_worker.end, self._command_id)
        self._client.close()
