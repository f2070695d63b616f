"""Small runs through the public API, every packet simulated."""

import compileall
import itertools
import os
import resource
import signal
import subprocess
import sysconfig
import time
from pathlib import Path

import pytest

import testbed

ROOT = Path(__file__).parents[1]
# These start first, so that no worker ends alone. While the first compiles the model, the second
# has other work.
FIRST_FILES = ("model/test_ns3.py", "capture/", "training/", "fast_forward/", "mlcc/", "model/")


def pytest_sessionstart():
    """The tests start hundreds of processes, which should not each compile our sources."""
    for package in ("ccalgos", "topologies", "traces", "testbed"):
        compileall.compile_dir(ROOT / package, quiet=2)


def pytest_collection_modifyitems(items):
    def turn(item):
        found = (at for at, name in enumerate(FIRST_FILES) if f"tests/{name}" in item.nodeid)
        return next(found, len(FIRST_FILES))

    items.sort(key=turn)


@pytest.fixture(autouse=True, scope="session")
def quick_start():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests" / "quick_start"), prepend=os.pathsep)
        yield


@pytest.fixture
def flow_files(tmp_path):
    """Writes a topology and a flow file. Nodes from `hosts` up are switches.

    A link is (a, b, Gb/s, delay in us, loss rate) and a flow (src, dst, bytes, start in us,
    priority); trailing values may be left out.
    """
    numbers = itertools.count()

    def write(hosts, links, flows):
        links = [link + (100, 1, 0)[len(link) - 2 :] for link in links]
        nodes = 1 + max(max(link[:2]) for link in links)
        topology = [
            f"{nodes} {nodes - hosts} {len(links)}",
            " ".join(map(str, range(hosts, nodes))),
        ]
        topology += ["{} {} {}Gbps {}us {}".format(*link) for link in links]
        flows = [(*flow, *(0, 3)[len(flow) - 3 :]) for flow in flows]
        rows = [f"{a} {b} {rank} 100 {size} {us / 1e6:.9f}" for a, b, size, us, rank in flows]
        paths = [tmp_path / f"{name}{next(numbers)}.txt" for name in ("topology", "flows")]
        for path, lines in zip(paths, (topology, [str(len(rows)), *rows]), strict=True):
            path.write_text("\n".join(lines) + "\n")
        return paths

    return write


@pytest.fixture
def run_flows(flow_files):
    def run(hosts, links, flows, cc="dcqcn", **options):
        options.setdefault("engine", None if "prepare" in options else "native")
        return testbed.flows(*flow_files(hosts, links, flows), cc, exact=True, **options)

    return run


@pytest.fixture
def run_jobs():
    """Replays jobs on a star of 8 GPUs, unless the scenario's other keys say otherwise."""

    def run(*jobs, cc="dcqcn", engine="native", seed=1, prepare=None, **keys):
        scenario = {"topology": {"kind": "star", "hosts": 8}, "jobs": jobs, **keys}
        options = {"engine": engine, "seed": seed, "prepare": prepare, "split": False}
        return testbed.compare(scenario, cc, exact=True, processes=1, **options)

    return run


@pytest.fixture
def trace_file(tmp_path):
    """Saves a trace from each rank's nodes."""
    from traces.graph import Trace, world_group
    from traces.storage import save_trace

    numbers = itertools.count()

    def save(*ranks, **fields):
        fields.setdefault("groups", (world_group(len(ranks)),))
        nodes = {rank: tuple(own) for rank, own in enumerate(ranks)}
        path = tmp_path / f"job{next(numbers)}.trace"
        save_trace(Trace(len(ranks), ranks=nodes, **fields), path)
        return str(path)

    return save


@pytest.fixture
def needs_ns3():
    pytest.importorskip("ns3", reason="the ns3 package is not installed")


@pytest.fixture
def wait_for():
    """Polls until a condition holds, and fails if it never does."""

    def wait(condition):
        for _ in range(6000):
            if found := condition():
                return found
            time.sleep(0.02)
        pytest.fail("the condition never held")

    return wait


class InstalledCommand:
    """`testbed` as a user starts it, in a process group of its own."""

    def __init__(self, folder):
        self._folder, self.started = folder, []

    def start(self, *arguments, file_limit_bytes=None):
        def as_from_a_terminal():
            signal.signal(signal.SIGINT, signal.default_int_handler)
            if file_limit_bytes:
                resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit_bytes, file_limit_bytes))

        process = subprocess.Popen(
            [Path(sysconfig.get_path("scripts"), "testbed"), *map(str, arguments)],
            cwd=self._folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
            preexec_fn=as_from_a_terminal,
        )
        self.started.append(process)
        return process

    def finish(self, process):
        """Its workers share its output, so this also waits for them to end."""
        printed = process.communicate(timeout=300)
        return subprocess.CompletedProcess(process.args, process.returncode, *printed)

    def run(self, *arguments, **options):
        return self.finish(self.start(*arguments, **options))


@pytest.fixture
def installed(tmp_path):
    yield (command := InstalledCommand(tmp_path))
    for process in command.started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
