import hashlib
import json
import shutil
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import testbed
from testbed.cli import main
from testbed.errors import ScenarioError
from testbed.experiments.rerunning import rerun
from testbed.results.inputs import InputReader
from traces.bundled import trace_path

FILES = {
    "topology.txt": "5 1 4\n4\n" + "".join(f"{host} 4 100Gbps 1us 0\n" for host in range(4)),
    "flows.txt": "2\n0 2 3 100 900000 0\n1 2 3 100 900000 0\n",
    "sizes.txt": "1000 0\n900000 100\n",
    "rerun_helper.py": "SHARE = 0.6\n",
    "fixed.py": (
        "from rerun_helper import SHARE\n"
        "def on_feedback(flow, state, params, feedback):\n"
        "    flow.rate_gbps = SHARE * flow.line_rate_gbps\n"
    ),
    "s.toml": """
        iterations = 2
        topology = { kind = "file", path = "topology.txt" }
        jobs = [
            { trace = "mine.trace", ranks = 2, compute_scale = 0.01, byte_scale = 0.01 },
            { periodic = { compute_ms = 0.1, size_mb = 1 }, controller = "fixed.py", jitter = 0.1 },
        ]
    """,
}


@pytest.fixture
def originals(input_folder, tmp_path, monkeypatch):
    folder = input_folder("originals", FILES, "mine.trace")
    monkeypatch.chdir(tmp_path)
    yield folder
    sys.modules.pop("rerun_helper", None)


def command(*arguments):
    return CliRunner().invoke(main, arguments)


def test_a_moved_folder_repeats_though_its_inputs_changed_in_the_run_and_are_gone(originals):
    unspoilt = list(originals.glob("*.*"))

    def spoil(stage, share):
        while unspoilt:
            unspoilt.pop().write_text("spoilt")

    options = {"seeds": 2, "seed": 5, "engine": "native", "processes": 1, "progress": spoil}
    results = testbed.compare(originals / "s.toml", "hpcc,originals/fixed.py", **options)
    testbed.save_results(results, "first")
    shutil.rmtree(originals)
    del sys.modules["rerun_helper"]
    Path("first").rename("moved")
    done = command("rerun", "moved", "--out", "again", "--no-report", "--processes", "1")
    assert done.exit_code == 0, done.output
    assert "match" in done.output
    for name in ("iterations.csv", "scenario.toml", "inputs/fixed.py", "inputs/rerun_helper.py"):
        assert Path("again", name).read_bytes() == Path("moved", name).read_bytes()
    hashes = [
        each["sha256"] for each in json.loads(Path("again/summary.json").read_text())["inputs"]
    ]
    assert hashlib.sha256(trace_path("ddp").read_bytes()).hexdigest() in hashes


def test_a_size_distribution_is_kept(originals, two_jobs):
    background = {"cdf": "originals/sizes.txt", "load": 0.1}
    (kept,) = InputReader([testbed.load_scenario(two_jobs(background=background))], []).finish()
    assert (kept.copy, kept.content) == ("inputs/sizes.txt", FILES["sizes.txt"].encode())


def test_flows_repeat(originals):
    given = [
        "originals/topology.txt",
        "originals/flows.txt",
        "--profile",
        "hpcc-ns3",
        "--seed",
        "3",
    ]
    assert command("flows", *given, "--engine", "native", "--out", "first").exit_code == 0
    shutil.rmtree(originals)
    assert command("rerun", "first", "--out", "again").exit_code == 0
    assert Path("again/flows.csv").read_text() == Path("first/flows.csv").read_text()
    Path("first/inputs/flows.txt").write_text(FILES["flows.txt"].replace("9", "8"))
    with pytest.raises(ScenarioError, match="changed since the run"):
        rerun("first")


def test_the_saved_scenario_runs_with_a_foreign_trace_gone(originals):
    workload = originals / "job.txt"
    workload.write_text(
        "HYBRID_TRANSFORMER_FWD_IN_BCKWD model_parallel_NPU_group: 1 all_gpus: 2\n1\n"
        "layer -1 1000 NONE 0 1000 NONE 0 1000 ALLREDUCE 100000 100\n"
    )
    source_hash = hashlib.sha256(workload.read_bytes()).hexdigest()
    first = testbed.replay(workload, "hpcc", engine="native", overrides={"topology.kind": "star"})
    testbed.save_results(first, "first")
    shutil.rmtree(originals)
    assert testbed.replay("first/scenario.toml", engine="native").iterations.equals(
        first.iterations
    )
    assert first.inputs[0].converted_from == {"job.txt": source_hash}


def test_other_numbers_and_versions_are_named(two_jobs, tmp_path):
    results = testbed.replay(two_jobs(), engine="native", processes=1)
    results.iterations.loc[0, "duration_s"] += 1e-12
    results.summary["versions"]["numpy"] = "0.1"
    testbed.save_results(results, tmp_path / "first")
    done = command("rerun", f"{tmp_path}/first", "--out", f"{tmp_path}/again", "--no-report")
    assert done.exit_code == 1
    assert "numpy 0.1 ->" in done.output
    assert done.output.endswith(": iterations.csv\n")
