"""`testbed capture` says what it wrote, and only if it wrote it."""

import sys

from click.testing import CliRunner

from testbed.cli import main

JOB = """
import torch, torch.distributed as dist
from traces.capture import end_iteration
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for _ in range(3):
    dist.all_reduce(torch.ones(4))
    end_iteration()
dist.destroy_process_group()
"""


def test_the_trace_is_announced(tmp_path):
    capture = ["capture", "--overwrite", "--out", str(tmp_path / "t"), "--", sys.executable, "-c"]
    done = CliRunner().invoke(main, [*capture, JOB])
    assert "1 rank, 3 iterations" in done.stderr
    failed = CliRunner().invoke(main, [*capture, "raise SystemExit(3)"])
    assert failed.exit_code == 3
    assert "Wrote" not in failed.stderr
