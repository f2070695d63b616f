"""How many samples to take, how long, and what they say of each controller."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from testbed.plan.workload import packet_hops
from testbed.simulation.audit.estimates import Estimate, combined, estimate
from testbed.simulation.audit.findings import Findings, check_table, summary_of
from testbed.simulation.audit.samples import Sample, take_sample
from testbed.simulation.audit.snapshots import Snapshot, SnapshotTaker
from testbed.units import PS_PER_S

BOUND = 0.02  # of the mean iteration time
CPU_SHARE = 0.25  # of the run's own
# The work is counted, not timed, so that an audit repeats exactly and is the same on both loops.
HOPS_PER_STREAM_TICK = 0.7  # the ns-3 loop simulates so many in the time that fluid takes for one
FIRST_SAMPLES = 10
LEAST_SAMPLE_RTTS = 100  # of sending; controllers need that long to show a difference
LEAST_SAMPLE_HOPS = 100_000
LONGER = 4  # the factor on the samples' length before packets are ordered on unclear evidence
LONG_AUDIT_HOPS = 500_000_000  # one or two minutes of one core


class Auditor:
    """For a run that has just ended. An audit leaves its plan's state changed."""

    def __init__(self, taker: SnapshotTaker, iterations: pd.DataFrame | None) -> None:
        """`iterations` is the run's table, or None for plain flows."""
        self._taker, self._plan = taker, taker.plan
        self._samples: list[Sample] = []
        world, tenants = self._plan.world, self._plan.traffic.tenants
        fluid, qps = world["fluid"], world["qps"]
        self._fluid_bytes = int(fluid["received_bytes"])
        streamed = np.zeros(len(qps))
        streamed[world["streams"]["qp"]] = qps["receiver"]["received_bytes"][world["streams"]["qp"]]
        skipped_hops = packet_hops(self._plan, streamed)
        real_hops = world["run"]["data_packet_hops"]  # both sides of a sample repeat these
        self.hops_as_packets = float(skipped_hops + real_hops)
        self._bytes_per_hop = self._fluid_bytes / (skipped_hops + 2 * real_hops)
        self._budget_hops = CPU_SHARE * (HOPS_PER_STREAM_TICK * fluid["stream_ticks"] + real_hops)
        rtt_bytes = self._fluid_bytes * fluid["ticks_per_rtt"] / fluid["ticks"]
        self._least_bytes = max(
            LEAST_SAMPLE_RTTS * rtt_bytes, LEAST_SAMPLE_HOPS * self._bytes_per_hop
        )

        self._job_bytes = world["job_progress"]["received_bytes"].copy()
        self._controllers = np.array([tenant.controller.name for tenant in tenants])
        if iterations is None:  # flows are judged by the time for which any were under way
            self._mean_s = np.ones(1)
            self._lifetimes_ps = np.array([float(fluid["ticks"] * fluid["tick_ps"])])
            return
        means_s = iterations.groupby("job")["duration_s"].mean()
        self._mean_s = means_s.reindex([each.name for each in tenants], fill_value=0).to_numpy()
        stayed_ps = world["run"]["now_ps"] - np.array([tenant.start_ps for tenant in tenants])
        has_left = [tenant.leaves for tenant in tenants]
        measured_ps = self._mean_s * world["jobs"]["measured"] * PS_PER_S
        self._lifetimes_ps = np.maximum(1, np.where(has_left, measured_ps, stayed_ps))

    def audit(self, engine: str, is_long: bool, report: Callable[[float], object]) -> Findings:
        """`report` gets the share that is done, and may raise to stop."""
        began_s, spent_hops = time.process_time(), 0
        for number, (snapshots, size_bytes, replaces) in enumerate(self._rounds(is_long)):
            self._samples = [] if replaces else self._samples
            for index, snapshot in enumerate(snapshots):
                between = partial(report, 1.0 if number else index / len(snapshots))
                left_bytes = min(size_bytes, self._fluid_bytes - snapshot.received_bytes)
                self._samples.append(take_sample(self._plan, snapshot, left_bytes, engine, between))
                spent_hops += self._samples[-1].packet_hops
        if not (by_controller := self._by_controller()):
            return Findings(None, check_table([]))
        sampled_bytes = sum(int(sample.delivered_bytes.sum()) for sample in self._samples)
        share, count = min(1.0, sampled_bytes / self._fluid_bytes), len(self._samples)
        cpu_s = self._taker.cpu_s + time.process_time() - began_s
        time_shares = [self._weights(name).sum() / self._mean_s.sum() for name in by_controller]
        overall = combined(list(by_controller.values()), time_shares)
        summary = summary_of(overall, by_controller, count, share, spent_hops, cpu_s)
        return Findings(summary, self._job_table())

    def _rounds(self, is_long: bool) -> Iterator[tuple[list[Snapshot], int, bool]]:
        """Snapshots, the bytes of each sample, and whether these replace the earlier samples.

        Each further round comes only if the error may still be on either side of the bound.
        """
        snapshots, extra = (
            [each for each in taken if each.received_bytes < self._fluid_bytes]
            for taken in (self._taker.snapshots, self._taker.minor_snapshots)
        )
        if len(snapshots) < 2:
            return

        def size_bytes(hops: float, count: int) -> int:
            wanted_bytes = max(self._least_bytes, hops * self._bytes_per_hop / count)
            return max(1, int(min(wanted_bytes, self._fluid_bytes / count)))

        if is_long:
            yield snapshots + extra, size_bytes(LONG_AUDIT_HOPS, len(snapshots)), False
            return
        count = min(FIRST_SAMPLES, len(snapshots))
        first = {int((place + 0.5) * len(snapshots) / count) for place in range(count)}
        size = size_bytes(self._budget_hops, count)
        yield [snapshots[index] for index in sorted(first)] + extra, size, False
        if self._is_unclear(lambda found: abs(found.error) > BOUND / 2 or found.interval > BOUND):
            yield [each for index, each in enumerate(snapshots) if index not in first], size, False
        if self._is_unclear(lambda found: abs(found.error) > BOUND):
            yield snapshots + extra, LONGER * size, True

    def _is_unclear(self, is_suspect: Callable[[Estimate], bool]) -> bool:
        return any(
            is_suspect(found) and abs(abs(found.error) - BOUND) < found.interval
            for found in self._by_controller().values()
        )

    def _estimate(self, weights: NDArray[Any]) -> Estimate | None:
        return estimate(self._samples, self._job_bytes, self._lifetimes_ps, weights.astype(float))

    def _weights(self, controller: str) -> NDArray[np.float64]:
        """Its measured jobs that were fast-forwarded, each by its mean iteration time."""
        return self._mean_s * (self._job_bytes > 0) * (self._controllers == controller)

    def _by_controller(self) -> dict[str, Estimate]:
        names = dict.fromkeys(self._controllers.tolist())
        return {name: found for name in names if (found := self._estimate(self._weights(name)))}

    def _job_table(self) -> pd.DataFrame:
        tenants, measured = self._plan.traffic.tenants, self._plan.world["jobs"]["measured"]
        sampled_bytes = np.sum([sample.delivered_bytes for sample in self._samples], axis=0)
        rows = []
        for job in np.flatnonzero(self._mean_s):
            if found := self._estimate(np.arange(len(tenants)) == job):
                iterations = round(measured[job] * sampled_bytes[job] / self._job_bytes[job], 2)
                mean_s = self._mean_s[job]
                rows.append(
                    (tenants[job].name, iterations, mean_s / (1 + found.error), mean_s, *found)
                )
        return check_table(rows)
