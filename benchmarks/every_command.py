"""CPU time and peak memory of each command, on a usual input and on one ten times as large.

    python benchmarks/every_command.py [CASE ...] [--only command|call]

A command is a new process, start-up included. Its Python call runs in a fork of a process that has
already simulated, so that it shows the work alone, and the memory that it adds. The `replay-*`
cases each enlarge one dimension of a scenario, and are timed as calls only. No ratio should be far
above 10. Linux only.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import tomli_w

import testbed
from traces.graph import Node, Trace, world_group
from traces.storage import save_trace

SCALES = (1, 10)
CONTROLLERS = "dcqcn,hpcc"
TRAINING_SCRIPT = """
import os, sys, torch, torch.distributed as dist
from traces import capture
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for _ in range(int(sys.argv[1])):
    for _ in range(5):
        dist.all_reduce(torch.randn(64, 64) @ torch.randn(64, 64))
    capture.end_iteration()
dist.destroy_process_group()
"""
CUDA_SCRIPT = """
import sys, torch, torch.distributed as dist
dist.init_process_group("nccl")
layers = [torch.nn.Linear(4096, 4096, device="cuda") for _ in range(int(sys.argv[1]))]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(100):
    model(torch.randn(4096, 4096, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


class Case(NamedTuple):
    size: str
    command: list[str] | None
    call: Callable[[], object]


class Cost(NamedTuple):
    cpu_s: float
    peak_mb: float


def _job(**keys: Any) -> dict[str, Any]:
    return {"periodic": {"compute_ms": 50, "size_mb": 20}, "ranks": 8, "jitter": 0.02, **keys}


def _scenario(*jobs: dict[str, Any], **keys: Any) -> str:
    Path("scenario.toml").write_text(tomli_w.dumps({"jobs": jobs, **keys}))
    return "scenario.toml"


def _trace(iterations: int) -> str:
    """No two collectives have the same size, so that planning can reuse nothing."""
    random, nodes = Random(1), []
    for _ in range(iterations):
        for _ in range(10):
            last = len(nodes) - 1
            nodes.append(Node("compute", (last,) if nodes else (), duration_ns=10**6))
            nodes.append(Node("all_reduce", (last + 1,), size_bytes=random.randint(1, 10**5)))
        nodes.append(Node("iteration_end", (len(nodes) - 1,)))
    save_trace(Trace(8, (world_group(8),), dict.fromkeys(range(8), tuple(nodes))), "job.trace")
    return "job.trace"


def _saved(run: Callable[[], Any]) -> Callable[[], None]:
    return lambda: testbed.save_results(run(), "call")


def _replay(scenario: str, **options: Any) -> Callable[[], None]:
    return _saved(lambda: testbed.replay(scenario, processes=1, **options))


def capture(scale: int) -> Case:
    from traces.capture.launch import capture_command

    job = [sys.executable, "-c", TRAINING_SCRIPT, str(100 * scale)]
    call = partial(capture_command, job, Path("call.trace"))
    return Case(f"{100 * scale} iterations", ["capture", "--", *job], call)


def capture_dry(scale: int) -> Case:
    from traces.capture import launch

    Path("cuda_job.py").write_text(CUDA_SCRIPT)
    job, ranks = [sys.executable, "cuda_job.py", str(30 * scale)], 32 * scale
    command = ["capture", "--dry", "--gpu", "h100", "--ranks", str(ranks), "--", *job]
    call = partial(launch.capture_dry, job, Path("call.trace"), gpu="h100", ranks=ranks)
    return Case(f"{30 * scale} layers, {ranks} ranks", command, call)


def train_dry(scale: int) -> Case:
    from traces.training import harness

    workers = 8 * scale
    command = ["train", "ddp", "--dry", "--gpu", "a100", "--workers", str(workers)]
    call = partial(harness.train, "ddp", workers=workers, gpu="a100", dry=True)
    call = partial(call, options={"model": "gpt2"}, out=Path("call.trace"))
    return Case(f"{workers} workers", [*command, "--set", "model=gpt2"], call)


def train(scale: int) -> Case:
    from traces.training import harness

    command = ["train", "proxskip", "--workers", "2", "--iterations", str(10 * scale)]
    call = partial(
        harness.train, "proxskip", workers=2, iterations=10 * scale, out=Path("call.trace")
    )
    return Case(f"{10 * scale} iterations", command, call)


def import_(scale: int) -> Case:
    from traces.importers import import_trace

    layers = 1000 * scale
    header = "HYBRID_TRANSFORMER_FWD_IN_BCKWD model_parallel_NPU_group: 8 ep: 1 pp: 1 all_gpus: 32"
    row = "layer -1 100000 ALLREDUCE 1000000 100000 ALLREDUCE 1000000 100000 ALLREDUCE 4000000 100"
    (path := Path("workload.txt")).write_text("\n".join([header, str(layers), *[row] * layers]))
    return Case(
        f"{layers} layers",
        ["import", str(path)],
        lambda: save_trace(import_trace([path]), "call.trace"),
    )


def inspect(scale: int) -> Case:
    from traces.storage import load_trace
    from traces.summary import summarise

    path = _trace(100 * scale)
    return Case(f"{100 * scale} iterations", ["inspect", path], lambda: summarise(load_trace(path)))


def replay(scale: int) -> Case:
    path = _scenario(_job(copies=2), iterations=20 * scale)
    return Case(f"{20 * scale} iterations", ["replay", path], _replay(path))


def compare(scale: int) -> Case:
    path = _scenario(_job(copies=2 * scale), iterations=10)
    call = _saved(lambda: testbed.compare(path, CONTROLLERS))
    return Case(f"{2 * scale} jobs", ["compare", path, "--cc", CONTROLLERS], call)


def flows(scale: int) -> Case:
    """On two tiers of 128 hosts, at one rate of arrival."""
    hosts, racks, spines, count = 128, 8, 4, 10_000 * scale
    switches = range(hosts, hosts + racks + spines)
    links = [(host, hosts + host % racks) for host in range(hosts)]
    links += [(rack, spine) for rack in switches[:racks] for spine in switches[racks:]]
    lines = [f"{switches.stop} {len(switches)} {len(links)}", " ".join(map(str, switches))]
    lines += [f"{a} {b} 100Gbps 1us 0" for a, b in links]
    Path("topology.txt").write_text("\n".join(lines))
    random, lines = Random(1), [str(count)]
    for flow in range(count):
        src, dst = random.sample(range(hosts), 2)
        lines.append(f"{src} {dst} 3 100 {random.randint(1000, 20_000)} {flow / 1e6:.6f}")
    Path("flows.txt").write_text("\n".join(lines))
    files = ["topology.txt", "flows.txt"]
    return Case(f"{count} flows", ["flows", *files], _saved(lambda: testbed.flows(*files)))


def collective(scale: int) -> Case:
    ranks = 24 * scale
    call = partial(testbed.collective, ranks=ranks)
    return Case(f"{ranks} ranks", ["collective", "--ranks", str(ranks)], call)


def report(scale: int) -> Case:
    job = _job(periodic={"compute_ms": 1, "size_mb": 0.01}, ranks=2, copies=2)
    _in_fork(_replay(_scenario(job, iterations=500 * scale), engine="native"))
    size = f"{1000 * scale} rows"
    return Case(size, ["report", "call"], lambda: testbed.write_report("call"))


def sweep(scale: int) -> Case:
    path, seeds = _scenario(_job(copies=2), iterations=5), 2 * scale
    command = ["sweep", path, "--seeds", str(seeds)]
    return Case(f"{seeds} runs", command, lambda: testbed.run_sweep(path, seeds=seeds, out="call"))


def _arrivals(count: int) -> str:
    job = _job(name="job", ranks=16, iterations=10)
    return _scenario(job, cluster={"load": 0.5, "count": count})


def cluster_study(scale: int) -> Case:
    path, snapshots = _arrivals(10), scale
    command = ["cluster-study", path, "--cc", "dcqcn", "--loads", "0.3", "--seconds", "0.5"]
    options = {"loads": [0.3], "seconds": 0.5, "snapshots": snapshots, "out": "call"}
    call = partial(testbed.cluster_study, path, "dcqcn", **options)
    return Case(f"{snapshots} snapshots", [*command, "--snapshots", str(snapshots)], call)


def arrivals(scale: int) -> Case:
    path = _arrivals(10 * scale)
    return Case(f"{10 * scale} jobs", ["replay", path], _replay(path))


def pcap(scale: int) -> Case:
    job = _job(periodic={"compute_ms": 1, "size_mb": 0.8}, ranks=2, placement=[0, 8])
    path = _scenario(job, iterations=5 * scale, record={"pcap": ["gpu0-edge0"]})
    call = _replay(path, pcap_folder=Path("pcap"))
    return Case(f"{4 * scale} MB each way", ["replay", path, "--no-report"], call)


def _fat_tree(scale: int) -> dict[str, int]:
    return {"pods": 6} if scale == 1 else {"pods": 12, "edges_per_pod": 15}


def replay_ranks(scale: int) -> Case:
    job = _job(ranks=288 * scale, periodic={"compute_ms": 500, "size_mb": 1}, all_reduce="tree")
    path = _scenario(job, iterations=2, topology=_fat_tree(scale))
    return Case(f"{288 * scale} ranks", None, _replay(path))


def replay_jobs(scale: int) -> Case:
    path = _scenario(_job(copies=36 * scale), iterations=2, topology=_fat_tree(scale))
    return Case(f"{36 * scale} jobs on {288 * scale} GPUs", None, _replay(path))


def replay_trace(scale: int) -> Case:
    path = _scenario({"trace": _trace(50 * scale)})
    return Case(f"{500 * scale} collectives", None, _replay(path))


def replay_all_to_all(scale: int) -> Case:
    ranks = round(90 * scale**0.5)
    periodic = {"compute_ms": 1, "size_mb": ranks / 1000, "collective": "all_to_all"}
    path = _scenario(_job(ranks=ranks, periodic=periodic), iterations=2)
    return Case(f"{ranks * (ranks - 1)} pairs", None, _replay(path))


def replay_iterations(scale: int) -> Case:
    job = _job(periodic={"compute_ms": 1, "size_mb": 0.01}, ranks=2)
    return Case(
        f"{2000 * scale} iterations", None, _replay(_scenario(job, iterations=2000 * scale))
    )


CASES = {
    make.__name__.strip("_").replace("_", "-"): make
    for make in (
        *(capture, capture_dry, train, train_dry, import_, inspect),
        *(replay, compare, flows, collective, report, sweep, cluster_study, arrivals, pcap),
        *(replay_ranks, replay_jobs, replay_trace, replay_all_to_all, replay_iterations),
    )
}


def _cost(pid: int) -> Cost:
    """Of a process and those that it waited for; memory is the largest one's."""
    _, status, usage = os.wait4(pid, 0)
    if status:
        raise SystemExit(f"the case in {Path.cwd().name} failed")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def _in_fork(call: Callable[[], object]) -> Cost:
    if not (pid := os.fork()):
        try:
            call()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return _cost(pid)


def _time_command(command: list[str]) -> Cost:
    process = subprocess.Popen(
        [sys.executable, "-m", "testbed", *command], stdout=subprocess.DEVNULL
    )
    process.returncode = 0  # `_cost` waits for it
    return _cost(process.pid)


def _warm_up() -> None:
    scenario = {"jobs": [_job(ranks=2)], "iterations": 1}
    testbed.compare(scenario, CONTROLLERS, processes=1)


def _print_row(name: str, cases: list[Case], costs: list[Cost]) -> None:
    usual, large = costs
    print(
        f"{name:18} {cases[1].size:24} {usual.cpu_s:6.2f} {large.cpu_s:6.2f} "
        f"{large.cpu_s / usual.cpu_s:5.1f}x {usual.peak_mb:6.0f} {large.peak_mb:6.0f} "
        f"{large.peak_mb / max(1, usual.peak_mb):5.1f}x",
        flush=True,
    )


def _time_all(title: str, names: list[str], root: Path, time: Callable[[Case], Cost]) -> None:
    print(f"\n{title:18} {'larger input':24} {'CPU s':^20} {'peak MB':^20}", flush=True)
    for name in names:
        cases, costs = [], []
        for scale in SCALES:
            os.chdir(tempfile.mkdtemp(prefix=f"{name}-", dir=root))
            cases.append(CASES[name](scale))
            costs.append(time(cases[-1]))
        _print_row(name, cases, costs)


def _time_call(case: Case) -> Cost:
    inherited_mb = _in_fork(lambda: None).peak_mb
    cpu_s, peak_mb = _in_fork(case.call)
    return Cost(cpu_s, peak_mb - inherited_mb)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--only", choices=["command", "call"])
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no case {unknown.pop()}")
    names = arguments.cases or list(CASES)
    with tempfile.TemporaryDirectory() as scratch:
        # Commands come first: a process's peak memory is never less than its parent's was.
        if arguments.only != "call":
            _in_fork(_warm_up)  # fills the compiler's cache
            commands = [name for name in names if not name.startswith("replay-")]
            _time_all("command", commands, Path(scratch), lambda case: _time_command(case.command))
        if arguments.only != "command":
            _warm_up()
            _time_all("Python call", names, Path(scratch), _time_call)


if __name__ == "__main__":
    main()
