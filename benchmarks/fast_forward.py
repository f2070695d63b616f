"""Fast-forward against --exact: accuracy, and speed as a ratio of CPU times.

    python benchmarks/fast_forward.py [CASE...] [--keep DIR]

All cases take about an hour of one core, nearly all of it in the exact runs. They set
network.skip_few_flows, without which the small scenarios would stay packets.
"""

import hashlib
import math
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import numpy as np
import pandas as pd

from testbed.experiments.comparison import DEFAULT_CONTROLLERS
from testbed.remedies.registry import load_arm
from testbed.scenario.jobs import load_jobs, place
from testbed.scenario.loading import load_scenario
from testbed.simulation.run import simulate
from testbed.simulation.setup import Setup

BOUNDS = {"mean": 0.02, "p99": 0.05}
SLICE_SHARE = 0.04  # of a run, which is more than an exact slice reaches
SETTLED_SLOWDOWN = 1.1
BASE_CONTROLLERS = ("dcqcn", "timely", "hpcc")
OTHER_CONTROLLERS = ("dcqcn-mellanox", "timely-patched", "dctcp", "swift", "cubic", "none")

CONTENDED = {
    "iterations": 300,
    "topology": {
        "pods": 2,
        "edges_per_pod": 2,
        "servers_per_edge": 2,
        "gpus_per_server": 4,
        "oversubscription": 2,
    },
    "jobs": [
        {"trace": "ddp", "ranks": 8, "byte_scale": 200, "compute_scale": 3, "jitter": 0.03},
        {"trace": "loscar", "ranks": 8, "byte_scale": 2000, "compute_scale": 0.4, "jitter": 0.03},
        {"periodic": {"compute_ms": 14, "size_mb": 80}, "ranks": 8, "copies": 2, "jitter": 0.03},
    ],
}

# Rings that hardly pause, each of which meets several others.
SATURATED = {
    "iterations": 4,
    "topology": CONTENDED["topology"] | {"pods": 4, "servers_per_edge": 8, "gpus_per_server": 1},
    "jobs": [
        {
            "periodic": {"compute_ms": 4, "size_mb": 60},
            "ranks": 8,
            "copies": 8,
            "placement": "random",
            "start_jitter_ms": 3,
        }
    ],
}


def random_scenario(number: int) -> dict[str, Any]:
    """Periodic jobs that send for a quarter to three fifths of their compute time."""
    random = np.random.default_rng([2027, number])
    gpus, nic_gbps = int(random.choice([1, 2, 4])), float(random.choice([50, 100, 200]))
    servers_per_edge = 4 if gpus == 1 else 2
    free, jobs = 4 * servers_per_edge, []
    while free >= 2:
        servers = min(free, int(random.integers(2, 5)))
        free -= servers
        ranks, compute_ms = servers * gpus, random.uniform(800, 1600) / nic_gbps
        nic_mb = random.uniform(0.25, 0.6) * compute_ms * nic_gbps / 8
        periodic = {"compute_ms": compute_ms, "size_mb": nic_mb * gpus * ranks / (2 * ranks - 2)}
        timing = {"jitter": 0.02, "start_jitter_ms": 3}
        jobs.append({"ranks": ranks, "placement": "random", "periodic": periodic, **timing})
    topology = {
        "pods": 2,
        "edges_per_pod": 2,
        "servers_per_edge": servers_per_edge,
        "gpus_per_server": gpus,
        "nic_gbps": nic_gbps,
        "oversubscription": int(random.choice([1, 2])),
    }
    return {"iterations": 15, "topology": topology, "jobs": jobs}


@dataclass(frozen=True)
class Case:
    scenarios: list[Any]
    seeds: int = 3
    controllers: tuple[str, ...] = DEFAULT_CONTROLLERS
    hop_limit: float = math.inf  # of the exact run
    is_control: bool = False  # in place of fast-forward, an exact run with starts moved by 1 us


RANDOM = [random_scenario(number) for number in range(6)]
CASES = {
    "dumbbell-2": Case(["dumbbell-2"]),
    "dumbbell-6": Case(["dumbbell-6"]),
    "contended-32": Case([CONTENDED]),
    "saturated-64": Case([SATURATED], 3, BASE_CONTROLLERS),
    "saturated-64-control": Case([SATURATED], 3, BASE_CONTROLLERS, is_control=True),
    "cluster-288": Case(["cluster-288"], 2, BASE_CONTROLLERS, hop_limit=4e8),
    "cluster-288-control": Case(["cluster-288"], 2, BASE_CONTROLLERS, 4e8, is_control=True),
    "random": Case(RANDOM),
    "random-control": Case(RANDOM, 3, BASE_CONTROLLERS, is_control=True),
    "random-others": Case([random_scenario(n) for n in range(6, 9)], 3, OTHER_CONTROLLERS),
}


