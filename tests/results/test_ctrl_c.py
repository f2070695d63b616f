import os
import signal
import subprocess
import sys

import pytest
import tomli_w

import testbed

# The real command, which also says when its jobs are well under way.
COMMAND = """
import contextlib, os, signal
from testbed.cli import main, running

def show(stage, share):
    if stage == "together" and share > 0.002:
        open("under-way", "w").close()

signal.signal(signal.SIGINT, signal.default_int_handler)
running.progress_bar = lambda: contextlib.nullcontext(show)
main()
"""


@pytest.mark.parametrize("engine", ["native", "ns3"])
@pytest.mark.parametrize("processes", ["1", "2"])
def test_ctrl_c_keeps_the_finished_iterations(two_jobs, tmp_path, wait_for, engine, processes):
    if engine == "ns3":
        pytest.importorskip("ns3", reason="the ns3 package is not installed")
    scenario = two_jobs("only", iterations=20_000)  # one job needs no run alone first
    (tmp_path / "s.toml").write_text(tomli_w.dumps(scenario))
    options = ["--engine", engine, "--processes", processes, "--exact", "--no-report"]
    process = subprocess.Popen(
        [sys.executable, "-c", COMMAND, "replay", "s.toml", "--seeds", "3", *options],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    )
    wait_for(lambda: (tmp_path / "under-way").exists() or process.poll() is not None)
    os.killpg(process.pid, signal.SIGINT)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == 130
    assert "Traceback" not in errors
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)
    results = testbed.load_results(tmp_path / "results/s")
    assert results.summary["interrupted"]
    assert 10 < len(results.iterations) < 20_000
    kept = results.iterations.groupby("seed").head(5)["duration_s"]
    whole = testbed.replay(scenario, iterations=5, seeds=3, engine="native", exact=True)
    assert set(kept) <= set(whole.iterations["duration_s"])
