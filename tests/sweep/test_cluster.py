import importlib.util
import shutil
from pathlib import Path

import pytest

import testbed
from testbed.experiments.sweep.sweeping import run_sweep
from traces.bundled import trace_path

distributed = pytest.importorskip("distributed", reason="the cluster extra is not installed")
psutil = pytest.importorskip("psutil")

HALF_RATE = "def on_feedback(flow, state, params, feedback):\n    flow.rate_gbps = 50\n"


def test_two_workers_run_a_sweep_without_its_files():
    Path("files").mkdir()
    shutil.copy(trace_path("ddp"), "files/job.trace")
    Path("files/half.py").write_text(HALF_RATE)
    job = {"trace": "files/job.trace", "copies": 2, "compute_scale": 0.01, "byte_scale": 0.1}
    scenario = {"topology": {"kind": "star", "hosts": 16}, "iterations": 2, "jobs": [job]}
    names = ["files/half.py", "dcqcn", "dcqcn+mlcc"]
    direct = testbed.compare(scenario, names, engine="native", processes=1)
    # Two threads of one worker could not share its ns-3.
    with distributed.LocalCluster(
        host="127.0.0.1", n_workers=2, threads_per_worker=2, dashboard_address=None
    ) as cluster:
        table = run_sweep(
            scenario,
            cc=[*names, "fatal.py"],
            engine="ns3" if importlib.util.find_spec("ns3") else "native",
            cluster=cluster.scheduler_address,
            # This is first called before any run is sent.
            progress=lambda *_: shutil.rmtree("files", ignore_errors=True),
        )
        workers = list(cluster.scheduler.workers.values())
        assert len(workers) == 2
        assert not any(psutil.Process(worker.pid).children() for worker in workers)
        prefixes = cluster.scheduler.task_prefixes
        # Three modes settled, two jobs alone under two base controllers, and three runs together.
        assert prefixes["run"].state_counts["memory"] == 3 + 4 + 3
    means_s = direct.iterations.groupby(["cc", "seed", "job"], sort=False)["duration_s"].mean()
    assert list(table.query("status == 'ok'")["mean_s"]) == list(means_s)
    assert list(table.query("status == 'failed'")["cc"]) == ["fatal.py"]
