import sys
from pathlib import Path

import pytest

from traces.capture.launch import capture_command
from traces.storage import load_trace

JOBS = Path(__file__).with_name("jobs")


@pytest.fixture(scope="session")
def job_command():
    return lambda name, *args: [sys.executable, str(JOBS / f"{name}.py"), *map(str, args)]


@pytest.fixture(scope="session")
def capture_job(tmp_path_factory, job_command):
    """Captures a script of `jobs`, which must succeed, and returns its trace."""

    def run(name, *args, **options):
        out = tmp_path_factory.mktemp(name) / "job.trace"
        assert capture_command(job_command(name, *args), out, **options) == 0
        return load_trace(out)

    return run


@pytest.fixture(autouse=True, scope="session")
def one_thread_per_rank():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


class Iteration:
    """One iteration of one rank, with its nodes at their positions in the rank."""

    def __init__(self, trace, rank, number):
        self.nodes = trace.ranks[rank]
        ends = [-1] + [at for at, node in enumerate(self.nodes) if node.op == "iteration_end"]
        self.positions = range(ends[number] + 1, ends[number + 1] + 1)
        self.end = self.positions[-1]

    def find(self, *ops):
        return [at for at in self.positions if self.nodes[at].op in ops]

    def of(self, *ops):
        return [self.nodes[at] for at in self.find(*ops)]

    def messages(self):
        idle = {"compute", "iteration_end", "wait", "repeat"}
        return [self.nodes[at] for at in self.positions if self.nodes[at].op not in idle]

    def before(self, position):
        """Every node that `position` waits for, directly or not."""
        found = set(self.nodes[position].after)
        for at in range(position, -1, -1):
            if at in found:
                found.update(self.nodes[at].after)
        return found

    def compute_s(self, positions=None):
        chosen = [at for at in self.find("compute") if positions is None or at in positions]
        return sum(self.nodes[at].duration_ns for at in chosen) / 1e9

    def finish_s(self, message_s):
        """The iteration's length on a network where every operation takes `message_s`."""
        ends = {}
        for at in self.positions:
            node = self.nodes[at]
            is_message = node.op not in ("compute", "iteration_end")
            start = max((ends.get(earlier, 0) for earlier in node.after), default=0)
            ends[at] = start + (message_s if is_message else node.duration_ns / 1e9)
        return ends[self.end]

    def moved(self):
        return [(node.op, node.size_bytes) for node in self.messages()]

    def overlapped_s(self, position):
        """The compute that neither comes before the node nor waits for it."""
        later = [at for at in self.positions if at not in self.before(position)]
        return self.compute_s([at for at in later if position not in self.before(at)])


@pytest.fixture(scope="session")
def iteration():
    return Iteration
