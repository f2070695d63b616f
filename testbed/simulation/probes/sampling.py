"""Time series of bounded size: when one fills up, every other sample goes."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from testbed.model.tables import NONE, SERVER_LINK
from testbed.simulation.driver import Driver
from testbed.simulation.probes.meters import by_port, hop_meter, reading_ps
from testbed.units import PS_PER_S

MAX_SAMPLES = 2048
WATCHED_LINKS = 4
WATCHED_QPS = 64
_FLOW_FIELDS = ("rate_gbps", "window_bytes")


class Sampler:
    """Watches the links that the most jobs share, and on request the controllers of their flows."""

    def __init__(self, driver: Driver, expected_ps: float) -> None:
        self._driver, self._plan = driver, driver.plan
        self._period_ps = max(1000, int(2 * expected_ps / MAX_SAMPLES))
        self._ports = self._busiest_ports()
        owners, ports = np.array(self._plan.routes.data_job), self._plan.world["hops"]["port"]
        hops = np.flatnonzero((owners != NONE) & np.isin(ports, self._ports))
        self._hop_bytes = hop_meter(self._plan.world, hops)
        pairs = np.stack([ports[hops], owners[hops]], axis=1).astype(np.int64)
        self._pairs, self._pair_of_hop = np.unique(pairs, axis=0, return_inverse=True)
        self._qps = self._watched_qps() if self._plan.settings.record.controllers else []
        self._samples: list[tuple[int, NDArray[Any], NDArray[Any], NDArray[Any]]] = []
        if self._ports:
            driver.at(0, self._sample)

    def _busiest_ports(self) -> list[int]:
        world = self._plan.world
        qps, transfers = world["qps"], world["transfers"]
        cycle_bytes = np.bincount(transfers["qp"], transfers["size_bytes"], len(qps))
        iteration_bytes = (cycle_bytes / world["jobs"]["cycle"][qps["job"]]).tolist()
        job_of = qps["job"].tolist()
        jobs_on: dict[int, set[int]] = {}
        bytes_on: dict[int, float] = {}
        for qp, (ports, _) in self._plan.routes.paths.items():
            for port in ports:
                jobs_on.setdefault(port, set()).add(job_of[qp])
                bytes_on[port] = bytes_on.get(port, 0) + iteration_bytes[qp]
        rates = world["ports"]["rate_gbps"]
        ranked = sorted(jobs_on, key=lambda p: (len(jobs_on[p]) < 2, -bytes_on[p] / rates[p]))
        return ranked[:WATCHED_LINKS]

    def _watched_qps(self) -> list[int]:
        paths, watched = self._plan.routes.paths, set(self._ports)
        on_fabric = np.flatnonzero(self._plan.world["qps"]["carrier"] != SERVER_LINK).tolist()
        return sorted(on_fabric, key=lambda qp: watched.isdisjoint(paths[qp][0]))[:WATCHED_QPS]

    def _alpha(self, qp: int) -> float:
        memory = self._plan.memory
        states = memory.states[self._plan.world["qps"]["job"][qp]]
        return states["alpha"][memory.state_row[qp]] if "alpha" in states.dtype.names else np.nan

    def _aggressiveness(self, qp: int) -> float:
        """F, from whichever of the flow's gains is a power of it."""
        row = self._plan.world["qps"][qp]
        flow, mlcc = row["flow"], self._plan.traffic.tenants[row["job"]].mlcc
        powers = [(flow["increase_gain"], mlcc.increase_exponent if mlcc else 1)]
        if mlcc:
            powers += [
                (flow["keep_gain"], mlcc.keep_exponent),
                (flow["cut_gain"], -mlcc.cut_exponent),
            ]
        return next((gain ** (1 / exponent) for gain, exponent in powers if exponent), 1.0)

    def _sample(self) -> None:
        world = self._plan.world
        sent = np.bincount(self._pair_of_hop, self._hop_bytes())
        ports = world["ports"]
        counters = [ports[name][self._ports] for name in ("queue_bytes", "marks", "pauses")]
        # Where packets queue with fluid, its backlog includes them.
        backlog = by_port(world, world["fluid_ports"]["backlog"])[self._ports]
        counters[0] = np.maximum(counters[0], backlog)
        flows = world["qps"]["flow"]
        series = []
        if self._qps:
            series += [flows[name][self._qps] for name in _FLOW_FIELDS]
            series += [list(map(read, self._qps)) for read in (self._aggressiveness, self._alpha)]
        self._samples.append((self._driver.now_ps, sent, np.array(counters), np.array(series)))
        if len(self._samples) > MAX_SAMPLES:
            del self._samples[1::2]
            self._period_ps *= 2
        self._driver.at(reading_ps(world, self._driver.now_ps + self._period_ps), self._sample)

    def tables(self) -> dict[str, pd.DataFrame]:
        """Rates and counts cover the time since the previous row; the rest are instants."""
        if len(self._samples) < 2 or not self._ports:
            return {}
        plan = self._plan
        times_ps, sent, counters, series = map(np.array, zip(*self._samples, strict=True))
        times_s = times_ps / PS_PER_S

        def table(times: NDArray[Any], labels: dict[str, list[str]], **values: Any) -> pd.DataFrame:
            rows = {"time_s": np.repeat(times, len(next(iter(labels.values()))))}
            rows |= {name: np.tile(texts, len(times)) for name, texts in labels.items()}
            return pd.DataFrame(rows | {name: column.ravel() for name, column in values.items()})

        job_names = [tenant.name for tenant in plan.traffic.tenants]
        pairs = {
            "link": [plan.fabric.port_name(port) for port in self._pairs[:, 0]],
            "job": [job_names[job] for job in self._pairs[:, 1]],
        }
        gbps = np.diff(sent, axis=0) * 8 / 1e9 / np.diff(times_s)[:, None]
        marks, pauses = np.diff(counters[:, 1:], axis=0).transpose(1, 0, 2)
        links = {"link": list(map(plan.fabric.port_name, self._ports))}
        queue_bytes = counters[1:, 0]
        tables = {
            "throughput": table(times_s[1:], pairs, rate_gbps=gbps.round(3)),
            "queues": table(
                times_s[1:], links, queue_bytes=queue_bytes, ecn_marks=marks, pfc_pauses=pauses
            ),
        }
        if self._qps:
            names = [*_FLOW_FIELDS, "F", "alpha"]
            columns = dict(zip(names, series.transpose(1, 0, 2), strict=True))
            flows = table(times_s, plan.qp_labels(self._qps), **columns)
            has_started = flows["rate_gbps"] > 0
            tables["controllers"] = flows[has_started]
        return tables
