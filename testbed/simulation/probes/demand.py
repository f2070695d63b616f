"""How a lone job loads each link in the course of an iteration."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from testbed.model.tables import NONE
from testbed.simulation.driver import Driver
from testbed.simulation.probes.meters import port_bytes, reading_ps

BINS = 144  # per iteration


class DemandProbe:
    """The first iteration only sets the pace of the samples."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._world = driver, driver.plan.world
        carries_data = np.array(driver.plan.routes.data_job) != NONE
        self._ports = np.unique(self._world["hops"]["port"][carries_data])
        self._bytes = np.zeros((len(self._ports), BINS))
        self._iterations = self._mean_ps = 0
        self._samples: list[tuple[int, NDArray[Any]]] = []
        driver.on_iteration.append(self._close_iteration)

    def _sample(self) -> None:
        ports, now_ps = self._world["ports"][self._ports], self._driver.now_ps
        # A packet is counted as it starts to leave, which would make a full link seem uneven.
        unsent_bits = np.maximum(0, ports["busy_until_ps"] - now_ps) * ports["rate_gbps"] / 1000
        sent_bytes = port_bytes(self._driver.plan.world)[self._ports]
        self._samples.append((now_ps, sent_bytes - unsent_bits / 8))

    def _keep_sampling(self) -> None:
        self._sample()
        now_ps = self._driver.now_ps
        span_ps = max(self._mean_ps, now_ps - self._samples[0][0])
        self._driver.at(
            reading_ps(self._world, now_ps + span_ps // (2 * BINS) + 1), self._keep_sampling
        )

    def _close_iteration(self, job: int, row: Any) -> None:
        start_ps = self._driver.plan.traffic.tenants[job].start_ps
        self._mean_ps = (self._driver.now_ps - start_ps) // (int(row["iteration"]) + 1)
        if not self._samples:
            self._keep_sampling()
            return
        self._sample()
        times_ps, sent = map(np.array, zip(*self._samples, strict=True))
        edges_ps = np.linspace(times_ps[0], times_ps[-1], BINS + 1)
        for total, series in zip(self._bytes, sent.T, strict=True):
            total += np.diff(np.interp(edges_ps, times_ps, series))
        self._iterations += 1
        del self._samples[:-1]

    def table(self) -> pd.DataFrame:
        """Mean bytes sent: a row per port with data, and a column per part of the iteration."""
        return pd.DataFrame(self._bytes / max(1, self._iterations), index=self._ports)
