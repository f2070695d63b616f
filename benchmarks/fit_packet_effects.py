"""Fits `PACKET_EFFECTS`, the only fitted constants of fast-forward, to packets.

    python benchmarks/fit_packet_effects.py [--keep FILE]

Long HPCC flows run on dumbbells, stars and small fat-trees, as packets and as fluid. Least squares
then matches the links' use, the inequality of flows on one link, and each flow's rate where paths
differ. None of these scenarios is in the differential benchmark. It takes about ten minutes.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray
from scipy.optimize import lsq_linear

from testbed.engines.native import NativeLoop
from testbed.plan.fluid.choice import fast_forward
from testbed.plan.fluid.streams import PACKET_EFFECTS
from testbed.remedies.registry import load_arm
from testbed.scenario.jobs import load_jobs, place
from testbed.scenario.loading import load_scenario
from testbed.simulation.driver import Driver
from testbed.simulation.modes import Mode
from testbed.simulation.setup import Setup, plan_run

ENDLESS = {"compute_ms": 0.01, "size_mb": 1e5}
MEASURED_PS = (4 * 10**9, 16 * 10**9)  # at 100 Gb/s; slower links get longer
SEEDS = (1, 2, 3)
ROUNDS, TRIALS, STEP = 4, 20, 0.3  # each trial multiplies the constants by about e to this power
# What counts as a difference of one: in total throughput, in inequality, and in one flow's rate.
TOTAL_UNIT, INEQUALITY_UNIT, RATE_UNIT = 0.01, 0.1, 0.2


def scenarios() -> Iterator[tuple[bool, dict[str, Any]]]:
    """Each with whether all its flows have equal paths."""
    job = {"periodic": ENDLESS, "start_jitter_ms": 0.5, "placement": "spread"}
    for nic_gbps in (25, 100, 400):
        # MLCC makes steps up to eight times as large, and so shares more equal.
        for flows, step in ((3, 1), (5, 1), (8, 1), (13, 1), (20, 1), (4, 5), (10, 5)):
            cc = {"rate_ai_mbps": 0.4 * nic_gbps * step}
            topology = {"kind": "dumbbell", "hosts_per_side": flows, "nic_gbps": nic_gbps}
            yield True, {"topology": topology, "jobs": [job | {"copies": flows}], "cc": cc}
            gather = job | {"ranks": flows + 1, "periodic": ENDLESS | {"collective": "gather"}}
            topology = {"kind": "star", "hosts": flows + 1, "nic_gbps": nic_gbps}
            yield True, {"topology": topology, "jobs": [gather], "cc": cc}
        for servers, ratio in ((4, 1), (4, 2), (8, 4)):
            topology = {"pods": 2, "edges_per_pod": 2, "servers_per_edge": servers}
            topology |= {"gpus_per_server": 1, "oversubscription": ratio, "nic_gbps": nic_gbps}
            pairs = job | {"copies": 2 * servers, "placement": "random"}
            yield False, {"topology": topology, "jobs": [pairs]}


def set_up(source: dict[str, Any]) -> list[Setup]:
    scenario = load_scenario(source)
    fabric = scenario.topology.build()
    jobs, arm = load_jobs(scenario, fabric), load_arm("hpcc")
    return [
        Setup(
            scenario, fabric, arm, seed, "native", Mode.EXACT, place(scenario, fabric, jobs, seed)
        )
        for seed in SEEDS
    ]


def delivered_bytes(setup: Setup, as_fluid: bool) -> list[int]:
    """By flow, in the measured time."""
    plan = plan_run(setup, setup.fabric)
    if as_fluid:
        fast_forward(plan, is_asked_for=True)
    driver, readings = Driver(plan, NativeLoop(), 0), []
    stretch = (100 / setup.fabric.links[0].rate_gbps) ** 0.5
    for time_ps in MEASURED_PS:
        read = plan.world["qps"]["receiver"]["received_bytes"].copy
        driver.at(round(time_ps * stretch), lambda read=read: readings.append(read()))
    driver.run(lambda: len(readings) < len(MEASURED_PS))
    return (readings[1] - readings[0]).tolist()


def differences(is_even: bool, fluid: NDArray[Any], packets: NDArray[Any]) -> list[float]:
    """Both arrays are by seed and flow."""
    total = np.log(fluid.sum() / packets.sum()) / TOTAL_UNIT
    if not is_even:
        return [total, *(np.log(fluid / packets) / RATE_UNIT / np.sqrt(fluid.shape[1])).ravel()]
    inequality = [(each.std(axis=1) / each.mean(axis=1)).mean() for each in (fluid, packets)]
    return [total, (inequality[0] - inequality[1]) / INEQUALITY_UNIT]


@click.command(help=__doc__)
@click.option("--keep", type=click.Path(path_type=Path), help="Store and reuse the packet runs.")
def main(keep: Path | None) -> None:
    cases = [(is_even, set_up(source)) for is_even, source in scenarios()]
    if keep and keep.exists():
        packets = json.loads(keep.read_text())
    else:
        packets = [[delivered_bytes(setup, False) for setup in setups] for _, setups in cases]
    if keep:
        keep.write_text(json.dumps(packets))

    def residuals(sizes: NDArray[np.float64]) -> list[float]:
        PACKET_EFFECTS.update(zip(PACKET_EFFECTS, sizes, strict=True))
        found = []
        for (is_even, setups), exact in zip(cases, packets, strict=True):
            fluid = [delivered_bytes(setup, True) for setup in setups]
            found += differences(is_even, np.array(fluid), np.array(exact))
        return found

    sizes, random = np.array(list(PACKET_EFFECTS.values())), np.random.default_rng(1)
    for _ in range(ROUNDS):
        # The runs are chaotic, so slopes come from a regression over many wide steps.
        steps = random.normal(0, STEP, (TRIALS, len(sizes)))
        found = np.array([residuals(sizes * np.exp(step)) for step in steps])
        line = np.linalg.lstsq(np.column_stack([np.ones(TRIALS), steps]), found)[0]
        best = lsq_linear(line[1:].T, -line[0], bounds=(-2 * STEP, 2 * STEP))
        sizes = sizes * np.exp(best.x)
        named = ", ".join(
            f"{name} {size:.3g}" for name, size in zip(PACKET_EFFECTS, sizes, strict=True)
        )
        print(
            f"squared error {line[0] @ line[0]:.0f}, then {2 * best.cost:.0f} with {named}",
            flush=True,
        )


if __name__ == "__main__":
    main()
