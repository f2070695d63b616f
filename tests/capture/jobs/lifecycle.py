"""A small job whose iteration k reduces k + 1 floats, and which ends in the way it is told."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from ranks import run

from traces import capture
from traces.capture.in_job import active


def train(count):
    for number in range(count):
        dist.all_reduce(torch.ones(number + 1))
        capture.end_iteration()


def killed(rank):
    train(3)
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def recorded(rank):
    train(1)
    with capture.record(sys.argv[2], skip_iterations=2, iterations=3):
        train(8)
    train(1)


def broken_capture(rank):
    train(2)
    active.hooks.recorder._file.close()
    train(2)
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == 2


def node():
    """One of two nodes, each with a launcher of its own."""
    rank = int(sys.argv[3])
    dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
    train(3)
    time.sleep(0.3 * rank)


if __name__ == "__main__":
    if sys.argv[1] == "node":
        node()
    else:
        run(globals()[sys.argv[1]], 2, "spawn" if sys.argv[1] == "killed" else "fork")
