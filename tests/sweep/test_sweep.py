import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner

import testbed
from testbed.cli import main
from testbed.experiments.rerunning import rerun
from testbed.experiments.sweep.figure import draw
from testbed.experiments.sweep.sweeping import run_sweep

psutil = pytest.importorskip("psutil", reason="the cluster extra is not installed")


def finished():
    return {path: path.stat().st_mtime_ns for path in Path("out/runs").glob("*/summary.json")}


def test_the_table_and_figure_have_the_numbers_of_compare():
    vary = {
        "topology.bottleneck_gbps": [25, 50],
        "jobs.periodic": [{"compute_ms": 0.2, "size_mb": 1}],
    }
    options = {"seeds": 2, "seed": 7, "iterations": 5, "warmup": 2}
    options |= {"engine": "native", "processes": 1}
    table = run_sweep("s.toml", vary, "dcqcn,dcqcn+mlcc", out="out", **options)
    assert len(table) == 2 * 2 * 2 * 2
    overrides = {key: values[-1] for key, values in vary.items()}
    direct = testbed.compare("s.toml", "dcqcn,dcqcn+mlcc", overrides=overrides, **options)
    runs = direct.iterations.groupby(["cc", "seed", "job"], sort=False)
    rows = table[table["topology.bottleneck_gbps"] == 50]
    assert list(rows["mean_s"]) == list(runs["duration_s"].mean())
    assert list(rows["slowdown"]) == list(runs["duration_s"].mean() / runs["isolated_s"].mean())
    (line, *_), _ = draw(table, list(vary)).axes[0].containers
    settled_s = direct.statistics(settled=True).query("cc == 'dcqcn'")["mean_s"].mean()
    assert line.get_xydata()[1] == pytest.approx([50, 1000 * settled_s])
    assert set(pd.read_csv("out/sweep.csv")["job"]) == {"'=job-1", "'=job-2"}
    assert Path("out/sweep.pdf").read_bytes().startswith(b"%PDF")
    assert rerun(Path("out/runs", table["run"].iloc[-1])).summary["rerun"]["matched"]


def test_a_run_that_ends_in_its_warm_up_says_so():
    grid = ["--vary", "warmup=1,9", "--processes", "1", "--engine=native"]
    done = CliRunner().invoke(main, ["sweep", "s.toml", *grid])
    assert "no iteration followed the warm-up" in done.output
    assert "nan" not in done.output


def test_failed_runs_are_reported_and_the_rest_finish():
    grid = ["--vary", "jobs.ranks=2,64", "--cc", "fatal.py,dcqcn", "--processes", "1"]
    done = CliRunner().invoke(main, ["sweep", "s.toml", *grid, "--engine=native", "--out=out"])
    assert done.exit_code == 1
    assert "jobs.ranks=2, cc=fatal.py, seed=1: its process died (Killed" in done.output
    table = pd.read_csv("out/sweep.csv")
    assert list(table["status"]) == ["failed", "ok", "ok", "failed", "failed"]
    assert "GPUs" in table["error"].iloc[-1]


def test_a_stopped_sweep_resumes_and_a_changed_one_does_not(wait_for):
    arguments = ["sweep", "s.toml", "--seeds=12", "--processes=1", "--engine=native", "--out=out"]
    kept = {}
    for stop, code in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)):
        process = subprocess.Popen(
            [sys.executable, "-m", "testbed", *arguments],
            process_group=0,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        wait_for(lambda kept=kept: len(finished()) > len(kept) + 1)
        children = psutil.Process(process.pid).children()
        os.killpg(process.pid, stop)
        assert process.wait() == code
        assert children
        wait_for(lambda children=children: not any(map(is_alive, children)))
        assert kept.items() < finished().items()
        kept = finished()
    assert set(pd.read_csv("out/sweep.csv")["status"]) == {"ok", "pending"}
    table = run_sweep("s.toml", seeds=12, engine="native", processes=1, out="out")
    assert set(table["status"]) == {"ok"}
    assert kept.items() < finished().items()

    earlier = Path("out/sweep.csv").read_text()
    Path("s.toml").write_text(Path("s.toml").read_text().replace("size_mb = 1", "size_mb = 3"))
    changed = run_sweep("s.toml", engine="native", out="out")
    assert changed["mean_s"].min() > table["mean_s"].max()
    assert Path("out/earlier/1/sweep.csv").read_text() == earlier


def test_a_resumed_sweep_repeats_a_run_whose_table_lost_rows(installed):
    command = ["sweep", "s.toml", "--seeds=2", "--processes=1", "--engine=native", "--out=out"]
    assert installed.run(*command).returncode == 0
    table, damaged = Path("out/sweep.csv").read_text(), min(Path("out").rglob("iterations.csv"))
    whole = damaged.read_text()
    damaged.write_text("".join(whole.splitlines(keepends=True)[:-2]))
    done = installed.run(*command)
    assert f"{damaged}: has 6 rows, but 8 were written" in done.stderr
    assert "1 already finished, 1 to do" in done.stderr
    assert (damaged.read_text(), Path("out/sweep.csv").read_text()) == (whole, table)
    assert not Path("out/.runs").exists()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
