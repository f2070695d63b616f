"""For each iteration, the link on which its job met another job most, and which job that was."""

from typing import Any

import numpy as np

from testbed.model.tables import NONE
from testbed.simulation.driver import Driver

LEAST_SHARED = 0.01  # of the job's bytes on that link; a few packets mean only that it took turns


class Contention:
    def __init__(self, driver: Driver) -> None:
        self._plan = plan = driver.plan
        owners = np.array(plan.routes.data_job)
        self._hops_of = [np.flatnonzero(owners == job) for job in range(len(driver.finished))]
        self._before = plan.world["hops"].copy()
        self.rows: list[list[tuple[str, str]]] = [[] for _ in self._hops_of]  # link, rival
        driver.on_iteration.append(self._close_iteration)

    def _close_iteration(self, job: int, _: Any) -> None:
        plan, own = self._plan, self._hops_of[job]
        now, before = plan.world["hops"][own], self._before[own]
        self._before[own] = now
        shared = now["shared_bytes"] - before["shared_bytes"]
        sent = now["sent_bytes"] - before["sent_bytes"]
        least = np.maximum(LEAST_SHARED * sent, 4 * plan.settings.network.payload_bytes)
        shared[(shared < least) | (now["rival_job"] == NONE)] = 0
        if not shared.any():
            self.rows[job].append(("", ""))
            return
        port = int(np.bincount(now["port"], shared).argmax())
        rival = now["rival_job"][np.where(now["port"] == port, shared, 0).argmax()]
        self.rows[job].append((plan.fabric.port_name(port), plan.traffic.tenants[rival].name))
