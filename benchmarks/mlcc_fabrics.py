"""The tables of docs/mlcc.md in which jobs meet on many links.

    python benchmarks/mlcc_fabrics.py [TABLE]... [--cc BASE] [--suffixes +mlcc,+mlcc-cut]

Runs are fast-forwarded where they can be, with no audit. Base parameters are stock.
"""

import argparse
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ccalgos.registry import load_controller
from testbed.remedies.interface import JobsAlone
from testbed.remedies.registry import all_remedies, load_arm
from testbed.scenario.jobs import load_jobs, place
from testbed.scenario.loading import load_scenario
from testbed.simulation.modes import Mode
from testbed.simulation.run import simulate
from testbed.simulation.setup import Setup

Table = dict[str, Any]

FAT_TREE = {"oversubscription": 2}
ONE_UPLINK = {"kind": "leaf-spine", "oversubscription": 4, "fabric_gbps": 400}
MIXES = 6
SIX_JOB_FABRICS = (
    FAT_TREE | {"pods": 2},
    ONE_UPLINK | {"leaves": 6},
    {"kind": "leaf-spine", "leaves": 6, "oversubscription": 4},
)
REAL_MIXES, REAL_SEED, REAL_S = 8, 300, 4
DDP_PERIODS_S = {"resnet50-ddp": 0.11, "gpt2-ddp": 0.13, "bert-ddp": 0.18}  # alone
REAL_FABRICS = (
    {"server": "dgx-a100", "pods": 2, "edges_per_pod": 2, "servers_per_edge": 1} | FAT_TREE,
    {"server": "dgx-a100", "kind": "leaf-spine", "leaves": 4, "servers_per_leaf": 1}
    | {"oversubscription": 4},
    {"kind": "leaf-spine", "leaves": 4, "servers_per_leaf": 1, "oversubscription": 2},
)
MAP_GBPS, MAP_MB_PER_MS, MAP_UPLINKS = 25, 3, 2
MAP_SEEDS = (1, 2, 3)
# Repathing and spraying cost far more to simulate, so their runs are shorter and fewer.
RIVAL_RUN, RIVAL_SEEDS, RIVAL_PHASE_MS = {"iterations": 10, "warmup": 6}, (1, 2), 20
MAP_CENTRE = {"phase_ms": 20, "load": 0.8, "rivals": 4}
MAP_AXES: dict[str, Sequence[float]] = {
    "phase_ms": (1, 5, 20, 80),
    "load": (0.5, 1.2),
    "rivals": (2, 8),
}


def set_up(table: Table, cc: str, seed: int, changes: Mapping[str, Any] = {}) -> Setup:
    scenario = load_scenario(table, changes)
    fabric = scenario.topology.build()
    jobs = place(scenario, fabric, load_jobs(scenario, fabric), seed)
    setup = Setup(scenario, fabric, load_arm(cc), seed, "native", Mode.FAST_FORWARD, jobs)
    remedies = [each(setup, JobsAlone({})) for each in all_remedies() if each.applies_to(setup)]
    return replace(setup, remedies=remedies)


def settled_ms(setup: Setup, warmup: int) -> float:
    iterations = simulate(setup).tables["iterations"]
    return 1000 * iterations.loc[iterations["iteration"] >= warmup, "duration_s"].mean()


def together_ms(table: Table, cc: str, seed: int, changes: Mapping[str, Any] = {}) -> float:
    return settled_ms(set_up(table, cc, seed, changes), table["warmup"])


def alone_ms(table: Table, cc: str, seed: int) -> float:
    """Each job on its own GPUs and paths. Alone, it has settled by its third iteration."""
    setup = set_up(table, cc, seed, {"iterations": 5, "warmup": 2})
    return float(np.mean([settled_ms(replace(setup, jobs=[job]), 2) for job in setup.jobs]))


def regained(table: Table, base: str, suffixes: Sequence[str], seed: int) -> Table:
    """The share of the contention loss that each suffix wins back."""
    alone, plain = alone_ms(table, base, seed), together_ms(table, base, seed)
    row: Table = {"alone": round(alone, 1), base: round(plain, 1)}
    for suffix in suffixes:
        steered = together_ms(table, base + suffix, seed)
        row[suffix] = f"{steered:.1f} ({(plain - steered) / (plain - alone):.0%})"
    return row


