"""Fast-forward on today's fabrics and on real jobs: what each case costs, and how right it is.

    python benchmarks/cliffs.py cost [CASE ...]
    python benchmarks/cliffs.py speed
    python benchmarks/cliffs.py command [CC]
    python benchmarks/cliffs.py accuracy [--first N --count N] [--keep DIR] [CASE ...]

`cost` runs each case on 288 GPUs for a few seconds, in the default mode but with no audit. It gives
CPU time for each byte delivered, as a ratio to plain ECMP's in the same run. `accuracy` applies
each case to random small scenarios, and compares five seeds with --exact.
"""

import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

import click
import pandas as pd
import tomli_w
from fast_forward import BOUNDS, is_within, keep_option, pair_errors, set_up, spread
from random_scenarios import Pair, random_pair
from scale import cost_of as command_cost

from testbed.scenario.loading import load_scenario
from testbed.simulation.modes import Mode
from testbed.simulation.run import simulate
from traces.bundled import bundled_traces
from traces.storage import load_trace

Table = dict[str, Any]
GPUS, SECONDS, MOST_JOBS = 288, 3, 8
RINGS = {
    "iterations": 1000,
    "topology": {"oversubscription": 2},
    "jobs": [
        {
            "ranks": 8,
            "copies": 18,
            "placement": "scatter",
            "periodic": {"compute_ms": 200, "size_mb": 400},
        }
    ]
    * 2,
}
# A made-up mix: half of the flows are under 20 kB, and most of the bytes are in those over 1 MB.
FLOW_SIZES = "0 0\n20000 50\n200000 70\n1000000 85\n10000000 100\n"
IDLE_HOOK = "def on_send(flow, state, params, packet):\n    pass\n"
FIRST_FRESH = 3000  # earlier pairs guided the design


def network(**keys: Any) -> Callable[[Table], None]:
    return lambda scenario: scenario.update(network=keys)


def fail_a_link(scenario: Table) -> None:
    """An uplink of the first edge switch, early in the run."""
    fabric = load_scenario(scenario).topology.build()
    edge = fabric.port_peer_node[fabric.ports_of[fabric.endpoints[0]][0]]
    ups = [
        port
        for port in fabric.ports_of[edge]
        if not fabric.is_endpoint[fabric.port_peer_node[port]]
    ]
    job = scenario["jobs"][0]
    event = {"link": fabric.port_name(ups[0]), "at_ms": 1.1 * job["periodic"]["compute_ms"]}
    scenario["link_events"] = [event | ({} if len(ups) > 1 else {"rate_gbps": 25})]


def lose(loss_rate: float) -> Callable[[Table], None]:
    return lambda scenario: scenario["topology"].update(loss_rate=loss_rate)


def two_classes(**keys: Any) -> Callable[[Table], None]:
    def change(scenario: Table) -> None:
        scenario["jobs"] = [job | {"priority": 3 + n % 2} for n, job in enumerate(scenario["jobs"])]
        scenario["network"] = keys

    return change


def background(scenario: Table) -> None:
    (path := Path(gettempdir(), "cc-testbed-flow-sizes.txt")).write_text(FLOW_SIZES)
    ratio = scenario["topology"].get("oversubscription", 1)
    scenario["background"] = {"cdf": str(path), "load": 0.3 if ratio <= 2 else 0.15}
    scenario["iterations"] //= 3  # its packets never pause


def hook_first_job(scenario: Table, cc: str) -> None:
    """The same controller with a hook that does nothing, which keeps that job's packets."""
    base = cc.partition("+")[0]
    path = Path(gettempdir(), f"cc_testbed_hooked_{base}.py")
    path.write_text(f"from ccalgos.{base} import *\n{IDLE_HOOK}")
    first, *others = scenario["jobs"]
    rest = [first | {"copies": first["copies"] - 1}] if first.get("copies", 1) > 1 else []
    scenario["jobs"] = [first | {"copies": 1, "controller": str(path)}, *rest, *others]


def shorten(every: int) -> Callable[[Table], None]:
    """Every nth job gets a fiftieth of its compute and bytes, so that latency matters to it."""

    def change(scenario: Table) -> None:
        for number, job in list(enumerate(scenario["jobs"]))[::every]:
            sizes = {key: job["periodic"][key] / 50 for key in ("compute_ms", "size_mb")}
            scenario["jobs"][number] = job | {"periodic": job["periodic"] | sizes}
            scenario["jobs"][number]["iterations"] = 20 * scenario["iterations"]

    return change


@dataclass(frozen=True)
class Case:
    change: Callable[[Table], None]
    controllers: tuple[str, ...] = ("dcqcn", "timely", "hpcc", "dctcp", "swift", "dcqcn+mlcc")
    family: str = "many jobs"
    has_awkward_job: bool = False


WITHOUT_INT = ("dcqcn", "timely", "dctcp", "swift", "dcqcn+mlcc")
CASES = {
    "plain": Case(network()),
    "spray": Case(network(routing="spray"), WITHOUT_INT),
    "adaptive": Case(network(routing="adaptive"), WITHOUT_INT),
    **{
        f"nscc-{scheme}": Case(network(multipath=scheme), ("nscc", "nscc", "nscc+mlcc"))
        for scheme in ("onepath", "oblivious", "reps", "bitmap")
    },
    "strict-classes": Case(two_classes()),
    "weighted-classes": Case(two_classes(priority_weights={"4": 3})),
    "homa": Case(network(), ("homa", "homa", "homa+mlcc")),
    "failed-link": Case(fail_a_link),
    "rare-loss": Case(lose(1e-7)),
    "loss": Case(lose(1.5e-6)),
    "no-pfc": Case(network(pfc=False)),
    "background": Case(background),
    "short-jobs": Case(shorten(every=1)),
    "some-short-jobs": Case(shorten(every=2)),
    "one-job-of-packets": Case(network(), ("dcqcn", "timely", "dctcp"), has_awkward_job=True),
    "dumbbell": Case(network(), ("dcqcn", "timely", "dctcp", "swift"), "dumbbell"),
}


