"""How far a run has come."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from testbed.simulation.driver import Driver
from testbed.units import PS_PER_S
from topologies.flow_files import FlowRow


class ProgressMeter:
    """Flows count their bytes. Jobs count simulated time, towards an end that is re-estimated."""

    def __init__(self, driver: Driver, flows: Sequence[FlowRow]) -> None:
        self._driver, plan = driver, driver.plan
        self._flow_bytes = sum(flow.size_bytes for flow in flows)
        self._starts_ps = np.array([tenant.start_ps for tenant in plan.traffic.tenants])
        self._iteration_ps = plan.iteration_s() * PS_PER_S
        driver.on_iteration.append(self._revise)

    def _revise(self, job: int, row: Any) -> None:
        self._iteration_ps[job] = (row["finished_ps"] - self._starts_ps[job]) / (
            row["iteration"] + 1
        )

    def expected_ps(self) -> float:
        measured = self._driver.plan.world["jobs"]["measured"]
        return max(1.0, float((self._starts_ps + measured * self._iteration_ps).max()))

    def share_done(self) -> float:
        if self._flow_bytes:
            return (
                self._driver.plan.world["qps"]["receiver"]["received_bytes"].sum()
                / self._flow_bytes
            )
        return min(0.99, self._driver.now_ps / self.expected_ps())