def set_up(source: Any, cc: str, seed: int, **options: Any) -> Setup:
    scenario = load_scenario(source, {"network.skip_few_flows": True})
    fabric = scenario.topology.build()
    jobs = place(scenario, fabric, load_jobs(scenario, fabric), seed)
    return Setup(scenario, fabric, load_arm(cc), seed, "native", jobs=jobs, **options)


def both_ways(source: Any, cc: str, seed: int, case: Case, keep: Path) -> pd.DataFrame:
    """The iterations that both runs finished, with each run's CPU time per byte delivered."""
    setup = set_up(source, cc, seed, exact=True, hop_limit=case.hop_limit)
    recipe = (
        f"{setup.settings.model_dump_json(exclude={'description'})} {cc} {seed} {case.hop_limit}"
    )
    file = keep / hashlib.sha256(recipe.encode()).hexdigest()[:16]
    if not file.exists():
        outcome = simulate(setup)
        file.write_bytes(pickle.dumps((outcome.tables["iterations"], outcome.totals)))
    exact_rows, exact = pickle.loads(file.read_bytes())
    enough = math.inf if case.hop_limit == math.inf or case.is_control else SLICE_SHARE
    other = replace(setup, exact=case.is_control, hop_limit=math.inf)
    if case.is_control:
        moved = [
            replace(job, start_ms=job.start_ms + 0.001 * (job.number % 2)) for job in other.jobs
        ]
        other = replace(other, jobs=moved, hop_limit=case.hop_limit)
    outcome = simulate(other, lambda share: share < enough)
    fast = outcome.totals
    rows = exact_rows.merge(outcome.tables["iterations"], on=["job", "iteration"])
    return rows.rename(columns={"duration_s_x": "exact", "duration_s_y": "fast"}).assign(
        cc=cc,
        seed=seed,
        skipped=fast["skipped_share"],
        exact_cost=exact["cpu_s"] / exact["delivered_bytes"],
        fast_cost=fast["cpu_s"] / fast["delivered_bytes"],
    )


def accuracy(rows: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """An error is one job's under one seed, so both runs have the same paths and jitter."""
    for cc, own in rows.groupby("cc", sort=False):
        line: dict[str, Any] = {"controller": cc}
        jobs = own.groupby(["scenario", "job", "seed"])[["exact", "fast"]]
        for name, times in (("mean", jobs.mean()), ("p99", jobs.quantile(0.99))):
            errors = times["fast"] / times["exact"] - 1
            by_seed = times["exact"].groupby(level=["scenario", "job"])
            spread = by_seed.transform(np.ptp) / by_seed.transform("mean")
            within = errors.abs() <= np.maximum(BOUNDS[name], spread)
            line[f"{name}: bias"] = f"{errors.mean():+.1%}"
            line[f"{name}: median, worst"] = (
                f"{errors.abs().median():.1%}, {errors.abs().max():.1%}"
            )
            line[f"{name}: seed spread"] = f"{spread.median():.1%}"
            line[f"{name}: in bound"] = f"{within.sum()}/{len(within)}"
        line["skipped"] = f"{own['skipped'].mean():.0%}"
        line["speed"] = f"{own['exact_cost'].mean() / own['fast_cost'].mean():.0f}x"
        yield line


def settling(rows: pd.DataFrame, mode: str) -> pd.Series:
    """Per controller and seed, the iterations before the jobs stay near the shortest one."""
    means = rows.groupby(["cc", "seed", "iteration"], sort=False)[mode].mean()
    shortest = rows.groupby(rows["cc"].str.split("+").str[0])[mode].quantile(0.05)
    alone = shortest[means.index.get_level_values("cc").str.split("+").str[0]].to_numpy()
    slow = (means > SETTLED_SLOWDOWN * alone) * (means.index.get_level_values("iteration") + 1)
    return slow.groupby(["cc", "seed"], sort=False).max().groupby("cc", sort=False).agg(list)


def report(name: str, case: Case, keep: Path) -> None:
    rows = pd.concat(
        both_ways(source, cc, seed, case, keep).assign(scenario=number)
        for number, source in enumerate(case.scenarios)
        for cc in case.controllers
        for seed in range(1, case.seeds + 1)
    )
    print(f"\n{name}\n{pd.DataFrame(accuracy(rows)).to_string(index=False)}")
    for mode in ("exact", "fast"):
        jobs = rows.groupby(["cc", "scenario", "job"])[mode].mean().unstack("cc").dropna()
        means = (1000 * jobs.mean()).sort_values()
        print(f"{mode:5} mean ms:", ", ".join(f"{cc} {ms:.2f}" for cc, ms in means.items()))
        if name.startswith("dumbbell"):
            print(f"{mode:5} settles:", settling(rows, mode).to_dict())


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--keep", type=click.Path(path_type=Path), help="Store and reuse the exact runs.")
def main(cases: tuple[str, ...], keep: Path | None) -> None:
    with TemporaryDirectory() as scratch:
        folder = keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in cases or CASES:
            report(name, CASES[name], folder)


if __name__ == "__main__":
    main()
