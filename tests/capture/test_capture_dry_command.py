"""`testbed capture --dry` as users meet it: its launchers, its refusals, and their files."""

import re
import sys
from collections import Counter
from pathlib import Path

import pytest
from click.testing import CliRunner

from testbed.cli import main
from traces.capture.dry.cycle import find_cycle
from traces.capture.dry.landlock import write_barrier
from traces.storage import load_trace

GRADIENT_BYTES = (2048 * 2048 + 2048) * 4


@pytest.fixture
def dry(tmp_path, monkeypatch):
    """Runs the command in a folder of its own, and gives its result and any trace."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")

    def run(options, command):
        out = tmp_path / "job.trace"
        words = ["capture", "--out", str(out), *options.split(), "--", *command]
        result = CliRunner().invoke(main, words)
        return result, load_trace(out) if out.exists() else None

    return run


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_no_file_of_the_script_is_made_changed_or_removed(dry, job_command):
    Path("old").mkdir()
    for name in ("last.pt", "best.pt", "log.txt", "raw.bin", "old/0.pt"):
        Path(name).write_text("kept")
    before = files()
    with write_barrier([]) as barrier:
        how = ["by other programs"] if barrier else []
    result, trace = dry("--dry --gpu a100 --ranks 1", job_command("dry_cases", "saves", *how))
    assert result.exit_code == 0, result.output
    assert trace.iterations == 4
    assert files() == before


def test_an_operator_with_no_rule_is_named_with_its_share(dry, job_command):
    result, _ = dry("--dry --gpu h100 --ranks 1", job_command("dry_cases", "unknown_operator"))
    share = re.search(r"(?s)no cost rule.*mine::mystery\s+\(([\d.]+)%\)", result.output)
    assert 0.5 < float(share[1]) < 20


def test_torchrun_gives_the_size(dry, job_command, iteration):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=36", "--nproc-per-node=8"]
    _, trace = dry("--dry --gpu a100", [*torchrun, *job_command("dry_cases", "train")[1:]])
    assert trace.world_size == 288
    assert iteration(trace, 0, 3).moved() == [("all_reduce", GRADIENT_BYTES)]


def test_a_script_may_start_its_own_ranks(dry, job_command):
    _, trace = dry("--dry --gpu a100 --ranks 8", job_command("dry_cases", "spawns"))
    assert (trace.world_size, trace.iterations) == (8, 4)


def test_traffic_that_is_rare_or_starts_late_is_captured(dry, job_command, iteration):
    _, trace = dry("--dry --gpu a100 --ranks 2", job_command("dry_cases", "changes_late"))
    steady = range(trace.startup_iterations, trace.iterations)
    moved = Counter(tuple(iteration(trace, 0, number).moved()) for number in steady)
    usual, rare = ("all_reduce", 4 * 5000), ("broadcast", 4 * 7000)
    assert set(moved) == {(usual,), (usual, rare)}
    assert moved[usual,] == 59 * moved[usual, rare]
    assert "The traffic settles in iteration 70, so replay starts there." in trace.notes


@pytest.mark.parametrize(
    ("iterations", "cycle"),
    [
        ("saa", (1, 1)),
        ("stababa", (2, 2)),
        ("saaaaXaaaaXaa", (1, 5)),
        ("saaaaaaXaaa", None),  # X may come again
        ("saaaabbbb", None),
        ("saaaabbbbb", (5, 1)),
    ],
)
def test_the_cycle_that_iterations_settle_into(iterations, cycle):
    assert find_cycle(iterations, 1) == cycle


def test_a_limit_on_addresses_is_named(dry, capfd):
    limited = 'ulimit -v 100000000; exec "$0" -c "import torch"'
    result, trace = dry("--dry --gpu a100 --ranks 2", ["bash", "-c", limited, sys.executable])
    assert (result.exit_code, trace) == (1, None)
    assert "ulimit -v unlimited" in capfd.readouterr().err


def test_a_failure_on_any_rank_is_shown_and_leaves_no_trace(dry, job_command):
    result, trace = dry("--dry --gpu a100 --ranks 2", job_command("dry_cases", "fails"))
    assert (result.exit_code, trace) == (1, None)
    assert "rank 1 has no data" in result.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--dry --ranks 8", "--gpu"),
        ("--dry --gpu a100", "--ranks 64"),
        ("--dry --gpu v100 --ranks 8", "a100 or h100"),
        ("--dry --gpu a100 --ranks 0", "from 1 to"),
        ("--dry --gpu a100 --ranks 8 --expert-skew nan", "skew"),
        ("--gpu a100 --ranks 8", "goes with --dry"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(dry, options, message):
    result, _ = dry(options, ["no-such-program"])
    assert result.exit_code == 2
    assert message in result.output