def changed(scenario: Table, case: Case, cc: str) -> Table:
    scenario = copy.deepcopy(scenario)
    case.change(scenario)
    if case.has_awkward_job:
        hook_first_job(scenario, cc)
    return scenario


def large_cases() -> Iterator[tuple[str, Table, str]]:
    for name, case in CASES.items():
        if case.family != "dumbbell":
            yield name, changed(RINGS, case, case.controllers[0]), case.controllers[0]
    job = {"periodic": {"compute_ms": 50, "size_mb": 400}, "copies": 2, "start_jitter_ms": 10}
    dumbbell = {"topology": {"kind": "dumbbell"}, "jobs": [job]}
    yield "dumbbell", RINGS | dumbbell, "dcqcn"
    for name, path in bundled_traces().items():
        trace = load_trace(path)
        if trace.is_modelled:
            job = {"trace": name, "copies": GPUS // trace.world_size, "start_jitter_ms": 20}
            yield name, RINGS | {"jobs": [job]}, "dcqcn"
    job = {"trace": "resnet50-ddp", "ranks": 72, "copies": 4}
    yield "resnet50-ddp-72", RINGS | {"jobs": [job]}, "dcqcn"


def cost_of(scenario: Table, cc: str, mode: Mode) -> dict[str, Any]:
    times_s: list[float] = []

    def keep_going(_: float) -> bool:
        times_s.append(time.process_time())
        return times_s[-1] - times_s[0] < SECONDS

    setup = set_up(scenario, cc, 1, mode)
    setup.compile()
    totals = simulate(setup, keep_going).totals
    return totals | {"s_per_byte": totals["cpu_s"] / totals["delivered_bytes"]}


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("names", nargs=-1)
def cost(names: tuple[str, ...]) -> None:
    plain = None
    print("| Case | Cost | Skipped | Why not |")
    for name, scenario, cc in large_cases():
        if name in ("plain", *(names or [name])):
            found = cost_of(scenario, cc, Mode.DEFAULT)
            plain = plain or found["s_per_byte"]
            print(
                f"| {name} | {found['s_per_byte'] / plain:.1f} | {found['skipped_share']:.0%} "
                f"| {found['not_skipped_because'] or ''} |",
                flush=True,
            )


@main.command()
def speed() -> None:
    """--fast-forward against --exact."""
    for name, scenario in {"rings": RINGS, "cluster-288": "cluster-288"}.items():
        for cc in (base + mlcc for base in ("dcqcn", "timely", "hpcc") for mlcc in ("", "+mlcc")):
            exact, fast = (cost_of(scenario, cc, mode) for mode in (Mode.EXACT, Mode.FAST_FORWARD))
            print(
                f"| {name} | {cc} | {exact['s_per_byte'] / fast['s_per_byte']:.0f}x |", flush=True
            )


@main.command()
@click.argument("cc", default="dcqcn")
def command(cc: str) -> None:
    """The whole command: start-up, the runs alone, the split of lost time and the report."""
    costs_s = {}
    with TemporaryDirectory() as folder:
        (path := Path(folder, "rings.toml")).write_text(tomli_w.dumps(RINGS | {"iterations": 1}))
        for mode in ("--exact", "--fast-forward", "default"):
            words = "replay", path, "--cc", cc, "--processes=1", "--out", Path(folder, mode)
            costs_s[mode], _ = command_cost(*words, *[mode] * mode.startswith("--"))
            print(f"| {mode} | {costs_s[mode]:.0f} s | {costs_s['--exact'] / costs_s[mode]:.0f}x |")


def pairs_of(case: Case, first: int, count: int) -> Iterator[Pair]:
    pairs = (random_pair(number) for number in range(first, first + 100 * count))
    usable = (pair for pair in pairs if pair.family == case.family and pair.controller != "mixed")
    usable = (pair for pair in usable if len(pair.scenario["jobs"]) <= MOST_JOBS)
    for index, pair in zip(range(count), usable, strict=False):
        cc = case.controllers[index % len(case.controllers)]
        shorter = pair.scenario | {"iterations": pair.scenario["iterations"] // 3}
        yield replace(pair, controller=cc, cc=cc, scenario=changed(shorter, case, cc))


@main.command()
@click.option("--first", default=FIRST_FRESH)
@click.option("--count", default=12)
@keep_option
@click.argument("names", nargs=-1)
def accuracy(first: int, count: int, keep: Path | None, names: tuple[str, ...]) -> None:
    for name in names or CASES:
        pairs = list(pairs_of(CASES[name], first, count))
        table = pd.DataFrame(pair_errors(pair, keep, with_control=False) for pair in pairs)
        is_missed = ~is_within(table, "fast", BOUNDS)
        print(
            f"| {name} | {(~is_missed).sum()}/{len(table)} | {spread(table['fast mean'])} "
            f"| {spread(table['fast p99'])} | {table['skipped'].mean():.0%} |",
            flush=True,
        )
        for index in table.index[is_missed]:  # with the control, which tells how chaotic it is
            errors = pair_errors(pairs[index], keep)
            shown = (f"{key} {errors[key]:+.1%}" for key in errors if key.endswith(tuple(BOUNDS)))
            print(f"  {errors['pair']}, {errors['controller']}:", ", ".join(shown), flush=True)


if __name__ == "__main__":
    main()
