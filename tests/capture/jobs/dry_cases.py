"""CUDA scripts that do what a dry run must cope with. The argument names one."""

import io
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from traces import capture


def train(forward=None, after_step=None):
    dist.init_process_group("nccl")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    model = DistributedDataParallel(nn.Linear(2048, 2048).cuda())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(4):
        output = model(torch.randn(512, 2048, device="cuda"))
        (forward(output) if forward else output).sum().backward()
        optimizer.step()
        if after_step:
            after_step(model, step)


def saves():
    import torch.distributed.checkpoint as distributed_checkpoint

    def save(model, step):
        torch.save(model.state_dict(), "last.pt")
        model.load_state_dict(torch.load("last.pt", map_location="cuda"))
        Path(f"run/{step}").mkdir(parents=True)
        with Path(f"run/{step}/weights.tmp").open("wb") as file:
            torch.save(model.state_dict(), file)
        Path(f"run/{step}/weights.tmp").replace("best.pt")
        distributed_checkpoint.save(model.state_dict(), checkpoint_id=f"sharded/{step}")
        with open("log.txt", "a") as log:  # noqa: PTH123
            log.write("garbage")
        assert Path("log.txt").read_text() == "kept" + "garbage" * (step + 1)
        shutil.rmtree("old", ignore_errors=True)
        assert not Path("old/0.pt").exists()
        with suppress(PermissionError):
            io.FileIO("raw.bin", "w").close()
        if sys.argv[2:] == ["by other programs"]:
            subprocess.run("echo garbage > last.pt; touch new.pt; rm -r old", shell=True)

    train(after_step=save)


def unknown_operator():
    @torch.library.custom_op("mine::mystery", mutates_args=(), device_types="cuda")
    def mystery(values: torch.Tensor) -> torch.Tensor:
        raise AssertionError("a dry run does no arithmetic")

    mystery.register_fake(torch.empty_like)
    mystery.register_autograd(lambda context, gradient: gradient)
    train(mystery)


def fails():
    def fail(model, step):
        if dist.get_rank() == 1:
            sys.exit("rank 1 has no data")

    train(after_step=fail)


def changes_late():
    dist.init_process_group("nccl")
    for step in range(200):
        dist.all_reduce(torch.ones(3000 if step < 70 else 5000, device="cuda"))
        if step % 60 == 30:
            dist.broadcast(torch.ones(7000, device="cuda"), 0)
        capture.end_iteration()


def _spawned(rank, size):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    train()


def spawns():
    torch.multiprocessing.spawn(_spawned, (8,), nprocs=8)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