def two_server_jobs(*kinds: tuple[float, float, int]) -> list[Table]:
    """Each kind is its compute in ms, its all-reduce in MB, and its copies."""
    shared = {"ranks": 16, "placement": "random", "jitter": 0.005, "start_jitter_ms": 20}
    return [
        shared | {"name": name, "copies": copies, "periodic": {"compute_ms": ms, "size_mb": mb}}
        for name, (ms, mb, copies) in zip("abc", kinds, strict=False)
    ]


def clusters(base: str, suffixes: Sequence[str]) -> Iterator[Table]:
    """18 jobs on 288 GPUs."""
    equal = two_server_jobs((150, 2000, 18))
    mixed = two_server_jobs((150, 2000, 6), (230, 3000, 6), (100, 900, 6))
    for name, topology, jobs in [
        ("equal periods", ONE_UPLINK, equal),
        ("mixed periods", ONE_UPLINK, mixed),
        ("ECMP fat-tree", FAT_TREE, equal),
    ]:
        table = {"iterations": 36, "warmup": 24, "topology": topology, "jobs": jobs}
        yield {"case": name} | regained(table, base, suffixes, 1)


def mixes(base: str, suffixes: Sequence[str]) -> Iterator[Table]:
    """Six jobs of two or three random kinds. They were drawn after +mlcc-cut was fixed."""
    for number in range(MIXES):
        random, count = np.random.default_rng(number), 2 + number % 2
        computes_ms = random.uniform(60, 200, count).round()
        sizes_mb = (computes_ms * random.uniform(6, 18, count)).round()
        kinds = [(ms, mb, 6 // count) for ms, mb in zip(computes_ms, sizes_mb, strict=True)]
        topology = SIX_JOB_FABRICS[number % len(SIX_JOB_FABRICS)]
        table = {"iterations": 20, "warmup": 5, "topology": topology}
        row = regained(table | {"jobs": two_server_jobs(*kinds)}, base, suffixes, 100 + number)
        yield {"mix": number, "kinds": count} | row


def real_mix(number: int) -> Table:
    """Jobs of bundled traces fill a fabric, with one GPU in each server that a job uses."""
    random = np.random.default_rng([REAL_SEED, number])
    topology = REAL_FABRICS[number % len(REAL_FABRICS)]
    traces = list(random.choice(list(DDP_PERIODS_S), 4 + number % 3))
    jobs = [{"trace": str(t), "iterations": round(REAL_S / DDP_PERIODS_S[t])} for t in traces]
    if number % 4 == 3:  # FSDP never pauses
        jobs[0] = {"trace": "llama-7b-fsdp", "iterations": 3}
    shared = {"ranks": 4, "placement": "scatter", "start_jitter_ms": 200}
    return {"topology": topology, "jobs": [job | shared for job in jobs]}


def by_job_ms(table: Table, cc: str, seed: int) -> tuple[pd.Series, int]:
    """Each job's mean after its first third, and the run's pauses."""
    outcome = simulate(set_up(table, cc, seed))
    by_job = outcome.tables["iterations"].groupby("job", sort=False)["duration_s"]
    means_s = by_job.agg(lambda times_s: times_s.iloc[len(times_s) // 3 :].mean())
    return 1000 * means_s, outcome.totals["pfc_pauses"]


def real_mixes(base: str, suffixes: Sequence[str]) -> Iterator[Table]:
    """Changes in iteration time. The mixes were drawn after +mlcc-cut was fixed."""
    for number in range(REAL_MIXES):
        table, seed = real_mix(number), REAL_SEED + number
        plain, pauses = by_job_ms(table, base, seed)
        row: Table = {
            "mix": number,
            "jobs": len(plain),
            base: f"{plain.mean():.1f}, {pauses} pauses",
        }
        for suffix in suffixes:
            steered, pauses = by_job_ms(table, base + suffix, seed)
            changes = steered / plain - 1
            row[suffix] = (
                f"{steered.mean() / plain.mean() - 1:+.1%}, jobs {changes.min():+.1%} to "
                f"{changes.max():+.1%} ({changes.idxmax()}), {pauses} pauses"
            )
        yield row


def lone(base: str, suffixes: Sequence[str]) -> Iterator[Table]:
    """What steering costs a job that has no rival."""
    all_to_all = {"compute_ms": 100, "size_mb": 200, "collective": "all_to_all"}
    ring = {"collectives": "ideal"}
    jobs: dict[str, Table] = {
        "all-reduce, 2.5 GB": {"periodic": {"compute_ms": 120, "size_mb": 2500}},
        "the same as an ideal ring": {"periodic": {"compute_ms": 120, "size_mb": 2500}} | ring,
        "all-reduce, 100 MB": {"periodic": {"compute_ms": 5, "size_mb": 100}},
        "all-to-all, 200 MB": {"periodic": all_to_all},
        "bert-ddp": {"trace": "bert-ddp"},
    }
    for name, job in jobs.items():
        placed = job | {"ranks": 16, "placement": "spread", "jitter": 0.01}
        table = {"iterations": 5, "warmup": 2, "topology": FAT_TREE, "jobs": [placed]}
        plain = together_ms(table, base, 1)
        costs = {each: together_ms(table, base + each, 1) / plain - 1 for each in suffixes}
        yield {"job": name, base: round(plain, 1)} | {k: f"{v:+.1%}" for k, v in costs.items()}


def map_scenario(phase_ms: float, load: float, rivals: int) -> Table:
    """Like jobs between two leaves. `load` is what they would put on the uplinks, taking turns."""
    count = rivals + 1
    period_ms = phase_ms * count / (load * MAP_UPLINKS)
    periodic = {"compute_ms": period_ms - phase_ms, "size_mb": MAP_MB_PER_MS * phase_ms}
    job = {"periodic": periodic, "jitter": 0.005, "start_jitter_ms": phase_ms}
    topology = {"kind": "leaf-spine", "leaves": 2, "servers_per_leaf": count, "gpus_per_server": 1}
    return {
        "iterations": 24,
        "warmup": 16,
        "topology": topology | {"nic_gbps": MAP_GBPS, "oversubscription": count / MAP_UPLINKS},
        "jobs": [job | {"name": f"job{n}", "placement": [n, count + n]} for n in range(count)],
    }


def held_at_mid_phase(cc: str) -> Table:
    """Changes that keep the gains that `cc` has half-way through a phase."""
    params = load_controller(cc).mlcc_params()
    assert params
    return {"mlcc.slope": 0, "mlcc.intercept": params.intercept + params.slope / 2}


def gains(
    table: Table, base: str, arms: Mapping[str, tuple[str, Table]], seeds: Sequence[int]
) -> Table:
    """The base's mean iteration time over each arm's: the mean of the seeds, and their range."""
    plain, row = np.array([together_ms(table, base, seed) for seed in seeds]), {}
    for name, (cc, changes) in arms.items():
        ratios = plain / [together_ms(table, cc, seed, changes) for seed in seeds]
        row[name] = f"{ratios.mean():.2f} ({ratios.min():.2f}-{ratios.max():.2f})"
    return row


def gain_map(base: str, suffixes: Sequence[str]) -> Iterator[Table]:
    """Along three axes through one point."""
    arms: dict[str, tuple[str, Table]] = {}
    for suffix in suffixes:
        arms[suffix] = base + suffix, {}
        arms[f"{suffix}, constant"] = base + suffix, held_at_mid_phase(base + suffix)
    rivals = {"+repath": (f"{base}+repath", {}), "spray": (base, {"network.routing": "spray"})}
    for axis, values in MAP_AXES.items():
        for value in values:
            point: Table = MAP_CENTRE | {axis: value}
            table = map_scenario(**point)
            row = point | gains(table, base, arms, MAP_SEEDS)
            if point["phase_ms"] <= RIVAL_PHASE_MS:
                row |= gains(table | RIVAL_RUN, base, rivals, RIVAL_SEEDS)
            yield row


TABLES: dict[str, Callable[[str, Sequence[str]], Iterator[Table]]] = {
    table.__name__: table for table in (clusters, mixes, real_mixes, lone, gain_map)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(TABLES))
    parser.add_argument("--cc", default="dcqcn")
    parser.add_argument("--suffixes", default="+mlcc,+mlcc-cut")
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - set(TABLES):
        parser.error(f"no table {', '.join(unknown)}; use {', '.join(TABLES)}")
    for name in arguments.tables or TABLES:
        print(f"\n{name}")
        for number, row in enumerate(TABLES[name](arguments.cc, arguments.suffixes.split(","))):
            if number == 0:
                print(*row, sep=" | ")
            print(*row.values(), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
